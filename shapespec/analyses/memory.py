"""Live bytes on each device over time, and what they were for at the peak.

Each step's allocations and releases are logged, and the log of the highest step is kept. It is
replayed when the run has ended, since an allocation's role may be learnt long after it was made.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from shapespec.report.findings import Severity
from shapespec.report.locations import Location, user_location
from shapespec.report.modules import folded
from shapespec.report.text import format_apart, format_bytes
from shapespec.run.keeping.timeline import ROLES, Log, Phase, PhaseStart, StepLog, timeline
from shapespec.run.kernel import reserve
from shapespec.run.kernel.events import (
    Allocation,
    Backward,
    Conclude,
    Release,
    Replay,
    Step,
    StepEnd,
)
from shapespec.run.kernel.learning import Inference, Model, ModelCall
from shapespec.run.kernel.session import Session

_CHART_WIDTH = 48
_BARS = "▁▂▃▄▅▆▇█"
_MAX_LOG = 1 << 19
_MAX_LISTED, _MAX_SHOWN = 5000, 3
_HELP = "use a smaller batch, activation checkpointing or lower precision, or shard the model"


def listen(session: Session) -> None:
    devices = _Devices()
    session.events.on(Allocation, devices.allocate)
    session.events.on(Release, devices.free)
    session.events.on(Replay, devices.note_replay)
    session.events.on(ModelCall, devices.note_call)
    session.events.at(Inference, lambda: devices.begin("evaluation"))
    session.events.at(Backward, lambda: devices.begin("backward"))
    session.events.on(Step, devices.note_step)
    session.events.at(StepEnd, devices.end_step)
    session.events.at(Conclude, lambda: _report(session, list(devices.values())))


class _Usage:
    """The allocations on one device."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.live = self.peak = self.step_peak = 0
        self.has_peak = self.has_new_peak = self.has_replay = False  # of this step
        self.peak_location = Location()
        self.alive: set[Allocation] = set()
        self.log: Log = []
        self.starts: list[PhaseStart] = []
        self.highest = StepLog([], [], [])
        self.training: StepLog | None = None  # the step to draw
        self._is_first = True

    def note_peak(self, allocation: Allocation) -> None:
        _, file, line, is_backward, _ = allocation.site
        self.peak, self.has_new_peak = self.live, True
        is_here = file is not None and not is_backward
        self.peak_location = Location(file, line) if is_here else user_location()

    def end_step(self) -> None:
        is_highest = self.has_new_peak or (self.has_peak and not self.has_replay)
        step = StepLog(self.log, [], self.starts, self.step_peak, self._is_first)
        if is_typical := step.is_better_than(self.training):
            self.training = step
        if is_highest:
            self.highest = step
        if is_highest or is_typical:
            step.at_end.extend(self.alive)
        self.log, self.starts, self.step_peak = [], [], 0
        self.has_peak = self.has_new_peak = self.has_replay = self._is_first = False

    def peak_if_fused(self) -> int:
        """The least that a compiler could bring the highest step down to."""
        log, at_end = self.highest.entries, self.highest.at_end
        live = peak = sum(map(_unfusable, at_end))
        for entry in reversed(log):
            if isinstance(entry, Release):
                live += _unfusable(entry.allocation)
            else:
                live -= _unfusable(entry)
            peak = max(peak, live)
        return peak

    def pooled_aside(self) -> int:
        """The sum of the most that each stream but the default one holds in the highest step."""
        log, at_end = self.highest.entries, self.highest.at_end
        live, most = Counter[int](), Counter[int]()
        for entry in (*map(Release, at_end), *reversed(log)):
            each, sign = (entry.allocation, 1) if isinstance(entry, Release) else (entry, -1)
            if each.pool:
                live[each.pool] += sign * each.nbytes
                most[each.pool] = max(most[each.pool], live[each.pool])
        return most.total()


