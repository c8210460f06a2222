"""Taking and putting."""

from __future__ import annotations

import numpy as np

from shapespec.shapes.numpy.arguments import Integers
from shapespec.shapes.numpy.array import NDARRAY, AbstractArray, Array, Shape, result
from shapespec.shapes.numpy.families.indexing import broadcast_indices, check_indices
from shapespec.shapes.numpy.operands import Arrays, as_array, probe
from shapespec.shapes.numpy.sizes import (
    as_shape,
    axis_index,
    broadcast,
    count_true,
    is_int,
    replaced,
    require_assignable,
    require_broadcast_to,
    require_same,
)
from shapespec.shapes.numpy.table import Target, into, rule, shape_rule


def _require_integers(indices: Array) -> None:
    empty_list = indices.value is not None and is_int(indices.size, 0)
    if indices.dtype.kind not in "biu" and not empty_list:
        raise TypeError(f"Cannot cast array data from {indices.dtype} to int64")


@rule(np.take)
def take(
    a: Array,
    indices: Array,
    axis: Integers | None = None,
    out: Array | None = None,
    mode: str = "raise",
) -> Array:
    probe(np.take, a, 0, axis, mode=mode)
    _require_integers(indices)
    shape = (a.size,) if axis is None else a.shape or (1,)
    axis = axis_index(axis or 0, len(shape))
    taken = replaced(shape, axis, *indices.shape)
    visited = shape[:axis] if mode == "raise" else taken
    if not any(is_int(n, 0) for n in visited) and (mode == "raise" or is_int(shape[axis], 0)):
        check_indices(indices, shape[axis], axis)
    return result(taken, a.dtype) if out is None else into(out, taken)


@rule(np.take_along_axis)
def take_along_axis(arr: Array, indices: Array, axis: Integers = -1) -> Array:
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    shape = (arr.size,) if axis is None else arr.shape
    axis = axis_index(axis or 0, len(shape))
    if len(shape) != indices.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    taken = broadcast_indices([replaced(shape, axis, 1), indices.shape])
    if not any(is_int(size, 0) for size in taken):
        check_indices(indices, shape[axis], axis)
    return AbstractArray(taken, arr.dtype)


@rule(np.put_along_axis)
def put_along_axis(arr: Target, indices: Array, values: Array, axis: Integers) -> None:
    require_assignable(values.shape, take_along_axis(arr, indices, axis).shape)


@rule(np.put)
def put(a: Target, ind: Array, v: Array, mode: str = "raise") -> None:
    _require_integers(ind)
    if is_int(a.size, 0) or (mode == "raise" and not is_int(v.size, 0)):
        check_indices(ind, a.size, 0)


@rule(NDARRAY["put"])
def put_method(a: Target, indices: Array, values: Array, mode: str = "raise") -> None:
    put(a, indices, values, mode)


@rule(np.putmask)
def putmask(a: Target, mask: Array, values: Array) -> None:
    require_same(mask.size, a.size, "mask and data must be the same size")
    probe(np.putmask, a, True, values if values.value is None else 1)


@rule(np.place)
def place(arr: Target, mask: Array, vals: Array) -> None:
    require_same(mask.size, arr.size, "mask and data must be the same size")
    probe(np.place, arr, True, vals if vals.value is None else 1)


@rule(np.copyto)
def copyto(dst: Target, src: Array, casting: str = "same_kind", where: Array | None = None) -> None:
    probe(np.copyto, dst, src if not src.shape else AbstractArray((), src.dtype), casting)
    require_assignable(src.shape, dst.shape)
    if where is not None:
        require_broadcast_to(where.shape, dst.shape)


@rule(NDARRAY["fill"])
def fill(a: Target, value: Array) -> None:
    probe(NDARRAY["fill"], a, value)
    require_assignable(value.shape, ())


@rule(np.fill_diagonal)
def fill_diagonal(a: Target, val: Array, wrap: bool = False) -> None:
    if a.ndim < 2:
        raise ValueError("array must be at least 2-d")
    for size in a.shape if a.ndim > 2 else ():
        require_same(size, a.shape[0], "all dimensions of input must be of equal length")


@shape_rule(np.compress)
def compress(
    condition: Array, a: Array, axis: Integers | None = None, out: Array | None = None
) -> Shape:
    shape = (a.size,) if axis is None else a.shape or (1,)
    axis = axis_index(axis or 0, len(shape))
    if condition.value is not None and not any(is_int(n, 0) for n in shape[:axis]):
        check_indices(as_array(np.flatnonzero(condition.value)), shape[axis], axis)
    return replaced(shape, axis, count_true(condition))


@shape_rule(NDARRAY["compress"])
def compress_method(
    a: Array, condition: Array, axis: Integers | None = None, out: Array | None = None
) -> Shape:
    return compress(condition, a, axis)


@shape_rule(np.extract)
def extract(condition: Array, arr: Array) -> Shape:
    return compress(condition, arr)


@rule(np.ix_)
def open_mesh(*args: Array) -> tuple[Array, ...]:
    outputs = []
    for axis, (arg, example) in enumerate(zip(args, probe(np.ix_, *args), strict=True)):
        size = count_true(arg) if arg.dtype.kind == "b" else arg.shape[0]
        outputs.append(AbstractArray(replaced((1,) * len(args), axis, size), example.dtype))
    return tuple(outputs)


@rule(np.unravel_index)
def unravel_index(indices: Array, shape: Integers, order: str = "C") -> tuple[Array, ...]:
    if indices.dtype.kind not in "biu":
        raise TypeError("only int indices permitted")
    return tuple(result(indices.shape, np.dtype(np.intp)) for _ in as_shape(shape))


@rule(np.ravel_multi_index)
def ravel_multi_index(
    multi_index: Arrays, dims: object, mode: str = "raise", order: str = "C"
) -> object:
    require_same(len(multi_index), len(as_shape(dims)), "one index is needed for each dim")
    if any(index.dtype.kind not in "biu" for index in multi_index):
        raise TypeError("only int indices permitted")
    return result(broadcast(*(index.shape for index in multi_index)), np.dtype(np.intp))
