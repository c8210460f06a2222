"""The search of `shapespec fit`: the greatest number at which a job fits its card.

Memory is close to a line or a parabola in the number, so two or three runs predict the answer, and
two more confirm it: one that fits, and the next that does not. A run may also fail for another
reason. Such a number is taken not to divide well until a round one fails too, which is a ceiling.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from shapespec.report.findings import Report

Outcome = Literal["fits", "too large", "fails"]

_STARTS = (8, 48, 1, 128, 960)  # tried until one runs; between them they have the usual divisors
_FIRST_GROWTH, _MAX_GROWTH = 4, 64
_MAX_NUMBER = 1 << 26
_MAX_RUNS = 30


@dataclass(frozen=True)
class Trial:
    number: int
    outcome: Outcome
    needed: int  # bytes, with the reserve
    report: Report


@dataclass(frozen=True)
class Fit:
    trials: list[Trial]  # in the order in which they ran
    largest: Trial | None
    limit: Trial | None  # the next that was tried; None if the number does not bound the memory


def search(run: Callable[[int], Trial], limit: int) -> Fit:
    state = _Search(limit)
    while len(state.trials) < _MAX_RUNS and (number := state.next_number()) is not None:
        state.trials[number] = run(number)
    return Fit(list(state.trials.values()), state.best(), state.bound())


class _Search:
    def __init__(self, limit: int) -> None:
        self.trials: dict[int, Trial] = {}
        self._limit = limit

    def _numbers(self, *outcomes: Outcome) -> list[int]:
        return sorted(n for n, trial in self.trials.items() if trial.outcome in outcomes)

    def best(self) -> Trial | None:
        ceiling = min(self._numbers("too large"), default=math.inf)
        fitting = [n for n in self._numbers("fits") if n < ceiling]
        return self.trials[fitting[-1]] if fitting else None

    def bound(self) -> Trial | None:
        """The least number above the best that is too large, or that fails although it is round."""
        best, unit = self.best(), math.gcd(*self._numbers("fits", "too large"))
        above = [n for n in self._numbers("too large", "fails") if n > (best.number if best else 0)]
        for trial in map(self.trials.__getitem__, above):
            if trial.outcome == "too large" or (best and not trial.number % unit):
                return trial
        return None

    def next_number(self) -> int | None:
        valid = self._numbers("fits", "too large")
        if not valid:
            return next((n for n in _STARTS if n not in self.trials), None)
        best, bound = self.best(), self.bound()
        low, high = best.number if best else 0, bound.number if bound else _MAX_NUMBER
        step = self._step(math.gcd(*valid), high)
        first, last = (low // step + 1) * step, (high - 1) // step * step
        if first > last or (bound is None and self._is_flat()):
            return None
        guess = self._predicted(low, high)
        if bound is not None and bound.outcome == "fails" and guess >= high:
            guess = first if low & (low - 1) == 0 and high <= 2 * low else _roundest(first, last)
        elif bound is None:
            guess = min(guess, low * (_MAX_GROWTH if valid[1:] else _FIRST_GROWTH))
        elif self._has_stalled():
            guess = (low + high) // 2
        number = min(max(int(guess) // step * step, first), last)
        return None if number in self.trials else number

    def _step(self, unit: int, high: int) -> int:
        """The least divisor of all numbers that ran, of which no failing one is a multiple."""
        failing = [n for n in self._numbers("fails") if n < high and n % unit]
        divisors = (d for d in range(1, unit + 1) if not unit % d)
        return next(d for d in divisors if all(n % d for n in failing))

    def _is_flat(self) -> bool:
        needs = [self.trials[n].needed for n in self._numbers("fits")]
        return len(needs) > 3 and needs[-1] <= needs[-3]

    def _has_stalled(self) -> bool:
        """Four guesses in a row on one side, as at a sudden rise."""
        outcomes = [trial.outcome for trial in self.trials.values()]
        return len(outcomes) > 5 and len(set(outcomes[-4:])) == 1

    def _predicted(self, low: int, high: int) -> float:
        """Where the curve through the runs that came nearest to the limit reaches it."""
        trials = [self.trials[n] for n in self._numbers("fits", "too large")]
        trials.sort(key=lambda trial: abs(math.log(max(trial.needed, 1) / self._limit)))
        if len(trials) == 1:
            return high if low else 1
        for points in (trials[:3], trials[:2]):
            origin = points[0].number
            curve = np.polyfit(
                [(each.number - origin) / origin for each in points],
                [each.needed / self._limit - 1 for each in points],
                len(points) - 1,
            )
            roots = sorted(origin * (1 + root.real) for root in np.roots(curve) if not root.imag)
            if inside := [root for root in roots if low <= root < high]:
                return float(inside[0])
        bound = self.trials.get(high)
        return (
            (low + high) / 2 if bound and bound.outcome == "too large" and low else high * bool(low)
        )


def _roundest(first: int, last: int) -> int:
    """The number between them with the most factors of two: a likely limit of a model."""
    shift = (first - 1 ^ last).bit_length() - 1
    return last >> shift << shift
