"""Live bytes on each device over time, and what they were for at the peak.

Each step's allocations and releases are logged, and the log of the highest step is kept. It is
replayed when the run has ended, since an allocation's role may be learnt long after it was made.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from shapespec.report.findings import Severity
from shapespec.report.locations import Location, user_location
from shapespec.report.modules import folded
from shapespec.report.text import format_bytes
from shapespec.run.kernel import reserve
from shapespec.run.kernel.events import Allocation, Conclude, Release, Replay, Role, Step, StepEnd
from shapespec.run.kernel.session import Session

_ROLES: tuple[Role, ...] = get_args(Role)
_CHART_WIDTH, _TIMELINE_WIDTH = 48, 240
_BARS = "▁▂▃▄▅▆▇█"
_MAX_LOG = 1 << 19
_MAX_LISTED, _MAX_SHOWN = 5000, 3
_HELP = "use a smaller batch, activation checkpointing or lower precision, or shard the model"

Log = list[Allocation | Release]


def listen(session: Session) -> None:
    devices = _Devices()

    def end_step(_: object) -> None:
        for usage in devices.values():
            usage.end_step()

    session.events.on(Allocation, devices.allocate)
    session.events.on(Release, devices.free)
    session.events.on(Replay, devices.note_replay)
    session.events.on(StepEnd, end_step)
    session.events.on(Step, lambda step: end_step(step) if step.optimizer is None else None)
    session.events.at(Conclude, lambda: _report(session, list(devices.values())))


class _Usage:
    """The allocations on one device."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.live = self.peak = 0
        self.has_peak = self.has_new_peak = self.has_replay = False  # of this step
        self.peak_location = Location()
        self.alive: set[Allocation] = set()
        self.log: Log = []
        self._highest: tuple[Log, list[Allocation]] = [], []  # with what was alive at its end

    def note_peak(self, allocation: Allocation) -> None:
        _, file, line, is_backward, _ = allocation.site
        self.peak, self.has_new_peak = self.live, True
        is_here = file is not None and not is_backward
        self.peak_location = Location(file, line) if is_here else user_location()

    def end_step(self) -> None:
        if self.has_new_peak or (self.has_peak and not self.has_replay):
            self._highest = self.log, list(self.alive)
        self.log = []
        self.has_peak = self.has_new_peak = self.has_replay = False

    def peak_if_fused(self) -> int:
        """The least that a compiler could bring the highest step down to."""
        log, at_end = self._highest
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
        log, at_end = self._highest
        live, most = Counter[int](), Counter[int]()
        for entry in (*map(Release, at_end), *reversed(log)):
            each, sign = (entry.allocation, 1) if isinstance(entry, Release) else (entry, -1)
            if each.pool:
                live[each.pool] += sign * each.nbytes
                most[each.pool] = max(most[each.pool], live[each.pool])
        return most.total()

    def replay(self) -> tuple[set[Allocation], list[dict[str, Any]]]:
        """What was alive at the peak, and the highest moment in each stretch of that step."""
        self.end_step()
        log, at_end = self._highest
        new = {entry for entry in log if isinstance(entry, Allocation)}
        alive = {*at_end, *(entry.allocation for entry in log if isinstance(entry, Release))} - new
        roles: dict[str, int] = dict.fromkeys(_ROLES, 0)
        for allocation in alive:
            roles[allocation.role] += allocation.nbytes
        moments: dict[int, dict[str, Any]] = {}
        live, count, at_peak = sum(roles.values()), 0, None
        for entry in log:
            if isinstance(entry, Release):
                alive.remove(entry.allocation)
                roles[entry.allocation.role] -= entry.allocation.nbytes
                live -= entry.allocation.nbytes
                continue
            alive.add(entry)
            roles[entry.role] += entry.nbytes
            live += entry.nbytes
            stretch, count = count * _TIMELINE_WIDTH // len(new), count + 1
            if stretch not in moments or live > moments[stretch]["bytes"]:
                moments[stretch] = {"bytes": live, **roles, **entry.site._asdict()}
            if at_peak is None and live == self.peak:
                at_peak = alive.copy()
        return at_peak or set(), list(moments.values())


def _unfusable(allocation: Allocation) -> int:
    return 0 if allocation.site.may_fuse and allocation.role == "activations" else allocation.nbytes


class _Devices(dict[str, _Usage]):
    def __missing__(self, device: str) -> _Usage:
        return self.setdefault(device, _Usage(device))

    def allocate(self, allocation: Allocation) -> None:
        usage = self[allocation.device]
        usage.alive.add(allocation)
        usage.log.append(allocation)
        usage.live += allocation.nbytes
        if usage.live > usage.peak:
            usage.note_peak(allocation)
        if usage.live == usage.peak:
            usage.has_peak = True
        if len(usage.log) > _MAX_LOG:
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
    alive, timeline = fullest.replay()
    idle = fullest.pooled_aside() - sum(each.nbytes for each in alive if each.pool)
    extra = reserve.for_torch(fullest.peak, idle, communicates=session.world_size > 1)
    extra = reserve.for_jax(session.card) if is_jax else extra
    memory: dict[str, Any] = {
        "peak_bytes": fullest.peak,
        "reserve_bytes": extra.total,
        "device": fullest.device,
        **{str(role): sum(each.nbytes for each in alive if each.role == role) for role in _ROLES},
        **fullest.peak_location._asdict(),
        "step": _maxima([moment["bytes"] for moment in timeline], _CHART_WIDTH),
        **_shares(alive),
        "timeline": timeline,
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
    peak, card, where = f"the peak of {format_bytes(usage.peak)}", session.card, usage.peak_location
    if session.max_memory is not None:
        if usage.peak > session.max_memory:
            message = f"{peak} exceeds {format_bytes(session.max_memory)}"
            session.add("error", "out-of-memory", message, help=_HELP, location=where)
    elif session.gpu is not None:
        if usage.peak + extra.total > card.memory:
            is_close = usage.peak <= card.memory
            peak += f", with a reserve of {format_bytes(extra.total)}," * is_close
            message = f"{peak} exceeds the {format_bytes(card.memory)} of {card.name}"
            notes = (extra.help,) * bool(is_close and extra.help)
            severity: Severity = "error"
            if (least := usage.peak_if_fused()) + extra.total <= card.memory:
                severity = "warning"
                notes = (f"torch.compile may fuse more, down to {format_bytes(least)}",)
            session.add(severity, "out-of-memory", message, notes=notes, help=_HELP, location=where)
    elif usage.peak > card.memory:
        message = f"{peak} exceeds the {format_bytes(card.memory)} of a large GPU"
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
    yield ", ".join(f"{role.replace('_', ' ')} {format_bytes(memory[role])}" for role in _ROLES)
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
