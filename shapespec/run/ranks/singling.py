"""Which ranks would take a branch that none of those that ran has taken.

The ranks that ran show what each test read. A number that differs between them is matched with a
coordinate of the rank, such as its node or its place in a group, which gives the test's outcome on
every other rank.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from math import isqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapespec.report.locations import Location
from shapespec.run.job.first_runs import FirstRun, TestPlace
from shapespec.run.ranks.outcomes import RankOutcome

_MAX_TESTS = 256  # that depend on the rank


class Coordinate(NamedTuple):
    """`rank // stride % size`: the rank's place in its node, its node, its pipeline stage."""

    stride: int
    size: int

    def of(self, ranks: Any) -> Any:
        return ranks // self.stride % self.size


class _Test(NamedTuple):
    line: Location
    witnesses: list[int]  # the ranks that have run it
    outcomes: NDArray[np.bool_]  # on each rank of the world


def singled_out(
    outcomes: Sequence[RankOutcome], world_size: int, known: Iterable[Coordinate]
) -> Iterator[tuple[int, Location]]:
    """A rank for each test with an outcome that no rank that ran would have."""
    tests, chosen = _tests(outcomes, world_size, list(known)), [each.rank for each in outcomes]
    for test in tests:
        if test.outcomes[chosen].min() == test.outcomes[chosen].max():
            others = np.flatnonzero(test.outcomes != test.outcomes[chosen[0]])
            # It may take other tests to get there, so it should be like a rank that did.
            witness = test.witnesses[0]
            likeness = sum(each.outcomes[others] == each.outcomes[witness] for each in tests)
            chosen.append(int(others[np.argmax(likeness)]))
            yield chosen[-1], test.line


def _tests(
    outcomes: Sequence[RankOutcome], world_size: int, known: list[Coordinate]
) -> list[_Test]:
    by_place: dict[TestPlace, dict[int, FirstRun]] = defaultdict(dict)
    for outcome in outcomes:
        for place, first_run in outcome.first_runs.items():
            by_place[place][outcome.rank] = first_run
    varying = {
        place: seen
        for place, seen in by_place.items()
        if len({repr(each.operands) for each in seen.values()}) > 1
    }
    coordinates = list(dict.fromkeys(chain(known, _coordinates(world_size, varying.values()))))
    tests = []
    for (line, *_), seen in list(varying.items())[:_MAX_TESTS]:
        found = _outcomes(seen, world_size, coordinates)
        if found is not None and found.min() != found.max():
            tests.append(_Test(line, list(seen), found))
    return tests


def _coordinates(world_size: int, seen: Iterable[Mapping[int, FirstRun]]) -> Iterator[Coordinate]:
    """By the numbers that the job divides by, and then by those that divide the world."""
    firsts = (next(iter(each.values())) for each in seen)
    moduli = {n for each in firsts for n in each.formula.moduli(each.operands)}
    low = [n for n in range(1, isqrt(world_size) + 1) if world_size % n == 0]
    divisors = sorted({*low, *(world_size // n for n in low)})
    for n in (*sorted(int(n) for n in moduli if 1 < n < world_size), *divisors):
        yield from (Coordinate(1, n), Coordinate(n, world_size))
    yield from (Coordinate(a, b) for a in divisors for b in divisors if a * b < world_size)


def _outcomes(
    seen: Mapping[int, FirstRun], world_size: int, coordinates: list[Coordinate]
) -> NDArray[np.bool_] | None:
    formula, ranks = next(iter(seen.values())).formula, np.array(list(seen))
    operands: list[Any] = []
    for values in zip(*(each.operands for each in seen.values()), strict=True):
        if all(value == values[0] for value in values):
            operands.append(np.array(values[0], float))
        elif any(isinstance(value, list) for value in values):
            return None  # each rank has members of its own
        elif (found := _extended(np.array(values, float), ranks, world_size, coordinates)) is None:
            return None
        else:
            operands.append(found)
    return np.broadcast_to(formula.outcomes(operands) % 2 == 1, world_size)


def _extended(
    values: NDArray[np.float64], ranks: NDArray[Any], world_size: int, coordinates: list[Coordinate]
) -> NDArray[np.float64] | None:
    """The values on all ranks, if they are a coordinate or its multiple, plus a number."""
    found = None
    for coordinate in coordinates:
        places = coordinate.of(ranks)
        if span := places.max() - places.min():
            slope = (values[places.argmax()] - values[places.argmin()]) / span
            if slope % 1 == 0 and (values - values[0] == slope * (places - places[0])).all():
                found = (coordinate, slope) if found is None or slope == 1 else found
                if slope == 1:
                    break
    if found is None:
        return None
    coordinate, slope = found
    moved = coordinate.of(np.arange(world_size)) - coordinate.of(ranks[0])
    return np.asarray(values[0] + slope * moved)
