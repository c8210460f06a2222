"""Bringing the text of a dim to its canonical form."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from shapespec.core.dims import algebra, terms
from shapespec.core.dims.bounds import Facts, Limits, merge
from shapespec.core.dims.expressions import evaluator, names_in
from shapespec.core.dims.parser import CONSTANTS, DimSyntaxError, Node, parse
from shapespec.core.dims.terms import Atom, Poly
from shapespec.core.errors import SpecValueError

_MAX_DIGITS = 40
_SHOWN = 40  # characters on each side of a mistake


def read(text: str, declared: Facts) -> tuple[Poly, Facts]:
    """The canonical form, and `declared` together with what the text's exact divisions require."""
    tree, facts = _tree_of(text), declared

    def apply(operation: Callable[[Poly, Poly, Facts], Poly], p: Poly, q: Poly) -> Poly:
        return terms.within_limits(operation(p, q, declared))

    def divide_exactly(p: Poly, q: Poly) -> Poly:
        nonlocal facts
        facts = merge(facts, divisibility(p, q))
        return apply(algebra.floor_divide, p, q)

    operations = {op: partial(apply, operation) for op, operation in algebra.OPERATIONS.items()}
    names = {name: terms.single(Atom(name)) for name in names_in(tree)}
    poly = evaluator(tree, {**operations, "/": divide_exactly}, _constant)(names)
    return algebra.substitute(poly, {}, facts) if facts else poly, facts


def divisibility(p: Poly, q: Poly) -> Facts:
    """What must be declared about the names for `q` to divide `p`."""
    remainder = algebra.modulo(p, q, {})
    if not remainder:
        return {}
    if terms.as_constant(remainder) is not None:
        top, bottom = terms.format_poly(p), terms.format_poly(q)
        raise SpecValueError(f"{top} is not divisible by {bottom}")
    atom, divisor = terms.as_atom(p), terms.as_constant(q)
    if atom is not None and atom.op == "name" and divisor is not None:
        return {str(atom): Limits(multiple_of=abs(divisor))}
    return dict.fromkeys(terms.names_of(remainder), Limits(divisions=((p, q),)))


def _constant(number: int) -> Poly:
    if abs(number) >= 10**_MAX_DIGITS:
        raise terms.DimTooLargeError(f"a number in a dim has at most {_MAX_DIGITS} digits")
    return terms.constant(number)


def _tree_of(text: str) -> Node:
    try:
        tree = parse(text)
        if tree.op == "compare":
            raise DimSyntaxError('a condition is no size; give a bound as Dim("T", max=8)')
        if tree.name in CONSTANTS:
            raise DimSyntaxError(f"{tree.name} is not a name or a whole number")
    except DimSyntaxError as error:
        at, start = error.offset, max(0, error.offset - _SHOWN)
        shown = "".join(c if c.isprintable() else "?" for c in text[start : at + _SHOWN])
        raise SpecValueError(
            f"bad dim expression: {error} at column {at + 1}\n  {shown}\n  {' ' * (at - start)}^"
        ) from None
    return tree
