"""Joining, splitting, repeating and padding."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shapespec.core.dims import min_dim
from shapespec.shapes.numpy.arguments import Integers
from shapespec.shapes.numpy.array import CALLS, AbstractArray, Array, Shape, Size
from shapespec.shapes.numpy.errors import unsupported
from shapespec.shapes.numpy.families.indexing import (
    check_index,
    check_indices,
    getitem,
    slice_length,
)
from shapespec.shapes.numpy.families.reshaping import raised
from shapespec.shapes.numpy.operands import Arrays, as_array, as_arrays, probe
from shapespec.shapes.numpy.sizes import (
    as_count,
    as_shape,
    at_least,
    axis_index,
    count_true,
    exact_quotient,
    identity,
    is_int,
    listed,
    mismatch,
    replaced,
    require_assignable,
    require_broadcast_to,
    require_shape,
    same,
    show,
    size_from_data,
)
from shapespec.shapes.numpy.table import into, rule


def joined(shapes: list[Shape], axis: Integers) -> Shape:
    if not shapes:
        raise ValueError("need at least one array to concatenate")
    first = shapes[0]
    if not first:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = axis_index(axis, len(first))
    length = first[axis]
    for shape in shapes[1:]:
        if len(shape) != len(first):
            raise ValueError(
                "all the input arrays must have same number of dimensions, but there are "
                f"shapes {show(first)} and {show(shape)}"
            )
        for index, size in enumerate(shape):
            if size is not first[index] and index != axis and not same(size, first[index]):
                message = (
                    f"all the input array dimensions except for the concatenation axis {axis} "
                    f"must match exactly, but there are shapes {show(first)} and {show(shape)}"
                )
                mismatch(first[index], size, message)
        length += shape[axis]
    return replaced(first, axis, length)


def _output(
    parts: Arrays, shape: Shape, out: Array | None, dtype: object, casting: object
) -> Array:
    first = parts[0].dtype
    if dtype is None and out is None and not [1 for part in parts if part.dtype is not first]:
        return AbstractArray(shape, first if first.isnative else np.result_type(first))
    if out is not None and dtype is not None:
        raise TypeError("only one of `out` and `dtype` may be given")
    kinds = [AbstractArray((1,), one) for one in dict.fromkeys(part.dtype for part in parts)]
    wanted = dtype if out is None else out.dtype
    found = probe(np.concatenate, kinds, dtype=wanted, casting=casting).dtype
    return AbstractArray(shape, found) if out is None else into(out, shape)


def _parts(arrays: object) -> tuple[Arrays, Size]:
    """The arrays, and how often they repeat: an array of rows stands for any number of them."""
    if type(arrays) is AbstractArray and arrays.shape and not is_int(arrays.shape[0], 0):
        return [arrays.viewed_as(arrays.shape[1:])], arrays.shape[0]
    return as_arrays(arrays), 1


def _times(shape: Shape, axis: int, repeats: Size) -> Shape:
    return (
        shape if is_int(repeats, 1) else replaced(shape, axis % len(shape), shape[axis] * repeats)
    )


@rule(np.concatenate)
def concatenate(
    arrays: object,
    axis: Any = 0,
    out: Array | None = None,
    *,
    dtype: DTypeLike | None = None,
    casting: str = "same_kind",
) -> Array:
    parts, repeats = _parts(arrays)
    shape = joined([(part.size,) if axis is None else part.shape for part in parts], axis or 0)
    if axis is None and dtype is None and out is None:
        weakly = probe(np.concatenate, parts, None, casting=casting)  # as Python numbers are here
        return AbstractArray(_times(shape, 0, repeats), weakly.dtype)
    return _output(parts, _times(shape, axis or 0, repeats), out, dtype, casting)


@rule(np.stack)
def stack(
    arrays: object,
    axis: int = 0,
    out: Array | None = None,
    *,
    dtype: DTypeLike | None = None,
    casting: str = "same_kind",
) -> Array:
    parts, repeats = _parts(arrays)
    if not parts:
        raise ValueError("need at least one array to stack")
    shape = parts[0].shape
    for part in parts:
        if part.shape is not shape:
            require_shape(part.shape, shape, "all input arrays must have the same shape: one")
    axis = axis_index(axis, len(shape) + 1)
    return _output(parts, (*shape[:axis], len(parts) * repeats, *shape[axis:]), out, dtype, casting)


@rule(np.vstack, np.hstack, np.dstack, np.column_stack)
def named_stack(
    func: Callable[..., object],
    tup: object,
    *,
    dtype: DTypeLike | None = None,
    casting: str = "same_kind",
) -> Array:
    parts, repeats = _parts(tup)
    if dtype is not None and func in (np.dstack, np.column_stack):
        raise TypeError(f"{func.__name__}() got an unexpected keyword argument 'dtype'")
    rank, axis = {np.vstack: (2, 0), np.hstack: (1, 1), np.dstack: (3, 2)}.get(func, (2, 1))
    shapes = [raised(part.shape, rank) for part in parts]
    if func is np.column_stack:
        shapes = [(part.size, 1) if part.ndim < 2 else part.shape for part in parts]
    if shapes and len(shapes[0]) == 1:
        axis = 0
    return _output(parts, _times(joined(shapes, axis), axis, repeats), None, dtype, casting)


@rule(np.append)
def append(arr: Array, values: Array, axis: Integers | None = None) -> Array:
    return concatenate([AbstractArray(part.shape, part.dtype) for part in (arr, values)], axis)


@rule(type(np.r_).__getitem__)
def concatenator(self: Any, key: object) -> Array:
    items = key if type(key) is tuple else (key,)
    if any(
        type(item) is str or (type(item) is slice and np.iscomplexobj(item.step)) for item in items
    ):
        unsupported("numpy.r_ or numpy.c_ with a string or an imaginary step")
    parts = [
        as_array(CALLS[np.arange](x.start or 0, x.stop, x.step) if type(x) is slice else x)
        for x in items
    ]
    dtype = probe(np.result_type, *parts)
    if self is np.r_:
        return AbstractArray(joined([part.shape or (1,) for part in parts], 0), dtype)
    shapes = [(part.size, 1) if part.ndim < 2 else part.shape for part in parts]
    return AbstractArray(joined(shapes, -1), dtype)


@rule(np.block)
def block(arrays: Any) -> Array:
    leaves: Arrays = []

    def depth_of(node: object) -> int:
        if type(node) is tuple:
            raise TypeError("only lists can be used to arrange blocks, not tuples")
        if type(node) is not list:
            leaves.append(as_array(node))
            return 0
        depths = set(map(depth_of, node))
        if len(depths) != 1:
            raise ValueError("a list of blocks is empty, or the list depths are mismatched")
        return 1 + depths.pop()

    def shape_of(node: Any, depth: int) -> Shape:
        if depth:
            return joined([shape_of(child, depth - 1) for child in node], -depth)
        shape = as_array(node).shape
        return (1,) * (ndim - len(shape)) + shape

    levels = depth_of(arrays)
    ndim = max(levels, *(leaf.ndim for leaf in leaves))
    return _output(leaves, shape_of(arrays, levels), None, None, "same_kind")


@rule(np.split, np.array_split)
def split(
    func: Callable[..., object], ary: Array, indices_or_sections: Any, axis: int = 0
) -> list[Array]:
    if not -ary.ndim <= axis < ary.ndim:
        raise IndexError(f"axis {axis} is out of bounds for array of dimension {ary.ndim}")
    size, cuts = ary.shape[axis], indices_or_sections
    if isinstance(cuts, (list, tuple, range)) or getattr(cuts, "shape", None):
        lengths = [slice_length(slice(*pair), size) for pair in pairwise([0, *cuts, None])]
    else:
        count = int(cuts)
        if func is np.split:
            exact_quotient(size, count, "array split does not result in an equal division")
        if count <= 0:
            raise ValueError("number sections must be larger than 0.")
        lengths = [(size + count - 1 - i) // count for i in range(count)]
    return [ary.viewed_as(replaced(ary.shape, axis % ary.ndim, n)) for n in lengths]


@rule(np.vsplit, np.hsplit, np.dsplit)
def named_split(func: Callable[..., Any], ary: Array, indices_or_sections: object) -> list[Array]:
    rank, axis = {np.vsplit: (2, 0), np.hsplit: (1, 1), np.dsplit: (3, 2)}[func]
    if ary.ndim < rank:
        raise ValueError(f"{func.__name__} only works on arrays of {rank} or more dimensions")
    return split(np.split, ary, indices_or_sections, min(axis, ary.ndim - 1))


@rule(np.unstack)
def unstack(x: Array, *, axis: int = 0) -> tuple[Array, ...]:
    if not x.shape:
        raise ValueError("Input array must be at least 1-d.")
    axis = axis_index(axis, x.ndim)
    return tuple(getitem(x, (*[slice(None)] * axis, i)) for i in range(x.shape[axis]))


@rule(np.tile)
def tile(A: Array, reps: Integers) -> Array:
    counts = as_shape(reps)
    rank = max(A.ndim, len(counts))
    sizes, times = ((1,) * (rank - len(shape)) + shape for shape in (A.shape, counts))
    return AbstractArray(tuple(a * b for a, b in zip(sizes, times, strict=True)), A.dtype)


@rule(np.repeat)
def repeat(a: Array, repeats: object, axis: Integers | None = None) -> Array:
    shape = (a.size,) if axis is None else a.shape or (1,)
    axis, counts = axis_index(axis or 0, len(shape)), as_array(repeats)
    if counts.value is None and not np.can_cast(counts.dtype, np.intp):
        raise TypeError(f"Cannot cast array data from {counts.dtype} to int64")
    require_broadcast_to(counts.shape, (shape[axis],))
    single = same(counts.size, 1)
    if counts.value is not None and is_int(shape[axis], 0):
        total: Size = 0
    elif counts.value is not None:
        total = sum(as_count(int(n)) for n in np.ravel(counts.value))
    elif single and counts.dtype.kind != "b":
        total = as_count(listed(repeats)[0])
    else:
        total = 0 if is_int(counts.size, 0) else size_from_data(("sum", identity(counts)), None)
    return AbstractArray(replaced(shape, axis, total * shape[axis] if single else total), a.dtype)


def _pad_widths(pad_width: object, ndim: int) -> list[list[Any]]:
    if isinstance(pad_width, dict):
        pairs = {axis_index(axis, ndim): listed(width) for axis, width in pad_width.items()}
        return [(pairs.get(axis, [0]) * 2)[:2] for axis in range(ndim)]
    table = as_array(pad_width)
    if table.dtype.kind != "i":
        raise TypeError("`pad_width` must be of integral type.")
    if not is_int(table.size, 1) and not (is_int(table.size, 2) and table.ndim == 1):
        require_broadcast_to(table.shape, (ndim, 2))
    rows = [pad_width] if table.ndim < 2 else listed(pad_width)
    pairs_by_axis = [(listed(row) * 2)[:2] for row in rows]
    return pairs_by_axis * ndim if len(rows) == 1 else pairs_by_axis


@rule(np.pad)
def pad(array: Array, pad_width: object, mode: str = "constant", **kwargs: object) -> Array:
    widths = [
        [as_count(n, "pad widths") for n in row] for row in _pad_widths(pad_width, array.ndim)
    ]
    if not callable(mode):
        probe(np.pad, array, 1, mode, **kwargs)
    sizes = []
    for axis, (size, (before, after)) in enumerate(zip(array.shape, widths, strict=True)):
        copies = mode not in ("constant", "empty") and not is_int(before + after, 0)
        if copies and not at_least(size, 1):
            raise ValueError(f"can't extend empty axis {axis} with the mode {mode!r}")
        sizes.append(before + size + after)
    return AbstractArray(tuple(sizes), array.dtype)


def _along(arr: Array, axis: Integers) -> tuple[Shape, int]:
    shape = (arr.size,) if axis is None else arr.shape
    return shape, axis_index(axis or 0, len(shape))


@rule(np.delete)
def delete(arr: Array, obj: object, axis: Any = None) -> Array:
    shape, axis = _along(arr, axis)
    size = shape[axis]
    removed = (
        slice_length(obj, size) if type(obj) is slice else _distinct(as_array(obj), size, axis)
    )
    return AbstractArray(replaced(shape, axis, size - removed), arr.dtype)


def _distinct(indices: Array, size: Size, axis: int) -> Size:
    if indices.dtype.kind == "b":
        require_shape(indices.shape, (size,), "the boolean argument of delete")
        return count_true(indices)
    if is_int(indices.size, 0):
        return 0
    if indices.dtype.kind not in "iu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    check_indices(indices, size, axis)
    if is_int(indices.size, 1):
        return 1
    if indices.value is None:
        return size_from_data(("distinct", identity(indices)), min_dim(size, indices.size))
    values = np.unique(indices.value).tolist()
    return len(values) - sum(a - b == size for a in values if a >= 0 for b in values if b < 0)


@rule(np.insert)
def insert(arr: Array, obj: object, values: Array, axis: Any = None) -> Array:
    shape, axis = _along(arr, axis)
    size = shape[axis]
    if type(obj) is slice:
        places = AbstractArray((slice_length(obj, size),), np.dtype(np.intp))
    else:
        places = as_array(obj)
    if places.ndim > 1:
        raise ValueError("index array argument obj to insert must be one dimensional or scalar")
    added = count_true(places) if places.dtype.kind == "b" else places.size
    if places.value is not None and places.dtype.kind != "b":
        for place in np.ravel(places.value).tolist():
            check_index(place - (place > 0), size + (place == 0), axis)
    given = values.shape
    if is_int(added, 1):
        given = (1,) * (len(shape) - len(given)) + given
        if not places.shape:
            given = (*given[1 : axis + 1], given[0], *given[axis + 1 :])
        added = given[axis]
    require_assignable(given, replaced(shape, axis, added))
    return AbstractArray(replaced(shape, axis, size + added), arr.dtype)
