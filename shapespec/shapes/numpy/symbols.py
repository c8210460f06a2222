"""Following scalars that are computed from dims, such as `np.ceil(T / 8)`, so they can be sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from shapespec.core.dims import Dim, ceil_div, max_dim, min_dim
from shapespec.shapes.numpy.array import AbstractScalar, Array, Size
from shapespec.shapes.numpy.sizes import count_true


class Ratio(NamedTuple):
    top: Size
    bottom: Size


class Comparison(NamedTuple):
    """Decided only if the code branches on it."""

    test: Callable[[Any, Any], Any]
    left: Size
    right: Size


def _comparing(test: Callable[[Any, Any], Any]) -> Callable[[Size, Size], Comparison]:
    return lambda left, right: Comparison(test, left, right)


_OF_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "divide": Ratio,
    "negative": operator.neg,
    "absolute": abs,
    "ceil": operator.pos,
    "floor": operator.pos,
    "minimum": min_dim,
    "maximum": max_dim,
    "equal": _comparing(operator.eq),
    "not_equal": _comparing(operator.ne),
    "less": _comparing(operator.lt),
    "less_equal": _comparing(operator.le),
    "greater": _comparing(operator.gt),
    "greater_equal": _comparing(operator.ge),
}
_OF_RATIOS: dict[str, Callable[..., Any]] = {"ceil": ceil_div, "floor": operator.floordiv}
_OF_VECTORS: dict[str, Callable[..., Any]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": max_dim,
    "amax": max_dim,
    "min": min_dim,
    "amin": min_dim,
}


def elements_of(vector: Array) -> tuple[Size, ...] | None:
    changed = vector.storage is not None and vector.storage.writes
    return None if changed or vector.ndim != 1 else vector.elements


def folded(name: str, vector: Array) -> Size | None:
    """The symbol of a reduction's result, or None."""
    if name == "count_nonzero" or (name == "sum" and vector.dtype == bool):
        return count_true(vector)
    elements = elements_of(vector)
    return reduce(_OF_VECTORS[name], elements) if elements and name in _OF_VECTORS else None


def symbol_of(scalar: Array) -> Any:
    if scalar.shape:
        return None
    if scalar.value is None:
        return scalar.symbol if isinstance(scalar, AbstractScalar) else None
    whole = scalar.dtype.kind in "iu" or (
        scalar.dtype == float and float(scalar.value).is_integer()
    )
    return int(scalar.value) if whole else None


def combined(name: str, operands: list[Array]) -> Any:
    """The symbol of a ufunc's result, or None."""
    symbols = [symbol_of(operand) for operand in operands]
    if name in _OF_RATIOS and isinstance(symbols[0], Ratio):
        return _OF_RATIOS[name](*symbols[0])
    if name not in _OF_SIZES or not all(isinstance(symbol, (int, Dim)) for symbol in symbols):
        return None
    try:
        return _OF_SIZES[name](*symbols)
    except ZeroDivisionError:  # NumPy only warns
        return None
