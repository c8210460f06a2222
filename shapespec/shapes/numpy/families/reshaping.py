"""Reshaping, moving axes and windows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from shapespec.core.dims import Dim, ceil_div, max_dim, min_dim
from shapespec.shapes.numpy.arguments import Integers
from shapespec.shapes.numpy.array import NDARRAY, AbstractArray, Array, Shape, read_only
from shapespec.shapes.numpy.operands import probe
from shapespec.shapes.numpy.sizes import (
    as_count,
    as_shape,
    as_size,
    at_least,
    axis_index,
    axis_tuple,
    broadcast,
    exact_quotient,
    listed,
    mismatch,
    product,
    replaced,
    require_broadcast_to,
    require_same,
    same,
    show,
)
from shapespec.shapes.numpy.table import rule, shape_rule


def _view_or_copy(a: Array, shape: Shape) -> Array:
    """The layout decides which, so a write must be allowed and must count for `a` too."""
    return AbstractArray(shape, a.dtype) if a.shared_storage().read_only else a.viewed_as(shape)


@rule(np.reshape)
def reshape_function(
    a: Array,
    shape: Integers | None = None,
    order: str = "C",
    *,
    newshape: Any = None,
    copy: bool | None = None,
) -> Array:
    if newshape is not None or shape is None:  # NumPy 2.4 removed `newshape`
        given = {"shape": shape, "newshape": newshape}
        probe(np.reshape, a, **{name: -1 for name, sizes in given.items() if sizes is not None})
    return reshape(a, newshape if shape is None else shape)


def reshape(a: Array, shape: Integers) -> Array:
    sizes, free = listed(shape), None
    for axis, size in enumerate(sizes):
        if type(size) is not int and type(size) is not Dim:
            size = sizes[axis] = as_size(size)
        if size < 0 if type(size) is int else not at_least(size, 0):
            if free is not None:
                raise ValueError("can only specify one unknown dimension")
            free, sizes[axis] = axis, 1
    total, given = a.size, product(sizes)
    if free is not None and at_least(given, 1):
        sizes[free] = total // given
        if not same(sizes[free] * given, total):
            exact_quotient(total, given, _cannot_reshape(a, shape))
    elif free is not None:
        raise ValueError(_cannot_reshape(a, shape))
    elif not same(total, given):
        mismatch(total, given, _cannot_reshape(a, shape))
    return _view_or_copy(a, tuple(sizes))


def _cannot_reshape(a: Array, shape: Integers) -> str:
    return f"cannot reshape array of size {a.size} into shape {show(tuple(listed(shape)))}"


@rule(NDARRAY["reshape"])
def reshape_method(a: Array, *shape: Any, order: str = "C", copy: bool | None = None) -> Array:
    if not shape:
        raise TypeError("reshape() takes exactly 1 argument (0 given)")
    return reshape(a, shape[0] if len(shape) == 1 else shape)


@rule(np.ravel)
def ravel(a: Array, order: str = "C") -> Array:
    return _view_or_copy(a, (a.size,))


@rule(NDARRAY["flatten"])
def flatten(a: Array, order: str = "C") -> Array:
    return AbstractArray((a.size,), a.dtype)


@rule(np.resize)
def resize(a: Array, new_shape: object) -> Array:
    return AbstractArray(as_shape(new_shape), a.dtype)


@rule(np.transpose)
def transpose(a: Array, axes: Integers | None = None) -> Array:
    shape = a.shape
    if axes is None:
        return a.viewed_as(shape[::-1])
    if len(listed(axes)) != len(shape):
        raise ValueError("axes don't match array")
    return a.viewed_as(tuple([shape[axis] for axis in axis_tuple(axes, len(shape))]))


@rule(NDARRAY["transpose"])
def transpose_method(a: Array, *axes: Any) -> Array:
    return transpose(a, axes[0] if len(axes) == 1 else axes or None)


@rule(np.swapaxes)
def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    sizes = list(a.shape)
    first, second = axis_index(axis1, len(sizes)), axis_index(axis2, len(sizes))
    sizes[first], sizes[second] = sizes[second], sizes[first]
    return a.viewed_as(tuple(sizes))


@rule(np.matrix_transpose)
def matrix_transpose(x: Array) -> Array:
    if x.ndim < 2:
        raise ValueError(f"Input array must be at least 2-dimensional, but it is {x.ndim}")
    return swapaxes(x, -1, -2)


@shape_rule(np.moveaxis, view=True)
def moveaxis(a: Array, source: Integers, destination: Integers) -> Shape:
    sources = axis_tuple(source, a.ndim)
    sizes = [size for axis, size in enumerate(a.shape) if axis not in sources]
    for target, axis in sorted(zip(axis_tuple(destination, a.ndim), sources, strict=True)):
        sizes.insert(target, a.shape[axis])
    return tuple(sizes)


@shape_rule(np.rollaxis, view=True)
def rollaxis(a: Array, axis: int, start: int = 0) -> Shape:
    axis, start = axis_index(axis, a.ndim), start + a.ndim if start < 0 else start
    return moveaxis(a, axis, start - (axis < start))


@shape_rule(np.squeeze, view=True)
def squeeze(a: Array, axis: Integers | None = None) -> Shape:
    if axis is None or not a.shape:
        return tuple(size for size in a.shape if size != 1)
    axes = axis_tuple(axis, a.ndim)
    for index in axes:
        require_same(a.shape[index], 1, "cannot squeeze out an axis whose size is not one")
    return tuple(size for index, size in enumerate(a.shape) if index not in axes)


@rule(np.expand_dims)
def expand_dims(a: Array, axis: Integers) -> Array:
    sizes, added = list(a.shape), listed(axis)
    for index in sorted(axis_tuple(added, len(sizes) + len(added))):
        sizes.insert(index, 1)
    return a.viewed_as(tuple(sizes))


def raised(shape: Shape, rank: int) -> Shape:
    """The shape that `atleast_1d`, `atleast_2d` or `atleast_3d` gives."""
    if rank == 3 and len(shape) < 3:
        return (*raised(shape, 2), 1)
    return (1,) * (rank - len(shape)) + shape


@rule(np.atleast_1d, np.atleast_2d, np.atleast_3d)
def atleast(func: Callable[..., object], *arys: Array) -> object:
    outputs = tuple(a.viewed_as(raised(a.shape, int(func.__name__[-2]))) for a in arys)
    return outputs[0] if len(outputs) == 1 else outputs


@rule(np.broadcast_to)
def broadcast_to(array: Array, shape: Integers, subok: bool = False) -> Array:
    sizes = as_shape(shape)
    require_broadcast_to(array.shape, sizes)
    return read_only(sizes, array.dtype)


@rule(np.broadcast_arrays)
def broadcast_arrays(*args: Array, subok: bool = False) -> tuple[Array, ...]:
    shape = broadcast(*(array.shape for array in args))
    return tuple(array.viewed_as(shape) for array in args)


@rule(np.broadcast_shapes)
def broadcast_shapes(*args: object) -> Shape:
    return broadcast(*map(as_shape, args))


@shape_rule(np.flip, np.fliplr, np.flipud, view=True)
def flip(m: Array, axis: Integers | None = None) -> Shape:
    return m.shape


@shape_rule(np.roll, shift=0)
def roll(a: Array, shift: object, axis: Integers | None = None) -> Shape:
    return a.shape


@shape_rule(np.rot90, view=True)
def rot90(m: Array, k: int = 1, axes: Any = (0, 1)) -> Shape:
    return swapaxes(m, *axes).shape if k % 2 else m.shape


@rule(np.diagonal)
def diagonal(a: Array, offset: SupportsIndex = 0, axis1: int = 0, axis2: int = 1) -> Array:
    probe(np.diagonal, a, 0, axis1, axis2)
    shift, axes = as_size(offset), axis_tuple((axis1, axis2), a.ndim)
    rows, columns = a.shape[axis1] + min_dim(shift, 0), a.shape[axis2] - max_dim(shift, 0)
    others = [size for axis, size in enumerate(a.shape) if axis not in axes]
    return read_only((*others, max_dim(min_dim(rows, columns), 0)), a.dtype)


@rule(sliding_window_view)
def sliding_windows(
    x: Array,
    window_shape: Integers,
    axis: Integers | None = None,
    *,
    subok: bool = False,
    writeable: bool = False,
) -> Array:
    window, sizes = as_shape(window_shape), list(x.shape)
    axes = range(x.ndim) if axis is None else [axis_index(one, x.ndim) for one in listed(axis)]
    if len(window) != len(axes):
        raise ValueError(f"window_shape has {len(window)} sizes for {len(axes)} axes")
    for index, width in zip(axes, window, strict=True):
        if not at_least(sizes[index], width):
            raise ValueError("window shape cannot be larger than input array shape")
        sizes[index] -= width - 1
    return x.viewed_as((*sizes, *window)) if writeable else read_only((*sizes, *window), x.dtype)


@rule(as_strided)
def strided(
    x: Array,
    shape: Integers | None = None,
    strides: Any = None,
    subok: bool = False,
    writeable: bool = True,
    **_: object,
) -> Array:
    sizes = x.shape if shape is None else as_shape(shape)
    if strides is not None and len(strides) != len(sizes):
        raise ValueError("mismatch in length of strides and shape")
    return x.viewed_as(sizes) if writeable else read_only(sizes, x.dtype)


@shape_rule(np.packbits)
def packbits(a: Array, axis: Integers | None = None, bitorder: str = "big") -> Shape:
    shape = (a.size,) if axis is None or not a.shape else a.shape
    axis = axis_index(axis or 0, len(shape))
    return replaced(shape, axis, ceil_div(shape[axis], 8))


@shape_rule(np.unpackbits, count=None)
def unpackbits(
    a: Array, axis: Integers | None = None, count: object = None, bitorder: str = "big"
) -> Shape:
    shape = (a.size,) if axis is None or not a.shape else a.shape
    axis = axis_index(axis or 0, len(shape))
    bits = 8 * shape[axis] if count is None else as_size(count)
    return replaced(shape, axis, as_count(8 * shape[axis] + bits) if bits < 0 else bits)
