"""Foreseeing the next step at which one of the job's tests comes out differently.

A test is known by its place, its callers and how often it has run in this step, so one helper that
is asked about two periods counts as two. Its operands are followed as series over the steps. A
periodic test is visited three times, and once more after each change of phase.
"""

from __future__ import annotations

import math
import sys
from collections import Counter, deque
from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any

import numpy as np

from shapespec.report.locations import Location, is_user_file
from shapespec.run.job.formulas import Formula, Numbers
from shapespec.run.job.probes import Probes, probes_in
from shapespec.run.skipping.series import Series, Trend

_CHANGES = 5  # on, off, on, off and on
_MAX_CHANGES = 24  # of a test that does something else each time
_MAX_MISSES = 2
_RUNS_PER_STEP = 128
_CALLERS = 4
_MAX_TESTS = 4000
_MAX_MEMBERS = 256
_NEAR, _FARTHEST, _MAX_PERIOD = 2048, 1 << 42, 1 << 22
_AHEAD = np.unique(np.r_[np.arange(1, _NEAR), np.geomspace(_NEAR, _FARTHEST, 256).round()])

Number = int | float


class Test:
    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self.operands = [Series() for _ in formula.operands]
        self.members: Numbers | None = None  # the right side of `in`
        self.steps = self.operands[0].steps
        self.changes: list[int] = []  # the steps at which its outcome was not the one before
        self.allowed = _MAX_CHANGES if formula.is_membership else _CHANGES
        self.is_steady = True  # whether its operands can be foreseen
        self.was_surprising = False  # an operand did not follow a jump
        self.misses = 0  # the times that it was due to change, and did not
        self._trends: list[Trend] = []
        self._gap = self._judged = 0
        self._next: float | None = None

    @property
    def moves(self) -> bool:
        return len(self.steps) > 1 and any(each.moves for each in self.operands)

    @property
    def period(self) -> int:
        """Of its outcomes so far, or 0. A change that shows after a jump came at another step."""
        ran, pairs = set(self.steps), zip(self.changes, self.changes[2:], strict=False)
        return math.gcd(*(b - a for a, b in pairs if {a - self._gap, b - self._gap} <= ran))

    @property
    def counts_rarely(self) -> bool:
        """Whether its numbers are whole, rest in most steps, and only ever go one way."""
        moving = [
            (s.values, t) for s, t in zip(self.operands, self._trends, strict=True) if s.moves
        ]
        return all(
            type(values[-1]) is int
            and not trend.change
            and values in (sorted(values), sorted(values, reverse=True))
            for values, trend in moving
        )

    def repeats_every(self, cycle: int) -> bool:
        """Whether the last so many steps went for it as those before them did."""
        if self.period and not cycle % self.period:
            return True
        places = {step: place for place, step in enumerate(self.steps)}
        latest = (step for step in places if step > self.steps[-1] - cycle)
        pairs = [(places[step], places[step - cycle]) for step in latest if step - cycle in places]
        return len(pairs) > 1 and all(
            series.values[now] == series.values[before]
            for series in self.operands
            for now, before in pairs
        )

    def add(self, step: int, values: list[Number]) -> None:
        if self._trends and self._judged == self.steps[-1] and step - self._judged > self._gap:
            for series, trend, value in zip(self.operands, self._trends, values, strict=True):
                expected = trend.after(series.values[-1], self._judged, step) - series.values[-1]
                is_left = abs(value - series.values[-1]) < abs(expected) / 2
                self.was_surprising |= is_left and not trend.bumps
        for series, value in zip(self.operands, values, strict=True):
            series.add(step, value)

    def update(self) -> None:
        """Take in the values that have come since the last call."""
        if self._judged == self.steps[-1] and self._trends:
            return
        self._gap = math.gcd(*(b - a for a, b in pairwise(self.steps))) or 1
        self._trends = [series.trend(self._gap) for series in self.operands]
        self.is_steady = all(trend.is_steady or trend.change for trend in self._trends)
        seen = self.formula.outcomes(self.seen())
        self.changes = [self.steps[i + 1] for i in np.flatnonzero(seen[1:] != seen[:-1])]
        self.misses += self._next == self.steps[-1] and self._next not in self.changes
        self._judged, self._next = self.steps[-1], None

    def next_change(self, now: int, visited: set[int]) -> float:
        """The first step from `now` on at which it runs with another outcome than just before."""
        last = self.steps[-1]
        if not self.is_steady or self.was_surprising or last + self._gap in visited:
            return math.inf
        if self._next is None:
            self._next = self._search(last)
        while self._next < now:
            if self._next in visited:  # it was due there, so it no longer runs
                return math.inf
            self._next = self._search(max(int(self._next), now - 1 - (now - 1 - last) % self._gap))
        return self._next

    def visit_once_more(self) -> None:
        self.allowed = max(self.allowed, min(len(self.changes) + 2, _MAX_CHANGES))

    def last_time(self, end: int) -> int:
        """Of a periodic test: the last step up to `end` at which its rare outcome begins."""
        (first, second), period = self.changes[:2], self.period
        rare = first if 2 * (second - first) <= period else second
        return end - (end - rare) % period

    def outcomes_with(self, values: Numbers, is_replaced: list[bool]) -> Any:
        """If some operands took each of these values, and the others stayed as they are."""
        pairs = zip(self.operands, is_replaced, strict=True)
        operands = [values if replaced else series.values[-1] for series, replaced in pairs]
        return self.formula.outcomes(self.with_members(operands))

    def is_closing_in(self) -> bool:
        """Whether an operand that can't be foreseen has moved towards the mark in every step."""
        if self.is_steady or self.formula.is_membership:
            return False
        if sum(each.moves for each in self.operands) > 1:  # as a score and the best so far
            return False
        distances = self.formula.distances(self.seen())[-8:]
        if self.formula.is_equality and (distances % 1).any():  # a score won't land on its mark
            return False
        return bool((np.diff(distances) < 0).all())

    def seen(self) -> list[Any]:
        return self.with_members([np.array(each.values, float) for each in self.operands])

    def with_members(self, values: list[Any]) -> list[Any]:
        return values if self.members is None else [*values[:-1], self.members]

    def _at(self, steps: Numbers) -> list[Any]:
        pairs = zip(self.operands, self._trends, strict=True)
        last = self.steps[-1]
        return self.with_members([t.after(s.values[-1], last, steps) for s, t in pairs])

    def _search(self, start: int) -> float:
        gap, here = self._gap, self._at(np.array([float(start)]))
        moduli = self.formula.moduli(here)
        judge = self.formula.outcomes if moduli else self.formula.sides
        before = judge(here)[0]

        def first_other(turns: Numbers) -> int | None:
            others = np.flatnonzero(judge(self._at(start + turns * gap)) != before)
            return int(others[0]) if others.size else None

        if moduli:
            periods = math.prod(trend.period // gap or 1 for trend in self._trends)
            longest = min(np.nan_to_num(max(moduli)) * periods + 2, _MAX_PERIOD)
            low = 1
            while low <= longest:
                high = min(low * 4 + _NEAR, int(longest) + 1)
                if (index := first_other(np.arange(low, high, dtype=float))) is not None:
                    return start + (low + index) * gap
                low = high
            return math.inf
        turns = _AHEAD
        for trend in self._trends:  # a sawtooth is at its highest just before it falls
            if trend.period:
                due = (trend.bumps[-1] - start) % trend.period // gap
                turns = np.union1d(turns, [max(due, 1), due + 1])
        if (index := first_other(turns)) is None:
            return math.inf
        low, high = int(turns[index - 1]) if index else 0, int(turns[index])
        while high - low > 1:
            between = np.unique(np.linspace(low, high, 256).round())
            index = first_other(between) or 1
            low, high = int(between[index - 1]), int(between[index])
        return start + high * gap


class Conditions:
    def __init__(self, as_number: Callable[[object], Number | None]) -> None:
        self.now = 0  # the step at which the loop's current turn began
        self.tests: dict[Hashable, Test] = {}
        self.is_watching = False
        self.has_news = False  # whether a test ran for the first time in this step
        self._as_number = as_number
        self._visited: set[int] = set()
        self._runs: Counter[Hashable] = Counter()
        self._partial: dict[Formula, list[object]] = {}
        self._phases: set[Test] = set()

    def begin_step(self, now: int, everything: list[Probes], *, was_run: bool = True) -> None:
        if now == self.now:  # a loop around the one that made the step
            return
        if was_run:
            self._visited.add(self.now)
        self.now, self.has_news, self.is_watching = now, False, True
        self._runs.clear()
        for probes in everything:
            probes.watched[:] = b"\1" * len(probes.watched)

    def read(self, formula: Formula, index: int, value: object) -> Number | list[Number] | None:
        """An operand as a number, or as the members of a container."""
        if formula.is_membership and index + 1 == len(formula.operands):
            return _members(value)
        if formula.is_bare and type(value) in (list, deque):
            return len(value)  # type: ignore[arg-type]
        return self._as_number(value)

    def operand(self, probes: Probes, test: int, index: int, value: object) -> None:
        formula = probes.formulas[test]
        is_last, number = index + 1 == len(formula.operands), self.read(formula, index, value)
        values = self._partial.setdefault(formula, [])
        values[index:] = [number]
        if number is None:
            probes.watched[test] = 0
        elif is_last and len(values) == index + 1 and all(each is not None for each in values):
            self._runs[formula] += 1
            probes.watched[test] = self._runs[formula] < _RUNS_PER_STEP
            self.note(formula, values, _callers())

    def note(self, formula: Formula, values: list[Any], context: Hashable) -> None:
        self._runs[formula, context] += 1
        key = formula, context, self._runs[formula, context]
        if (test := self.tests.get(key)) is None:
            if len(self.tests) == _MAX_TESTS:
                return
            test = self.tests[key] = Test(formula)
            self.has_news = True
        if formula.is_membership:
            test.members, values = np.array(values[-1], float), [*values[:-1], 0]
        if not test.steps or test.steps[-1] < self.now:
            test.add(self.now, values)

    def unforeseen(self) -> set[Location]:
        """The tests whose numbers follow no rule, or are floats, which a score may come to move."""
        return {
            Location(test.formula.file, test.formula.operands[0].lineno)
            for test in self.tests.values()
            if (test.moves and not test.is_steady)
            or any(isinstance(n, float) for each in test.operands for n in each.values[-1:])
        }

    def moving(self) -> list[Test]:
        found = [test for test in self.tests.values() if test.moves]
        for test in found:
            test.update()
        return found

    def forget_rare_tests(self, epoch_starts: set[int]) -> None:
        """Epochs change their length. What ran as this one began is kept as a first sighting."""
        for key, test in list(self.tests.items()):
            if test.steps[-1] != self.now:
                del self.tests[key]
                if test.steps[-1] in epoch_starts:
                    fresh = self.tests[key] = Test(test.formula)
                    fresh.members = test.members
                    fresh.add(test.steps[-1], [series.values[-1] for series in test.operands])

    def visit_again(self, times: int = 1) -> None:
        """The job has changed, so what it does now and then may go otherwise."""
        for test in self.moving():
            if test.period:
                test.allowed = max(test.allowed, len(test.changes) + 2 * times)

    def next_visit(self, *, only_exits: bool = False, cycle: int = 1) -> float:
        """What happens in each `cycle` of steps anyway, as at an epoch's end, needs no visit."""
        tests = self.moving()
        for test in tests:
            if test.changes and test.is_steady and test not in self._phases:
                self._phases.add(test)
                if not test.formula.moduli([1.0] * len(test.operands)):
                    self.visit_again()
        misses = Counter[Formula]()  # drawn values may follow a rule for a while, by chance
        for test in tests:
            misses[test.formula] += test.misses
        wanted = (test for test in tests if len(test.changes) < test.allowed)
        wanted = (test for test in wanted if test.changes or misses[test.formula] < _MAX_MISSES)
        wanted = (test for test in wanted if cycle == 1 or not test.repeats_every(cycle))
        wanted = (test for test in wanted if test.formula.ends_loop or not only_exits)
        return min((test.next_change(self.now, self._visited) for test in wanted), default=math.inf)

    def last_visit(self, end: int) -> float:
        """What happens now and then is visited the last time too, when its table may be full."""
        tests = (test for test in self.moving() if test.is_steady and test.period)
        steps = (test.last_time(end) for test in tests if not test.was_surprising)
        return min((step for step in steps if step >= self.now), default=math.inf)

    def passed_over(self, end: int) -> list[Test]:
        """The tests that would change sides on the way to a step."""
        return [each for each in self.moving() if each.next_change(self.now, self._visited) < end]


def _members(value: Any) -> list[Number] | None:
    if type(value) is np.ndarray and value.ndim == 1:
        value = value[:_MAX_MEMBERS].tolist()
    if not isinstance(value, list | tuple | set | frozenset | dict | range):
        return None
    members = list(value[:_MAX_MEMBERS] if isinstance(value, range | list | tuple) else ())
    members = members or (list(value) if len(value) <= _MAX_MEMBERS else [])
    members = [each.item() if isinstance(each, np.number) else each for each in members]
    return sorted(members) if all(type(each) in (int, float) for each in members) else None


def _callers() -> tuple[object, ...]:
    frame, found = sys._getframe(4).f_back, list[object]()
    while frame is not None and len(found) < _CALLERS:
        if not is_user_file(frame.f_code.co_filename) and not probes_in(frame.f_code):
            break
        found.append((id(frame.f_code), frame.f_lineno))
        frame = frame.f_back
    return tuple(found)
