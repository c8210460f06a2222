"""Choosing sizes for the names in specs, within their conditions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from shapespec.contracts.patterns import Pattern
from shapespec.core.dims import Dim
from shapespec.core.dims.expressions import Expression, Sizes

# Distinct primes expose swapped axes and dropped remainders. The second set is even and falls,
# for what only shows when one size exceeds another.
PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71, 73)
EVENS = (24, 18, 14, 10, 8, 6, 4, 2, 26, 28, 30, 34, 38, 40, 44, 46, 50, 52, 56, 58)
_MAX_STEPS = 20_000
_NEAR = 130  # how far from a bound we look for a size that meets the other conditions


class SizeSpace:
    """The sizes that some patterns allow. `fixed` holds those that are already decided."""

    def __init__(self, patterns: Sequence[Pattern], fixed: Sizes, more: Iterable[str] = ()) -> None:
        self.fixed = dict(fixed)
        self._conditions = [condition for p in patterns for condition in p.conditions]
        self._axes = [axis.size for p in patterns for axis in p.axes if axis.size]
        self._ranges = [(p.low, p.high) for p in patterns if p.low and p.high]
        self._literals = {size.evaluate({}) for size in self._axes if not size.names}
        names = [*(name for p in patterns for name in p.names), *more]
        self.names = [n for n in dict.fromkeys(names) if n not in fixed and n[0] != "*"]
        self._moduli = [m for part in (*self._conditions, *self._axes) for m in part.moduli()]
        divisors = {name for modulus in self._moduli for name in modulus.names}
        self._order = sorted(self.names, key=lambda name: name not in divisors)

    def choose(self, pinned: Sizes | None = None, usual: Sequence[int] = PRIMES) -> Sizes | None:
        """Sizes for all names, distinct where they can be. None if we find none that fit."""
        sizes = self.fixed | (pinned or {})
        order = [name for name in self._order if name not in sizes]
        usual = [size for size in usual if size not in self._literals]
        # A name keeps its size whichever other name is pinned.
        wishes = dict(zip(self._order, itertools.cycle(usual or PRIMES)))
        found = (
            self._extend(sizes, order, wishes, itertools.count()) if self._allow(sizes) else None
        )
        return None if found is None else {name: found[name] for name in (*self.names, *found)}

    def edges(self) -> Iterator[Sizes]:
        """The edge cases to try: each name at 1 or its least size, and at each of its bounds."""
        generic = self.choose() or {}
        for name in self.names:
            bounds = self._bounds(name, generic)
            starts = [(1, 1), *((b, step) for b in bounds for step in (1, -1))]
            nearest = (self._nearest(name, start, step, 0 in bounds) for start, step in starts)
            for size in dict.fromkeys(nearest):
                if size is not None:
                    yield {name: size}
        ones = dict.fromkeys(self.names, 1)
        if len(ones) > 1 and self.choose(ones):
            yield ones

    def symbolic(self) -> Sizes:
        """A dim for each name, within the least and the greatest size that it may have."""
        generic, edges = self.choose() or {}, [pins for pins in self.edges() if len(pins) == 1]
        found = {}
        for index, name in enumerate(self.names):
            sizes = [generic[name], *(pins[name] for pins in edges if name in pins)]
            alone = [c for c in self._conditions if set(c.names) - self.fixed.keys() == {name}]
            steps = [_value(m, self.fixed) or 1 for c in alone for m in c.moduli()]
            step = math.lcm(*steps) if all(size % math.lcm(*steps) == 0 for size in sizes) else 1
            beyond = self.fixed | {name: max(sizes) + step * _NEAR * 1000}
            bounded = not all(condition.evaluate(beyond) for condition in alone)
            found[name] = Dim(
                name if name.isidentifier() else f"dim{index}",
                min=min(sizes),
                max=max(sizes) if bounded else None,
                multiple_of=step,
            )
        return found

    def _bounds(self, name: str, sizes: Sizes) -> list[int]:
        found = []
        for condition in self._conditions:
            sides = condition.operands()
            if any(name in side.names and not side.moduli() for side in sides):
                found += [_value(side, sizes) for side in sides if name not in side.names]
        return [bound for bound in found if bound is not None and bound >= 0]

    def _nearest(self, name: str, start: int, step: int, zero: bool) -> int | None:
        for size in range(start, start + step * _NEAR, step):
            if size < (0 if zero else 1):
                if step < 0:
                    return None
            elif self.choose({name: size}):
                return size
        return None

    def _extend(
        self, sizes: Sizes, order: list[str], wishes: Sizes, steps: Iterator[int]
    ) -> Sizes | None:
        if not order:
            return sizes
        name = order[0]
        for size in self._candidates(name, wishes[name], sizes):
            if next(steps) > _MAX_STEPS:
                return None
            trial = {**sizes, name: size}
            if self._allow(trial) and (found := self._extend(trial, order[1:], wishes, steps)):
                return found
        return None

    def _candidates(self, name: str, wish: int, sizes: Sizes) -> Iterator[int]:
        yield wish
        moduli = [m for m in (_value(m, sizes) for m in self._moduli) if m and m > 0]
        unit = math.lcm(*moduli)
        bounds = self._bounds(name, sizes)
        derived = [unit * wish, *(m * wish for m in moduli), unit * 2, unit]
        for bound in bounds:
            derived += [bound + wish, (bound // unit + 2) * unit, bound // 2, bound]
            derived += [bound // unit * unit, *(bound // m for m in sizes.values() if _positive(m))]
        found = dict.fromkeys([*derived, *range(2, _NEAR), 1])
        taken = {wish, 1, *(size for size in sizes.values() if isinstance(size, int))}
        yield from sorted((size for size in found if size > 0), key=lambda size: size in taken)

    def _allow(self, sizes: Sizes) -> bool:
        """Whether all that can be judged so far holds. An axis is empty only if a name is 0."""

        def known(*parts: Expression) -> bool:
            return all(name in sizes for part in parts for name in part.names)

        try:
            for size in filter(known, self._axes):
                if size.names and size.evaluate(sizes) < min(
                    1, *map(sizes.__getitem__, size.names)
                ):
                    return False
            ordered = (
                a.evaluate(sizes) <= b.evaluate(sizes) for a, b in self._ranges if known(a, b)
            )
            return all(c.evaluate(sizes) for c in filter(known, self._conditions)) and all(ordered)
        except ArithmeticError:
            return False


def _value(expression: Expression, sizes: Sizes) -> int | None:
    try:
        return int(expression.evaluate(sizes))
    except (KeyError, ArithmeticError):
        return None


def _positive(size: object) -> bool:
    return isinstance(size, int) and size > 0
