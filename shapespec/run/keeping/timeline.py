"""One step's allocations and releases as a timeline, with the phase that each moment is in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, NamedTuple, get_args

from shapespec.run.kernel.events import NOWHERE, Allocation, Release, Role
from shapespec.run.kernel.learning import Model

Phase = Literal["setup", "forward", "backward", "update", "step", "evaluation", "other"]
Log = list[Allocation | Release]
Moment = dict[str, Any]

ROLES: tuple[Role, ...] = get_args(Role)
_WIDTH = 240
_ALIKE = 0.001  # of the peak
_NOT_TRAINING = "setup", "evaluation", "other"


class PhaseStart(NamedTuple):
    at: int  # in the log
    phase: Phase
    model: Model | None = None
    is_in_doubt: bool = False  # an evaluation that may be a teacher's part of the forward pass


class StepLog(NamedTuple):
    entries: Log
    at_end: list[Allocation]  # what was alive then
    starts: list[PhaseStart]
    top: int = 0  # the most bytes that were alive, from its first forward pass on
    is_first: bool = False  # of the job, so it has the building of the model

    @property
    def trains(self) -> bool:
        return any(start.phase in ("backward", "step") for start in self.starts)

    @property
    def detail(self) -> int:
        """The entries from its first forward pass on. A replayed call leaves only a few."""
        places = (start.at for start in self.starts if start.phase == "forward")
        return len(self.entries) - next(places, 0)

    def is_better_than(self, other: StepLog | None) -> bool:
        """As the picture of a training step: it is higher, or as high and shows more."""
        if other is None or other.is_first:
            return self.trains
        is_alike = abs(self.top - other.top) <= _ALIKE * other.top
        return self.trains and (self.detail > other.detail if is_alike else self.top > other.top)

    def stands_for(self, other: StepLog) -> bool:
        """It shows the same step in more detail, and lacks only a little that was kept since."""
        is_alike = 0 <= other.top - self.top <= _ALIKE * other.top
        return is_alike and not self.is_first and self.detail > other.detail

    def at_start(self) -> set[Allocation]:
        freed = (entry.allocation for entry in self.entries if isinstance(entry, Release))
        return {*self.at_end, *freed} - {x for x in self.entries if isinstance(x, Allocation)}

    def at_peak(self) -> tuple[int, set[Allocation]]:
        """The first entry at which the most is alive, and what is."""
        alive, live, most, place = self.at_start(), 0, None, -1
        for number, entry in enumerate(self.entries):
            live += entry.nbytes if isinstance(entry, Allocation) else -entry.allocation.nbytes
            if isinstance(entry, Allocation) and (most is None or live > most):
                most, place = live, number
        for entry in self.entries[: place + 1]:
            if isinstance(entry, Allocation):
                alive.add(entry)
            else:
                alive.remove(entry.allocation)
        return place, alive


@dataclass
class _Stretch:
    phase: Phase
    entries: range


def timeline(peak: StepLog, training: StepLog | None) -> list[Moment]:
    """A training step, and the part of the job that has the peak if that lies outside it."""
    place = peak.at_peak()[0]
    shown = _shown(_stretches(peak, place), place)
    outside = [each for each in shown if place in each.entries and each.phase in _NOT_TRAINING]
    logs = [(peak, shown)]
    if training is not None and (outside or not peak.trains):
        logs = [(peak, outside or shown)]
        step = _shown(_stretches(training, place if training is peak else -1), -1)
        logs.insert(int(peak.is_first), (training, step))
    elif training is not None and training.stands_for(peak):
        kept = Allocation("", peak.top - training.top)
        return timeline(training._replace(at_end=[*training.at_end, kept]), None)
    entries = (log.entries[n] for log, parts in logs for each in parts for n in each.entries)
    total = sum(isinstance(entry, Allocation) for entry in entries)
    return [moment for log, parts in logs for moment in _moments(log, parts, total)]


def _stretches(log: StepLog, peak: int) -> list[_Stretch]:
    """What precedes a pass, as the copy of its batch, is a part of it unless it has the peak."""
    starts, size = _settled(log.starts), len(log.entries)
    if not starts:
        return [_Stretch("other", range(size))]
    found = []
    if starts[0].phase == "backward":  # of a model that is no module
        found.append(_Stretch("forward", range(starts[0].at)))
    elif log.is_first or 0 <= peak < starts[0].at:
        found.append(_Stretch("setup" if log.is_first else "other", range(starts[0].at)))
    for start, after in zip(starts, [*starts[1:], None], strict=True):
        first, end = found[-1].entries.stop if found else 0, after.at if after else size
        if start.phase == "backward":
            last = _end_of_backward(log.entries, range(first, end))
            found.append(_Stretch("backward", range(first, last)))
            if after is None or after.phase == "backward":
                found.append(_Stretch("forward" if after else "other", range(last, end)))
        else:
            found.append(_Stretch(start.phase, range(first, end)))
    return [each for each in found if each.entries or each.phase == "update"]


def _settled(starts: Sequence[PhaseStart]) -> list[PhaseStart]:
    """A model that is called once without gradients, on the way to a loss, is not evaluated."""
    settled: list[PhaseStart] = []
    runs = [list(run) for _, run in groupby(starts, lambda start: start.phase == "evaluation")]
    for number, run in enumerate(runs, 1):
        calls = Counter(start.model for start in run)
        for start in run:
            is_forward = start.is_in_doubt and calls[start.model] == 1 and number < len(runs)
            settled.append(start._replace(phase="forward") if is_forward else start)
    return settled


def _end_of_backward(entries: Log, span: range) -> int:
    for number in reversed(span):
        if isinstance(entry := entries[number], Allocation) and entry.site.is_backward:
            return number + 1
    return span.stop


def _shown(stretches: list[_Stretch], peak: int) -> list[_Stretch]:
    """The last forward and backward pass, the update, and whatever has the peak."""
    passes: list[list[_Stretch]] = []
    for each in stretches:
        goes_on = passes and passes[-1][-1].phase == "forward"
        if goes_on and each.phase in ("forward", "backward"):
            passes[-1].append(each)
        else:
            passes.append([each])
    ends = {each[-1].phase: number for number, each in enumerate(passes)}
    kept = {ends[phase] for phase in ends.keys() & {"backward", "step", "update"}}
    return [
        each
        for number, together in enumerate(passes)
        if number in kept or any(peak in each.entries for each in together)
        for each in together
    ]


def _moments(log: StepLog, shown: list[_Stretch], total: int) -> Iterator[Moment]:
    """The highest moment of each slice. The slices of all stretches are about equally long."""
    roles: dict[str, int] = dict.fromkeys(ROLES, 0)
    for allocation in log.at_start():
        roles[allocation.role] += allocation.nbytes
    done = count = 0

    def apply(entry: Allocation | Release) -> None:
        each, sign = (entry, 1) if isinstance(entry, Allocation) else (entry.allocation, -1)
        roles[each.role] += sign * each.nbytes

    for stretch in shown:
        for entry in log.entries[done : stretch.entries.start]:
            apply(entry)
        slices: dict[int, Moment] = {}
        for number in stretch.entries:
            apply(entry := log.entries[number])
            if isinstance(entry, Allocation):
                live, key, count = sum(roles.values()), count * _WIDTH // total, count + 1
                if key not in slices or live > slices[key]["bytes"]:
                    slices[key] = {"bytes": live, **roles, **entry.site._asdict()}
        if not slices and stretch.phase == "update":  # a fused one allocates nothing
            slices[0] = {"bytes": sum(roles.values()), **roles, **NOWHERE._asdict()}
        yield from ({**moment, "phase": stretch.phase} for moment in slices.values())
        done = stretch.entries.stop
