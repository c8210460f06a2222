"""Integer polynomials over names and irreducible calls: the canonical form of a dim."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from shapespec.core.errors import SpecValueError

MAX_TERMS = 256
MAX_DEGREE = 32
MAX_TEXT = 8000
MAX_BITS = 1024
MAX_DEPTH = 24


class DimTooLargeError(SpecValueError):
    """An expression is past a limit of size or nesting."""


class Atom(str):
    """A name, or a `//`, `**`, `min` or `max` that can't be reduced. Its text is its identity."""

    op: str = "name"
    args: tuple[Poly, ...] = ()
    depth = 0


Monomial = tuple[Atom, ...]  # sorted, with repeats for powers
Poly = tuple[tuple[Monomial, int], ...]  # highest degree first, no zero coefficient


def collect(terms: Iterable[tuple[Monomial, int]]) -> Poly:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return tuple(sorted((term for term in sums.items() if term[1]), key=_graded))


def _graded(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return -len(term[0]), term[0]


def constant(value: int) -> Poly:
    return (((), value),) if value else ()


def single(atom: Atom) -> Poly:
    return (((atom,), 1),)


def as_constant(p: Poly) -> int | None:
    if not p:
        return 0
    return None if p[0][0] else p[0][1]


def as_atom(p: Poly) -> Atom | None:
    return p[0][0][0] if len(p) == 1 and p[0][1] == 1 and len(p[0][0]) == 1 else None


def add(p: Poly, q: Poly) -> Poly:
    return collect(p + q)


def scale(p: Poly, factor: int) -> Poly:
    return tuple([(monomial, c * factor) for monomial, c in p]) if factor else ()


def subtract(p: Poly, q: Poly) -> Poly:
    return collect(p + scale(q, -1))


def offset(p: Poly, value: int) -> Poly:
    return collect((*p, ((), value)))


def multiply(p: Poly, q: Poly) -> Poly:
    return collect((tuple(sorted(m + n)), c * d) for m, c in p for n, d in q)


def within_limits(p: Poly) -> Poly:
    wide = any(c.bit_length() > MAX_BITS for _, c in p)
    if wide or len(p) > MAX_TERMS or (p and len(p[0][0]) > MAX_DEGREE):
        raise DimTooLargeError(
            f"the dim expression is too large: the limits are {MAX_TERMS} terms, "
            f"degree {MAX_DEGREE} and numbers of {MAX_BITS} bits"
        )
    return p


def without(monomial: Monomial, factors: Iterable[Atom]) -> Monomial | None:
    """The monomial divided by the factors, or None if it lacks one."""
    left = list(monomial)
    for factor in factors:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)


def long_divide(p: Poly, q: Poly) -> tuple[Poly, Poly]:
    """A quotient and a remainder such that `p == q*quotient + remainder`."""
    (lead, lead_coefficient), quotient, remainder = q[0], [], []
    for _ in range(MAX_TERMS):
        if not p:
            break
        monomial, coefficient = p[0]
        left = without(monomial, lead)
        if left is None or coefficient % lead_coefficient:
            remainder.append(p[0])
            p = p[1:]
        else:
            quotient.append((left, coefficient // lead_coefficient))
            p = subtract(p, multiply((quotient[-1],), q))
    return collect(quotient), collect((*remainder, *p))


def split_linear(p: Poly, atom: Atom) -> tuple[Poly, Poly] | None:
    """`factor` and `rest` such that `p == factor*atom + rest`; None for a higher power."""
    if any(monomial.count(atom) > 1 for monomial, _ in p):
        return None
    factor = collect((tuple(a for a in m if a != atom), c) for m, c in p if atom in m)
    return factor, tuple(term for term in p if atom not in term[0])


def atoms_of(p: Poly) -> list[Atom]:
    """The atoms at the top level, each before any that it contains."""
    return sorted({atom for monomial, _ in p for atom in monomial}, key=lambda a: (-len(a), a))


def names_of(p: Poly) -> Iterator[str]:
    for atom in atoms_of(p):
        if atom.op == "name":
            yield str(atom)
        for arg in atom.args:
            yield from names_of(arg)


def call(op: str, *args: Poly) -> Atom:
    if op == "//":
        text = _infix(args[0], op, args[1])
    elif op == "**":
        text = op.join(_enclosed(format_poly(arg)) for arg in args)
    else:
        text = f"{op}({', '.join(map(format_poly, args))})"
    atom = Atom(text)
    atom.op, atom.args = op, args
    atom.depth = 1 + max((inner.depth for arg in args for inner in atoms_of(arg)), default=0)
    if len(text) > MAX_TEXT or atom.depth > MAX_DEPTH:
        raise DimTooLargeError(
            f"the dim expression is too large: the limits are {MAX_TEXT} characters "
            f"and {MAX_DEPTH} levels of //, min and max"
        )
    return atom


def format_poly(p: Poly) -> str:
    """Python for the polynomial, with remainders and ceilings as people write them."""
    for atom in atoms_of(p):
        parts = split_linear(p, atom) if atom.op == "//" else None
        if parts is None:
            continue
        (factor, rest), (top, bottom) = parts, atom.args
        times, left = long_divide(scale(factor, -1), bottom)
        others = subtract(rest, multiply(times, top))
        if not left and len(others) < len(rest):
            remainder = Atom(_infix(top, "%", bottom))
            remainder.op = "%"
            return format_poly(add(others, multiply(times, single(remainder))))
        divisor = as_constant(bottom)
        if divisor and as_constant(factor) == -1:
            merged = offset(subtract(scale(rest, divisor), top), divisor - 1)
            if _has_terms_of(merged, top):
                text = _infix(merged, "//", bottom)
                if divisor == 2 or len(text) < len(_format_terms(p)):
                    return text
    return _format_terms(p)


def _has_terms_of(p: Poly, q: Poly) -> bool:
    return [m for m, c in p if m and c > 0] == [m for m, _ in q if m]


def _infix(left: Poly, op: str, right: Poly) -> str:
    top, bottom = format_poly(left), format_poly(right)
    top = top if len(left) == 1 and left[0][1] > 0 else f"({top})"
    return f"{top}{op}{_enclosed(bottom)}"


def _enclosed(text: str) -> str:
    return text if text.isidentifier() or text.isdigit() else f"({text})"


def _format_terms(p: Poly) -> str:
    text = ""
    for monomial, coefficient in sorted(p, key=lambda term: term[1] < 0):
        bare = len(monomial) == 1 and (coefficient == 1 or (coefficient == -1 and bool(text)))
        factors = [f"({a})" if a.op in ("//", "%") and not bare else str(a) for a in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
        text += sign + "*".join(factors)
    return text or "0"
