"""`len`, `min`, `max` and `math` functions that take JAX's symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

import jax
import jax.numpy as jnp

from shapespec.run.jax.private import SymbolicSize
from shapespec.shapes.namespaces import MISSING


def replacement_for(name: str, value: object) -> Any:
    """What stands for a name in the evaluated code, or None."""
    return _BUILTINS.get(name) if value is MISSING else _MATH.get(id(value))


def _length(value: Any, /) -> object:
    if isinstance(value, jax.core.Tracer) and value.shape:
        return value.shape[0]
    return len(value)


def _extreme(
    builtin: Callable[..., Any], of_sizes: Callable[[Any, Any], Any]
) -> Callable[..., Any]:
    def extreme(*args: Any, **options: object) -> object:
        if not args or options:
            return builtin(*args, **options)
        items = list(args[0]) if len(args) == 1 else list(args)
        kinds = set(map(type, items))
        if SymbolicSize in kinds and kinds <= {SymbolicSize, int}:
            return reduce(of_sizes, items)
        return builtin(items)

    return extreme


def _of_a_size(real: Callable[..., float], traced: Callable[[Any], Any]) -> Callable[..., Any]:
    @wraps(real)
    def function(*args: object) -> Any:
        if len(args) == 1 and isinstance(args[0], SymbolicSize):
            return traced(args[0] * 1.0)  # weakly typed, so it promotes as a Python float does
        return real(*args)

    return function


_BUILTINS = {
    "len": _length,
    "min": _extreme(min, jax.core.min_dim),
    "max": _extreme(max, jax.core.max_dim),
}
_MATH = {
    id(real): _of_a_size(real, getattr(jnp, real.__name__))
    for real in (math.sqrt, math.log, math.log2, math.log10)
}
