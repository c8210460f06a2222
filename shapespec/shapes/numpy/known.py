"""Running a call for real when all of its arguments are known and its result is small."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shapespec.core.errors import InconclusiveError
from shapespec.shapes.numpy.array import AbstractArray, is_abstract
from shapespec.shapes.numpy.errors import NUMPY_ERRORS
from shapespec.shapes.numpy.operands import holding, map_arrays, parts_of
from shapespec.shapes.numpy.trace import current_trace

MAX_KNOWN_SIZE = 1 << 16


def call_known(
    func: Callable[..., object],
    by_rule: Callable[..., Any],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    target: object,
) -> Any:
    """`target` is what the call writes into, if anything."""
    if current_trace() is None:  # an array that outlived its eval_shape acts as the real one
        return run_real(func, args, kwargs)
    if target is not None:
        written = [part for part in parts_of([target]) if is_abstract(part)]
        if any(array.shared_storage().borrowed for array in written):
            return by_rule(*args, **kwargs)
        return run_real(func, args, kwargs)
    try:
        abstract = by_rule(*args, **kwargs)
    except (InconclusiveError, *NUMPY_ERRORS):
        return run_real(func, args, kwargs)  # NumPy has the last word
    sizes = [part.size for part in parts_of([abstract]) if is_abstract(part)]
    if any(type(size) is int and size > MAX_KNOWN_SIZE for size in sizes):
        return abstract
    return run_real(func, args, kwargs)


def run_real(
    func: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> Any:
    found = func(*map_arrays(_value, args), **map_arrays(_value, kwargs))
    if current_trace() is None:
        return found
    return _kept(found, list(parts_of([args, list(kwargs.values())])))


def _value(array: Any) -> object:
    return array.value


def _kept(found: Any, operands: list[Any]) -> object:
    """Real arrays become abstract ones with values, so that unknown values can be written in."""
    kind = type(found)
    if isinstance(found, (tuple, list)) and found and type(found[0]) is np.ndarray:
        outputs = [_kept(item, operands) for item in found]
        return kind(*outputs) if hasattr(kind, "_fields") else kind(outputs)
    if kind is not np.ndarray:
        return found
    array = holding(found)
    for operand in operands:
        real = operand.held if type(operand) is AbstractArray else operand
        if real is found:
            return operand
        if issubclass(type(real), np.ndarray) and np.may_share_memory(real, found):
            if real is operand:
                return found
            array.storage = operand.shared_storage()
    return array
