"""Counters that wrap around, as in `at = (at + rows) % size`. They are known by their values."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable

from shapespec.run.skipping.conditions import Test
from shapespec.run.skipping.series import Series


class Remainders:
    """What the job's `%` have given at each step, of those that have wrapped."""

    def __init__(self, tests: Iterable[Test]) -> None:
        self._found: list[tuple[list[int], list[float], int]] = []
        for test in (each for each in tests if each.formula.is_remainder):
            numbers, moduli = test.formula.parts(test.seen())
            if moduli.min() == moduli.max() > 0 and (numbers // moduli).any():
                self._found.append((test.steps, (numbers % moduli).tolist(), int(moduli[0])))

    def modulus_of(self, series: Series) -> int | None:
        """If the variable has held one of them at every step at which both were seen."""
        for steps, results, modulus in self._found:
            pairs = {
                (value, results[place - 1])
                for step, value in series.after_turns()
                if (place := bisect_left(steps, step))
            }
            if len(pairs) > 1 and all(value == result for value, result in pairs):
                return modulus
        return None


def wrapped_growth(series: Series, modulus: int, gap: int, steps: int) -> int | None:
    """What some steps would add to such a counter, if its last changes tell."""
    changes = {int(change) % modulus for _, change in series.changes(gap)[-2:]}
    if len(changes) != 1 or not isinstance(now := series.values[-1], int):
        return None
    return (now + steps // gap * changes.pop()) % modulus - now
