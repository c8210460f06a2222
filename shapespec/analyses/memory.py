"""Live bytes on each device over time, and what they were for at the peak."""

from __future__ import annotations

from collections import Counter
from typing import get_args

from shapespec.report.locations import Location, user_location
from shapespec.report.text import format_bytes
from shapespec.run.events import Allocation, Release, Role, StepEnd
from shapespec.run.session import Session

_CHART_WIDTH = 48
_BARS = "▁▂▃▄▅▆▇█"
_MAX_SAMPLES = 100_000
_HELP = "use a smaller batch, activation checkpointing or lower precision, or shard the model"


def listen(session: Session) -> None:
    devices = _Devices()

    def end_step(_: StepEnd) -> None:
        for usage in devices.values():
            usage.end_step()

    session.events.on(Allocation, lambda new: devices[new.device].allocate(new))
    session.events.on(Release, lambda old: devices[old.allocation.device].free(old.allocation))
    session.events.on(StepEnd, end_step)
    session.on_finish.append(lambda: _report(session, list(devices.values())))


class _Usage:
    """The allocations on one device."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.live = self.peak = 0
        self.peak_location = Location()
        self.left_out: str | None = None
        self.sharding_is_guessed = False
        self._clock = self._peak_time = 0
        self._born: dict[Allocation, int] = {}
        self._freed_since_peak: Counter[str] = Counter()
        self._step: list[int] = []
        self._highest_step: list[int] = []

    def allocate(self, allocation: Allocation) -> None:
        self._born[allocation] = self._clock = self._clock + 1
        self.live += allocation.nbytes
        self.left_out = allocation.left_out
        self.sharding_is_guessed |= allocation.sharding_is_guessed
        if self.live > self.peak:
            self.peak, self._peak_time = self.live, self._clock
            self.peak_location = user_location()
            self._freed_since_peak.clear()
        self._step.append(self.live)
        if len(self._step) > _MAX_SAMPLES:
            self._step = _maxima(self._step, _MAX_SAMPLES // 2)

    def free(self, allocation: Allocation) -> None:
        self.live -= allocation.nbytes
        if self._born.pop(allocation) <= self._peak_time:
            self._freed_since_peak[allocation.role] += allocation.nbytes

    def end_step(self) -> None:
        if max(self._step, default=0) >= max(self._highest_step, default=0):
            self._highest_step = _maxima(self._step, _CHART_WIDTH)
        self._step = []

    def roles_at_peak(self) -> dict[str, int]:
        split = self._freed_since_peak.copy()
        for allocation, born in list(self._born.items()):
            if born <= self._peak_time:
                split[allocation.role] += allocation.nbytes
        return {role: split[role] for role in get_args(Role)}

    def highest_step(self) -> list[int]:
        if not self._highest_step or max(self._highest_step) < self.peak:
            self.end_step()
        return self._highest_step


class _Devices(dict[str, _Usage]):
    def __missing__(self, device: str) -> _Usage:
        return self.setdefault(device, _Usage(device))


def _report(session: Session, devices: list[_Usage]) -> None:
    used = [usage for usage in devices if usage.peak]
    accelerators = [usage for usage in used if usage.device not in ("cpu", "meta")]
    fullest = max(accelerators or used, key=lambda usage: usage.peak, default=None)
    if fullest is None:
        return
    report, where = session.report, fullest.peak_location
    details, report.sections["memory"] = (_lower_bound if fullest.left_out else _whole)(fullest)
    report.peak_bytes = fullest.peak
    report.details["memory"] = {"peak_bytes": fullest.peak, **details, **where._asdict()}
    peak, card = f"the peak of {format_bytes(fullest.peak)}", session.card
    if session.max_memory is not None:
        if fullest.peak > session.max_memory:
            message = f"{peak} exceeds {format_bytes(session.max_memory)}"
            session.add("error", "out-of-memory", message, help=_HELP, location=where)
    elif accelerators and fullest.peak > card.memory:
        message = f"{peak} exceeds the {format_bytes(card.memory)} of "
        if session.gpu is not None:
            session.add("error", "out-of-memory", message + card.name, help=_HELP, location=where)
        elif not fullest.left_out:  # a JAX job spreads over whichever devices it finds
            help = f"name your card with --gpu, or {_HELP}"
            session.add(
                "warning", "out-of-memory", message + "a large GPU", help=help, location=where
            )


def _whole(usage: _Usage) -> tuple[dict[str, object], list[str]]:
    roles, step = usage.roles_at_peak(), usage.highest_step()
    chart = "".join(_BARS[live * (len(_BARS) - 1) // usage.peak] for live in step)
    return {"device": usage.device, **roles, "step": step}, [
        f"peak {format_bytes(usage.peak)} on {usage.device}, at {usage.peak_location}",
        ", ".join(f"{role.replace('_', ' ')} {format_bytes(n)}" for role, n in roles.items()),
        f"one step: {chart}",
    ]


def _lower_bound(usage: _Usage) -> tuple[dict[str, object], list[str]]:
    peak, guessed = format_bytes(usage.peak), usage.sharding_is_guessed
    lines = [
        f"at least {peak} of JAX arrays on one device, at {usage.peak_location}",
        f"a lower bound: it leaves out {usage.left_out}",
    ]
    if guessed:
        lines.append("results without out_shardings were taken to be split like their inputs")
    details = {"framework": "jax", "lower_bound": True, "left_out": usage.left_out}
    return {**details, "shardings_guessed": guessed}, lines


def _maxima(samples: list[int], count: int) -> list[int]:
    total = len(samples)
    if total <= count:
        return samples
    return [max(samples[i * total // count : (i + 1) * total // count]) for i in range(count)]