def _unfusable(allocation: Allocation) -> int:
    return 0 if allocation.site.may_fuse and allocation.role == "activations" else allocation.nbytes


class _Devices(dict[str, _Usage]):
    def __init__(self) -> None:
        self._trained: set[Model] = set()

    def __missing__(self, device: str) -> _Usage:
        return self.setdefault(device, _Usage(device))

    def allocate(self, allocation: Allocation) -> None:
        usage = self[allocation.device]
        usage.alive.add(allocation)
        usage.log.append(allocation)
        usage.live += allocation.nbytes
        if usage.live > usage.step_peak:
            usage.step_peak = usage.live
            if usage.live > usage.peak:
                usage.note_peak(allocation)
        if usage.live == usage.peak:
            usage.has_peak = True
        if len(usage.log) > _MAX_LOG:
            usage.end_step()

    def begin(self, phase: Phase, model: Model | None = None, is_in_doubt: bool = False) -> None:
        for usage in self.values():
            # JAX computes the loss and its gradient, and mostly the update too, in one call.
            own = "step" if phase == "backward" and usage.device.startswith("jax") else phase
            if own == "step" and usage.starts[-1:] == [PhaseStart(len(usage.log), "update")]:
                usage.starts.pop()
            if own == "forward" and all(each.phase == "evaluation" for each in usage.starts):
                usage.step_peak = usage.live
            usage.starts.append(PhaseStart(len(usage.log), own, model, is_in_doubt))
            if len(usage.starts) > _MAX_LOG:
                usage.end_step()

    def note_call(self, call: ModelCall) -> None:
        if not call.model.has_weights:
            return
        if call.records_gradients:
            self._trained |= {call.model} if call.is_training else set()
            self.begin("forward")
        else:
            is_sure = call.model in self._trained and not call.is_training
            self.begin("evaluation", call.model, not is_sure)

    def note_step(self, step: Step) -> None:
        if step.optimizer is None:
            self.end_step()
        self.begin("update")

    def end_step(self) -> None:
        for usage in self.values():
            usage.end_step()

    def note_replay(self, _: Replay) -> None:
        for usage in self.values():
            usage.has_replay = True

    def free(self, release: Release) -> None:
        allocation = release.allocation
        usage = self[allocation.device]
        if allocation in usage.alive:
            usage.alive.remove(allocation)
            usage.log.append(release)
            usage.live -= allocation.nbytes


def _report(session: Session, devices: list[_Usage]) -> None:
    used = [usage for usage in devices if usage.peak]
    accelerators = [usage for usage in used if usage.device not in ("cpu", "meta")]
    fullest = max(accelerators or used, key=lambda usage: usage.peak, default=None)
    if fullest is None:
        return
    is_jax = fullest.device.startswith("jax")
    fullest.end_step()
    alive, moments = fullest.highest.at_peak()[1], timeline(fullest.highest, fullest.training)
    idle = fullest.pooled_aside() - sum(each.nbytes for each in alive if each.pool)
    extra = reserve.for_torch(fullest.peak, idle, communicates=session.world_size > 1)
    extra = reserve.for_jax(session.card) if is_jax else extra
    memory: dict[str, Any] = {
        "peak_bytes": fullest.peak,
        "reserve_bytes": extra.total,
        "device": fullest.device,
        **{str(role): sum(each.nbytes for each in alive if each.role == role) for role in ROLES},
        **fullest.peak_location._asdict(),
        "step": _maxima([moment["bytes"] for moment in moments], _CHART_WIDTH),
        **_shares(alive),
        "timeline": moments,
    }
    if is_jax:
        guessed = any(each.sharding_is_guessed for each in alive)
        memory |= {"framework": "jax", "lower_bound": False, "shardings_guessed": guessed}
    if session.max_memory is not None or session.gpu is not None:
        memory["limit_bytes"] = session.max_memory or session.card.memory
    session.report.peak_bytes, session.report.details["memory"] = fullest.peak, memory
    shows_reserve = bool(accelerators) and (session.gpu is not None or not is_jax)
    session.report.sections["memory"] = list(_lines(memory, extra if shows_reserve else None))
    if accelerators or session.max_memory is not None:
        _check_limit(session, fullest, extra)


