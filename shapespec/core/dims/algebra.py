"""Division, powers, min, max and substitution, each brought to the canonical form."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import reduce

from shapespec.core.dims import terms
from shapespec.core.dims.bounds import UNDECLARED, Facts, bounds, lower
from shapespec.core.dims.terms import Atom, Monomial, Poly
from shapespec.core.errors import SpecValueError


class DimZeroDivisionError(SpecValueError, ZeroDivisionError):
    """A dim expression divides by zero."""


def floor_divide(p: Poly, q: Poly, facts: Facts) -> Poly:
    if not q:
        raise DimZeroDivisionError(f"{terms.format_poly(p)} is divided by zero")
    if q[0][1] < 0:
        p, q = terms.scale(p, -1), terms.scale(q, -1)
    divisor = terms.as_constant(q)
    if divisor is not None:
        return _by_constant(p, divisor, facts)
    p, q = _in_units(p, facts), _in_units(q, facts)
    quotient, p = terms.long_divide(p, q)
    if not p:
        return quotient
    p, q = (with_multiples(side, facts) for side in _cancelled(p, q))
    if terms.as_constant(q) is not None:
        return terms.add(quotient, floor_divide(p, q, facts))
    if p[0][1] < 0 and p[0][0] and lower(q, facts) > 0:  # one spelling for a ceiling
        mirrored = terms.offset(terms.scale(p, -1), -1)
        return terms.subtract(terms.offset(quotient, -1), floor_divide(mirrored, q, facts))
    if lower(p, facts) >= 0 and lower(terms.subtract(q, p), facts) > 0:
        return quotient
    return terms.add(quotient, _irreducible(p, q, facts))


def modulo(p: Poly, q: Poly, facts: Facts) -> Poly:
    return terms.subtract(p, terms.multiply(q, floor_divide(p, q, facts)))


def ceiling_divide(p: Poly, q: Poly, facts: Facts) -> Poly:
    return terms.scale(floor_divide(terms.scale(p, -1), q, facts), -1)


def power(p: Poly, q: Poly, facts: Facts) -> Poly:
    exponent = terms.as_constant(q)
    if exponent is None:
        return p if terms.as_constant(p) == 1 else terms.single(terms.call("**", p, q))
    if not 0 <= exponent <= terms.MAX_BITS:
        raise SpecValueError(f"a power in a dim is from 0 to {terms.MAX_BITS}, got {exponent}")
    result = terms.constant(1)
    for _ in range(exponent):
        result = terms.within_limits(terms.multiply(result, p))
    return result


def _cancelled(p: Poly, q: Poly) -> tuple[Poly, Poly]:
    """Both sides without their common factor, which is not zero as it divides the divisor."""
    common = math.gcd(*(c for _, c in p + q))
    shared: list[Atom] = []
    for atom in q[0][0]:
        if all(terms.without(monomial, [*shared, atom]) is not None for monomial, _ in p + q):
            shared.append(atom)
    factor = ((tuple(shared), common),)
    return terms.long_divide(p, factor)[0], terms.long_divide(q, factor)[0]


def _irreducible(p: Poly, q: Poly, facts: Facts) -> Poly:
    result = terms.single(terms.call("//", p, q))
    low, high = bounds(result, facts)
    return terms.constant(low) if low == high else result


def _by_constant(p: Poly, divisor: int, facts: Facts) -> Poly:
    units = _in_units(p, facts)
    exact = tuple((m, c // divisor) for m, c in units if c % divisor == 0)
    p = with_multiples(tuple(term for term in units if term[1] % divisor), facts)
    common = math.gcd(divisor, *(c for monomial, c in p if monomial))
    p, divisor = terms.collect((m, c // common) for m, c in p), divisor // common
    if divisor == 1:
        return terms.add(exact, p)
    for monomial, coefficient in p:
        inner = monomial[0] if len(monomial) == 1 and abs(coefficient) == 1 else Atom()
        first = terms.as_constant(inner.args[1]) if inner.op == "//" else None
        if first is not None:  # (x//a + y)//b is (x + a*y)//(a*b)
            top = inner.args[0] if coefficient == 1 else _mirrored(inner.args[0], first)
            rest = terms.scale(tuple(term for term in p if term[0] != monomial), first)
            return terms.add(exact, _by_constant(terms.add(top, rest), first * divisor, facts))
    # x//d is also -((d - 1 - x)//d); the smaller remainder picks one of the two spellings.
    forms = [(*_reduced(p, divisor), 1), (*_reduced(_mirrored(p, divisor), divisor), -1)]
    whole, left, sign = min(forms, key=lambda form: [c for _, c in form[1]] + [0])
    quotient = terms.add(whole, _irreducible(left, terms.constant(divisor), facts))
    return terms.add(exact, terms.scale(quotient, sign))


def _mirrored(p: Poly, divisor: int) -> Poly:
    return terms.offset(terms.scale(p, -1), divisor - 1)


def _reduced(p: Poly, divisor: int) -> tuple[Poly, Poly]:
    whole = terms.collect((monomial, c // divisor) for monomial, c in p)
    return whole, terms.collect((monomial, c % divisor) for monomial, c in p)


def _exact_part(atom: Atom, facts: Facts) -> tuple[Atom, int, int] | None:
    """For `T` or `T//d`, where `d` divides a declared multiple of T: T, d and that multiple."""
    name, divisor = atom, 1
    if atom.op == "//":
        name, divisor = terms.as_atom(atom.args[0]) or atom, terms.as_constant(atom.args[1]) or 0
    multiple = facts.get(name, UNDECLARED).multiple_of
    return (
        (name, divisor, multiple) if multiple > 1 and divisor and not multiple % divisor else None
    )


def _rescaled(p: Poly, facts: Facts, *, to_units: bool) -> Poly:
    if all(limits.multiple_of == 1 for limits in facts.values()):
        return p
    result: list[tuple[Monomial, int]] = []
    for monomial, coefficient in p:
        factors = []
        for atom in monomial:
            part = _exact_part(atom, facts)
            if part is not None:
                name, divisor, multiple = part
                coefficient *= multiple // divisor
                common = 1 if to_units else math.gcd(coefficient, multiple)
                coefficient //= common
                bottom = terms.constant(multiple // common)
                atom = name if common == multiple else terms.call("//", terms.single(name), bottom)
            factors.append(atom)
        result.append((tuple(sorted(factors)), coefficient))
    return terms.collect(result)


def _in_units(p: Poly, facts: Facts) -> Poly:
    """With `8*(T//8)` for a T that is a multiple of 8, which shows what divides."""
    return _rescaled(p, facts, to_units=True)


def with_multiples(p: Poly, facts: Facts) -> Poly:
    """The one spelling of `p` given the declared multiples."""
    return _rescaled(_in_units(p, facts), facts, to_units=False)


def never_zero(p: Poly, facts: Facts) -> bool:
    """Whether divisibility alone rules out zero, as for `2*T - 5`."""
    p = _in_units(p, facts)
    common = math.gcd(*(c for monomial, c in p if monomial))
    return bool(common) and any(c % common for _, c in p)


def extreme(op: str, p: Poly, q: Poly, facts: Facts) -> Poly:
    """`min(p, q)` or `max(p, q)`."""
    sign = 1 if op == "max" else -1

    def beats(a: Poly, b: Poly) -> bool:
        return bool(lower(terms.scale(terms.subtract(a, b), sign), facts) >= 0)

    for a, b in ((p, q), (q, p)):
        if beats(a, b):
            return a
    kept: list[Poly] = []
    for option in sorted({*_options(op, p), *_options(op, q)}):
        if not any(beats(other, option) for other in kept):
            kept = [other for other in kept if not beats(option, other)] + [option]
    if len(kept) == 1:
        return kept[0]
    # Moving the first option's constant outside makes min(T + 1, 9) and min(T, 8) + 1 agree.
    kept.sort(key=lambda option: (not option or not option[0][0], [t for t in option if t[0]]))
    shift = dict(kept[0]).get((), 0)
    atom = terms.call(op, *(terms.offset(option, -shift) for option in kept))
    return terms.offset(terms.single(atom), shift)


def add(p: Poly, q: Poly, facts: Facts) -> Poly:
    return _without_mirrors(terms.add(p, q), facts)


def subtract(p: Poly, q: Poly, facts: Facts) -> Poly:
    return _without_mirrors(terms.subtract(p, q), facts)


def _without_mirrors(p: Poly, facts: Facts) -> Poly:
    """`max(-a, -b)` is `-min(a, b)`, so what is cut and padded to a length has that length."""
    atoms = terms.atoms_of(p)
    for atom in atoms if any(each.op == "min" for each in atoms) else ():
        if atom.op == "max" and (factor := dict(p).get((atom,))):
            negated = [terms.scale(option, -1) for option in atom.args]
            mirror = reduce(lambda a, b: extreme("min", a, b, facts), negated)
            if any(each.op == "min" and each in atoms for each in terms.atoms_of(mirror)):
                p = terms.subtract(p, terms.scale(terms.add(terms.single(atom), mirror), factor))
    return p


def _options(op: str, p: Poly) -> list[Poly]:
    for atom in terms.atoms_of(p):
        rest = terms.subtract(p, terms.single(atom))
        if atom.op == op and atom not in terms.atoms_of(rest):
            return [terms.add(arg, rest) for arg in atom.args]
    return [p]


def substitute(p: Poly, values: Mapping[str, Poly], facts: Facts) -> Poly:
    replaced = {atom: _substitute_atom(atom, values, facts) for atom in terms.atoms_of(p)}
    total: Poly = ()
    for monomial, coefficient in p:
        product = terms.constant(coefficient)
        for atom in monomial:
            product = terms.within_limits(terms.multiply(product, replaced[atom]))
        total += product
    return with_multiples(terms.collect(total), facts)


def _substitute_atom(atom: Atom, values: Mapping[str, Poly], facts: Facts) -> Poly:
    if atom.op == "name":
        return values.get(atom, terms.single(atom))
    result, *others = (substitute(arg, values, facts) for arg in atom.args)
    for other in others:
        result = OPERATIONS[atom.op](result, other, facts)
    return result


OPERATIONS: dict[str, Callable[[Poly, Poly, Facts], Poly]] = {
    "+": add,
    "-": subtract,
    "*": lambda p, q, _: terms.multiply(p, q),
    "//": floor_divide,
    "%": modulo,
    "**": power,
    "ceil": ceiling_divide,
    "min": lambda p, q, facts: extreme("min", p, q, facts),
    "max": lambda p, q, facts: extreme("max", p, q, facts),
}
