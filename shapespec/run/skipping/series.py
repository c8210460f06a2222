"""A number as it changes from step to step, and where it is heading."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Steps = TypeVar("Steps", int, NDArray[np.float64])

_KEPT = 400
_RECENT = 5  # changes, of which the commonest is the usual one
_TOLERANCE = 1e-3  # between changes of a float that count as equal
_MISFIT = 1e-4  # of a decay's changes, as a share of how far they have shrunk


@dataclass(frozen=True)
class Trend:
    """It grows by `change` every `gap` steps, and by `extra` more every `period` steps.

    Or it decays: its distance from `limit` is multiplied by `factor` every `gap` steps.
    """

    gap: int = 1
    change: float = 0
    bumps: tuple[int, ...] = ()  # the steps from which it changed by something else
    extra: float = 0
    period: int = 0  # 0 if the bumps follow no rule
    is_steady: bool = True  # if not, `change` is an average, or 0 where that would say nothing
    factor: float = 1
    limit: float = 0

    def after(self, value: float, start: int, end: Steps) -> Any:
        """What a value at one step becomes by a later one."""
        if self.factor == 1:
            return value + self.growth(start, end)
        with np.errstate(all="ignore"):
            left = np.power(self.factor, (end - start) // self.gap)
            return self.limit + (value - self.limit) * left

    def growth(self, start: int, end: Steps, *, with_bumps: bool = True) -> Steps:
        total = (end - start) // self.gap * self.change
        if with_bumps and self.period:
            last = self.bumps[-1]
            count = (end - 1 - last) // self.period - (start - 1 - last) // self.period
            total = total + count * self.extra
        return total  # type: ignore[return-value]


class Series:
    def __init__(self) -> None:
        self.steps: list[int] = []
        self.values: list[float] = []
        self.moves = False
        self._breaks: set[int] = set()

    def add(self, step: int, value: float, *, follows: bool = True) -> None:
        """`follows` is false if more than the loop's own turns came since the last value."""
        if self.values and value != self.values[-1]:
            self.moves = True
        if not follows:
            self._breaks.add(step)
        self.steps.append(step)
        self.values.append(value)
        if len(self.steps) > _KEPT:
            del self.steps[0], self.values[0]

    def after_turns(self) -> list[tuple[int, float]]:
        """The steps and values that came straight after a turn of the loop."""
        pairs = zip(self.steps, self.values, strict=True)
        return [(step, value) for step, value in pairs if step not in self._breaks]

    def changes(self, gap: int) -> list[tuple[int, float]]:
        """From which step, and by how much."""
        return [
            (start, after - before)
            for (start, before), (end, after) in pairwise(zip(self.steps, self.values, strict=True))
            if end - start == gap and end not in self._breaks
        ]

    def grows_by_leaps(self, gap: int) -> bool:
        """As a size that doubles now and then: it rests between rises, each above the last."""
        sizes = [size for _, size in self.changes(gap)]
        leaps = [size for size in sizes if size]
        is_rare = 3 <= len(leaps) < len(sizes) / 2
        return is_rare and all(0 < a < b for a, b in pairwise(leaps[-3:]))

    def trend(self, gap: int) -> Trend:
        if not self.moves:
            return Trend(gap)
        changes = self.changes(gap)
        if not changes or not all(math.isfinite(change) for _, change in changes[-_RECENT:]):
            return Trend(gap, is_steady=False)
        if decay := self._decay(gap, changes[-_RECENT:]):
            return decay
        recent = [change for _, change in changes[-_RECENT:]]
        votes = Counter({one: sum(_same(one, other) for other in recent) for one in recent})
        usual = max(reversed(recent), key=votes.__getitem__)
        if len(recent) > 1 and votes[usual] <= len(recent) // 2:
            if not self.grows_by_leaps(gap):
                return _unsteady(gap, changes)
            usual = 0  # jumps land at its leaps, and leave out the rests between them
        if _is_only_at_visits(usual, changes[-_RECENT:], gap):
            usual = max(recent, key=lambda one: sum(_same(one, other) for _, other in changes))
        changes = _since_last_phase(changes, usual, gap)
        bumps = [(start, change - usual) for start, change in changes if not _same(change, usual)]
        if len(bumps) > 2 and not _same(bumps[0][1], bumps[1][1]):
            bumps = bumps[1:]  # as `last = step` when `last` began at -1
        starts = tuple(start for start, _ in bumps)
        period = math.gcd(*(b - a for a, b in pairwise(starts)))
        if period and all(_same(extra, bumps[-1][1]) for _, extra in bumps):
            due = [s for s, _ in changes if s >= starts[0] and (s - starts[0]) % period == 0]
            if len(due) == len(starts):
                return Trend(gap, usual, starts, bumps[-1][1], period)
        return Trend(gap, usual, starts)

    def _decay(self, gap: int, changes: list[tuple[int, float]]) -> Trend | None:
        """As of `rate *= 0.9999`, whose changes look alike over a few steps and are not."""
        (first, earliest), (last, change) = changes[0], changes[-1]
        if len(changes) < 2 or any(type(c) is int or c * change <= 0 for _, c in changes):
            return None
        shrunk = math.log(change / earliest)
        pace = shrunk / (last - first)
        misfits = (abs(math.log(c / earliest) - pace * (step - first)) for step, c in changes)
        if abs(shrunk) < 1e-9 or max(misfits) > _MISFIT * abs(shrunk):
            return None
        value = self.values[self.steps.index(last)]
        limit = value - change / math.expm1(pace * gap)
        if abs(limit) < _TOLERANCE * abs(value):  # rounding must not take it past 0
            return Trend(gap, factor=1 + change / value)
        is_proven = len(changes) > 2  # any two changes fit some limit
        return Trend(gap, factor=math.exp(pace * gap), limit=limit) if is_proven else None


