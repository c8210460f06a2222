"""What is declared about each name, and the bounds of an expression that follow from it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from shapespec.core.dims import terms
from shapespec.core.dims.terms import Atom, Poly
from shapespec.core.errors import SpecValueError

Bound = Any  # an int, or an infinite float
_STEPS = 100  # of one search; giving up only makes a bound looser
_MAX_SHIFTED_DEGREE = 8


class Limits(NamedTuple):
    """None is undeclared. `cap` is a symbolic maximum, and marks a size that depends on data."""

    min: int | None = None
    max: int | None = None
    multiple_of: int = 1
    cap: Poly | None = None
    divisions: tuple[tuple[Poly, Poly], ...] = ()  # exact ones, such as `T/cp`, with this name

    def span(self) -> tuple[Bound, Bound]:
        step = self.multiple_of
        low = -(-(1 if self.min is None else self.min) // step) * step
        return low, math.inf if self.max is None else self.max // step * step

    def describe(self, name: str) -> str:
        step = None if self.multiple_of == 1 else self.multiple_of
        declared = {"min": self.min, "max": self.max, "multiple_of": step}
        options = "".join(f", {key}={n}" for key, n in declared.items() if n is not None)
        return f'Dim("{name}"{options})'


Facts = Mapping[str, Limits]
UNDECLARED = Limits()


def merge(first: Facts, second: Facts) -> Facts:
    """One name is one size, so all that is declared about it holds at once."""
    if not first or not second or first == second:
        return first or second
    merged = dict(first)
    for name, new in second.items():
        old = merged.get(name, new)
        both = merged[name] = Limits(
            max((n for n in (old.min, new.min) if n is not None), default=None),
            min((n for n in (old.max, new.max) if n is not None), default=None),
            math.lcm(old.multiple_of, new.multiple_of),
            new.cap if old.cap is None else old.cap,
            tuple(dict.fromkeys(old.divisions + new.divisions)),
        )
        low, high = both.span()
        if low > high:
            raise SpecValueError(f"no size is both {old.describe(name)} and {new.describe(name)}")
    return merged


def divisions_in(facts: Facts) -> list[tuple[Poly, Poly]]:
    return list(dict.fromkeys(pair for limits in facts.values() for pair in limits.divisions))


def bounds(p: Poly, facts: Facts) -> tuple[Bound, Bound]:
    return lower(p, facts), -lower(terms.scale(p, -1), facts)


def lower(p: Poly, facts: Facts) -> Bound:
    """A number that `p` is never below."""
    return _Search(facts).lower(p)


def _times(a: Bound, b: Bound) -> Bound:
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    return 0 if not a or not b else math.inf if (a > 0) == (b > 0) else -math.inf


def _divided(a: Bound, b: Bound) -> Bound:
    if isinstance(a, float):
        return a
    return -(a < 0) if isinstance(b, float) else a // b


def _sum_of_products(p: Poly, spans: Mapping[Atom, tuple[Bound, Bound]]) -> Bound:
    total = 0
    for monomial, coefficient in p:
        low = high = coefficient
        for atom in monomial:
            corners = [_times(x, y) for x in (low, high) for y in spans[atom]]
            low, high = min(corners), max(corners)
        if isinstance(low, float):
            return -math.inf
        total += low
    return total


class _Search:
    def __init__(self, facts: Facts) -> None:
        self.facts, self.steps = facts, _STEPS
        self.spans: dict[Atom, tuple[Bound, Bound]] = {}

    def upper(self, p: Poly) -> Bound:
        return -self.lower(terms.scale(p, -1))

    def lower(self, p: Poly) -> Bound:
        value = terms.as_constant(p)
        if value is not None:
            return value
        self.steps -= 1
        best = self.by_intervals(p)
        for atom in terms.atoms_of(p) if self.steps > 0 else ():
            capped = self.facts.get(atom, UNDECLARED).cap
            parts = terms.split_linear(p, atom) if atom.args or capped else None
            if parts is not None and terms.as_constant(parts[1]) is None:
                best = max(best, self.by_replacing(atom, *parts))
                if self.steps <= 0:
                    break
        return best

    def by_intervals(self, p: Poly) -> Bound:
        spans = {atom: self.span(atom) for atom in terms.atoms_of(p)}
        best = _sum_of_products(p, spans)
        small = 1 < len(p[0][0]) <= _MAX_SHIFTED_DEGREE and 1 < len(p) <= 32 if p else False
        if small and all(isinstance(low, int) for low, _ in spans.values()):
            # Counting each atom from its minimum lets terms cancel, as in B*T - B.
            shifted: Poly = ()
            for monomial, coefficient in p:
                product = terms.constant(coefficient)
                for atom in monomial:
                    counted = terms.offset(terms.single(atom), spans[atom][0])
                    product = terms.multiply(product, counted)
                shifted += product
            widths = {a: (0, hi if hi == math.inf else hi - lo) for a, (lo, hi) in spans.items()}
            best = max(best, _sum_of_products(terms.collect(shifted), widths))
        return best

    def span(self, atom: Atom) -> tuple[Bound, Bound]:
        if atom not in self.spans:
            self.spans[atom] = self.find_span(atom)
        return self.spans[atom]

    def find_span(self, atom: Atom) -> tuple[Bound, Bound]:
        if atom.op == "name":
            return self.facts.get(atom, UNDECLARED).span()
        lows, highs = [*map(self.lower, atom.args)], [*map(self.upper, atom.args)]
        if atom.op == "**":  # its exponent is never negative
            if lows[0] < 1:
                return 0 if lows[0] == 0 else -math.inf, math.inf
            small = highs[0] < 2**64 and 0 <= highs[1] <= 64
            return lows[0] ** min(max(lows[1], 0), 64), highs[0] ** highs[1] if small else math.inf
        if atom.op != "//":
            pick = min if atom.op == "min" else max
            return pick(lows), pick(highs)
        if lows[1] < 0:
            return -math.inf, math.inf
        divisors = max(lows[1], 1), max(highs[1], 1)
        corners = [_divided(top, bottom) for top in (lows[0], highs[0]) for bottom in divisors]
        return min(corners), max(corners)

    def by_replacing(self, atom: Atom, factor: Poly, rest: Poly) -> Bound:
        """Bound `factor*atom + rest` through what the atom is made of."""
        rising = self.by_intervals(factor) >= 0
        falling = self.by_intervals(terms.scale(factor, -1)) >= 0

        def at(value: Poly, weight: Poly = factor, others: Poly = rest) -> Bound:
            return self.lower(terms.add(terms.multiply(weight, value), others))

        if atom.op == "name":
            return at(self.facts[atom].cap or ()) if falling else -math.inf
        if atom.op == "**":
            return -math.inf
        if atom.op != "//":
            either = falling if atom.op == "min" else rising
            return (max if either else min)(map(at, atom.args))
        top, bottom = atom.args
        if self.lower(bottom) < 1:
            return -math.inf
        # bottom*atom lies between these two.
        least = terms.offset(terms.subtract(top, bottom), 1)
        ends = [least] if rising else [top] if falling else [least, top]
        divisor = terms.as_constant(bottom)
        if divisor is not None:
            scaled = min(at(end, factor, terms.scale(rest, divisor)) for end in ends)
            return -_divided(-scaled, divisor)
        times, left = terms.long_divide(factor, bottom)
        if not left:
            return min(at(end, times) for end in ends)
        return at(top) if falling and self.lower(top) >= 0 else -math.inf
