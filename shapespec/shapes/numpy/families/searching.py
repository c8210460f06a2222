"""Sorting, searching, sets and counting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np

from shapespec.core.dims import fresh_dim, max_dim, min_dim, size_bounds
from shapespec.shapes.numpy.arguments import Integers
from shapespec.shapes.numpy.array import NDARRAY, AbstractArray, Array, Shape, Size
from shapespec.shapes.numpy.operands import as_array, as_arrays, has_unknown, like, probe
from shapespec.shapes.numpy.sizes import (
    as_count,
    as_size,
    at_least,
    axis_index,
    axis_tuple,
    count_true,
    identity,
    is_int,
    known_size,
    listed,
    product,
    replaced,
    require_shape,
    size_from_data,
)
from shapespec.shapes.numpy.table import Target, rule, shape_rule

_INDEX = np.dtype(np.intp)


@shape_rule(np.sort, np.argsort)
def sort(a: Array, axis: Integers = -1, *_: object, **__: object) -> Shape:
    return (a.size,) if axis is None or not a.shape else a.shape


@rule(NDARRAY["sort"])
def sort_in_place(a: Target, *args: object, **kwargs: object) -> None:
    probe(NDARRAY["sort"], a, *args, **kwargs)


@shape_rule(np.partition, np.argpartition, kth=0)
def partition(a: Array, kth: object, axis: Any = -1, *_: object, **__: object) -> Shape:
    shape = sort(a, axis)
    size = shape[0 if axis is None else axis]
    for place in map(known_size, listed(kth)):
        unchecked = place is None or is_int(a.size, 0)
        if not unchecked and not (at_least(size - 1, place or 0) and at_least(place or 0, -size)):
            raise ValueError(f"kth(={place}) out of bounds ({size})")
    return shape


@rule(NDARRAY["partition"])
def partition_in_place(
    a: Target, kth: object, axis: Integers = -1, *args: object, **kwargs: object
) -> None:
    probe(NDARRAY["partition"], a, 0, axis, *args, **kwargs)
    partition(a, kth, axis)


@rule(np.lexsort)
def lexsort(keys: object, axis: int = -1) -> object:
    rows = as_arrays(keys) if isinstance(keys, (list, tuple)) else [as_array(keys)[0]]
    example = probe(np.lexsort, rows, axis)
    for row in rows:
        require_shape(row.shape, rows[0].shape, "a key")
    return like(example, rows[0].shape)


@shape_rule(np.searchsorted, sorter=None)
def searchsorted(a: Array, v: Array, side: str = "left", sorter: Array | None = None) -> Shape:
    if sorter is not None:
        require_shape(sorter.shape, a.shape, "sorter")
    return v.shape


@shape_rule(np.digitize)
def digitize(x: Array, bins: Array, right: bool = False) -> Shape:
    return x.shape


@rule(np.nonzero)
def nonzero(a: Array) -> tuple[Array, ...]:
    if not a.shape:
        raise ValueError("Calling nonzero on 0d arrays is not allowed.")
    return tuple(flatnonzero(a) for _ in a.shape)


@rule(np.flatnonzero)
def flatnonzero(a: Array) -> Array:
    return AbstractArray((count_true(a),), _INDEX)


@rule(np.argwhere)
def argwhere(a: Array) -> Array:
    return AbstractArray((count_true(a), a.ndim), _INDEX)


def _some_of(most: Size, *recipe: object) -> Size:
    """At least one, if there is any."""
    return size_from_data(recipe, most, int(size_bounds(most)[0] > 0))


@shape_rule(np.unique)
def unique(
    ar: Array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Integers | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> object:
    shape = (ar.size,) if axis is None else ar.shape
    index = axis_index(axis or 0, len(shape))
    count = _some_of(shape[index], "unique", identity(ar), axis, equal_nan)
    shapes = [replaced(shape, index, count)]
    shapes += [(count,)] * bool(return_index)
    shapes += [ar.shape if axis is None else (shape[index],)] * bool(return_inverse)
    shapes += [(count,)] * bool(return_counts)
    return shapes if len(shapes) > 1 else shapes[0]


@shape_rule(np.unique_values, np.unique_counts, np.unique_inverse, np.unique_all)
def unique_parts(func: Callable[..., object], x: Array) -> object:
    wanted = [func in (np.unique_all, one) for one in (None, np.unique_inverse, np.unique_counts)]
    return unique(x, wanted[0], wanted[1], wanted[2], equal_nan=False)


@shape_rule(np.isin)
def isin(element: Array, test_elements: Array, *_: object, **__: object) -> Shape:
    return element.shape


@shape_rule(np.union1d)
def union(ar1: Array, ar2: Array) -> Shape:
    return (_some_of(ar1.size + ar2.size, object()),)


@shape_rule(np.intersect1d)
def intersection(
    ar1: Array, ar2: Array, assume_unique: bool = False, return_indices: bool = False
) -> object:
    shape = (fresh_dim("n", 0, min_dim(ar1.size, ar2.size)),)
    return [shape] * 3 if return_indices else shape


@shape_rule(np.setdiff1d, np.setxor1d)
def difference(
    func: Callable[..., object], ar1: Array, ar2: Array, assume_unique: bool = False
) -> Shape:
    return (fresh_dim("n", 0, ar1.size if func is np.setdiff1d else ar1.size + ar2.size),)


@shape_rule(np.trim_zeros)
def trim_zeros(filt: Array, trim: str = "fb", axis: Integers | None = None) -> Shape:
    if filt.ndim > 1 and np.lib.NumpyVersion(np.__version__) < "2.2.0":
        row = product(filt.shape[1:])  # it takes each row for one number
        if at_least(filt.shape[0], 1) and at_least(row, 2):
            raise ValueError("The truth value of an array with more than one element is ambiguous")
        return (fresh_dim("n", 0, filt.shape[0]), *filt.shape[1:])
    axes = range(filt.ndim) if axis is None else axis_tuple(axis, filt.ndim)
    return tuple(fresh_dim("n", 0, n) if i in axes else n for i, n in enumerate(filt.shape))


@shape_rule(np.bincount, minlength=0)
def bincount(x: Array, weights: Array | None = None, minlength: SupportsIndex = 0) -> object:
    least = as_count(minlength, "lengths")
    if is_int(x.size, 0):
        return AbstractArray((least,), _INDEX)
    if weights is not None:
        require_shape(weights.shape, x.shape, "weights")
    if x.value is not None:
        return (max_dim(int(x.value.max()) + 1, least),)
    if type(least) is int:
        return (size_from_data(("bins", identity(x)), None, least),)
    return (max_dim(size_from_data(("bins", identity(x)), None, 0), least),)


@rule(np.histogram)
def histogram(
    a: Array,
    bins: object = 10,
    range: object = None,
    density: object = None,
    weights: Array | None = None,
) -> object:
    if weights is not None:
        require_shape(weights.shape, a.shape, "weights")
    edges = None if isinstance(bins, str) else as_array(bins)
    if edges is None:
        count, mild = fresh_dim("n", 1), bins
    elif edges.shape:
        count, mild = max_dim(edges.shape[0] - 1, 0), np.zeros((2,) * edges.ndim, edges.dtype)
    else:
        count, mild = as_size(bins), 1
        if not at_least(count, 1):
            raise ValueError("`bins` must be positive, when an integer")
    limits = range if range is None or not has_unknown([range]) else (0, 2)
    return like(probe(np.histogram, a, mild, limits, density, weights), [(count,), (count + 1,)])
