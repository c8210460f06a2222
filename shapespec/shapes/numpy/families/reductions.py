"""Reductions, cumulative operations and statistics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shapespec.core.dims import decide_equal, max_dim
from shapespec.shapes.numpy.arguments import Integers
from shapespec.shapes.numpy.array import CALLS, AbstractArray, Array, Shape, Size, is_abstract
from shapespec.shapes.numpy.operands import as_array, probe
from shapespec.shapes.numpy.sizes import (
    as_count,
    at_least,
    axis_index,
    axis_tuple,
    broadcast,
    is_int,
    replaced,
    require_broadcast_to,
    require_shape,
)
from shapespec.shapes.numpy.table import rule, shape_rule


def _axes(a: Array, axis: Integers | None) -> Any:
    if axis is None or not a.shape:
        return range(a.ndim)
    return (axis % a.ndim,) if type(axis) is int else axis_tuple(axis, a.ndim)


def reduced(a: Array, axis: Integers | None, keepdims: bool, where: Array | None = None) -> Shape:
    shape = a.shape
    if where is not None and is_abstract(where):
        require_broadcast_to(where.shape, shape)
    if type(axis) is int and shape and type(keepdims) is bool:
        axis %= len(shape)
        return shape[:axis] + (1,) * keepdims + shape[axis + 1 :]
    axes = _axes(a, axis)
    if isinstance(keepdims, (int, np.bool_)) and keepdims:
        return tuple([1 if i in axes else size for i, size in enumerate(a.shape)])
    return tuple([size for i, size in enumerate(a.shape) if i not in axes])


def require_elements(
    a: Array, axis: Integers | None, name: str, kind: type[Exception] = ValueError
) -> None:
    for index in _axes(a, axis):
        if not at_least(a.shape[index], 1):
            raise kind(f"zero-size array to reduction operation {name} which has no identity")


@shape_rule(np.sum, np.prod, np.nansum, np.nanprod, np.mean, np.nanmean)
def total(
    a: Array,
    axis: Integers | None = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: object = None,
    where: Array | None = None,
) -> Shape:
    return reduced(a, axis, keepdims, where)


@shape_rule(np.std, np.var, np.nanstd, np.nanvar, ddof=0, correction=0)
def spread(
    a: Array,
    axis: Integers | None = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    ddof: object = 0,
    keepdims: bool = False,
    *,
    where: Array | None = None,
    mean: Array | None = None,
    correction: object = None,
) -> Shape:
    return reduced(a, axis, keepdims, where)


@shape_rule(np.max, np.min, np.amax, np.amin, np.nanmax, np.nanmin, np.ptp)
def extreme(
    func: Callable[..., object],
    a: Array,
    axis: Integers | None = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: object = None,
    where: Array | None = None,
) -> Shape:
    if initial is None:
        require_elements(a, axis, func.__name__)
    return reduced(a, axis, keepdims, where)


@shape_rule(np.argmax, np.argmin, np.nanargmax, np.nanargmin)
def position(
    func: Callable[..., object],
    a: Array,
    axis: Integers | None = None,
    out: Array | None = None,
    *,
    keepdims: bool = False,
) -> Shape:
    require_elements(a, axis, func.__name__)
    return reduced(a, axis, keepdims)


@shape_rule(np.any, np.all)
def truth(
    a: Array,
    axis: Integers | None = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    where: Array | None = None,
) -> Shape:
    return reduced(a, axis, keepdims, where)


@shape_rule(np.count_nonzero)
def count_nonzero(a: Array, axis: Integers | None = None, *, keepdims: bool = False) -> Shape:
    return reduced(a, axis, keepdims)


@shape_rule(np.median, np.nanmedian)
def median(
    a: Array,
    axis: Integers | None = None,
    out: Array | None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Shape:
    return reduced(a, axis, keepdims)


@shape_rule(np.percentile, np.quantile, np.nanpercentile, np.nanquantile)
def quantile(
    func: Callable[..., object],
    a: Array,
    q: Array,
    axis: Integers | None = None,
    out: Array | None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: Array | None = None,
    interpolation: str | None = None,  # before NumPy 2.4
) -> object:
    if not func.__name__.startswith("nan"):
        require_elements(a, axis, func.__name__, IndexError)
    elif any(is_int(size, 0) for size in a.shape):
        return CALLS[np.nanmean](a, axis, keepdims=keepdims)  # as NumPy does
    return q.shape + reduced(a, axis, keepdims)


@shape_rule(np.average)
def average(
    a: Array,
    axis: Integers | None = None,
    weights: Array | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> object:
    shape = reduced(a, axis, keepdims)
    if weights is not None:
        if axis is None and False in map(decide_equal, a.shape, weights.shape):
            raise TypeError("Axis must be specified when shapes of a and weights differ.")
        along = tuple(a.shape[i] for i in _axes(a, axis))
        require_shape(weights.shape, a.shape if weights.ndim == a.ndim else along, "weights")
    elif not at_least(AbstractArray(shape, a.dtype).size, 1):
        raise ZeroDivisionError("division by zero")
    return [shape, shape] if returned else shape


@shape_rule(np.trace)
def trace(
    a: Array,
    offset: object = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: object = None,
    out: Array | None = None,
) -> Shape:
    return reduced(a, (axis1, axis2), False)


@shape_rule(np.trapezoid)
def trapezoid(y: Array, x: Array | None = None, dx: object = 1.0, axis: int = -1) -> Shape:
    shape = differences(y, 1, axis)
    if x is not None and x.ndim == 1:
        steps = replaced((1,) * y.ndim, axis_index(axis, y.ndim), *differences(x))
        shape = broadcast(shape, steps)
    elif x is not None:
        shape = broadcast(shape, differences(x, 1, axis))
    return replaced(shape, axis_index(axis, len(shape)))


@shape_rule(np.cumsum, np.cumprod, np.nancumsum, np.nancumprod)
def running(
    a: Array, axis: Integers | None = None, dtype: DTypeLike | None = None, out: Array | None = None
) -> Shape:
    return (a.size,) if axis is None or not a.shape else a.shape


@shape_rule(np.cumulative_sum, np.cumulative_prod)
def cumulative(
    x: Array,
    *,
    axis: Integers | None = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    include_initial: bool = False,
) -> Shape:
    shape = x.shape or (1,)
    axis = axis_index(axis or 0, len(shape))
    return replaced(shape, axis, shape[axis] + int(include_initial))


@shape_rule(np.diff)
def differences(
    a: Array, n: Any = 1, axis: int = -1, prepend: Array | None = None, append: Array | None = None
) -> Shape:
    if is_int(n, 0):
        return a.shape
    axis = axis_index(axis, a.ndim)
    length = a.shape[axis]
    for extra in (prepend, append):
        if isinstance(extra, AbstractArray):
            if extra.shape:
                require_shape(replaced(extra.shape, axis), replaced(a.shape, axis), "the addition")
            length += extra.shape[axis] if extra.shape else 1
    return replaced(a.shape, axis, max_dim(length - as_count(n, "orders"), 0))


@shape_rule(np.ediff1d)
def flat_differences(
    ary: Array, to_end: Array | None = None, to_begin: Array | None = None
) -> object:
    extras = [extra.size for extra in (to_end, to_begin) if extra is not None]
    return (sum(extras, max_dim(ary.size - 1, 0)),)


@rule(np.gradient)
def gradient(
    f: Array, *varargs: Array, axis: Integers | None = None, edge_order: int = 1
) -> object:
    axes = tuple(range(f.ndim)) if axis is None else axis_tuple(axis, f.ndim)
    if len(varargs) not in (0, 1, len(axes)):
        raise TypeError("invalid number of arguments")
    for index, spacing in zip(axes, varargs, strict=False):
        if spacing.shape:
            require_shape(spacing.shape, (f.shape[index],), "the distances")
    if not all(at_least(f.shape[index], edge_order + 1) for index in axes):
        raise ValueError("shape of array too small to calculate a numerical gradient")
    dtype = np.gradient(np.ones(3, f.dtype)).dtype if axes else f.dtype
    outputs = tuple(AbstractArray(f.shape, dtype) for _ in axes)
    return outputs[0] if len(outputs) == 1 else outputs


@rule(np.cov)
def covariance(
    m: Array,
    y: Array | None = None,
    rowvar: bool = True,
    *_: object,
    dtype: DTypeLike | None = None,
    **__: object,
) -> Array:
    tables = [table for table in (m, y) if table is not None]
    if any(table.ndim > 2 for table in tables):
        raise ValueError("the input has more than 2 dimensions")
    shapes = [(1, t.size) if t.ndim < 2 else t.shape[:: 1 if rowvar else -1] for t in tables]
    if is_int(shapes[0][0], 0):
        return AbstractArray((0, 0), np.dtype(float))
    if y is not None and y.ndim == 2 and is_int(y.shape[0], 1):
        shapes[1] = y.shape  # a single row is never transposed
    require_shape(shapes[-1][1:], shapes[0][1:], "each variable of y")
    count: Size = sum(shape[0] for shape in shapes)
    dtype = np.result_type(*(t.dtype for t in tables), float) if dtype is None else np.dtype(dtype)
    return AbstractArray(() if count == 1 else (count, count), dtype)


@rule(np.corrcoef)
def correlation(
    x: Array, y: Array | None = None, rowvar: bool = True, *unused: object, **options: Any
) -> Array:
    if unused or options.keys() - {"dtype"}:  # `bias` and `ddof`, which NumPy 2.4 removed
        probe(np.corrcoef, np.eye(2), None, rowvar, *unused, **options)
    return covariance(x, y, rowvar, dtype=options.get("dtype"))


@rule(np.apply_along_axis)
def apply_along_axis(
    func1d: Callable[..., object], axis: int, arr: Array, *args: object, **kwargs: object
) -> Array:
    axis = axis_index(axis, arr.ndim)
    if not all(at_least(size, 1) for size in replaced(arr.shape, axis)):
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    row = as_array(func1d(arr.viewed_as((arr.shape[axis],)), *args, **kwargs))
    return AbstractArray(replaced(arr.shape, axis, *row.shape), row.dtype)