def _check_limit(session: Session, usage: _Usage, extra: reserve.Reserve) -> None:
    peak, card, where = usage.peak, session.card, usage.peak_location
    if session.max_memory is not None:
        if peak > session.max_memory:
            message = "the peak of {} exceeds {}".format(*format_apart(peak, session.max_memory))
            session.add("error", "out-of-memory", message, help=_HELP, location=where)
    elif session.gpu is not None:
        if peak + extra.total > card.memory:
            is_close = peak <= card.memory
            needed, room = format_apart(peak + extra.total * is_close, card.memory)
            if is_close:
                needed = f"{format_bytes(peak)}, which is {needed} with the reserve,"
            message = f"the peak of {needed} exceeds the {room} of {card.name}"
            notes = (extra.help,) * bool(is_close and extra.help)
            severity: Severity = "error"
            if (least := usage.peak_if_fused()) + extra.total <= card.memory:
                severity = "warning"
                notes = (f"torch.compile may fuse more, down to {format_apart(least, peak)[0]}",)
            session.add(severity, "out-of-memory", message, notes=notes, help=_HELP, location=where)
    elif peak > card.memory:
        needed, room = format_apart(peak, card.memory)
        message = f"the peak of {needed} exceeds the {room} of a large GPU"
        help = f"name your card with --gpu and their number with --ranks, or {_HELP}"
        session.add("warning", "out-of-memory", message, help=help, location=where)


def _shares(alive: set[Allocation]) -> dict[str, list[dict[str, Any]]]:
    modules: Counter[str] = Counter()
    lines: Counter[Location] = Counter()
    for each in sorted(alive, key=lambda each: str(each.site)):  # so that ties have one order
        modules[each.site.module] += each.nbytes
        lines[Location(each.site.file, each.site.line)] += each.nbytes
    return {
        "modules": [{"name": name, "bytes": n} for name, n in modules.most_common(_MAX_LISTED)],
        "lines": [{**at._asdict(), "bytes": n} for at, n in lines.most_common(_MAX_LISTED)],
    }


def _lines(memory: dict[str, Any], extra: reserve.Reserve | None) -> Iterator[str]:
    peak, where = memory["peak_bytes"], Location(memory["file"], memory["line"])
    yield f"peak {format_bytes(peak)} on {memory['device']}, at {where}"
    yield ", ".join(f"{role.replace('_', ' ')} {format_bytes(memory[role])}" for role in ROLES)
    if extra is not None:
        parts = ", ".join(f"{name} {format_bytes(n)}" for name, n in extra.parts.items())
        yield f"reserve {format_bytes(extra.total)} on top: {parts}"
    by_line = [(str(Location(x["file"], x["line"])), x["bytes"]) for x in memory["lines"]]
    by_module = folded((x["name"], x["bytes"]) for x in memory["modules"] if x["name"])
    for title, shares in (("line", by_line), ("module", by_module.most_common())):
        if shown := [f"{name} {n / peak:.0%}" for name, n in shares[:_MAX_SHOWN] if n > peak / 100]:
            yield f"by {title}: {', '.join(shown)}"
    yield "one step: " + "".join(_BARS[n * (len(_BARS) - 1) // peak] for n in memory["step"])
    if "framework" in memory:
        yield "an estimate from the jaxprs; XLA decides what is kept inside a jitted call"
    if memory.get("shardings_guessed"):
        yield "results without out_shardings were taken to be split like their inputs"


def _maxima(samples: Sequence[int], count: int) -> list[int]:
    total = len(samples)
    if total <= count:
        return list(samples)
    return [max(samples[i * total // count : (i + 1) * total // count]) for i in range(count)]
