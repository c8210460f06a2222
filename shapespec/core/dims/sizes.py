"""Making dims, and questions about a size that may be an int or a dim."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shapespec.core.dims import algebra, terms
from shapespec.core.dims.bounds import Facts, Limits, divisions_in, merge
from shapespec.core.dims.declarations import limits_of, split_names
from shapespec.core.dims.dim import Dim, _build, _facts_of, _new, parse_dim
from shapespec.core.dims.reading import read
from shapespec.core.dims.terms import Atom

_MAX_CAPS = 12
_fresh_numbers = itertools.count(1)


def dims(
    names: str | Iterable[str],
    *,
    min: int | None = None,
    max: int | None = None,
    multiple_of: int | None = None,
) -> tuple[Dim, ...]:
    """One dim for each name, as in `B, T = dims("B T")`."""
    listed = split_names(names)
    return tuple(Dim(name, min=min, max=max, multiple_of=multiple_of) for name in listed)


def fresh_dim(prefix: str = "n", min: int = 0, max: int | Dim | None = None) -> int | Dim:
    """A size that depends on data, under a name not used before. An int if only one fits."""
    top = max.bounds[1] if isinstance(max, Dim) else max
    if top == min:
        return min
    if len(_facts_of(max)) > _MAX_CAPS:  # or a loop that filters would drag its history along
        max = top
    name = f"{prefix}_{next(_fresh_numbers)}"
    own = {name: Limits(min, top, 1, max._poly if isinstance(max, Dim) else ())}
    return _build(terms.single(Atom(name)), merge(own, _facts_of(max)))


def substitute(size: int | Dim, mapping: Mapping[Any, Any]) -> int | Dim:
    """Like `Dim.subs`, for sizes of our own choosing, which need not make `T/cp` exact."""
    return size._replaced(mapping, exact=False) if isinstance(size, Dim) else size


def variables(size: int | Dim) -> tuple[Dim, ...]:
    """The named dims in a size, with their bounds, in the order of their names."""
    if not isinstance(size, Dim):
        return ()
    return tuple(_new(terms.single(Atom(name)), size._facts) for name in sorted(size.names))


def pool_bounds(sizes: Iterable[int | Dim]) -> Callable[[int | Dim], int | Dim] | None:
    """A function that gives a size all that `sizes` declare about its names, if they do."""
    facts = _pooled(sizes)

    def informed(size: int | Dim) -> int | Dim:
        if not isinstance(size, Dim):
            return size
        return _build(algebra.substitute(size._poly, {}, facts), facts)

    return informed if facts else None


def same_size(a: int | Dim, b: int | Dim) -> bool:
    """Whether two sizes have one canonical form. Never raises."""
    if isinstance(a, Dim):
        return isinstance(b, Dim) and a._poly == b._poly
    return not isinstance(b, Dim) and a == b


def declared_dim(name: str, least: int | None, most: int | None, multiple_of: int | None) -> Dim:
    """Like `Dim`, but also for a name that only text can give, such as `config.width`."""
    return _new(terms.single(Atom(name)), {name: limits_of(name, least, most, multiple_of)})


def parse_declared(text: str, named: Iterable[Dim]) -> int | Dim:
    """Read text whose names have bounds: `max(n, 1)` is not `n` if `n` may be 0."""
    return _build(*read(text, _pooled(named)))


def exact_divisions(size: int | Dim) -> list[tuple[int | Dim, int | Dim]]:
    """The two sides of each division such as `T/cp` that must leave no remainder."""
    return [(_build(p, {}), _build(q, {})) for p, q in divisions_in(_facts_of(size))]


def own_size(size: object) -> Any:
    """JAX's symbolic sizes and torch's jagged ones become our dims. A shape is converted whole."""
    if isinstance(size, tuple):
        return tuple(map(own_size, size))
    kind = type(size).__name__
    if kind == "_DimExpr" or (kind == "SymInt" and re.fullmatch(r"(\d+\*)?j\d+", str(size))):
        return parse_dim(str(size))
    return size


def _pooled(sizes: Iterable[int | Dim]) -> Facts:
    facts: Facts = {}
    for size in sizes:
        facts = merge(facts, _facts_of(size))
    return facts
