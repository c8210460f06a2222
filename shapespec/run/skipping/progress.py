"""A running loop, and how the job's variables have changed from one of its steps to the next."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, Literal
from weakref import WeakKeyDictionary

from shapespec.run.job.probes import LoopNode
from shapespec.run.skipping.conditions import Test
from shapespec.run.skipping.doubts import Doubts
from shapespec.run.skipping.remainders import Remainders, wrapped_growth
from shapespec.run.skipping.series import Series, Trend
from shapespec.run.skipping.state import Path, Slot, move

Cycle = tuple[int, int]  # the turns of a loop from one step to the next, and the steps in them


@dataclass(eq=False)
class History:
    """Of one loop in the source, over all the times that it has run."""

    series: dict[Path, Series] = field(default_factory=dict)  # of the variables that have changed
    steps: list[tuple[int, bool]] = field(default_factory=list)
    numbers: dict[Path, float] = field(default_factory=dict)
    cycles: list[Cycle] = field(default_factory=list)
    counters: set[str] = field(default_factory=set)  # their names
    is_outer: bool = False
    has_ended: bool = False
    _since: dict[Path, int] = field(default_factory=dict)

    @property
    def cycle(self) -> Cycle | None:
        """What the last two were, if they were alike."""
        return self.cycles[-1] if self.cycles[-2:-1] == self.cycles[-1:] != [] else None

    def has_just_bumped(self, slots: dict[Path, Slot]) -> bool:
        """Whether a counter has changed otherwise than usual in the last cycle."""
        gap, now = self.cycles[-1][1], self.steps[-1][0]
        counters = (path for path, slot in slots.items() if slot.kind == "number" and slot.store)
        trends = (self.series[path].trend(gap) for path in counters if path in self.series)
        no_flags = (t for t in trends if t.period != 2 * gap or len(t.bumps) < 4)
        return any(t.change and t.bumps[-1:] == (now - gap,) for t in no_flags)

    def causes_of_leaps(self, slots: dict[Path, Slot], tests: list[Test]) -> Iterator[Test]:
        """The tests under which a counter grows by more each time, which no jump could add."""
        gap = self.cycles[-1][1]
        for path, series in self.series.items():
            slot = slots.get(path)
            if slot and slot.store and type(slot.value) is int and series.grows_by_leaps(gap):
                trend = series.trend(gap)
                yield from (test for test in tests if _explained(trend, [test]) >= 2)

    def add(self, step: int, slots: dict[Path, Slot], *, follows: bool) -> None:
        for path, slot in slots.items():
            if (before := self.numbers.get(path)) is None:
                self._since[path] = len(self.steps)
            elif path not in self.series and before != slot.number:
                series = self.series[path] = Series()
                for earlier, followed in self.steps[self._since[path] :]:
                    series.add(earlier, before, follows=followed)
            if path in self.series:
                self.series[path].add(step, slot.number, follows=follows)
                is_count = slot.kind in ("number", "count") and isinstance(slot.number, int)
                if follows and is_count and slot.store is not None and before != slot.number:
                    self.counters.add(next(key for key in path[::-1] if isinstance(key, str)))
        self.numbers = {path: slot.number for path, slot in slots.items()}
        self.steps.append((step, follows))


@dataclass(eq=False, slots=True)
class Loop:
    key: tuple[CodeType, int]  # its function and its line
    source: LoopNode
    iterator: Iterator[Any]
    frame: FrameType | None  # None for a comprehension, which is never jumped over
    first_op: int
    marks: list[Any] | None  # see `Repeats`
    turn: int = 0
    has_stepped: bool = False  # since its last boundary
    is_outer: bool = False  # whether another loop inside it makes the steps
    last: tuple[int, int] | None = None  # its turn and the step, at its last boundary
    boundaries: int = 0
    is_reading: bool = False  # whether its last cycle took batches from a loader
    vain_cycles: int = 0
    waits: int = 0  # for a counter's pace to show, since its last jump
    given: WeakKeyDictionary[Any, int] | None = None  # by each loader's pass, at its last boundary
    openings: dict[str, int] = field(default_factory=dict)  # of each loader

    @property
    def file(self) -> str:
        return self.key[0].co_filename


def carry_forward(
    history: History,
    inner: list[History],
    slots: dict[Path, Slot],
    span: tuple[int, int],
    tests: tuple[list[Test], list[Test]],
    doubts: Doubts,
) -> None:
    """Give each variable the value that it would have at the end of a span of steps.

    `tests` has those that would change sides within the span, and all whose numbers move.
    """
    (start, end), (passed, moving), gap = span, tests, history.cycles[-1][1]
    remainders = Remainders([test for test in moving if test.is_steady])
    for path, series in history.series.items():
        if (slot := slots.get(path)) is None:
            continue
        if slot.kind == "number" and (modulus := remainders.modulus_of(series)):
            change = wrapped_growth(series, modulus, gap, end - start)
            is_exact = change is not None and move(slot, change) == "exact"
            (doubts.exact if is_exact else doubts.erratic).add(path)
            continue
        trend = series.trend(gap)
        if not trend.is_steady:
            is_count = trend.change and slot.kind in ("number", "list")
            moved = move(slot, trend.growth(start, end)) if is_count else "not"
            is_rough = slot.kind == "number" and (moved != "not" or isinstance(slot.number, float))
            (doubts.rough if is_rough else doubts.erratic).add(path)
            continue
        if trend.factor != 1:
            if slot.store is not None:
                slot.store(type(slot.value)(trend.after(slot.number, start, end)))
            doubts.rough.add(path)
            continue
        causes = [test for test in passed if _explained(trend, [test]) >= 2]
        periods = {test.period for test in causes if not test.formula.is_membership}  # lists end
        follows_rule = trend.period and trend.period in periods
        if (causes and not follows_rule) or _is_out_of_step(path, trend, inner, passed):
            is_float = slot.kind == "number" and isinstance(slot.number, float)
            (doubts.rough if is_float else doubts.wrong).add(path)
            continue
        settled = history.steps[0][0] + gap
        doubt = _move_steadily(slot, trend, span, settled, moving, has_cause=bool(causes))
        if doubt is not None:
            getattr(doubts, doubt).add(path)


def _move_steadily(
    slot: Slot,
    trend: Trend,
    span: tuple[int, int],
    settled: int,
    moving: list[Test],
    *,
    has_cause: bool,
) -> Literal["exact", "rough", "erratic", "wrong"] | None:
    """Add what the span would have added, and say how far the result can be trusted."""
    bumps = sum(bump > settled for bump in trend.bumps)
    unforeseen = bumps - _explained(trend, [test for test in moving if test.is_steady])
    # Bumps under no test at all, as in a count of the times that a loader has run out. Under a
    # test of drawn values, as for patience, a counter already has a value that it could have.
    is_hidden = type(slot.value) is int and not trend.change
    is_hidden &= bumps - _explained(trend, moving) > 1
    is_flag = trend.period == 2 * trend.gap
    growth = trend.growth(*span, with_bumps=has_cause or is_flag or is_hidden)
    moved = move(slot, growth) if growth else "exact"
    if moved == "not":
        return "erratic" if slot.kind in ("token", "value") else "wrong"
    is_short = slot.kind == "list" and unforeseen > 0 and not trend.change
    if is_short or (is_hidden and not trend.period):
        return "erratic"
    if moved == "roughly" or unforeseen > 0:
        return "rough"
    return "exact" if slot.kind in ("number", "count") or growth else None


def _explained(trend: Trend, tests: list[Test]) -> int:
    """How many of a variable's bumps came as one of these tests changed sides."""
    changes = [step for test in tests for step in test.changes]
    return sum(any(b <= step <= b + trend.gap for step in changes) for b in trend.bumps)


def _is_out_of_step(path: Path, trend: Trend, inner: list[History], passed: list[Test]) -> bool:
    """Whether it changes now and then within an epoch, and not alike in all epochs."""
    for history in inner if passed else ():
        if path in history.series and history.cycles:
            within = history.series[path].trend(history.cycles[-1][1])
            causes = [test for test in passed if _explained(within, [test]) >= 2]
            periods = [test.period for test in causes]
            if causes and not any(p and (trend.gap % p == 0 or p == trend.period) for p in periods):
                return True
    return False
