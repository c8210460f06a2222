"""`len`, `min` and `max` that can return a dim, for the modules of the evaluated function."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from shapespec.backends.numpy.array import CALLS, AbstractArray, AbstractScalar, is_abstract
from shapespec.backends.numpy.crossing import CrossedArray
from shapespec.backends.numpy.trace import current_trace
from shapespec.core.dims import Dim, max_dim, min_dim


def length(value: Any, /) -> Any:
    if (type(value) is AbstractArray or isinstance(value, CrossedArray)) and value.shape:
        return value.shape[0]
    return len(value)


def _extreme(builtin: Any, of_sizes: Any, ufunc: np.ufunc, reduction: Any) -> Callable[..., Any]:
    def extreme(*args: Any, **options: Any) -> Any:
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


BUILTINS = {
    "len": length,
    "min": _extreme(min, min_dim, np.minimum, np.min),
    "max": _extreme(max, max_dim, np.maximum, np.max),
}
