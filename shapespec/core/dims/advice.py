"""Naming the bound that would settle a question about dims."""

from __future__ import annotations

import math

from shapespec.core.dims import algebra, terms
from shapespec.core.dims.bounds import UNDECLARED, Facts, Limits, lower
from shapespec.core.dims.terms import Poly


def advice(slacks: list[tuple[Poly, Facts]]) -> str:
    """What to declare so that one of the expressions is never negative."""
    unproven = [(p, facts) for p, facts in slacks if lower(p, facts) < 0]
    hints = [hint for find in (_multiples, _bounds) for slack in unproven for hint in find(*slack)]
    if not hints:
        return "add a bound (min=, max=, multiple_of=), or write one dim in terms of the other"
    return f"add a bound such as {' or '.join(list(dict.fromkeys(hints))[:2])}"


def _multiples(p: Poly, facts: Facts) -> list[str]:
    """The declared multiples under which `p` is a constant."""
    found = []
    for atom in terms.atoms_of(p):
        divisor = terms.as_constant(atom.args[1]) if atom.op == "//" else None
        for name in sorted(set(terms.names_of(atom.args[0]))) if divisor else ():
            limits = facts.get(name, UNDECLARED)
            limits = limits._replace(multiple_of=math.lcm(limits.multiple_of, divisor or 1))
            if terms.as_constant(algebra.substitute(p, {}, {**facts, name: limits})) is not None:
                found.append(limits.describe(name))
    return found


def _bounds(p: Poly, facts: Facts) -> list[str]:
    """The loosest single declarations under which `p >= 0` holds."""
    found = []
    for name in sorted(set(terms.names_of(p)))[:4]:
        limits = facts.get(name, UNDECLARED)
        if limits.cap is not None:
            continue
        low, high = limits.span()
        high = max(low, min(high, 2**40))
        for field, loose, tight in (("min", low, high), ("max", high, low)):

            def declared(n: int, limits: Limits = limits, field: str = field) -> Limits:
                return limits._replace(min=n) if field == "min" else limits._replace(max=n)

            if lower(p, {**facts, name: declared(tight)}) < 0:
                continue
            while abs(tight - loose) > 1:
                middle = (tight + loose) // 2
                if lower(p, {**facts, name: declared(middle)}) >= 0:
                    tight = middle
                else:
                    loose = middle
            if field == "min" or tight > 1:  # that a size is always 1 is no useful advice
                found.append(declared(tight).describe(name))
    return found
