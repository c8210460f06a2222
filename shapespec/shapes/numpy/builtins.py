"""`len`, `min`, `max` and `math` functions that take dims, for the evaluated code."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

import numpy as np

from shapespec.core.dims import Dim, max_dim, min_dim
from shapespec.shapes.numpy.array import (
    CALLS,
    AbstractArray,
    AbstractNumber,
    AbstractScalar,
    is_abstract,
)
from shapespec.shapes.numpy.crossing import CrossedArray
from shapespec.shapes.numpy.operands import has_unknown
from shapespec.shapes.numpy.trace import current_trace


def length(value: Any, /) -> Any:
    if (type(value) is AbstractArray or isinstance(value, CrossedArray)) and value.shape:
        return value.shape[0]
    return len(value)


def _extreme(
    builtin: Callable[..., Any],
    of_sizes: Callable[..., object],
    ufunc: np.ufunc,
    reduction: Callable[..., object],
) -> Callable[..., Any]:
    def extreme(*args: Any, **options: object) -> object:
        if current_trace() is None or not args or options.get("key") is not None:
            return builtin(*args, **options)
        if len(args) == 1 and is_abstract(args[0]) and args[0].ndim == 1 and not options:
            return CALLS[reduction](args[0])
        items = list(args[0]) if len(args) == 1 else list(args)
        kinds = set(map(type, items))
        if Dim in kinds and kinds <= {Dim, int}:
            return reduce(of_sizes, items)
        # Python returns one of the items, so this is right only if they share a dtype.
        if kinds == {AbstractScalar} and len({item.dtype for item in items}) == 1:
            return reduce(CALLS[ufunc], items)
        return builtin(*([items] if len(args) == 1 else args), **options)

    return extreme


def _of_floats(real: Callable[..., float]) -> Callable[..., Any]:
    @wraps(real)
    def function(*args: object) -> Any:
        unknown = current_trace() is not None and has_unknown(args)
        if unknown and not any(getattr(arg, "shape", ()) for arg in args):
            return AbstractNumber((), np.dtype(float))
        return real(*args)

    return function


_FLOAT_FUNCTIONS = math.sqrt, math.log, math.log2, math.log10, math.exp, math.pow
MATH = {id(real): _of_floats(real) for real in _FLOAT_FUNCTIONS}
BUILTINS = {
    "len": length,
    "min": _extreme(min, min_dim, np.minimum, np.min),
    "max": _extreme(max, max_dim, np.maximum, np.max),
}
