"""Finding the expression behind an output size from its values at chosen input sizes.

A fit is kept only if it also holds at points that did not determine it. It is evidence and no
proof, so the caller must say which sizes were tried.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction

from shapespec.core.dims import Dim, max_dim, min_dim, substitute

Point = dict[str, int]
Size = int | Dim

_SMALL = (7, 11, 13, 5, 9, 17, 6, 10, 19, 8, 12, 15, 14, 16)  # fit a toy model's context
FAR = 8209  # beyond the usual limits of truncation
_MAX_VARIABLES = 5
_SPARE_POINTS = 2


class Axis:
    """The sizes that one named dim may have."""

    def __init__(self, dim: Dim, position: int) -> None:
        self.dim, self.name, self.step = dim, str(dim), dim.multiple_of
        low, high = dim.bounds
        self.low = -(-low // self.step) * self.step
        self.high = None if high is None else high // self.step * self.step
        count = math.inf if self.high is None else (self.high - self.low) // self.step + 1
        offsets = (_SMALL[(position + i) % len(_SMALL)] - 1 for i in range(len(_SMALL)))
        self.sizes = list(dict.fromkeys(self.low + self.step * int(n % count) for n in offsets))
        self.far = self.low + FAR * self.step if self.high is None else self.high


def small_points(axes: Sequence[Axis]) -> Iterator[Point]:
    """The base point, each axis varied alone, and then seeded random points without end."""
    base = {axis.name: axis.sizes[0] for axis in axes}
    yield base
    for axis in axes:
        yield {**base, axis.name: axis.sizes[len(axis.sizes) // 2]}
    draws = random.Random(0)
    while True:
        yield {axis.name: draws.choice(axis.sizes) for axis in axes}


def fit_size(
    axes: Sequence[Axis],
    seen: Callable[[], list[tuple[Point, int]]],
    measure: Callable[[Point], int | None],
    candidates: Sequence[Size],
) -> Size | None:
    """`seen()` lists the measurements so far; `measure` adds one, or gives None if it can't."""
    base, value = seen()[0]

    def holds(size: Size) -> bool:
        return all(substitute(size, point) == found for point, found in seen())

    for candidate in (0, *candidates):
        shifted: Size = candidate + (value - _value(candidate, base))
        if holds(shifted):
            return shifted
    involved = [axis for axis in axes if _changes_along(axis, seen())]
    if len(involved) > _MAX_VARIABLES:
        return None
    plain: list[Size] = [axis.dim for axis in involved]
    for shaped, degree in ((False, 1), (True, 1), (False, 2), (True, 2)):
        features = [_feature(axis, base, measure) for axis in involved] if shaped else plain
        powers = itertools.product(range(degree + 1), repeat=len(features))
        terms = [
            math.prod((f for f, n in zip(features, power, strict=True) for _ in range(n)), start=1)
            for power in powers
            if max(power, default=0) < 2 or sum(map(bool, power)) <= 3
        ]
        needed = len(axes) + 1 + len(terms) + _SPARE_POINTS
        for point in itertools.islice(small_points(axes), needed):
            measure(point)
        if (size := _combination(terms, seen())) is not None and holds(size):
            return size
    return None


def _changes_along(axis: Axis, seen: list[tuple[Point, int]]) -> bool:
    lines: dict[frozenset[tuple[str, int]], int] = {}
    return any(
        lines.setdefault(frozenset({**point, axis.name: 0}.items()), found) != found
        for point, found in seen
    )


def _feature(axis: Axis, base: Point, measure: Callable[[Point], int | None]) -> Size:
    """The dim as the size sees it: as it is, cut off, padded up, or divided as by a stride."""

    def at(size: int) -> int | None:
        return measure({**base, axis.name: size})

    def next_change(start: int, direction: int, limit: int) -> int | None:
        """The nearest size at which the value differs, by galloping and then bisecting."""
        same, other, room = 0, 1, abs(limit - start) // axis.step
        while other <= room and at(start + direction * other * axis.step) == at(start):
            same, other = other, min(2 * other, room) if other < room else room + 1
        if other > room:
            return None
        while other - same > 1:
            middle = (same + other) // 2
            unchanged = at(start + direction * middle * axis.step) == at(start)
            same, other = (middle, other) if unchanged else (same, middle)
        changed = start + direction * other * axis.step
        return changed if at(changed) is not None else None

    start = axis.sizes[0]
    first = next_change(start, 1, axis.far)
    second = first and next_change(first, 1, axis.far)
    if first and second and second - first > axis.step:
        strided: Size = (axis.dim + -first % (second - first)) // (second - first)
        return strided
    feature: Size = axis.dim
    if first and first - start > axis.step:
        feature = max_dim(feature, first - axis.step)
    last = None if at(axis.far) is None else next_change(axis.far, -1, axis.low)
    if last is not None and axis.far - last > axis.step:
        feature = min_dim(feature, last + axis.step)
    return feature


def _combination(terms: Sequence[Size], seen: list[tuple[Point, int]]) -> Size | None:
    """The sum of multiples of the terms that gives the values, by exact elimination."""
    rows = [
        [Fraction(_value(term, point)) for term in terms] + [Fraction(found)]
        for point, found in seen
    ]
    pivots: list[tuple[int, list[Fraction]]] = []
    for column in range(len(terms)):
        pivot = next((row for row in rows if row[column]), None)
        if pivot is None:
            continue
        rows = [row for row in rows if row is not pivot]
        for row in (*rows, *(earlier for _, earlier in pivots)):
            factor = row[column] / pivot[column]
            row[:] = [a - factor * b for a, b in zip(row, pivot, strict=True)]
        pivots.append((column, pivot))
    if not rows or any(row[-1] for row in rows):
        return None
    weights = {column: row[-1] / row[column] for column, row in pivots}
    scale = math.lcm(*(weight.denominator for weight in weights.values()))
    total: Size = 0
    for column, weight in weights.items():
        total = total + terms[column] * int(weight * scale)
    return total // scale


def _value(size: Size, point: Mapping[str, int]) -> int:
    value = substitute(size, point)
    assert isinstance(value, int)
    return value