def _same(one: float, other: float) -> bool:
    if isinstance(one, int) and isinstance(other, int):
        return one == other
    return math.isclose(one, other, rel_tol=_TOLERANCE)


def _is_only_at_visits(change: float, recent: list[tuple[int, float]], gap: int) -> bool:
    """Jumps land at bumps, which may then outnumber the rest, but never come twice in a row."""
    has_jumps = recent[-1][0] - recent[0][0] > gap * (len(recent) - 1)
    is_it = [_same(change, each) for _, each in recent]
    return has_jumps and not any(map(all, pairwise(is_it)))


def _unsteady(gap: int, changes: list[tuple[int, float]]) -> Trend:
    """A flag that flips in each step has a rule, and a count of uneven batches an average."""
    sizes = [change for _, change in changes]
    if not all(isinstance(size, int) for size in sizes):
        return Trend(gap, is_steady=False)
    low, highs = min(sizes), tuple(start for start, size in changes if size != min(sizes))
    beats = {(start // gap % 2, size) for start, size in changes}
    if len(changes) >= 6 and len(beats) == len(set(sizes)) == len(dict(beats)) == 2:
        return Trend(gap, low, highs, max(sizes) - low, 2 * gap)
    if len(sizes) > _RECENT and sizes in (sorted(sizes), sorted(sizes, reverse=True)):
        return Trend(gap, is_steady=False)  # it speeds up or slows down, so has no average
    average = sum(sizes) // len(sizes) if low > 0 or max(sizes) < 0 else 0
    return Trend(gap, average, is_steady=False)


def _since_last_phase(
    changes: list[tuple[int, float]], usual: float, gap: int
) -> list[tuple[int, float]]:
    """Three other changes in a row were another phase, such as a warm-up."""
    for end in range(len(changes), 2, -1):
        run = changes[end - 3 : end]
        if run[2][0] - run[0][0] == 2 * gap and not any(_same(c, usual) for _, c in run):
            return changes[end:]
    return changes
