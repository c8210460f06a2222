"""Constructors."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from shapespec.core.dims import Dim, ceil_div, fresh_dim, max_dim
from shapespec.shapes.numpy.arguments import Integers
from shapespec.shapes.numpy.array import AbstractArray, Array, DType, Shape, Size, read_only
from shapespec.shapes.numpy.families.reshaping import diagonal
from shapespec.shapes.numpy.operands import as_array, probe
from shapespec.shapes.numpy.sizes import (
    as_count,
    as_shape,
    as_size,
    at_least,
    axis_index,
    broadcast,
    exact_quotient,
    replaced,
    require_assignable,
)
from shapespec.shapes.numpy.symbols import symbol_of
from shapespec.shapes.numpy.table import always_abstract, rule, shape_rule


def _blank(shape: Shape, dtype: DTypeLike) -> Array:
    element = np.empty(0, dtype)
    return AbstractArray(shape + element.shape[1:], element.dtype)


@rule(np.zeros, np.ones, np.empty)
def blank(shape: Integers, dtype: Any = None, order: str = "C", **_: object) -> Array:
    return _blank(as_shape(shape), dtype)


@rule(np.full)
def full(
    shape: Integers,
    fill_value: Array,
    dtype: DTypeLike | None = None,
    order: str = "C",
    **_: object,
) -> Array:
    sizes = as_shape(shape)
    require_assignable(fill_value.shape, sizes)
    return AbstractArray(sizes, probe(np.full, 1, fill_value, dtype).dtype)


@rule(np.zeros_like, np.ones_like, np.empty_like)
def blank_like(
    a: Array,
    dtype: DTypeLike | None = None,
    order: str = "K",
    subok: bool = True,
    shape: Integers | None = None,
    **_: object,
) -> Array:
    return _blank(
        a.shape if shape is None else as_shape(shape), a.dtype if dtype is None else dtype
    )


@rule(np.full_like)
def full_like(
    a: Array, fill_value: Array, dtype: DTypeLike | None = None, *args: Any, **kwargs: Any
) -> Array:
    model = blank_like(a, dtype, *args, **kwargs)
    return full(model.shape, fill_value, model.dtype)


@rule(np.arange)
def arange(
    start: Array | None = None,
    stop: Array | None = None,
    step: Array | None = None,
    dtype: DTypeLike | None = None,
    **_: object,
) -> Array:
    if stop is None:
        start, stop = None, start
    if stop is None:
        raise TypeError("arange() requires stop to be specified.")
    ends = [as_array(0) if start is None else start, stop, as_array(1) if step is None else step]
    if any(end.shape for end in ends):
        raise TypeError("arange needs scalars")
    if dtype is None:
        dtype = np.result_type(int, *(end.dtype for end in ends))
    first, last, stride = symbols = [symbol_of(end) for end in ends]
    length: Size
    if all(end.value is not None for end in ends):
        length = math.ceil((ends[1].value - ends[0].value) / ends[2].value)
    elif all(isinstance(symbol, (int, Dim)) for symbol in symbols):
        length = ceil_div(last - first, stride)
    elif start is None and step is None and stop.dtype.kind in "iu":
        length = as_size(stop)
    else:
        length = fresh_dim()
    return AbstractArray((max_dim(length, 0),), np.dtype(dtype))


def _spaced(start: Array, stop: Array, num: SupportsIndex, axis: int) -> Shape:
    shape = broadcast(start.shape, stop.shape)
    axis = axis_index(axis, len(shape) + 1)
    return (*shape[:axis], as_count(num, "numbers of samples"), *shape[axis:])


@shape_rule(np.linspace, num=2)
def linspace(
    start: Array,
    stop: Array,
    num: SupportsIndex = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    **_: object,
) -> object:
    shape = _spaced(start, stop, num, axis)
    return [shape, broadcast(start.shape, stop.shape)] if retstep else shape


@shape_rule(np.logspace, num=2)
def logspace(
    start: Array,
    stop: Array,
    num: SupportsIndex = 50,
    endpoint: bool = True,
    base: object = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Shape:
    return _spaced(start, stop, num, axis)


@shape_rule(np.geomspace, num=2)
def geomspace(
    start: Array,
    stop: Array,
    num: SupportsIndex = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Shape:
    return _spaced(start, stop, num, axis)


@rule(np.eye)
def eye(
    N: SupportsIndex,
    M: SupportsIndex | None = None,
    k: SupportsIndex = 0,
    dtype: Any = float,
    order: str = "C",
    **_: object,
) -> Array:
    return _blank(as_shape((N, N if M is None else M)), dtype)


@rule(np.identity)
def identity(n: SupportsIndex, dtype: DTypeLike | None = None, **_: object) -> Array:
    return eye(n, dtype=dtype)


@rule(np.tri)
def tri(
    N: SupportsIndex,
    M: SupportsIndex | None = None,
    k: SupportsIndex = 0,
    dtype: DTypeLike = float,
    **_: object,
) -> Array:
    return _blank(tuple(max_dim(as_size(n), 0) for n in (N, N if M is None else M)), dtype)


@rule(np.indices)
def indices(dimensions: object, dtype: DTypeLike = int, sparse: bool = False) -> object:
    shape = as_shape(dimensions)
    if not sparse:
        return _blank((len(shape), *shape), dtype)
    return tuple(_blank(replaced((1,) * len(shape), i, n), dtype) for i, n in enumerate(shape))


@rule(np.meshgrid)
def meshgrid(*xi: Array, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> object:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    shapes = [replaced((1,) * len(xi), axis, x.size) for axis, x in zip(axes, xi, strict=True)]
    if not sparse:
        shapes = [broadcast(*shapes)] * len(xi)
    return tuple(AbstractArray(shape, x.dtype) for shape, x in zip(shapes, xi, strict=True))


def _triangle(n: Size) -> Size:
    side = max_dim(n, 0)
    count: Size = side * (side + 1) // 2
    return count


@rule(np.tril_indices, np.triu_indices)
def triangle_indices(
    func: Callable[..., object], n: SupportsIndex, k: SupportsIndex = 0, m: object = None
) -> tuple[Array, Array]:
    rows, columns, shift = as_count(n), as_count(n if m is None else m), as_size(k)
    if func is np.triu_indices:
        rows, columns, shift = columns, rows, -shift
    count = _triangle(rows + shift) - _triangle(shift)
    count += _triangle(shift - columns) - _triangle(rows + shift - columns)
    return _blank((count,), np.intp), _blank((count,), np.intp)


@rule(np.diag_indices)
def diag_indices(n: SupportsIndex, ndim: int = 2) -> tuple[Array, ...]:
    return (_blank((max_dim(as_size(n), 0),), np.intp),) * ndim


@rule(np.hanning, np.hamming, np.blackman, np.bartlett, np.kaiser)
def window(M: SupportsIndex, beta: object = None) -> Array:
    return _blank((max_dim(as_size(M), 0),), float)


@shape_rule(np.vander, N=1)
def vander(x: Array, N: SupportsIndex | None = None, increasing: bool = False) -> Shape:
    return x.shape[0], x.shape[0] if N is None else as_count(N)


@rule(np.diagflat)
def diagflat(v: Array, k: SupportsIndex = 0) -> Array:
    return AbstractArray((v.size + abs(as_size(k)),) * 2, v.dtype)


@rule(np.diag)
def diag(v: Array, k: SupportsIndex = 0) -> Array:
    if v.ndim not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    return diagflat(v, k) if v.ndim == 1 else diagonal(v, k)


def memmap(
    filename: Any,
    dtype: DTypeLike = np.uint8,
    mode: str = "r+",
    offset: SupportsIndex = 0,
    shape: Integers | None = None,
    order: str = "C",
) -> Array:
    """Only the file's size is read, and a file is never made or changed."""
    modes = {"readonly": "r", "copyonwrite": "c", "readwrite": "r+", "write": "w+"}
    mode = modes.get(mode, mode)
    if mode not in modes.values():
        raise ValueError(f"mode must be one of {', '.join([*modes.values(), *modes])}")
    if mode == "w+" and shape is None:
        raise ValueError("shape must be given if mode == 'w+'")
    item: DType = np.dtype(dtype)
    if mode == "w+":
        return _blank(as_shape(shape), item)
    stored = os.stat(filename.fileno() if hasattr(filename, "fileno") else filename).st_size
    available = stored - as_size(offset)
    if shape is None:
        if not stored:
            raise ValueError("cannot mmap an empty file")
        message = "Size of available data is not a multiple of the data-type size."
        shape = exact_quotient(available, item.itemsize, message)
    array = _blank(as_shape(shape), item)
    if mode != "r+" and not at_least(available, array.nbytes):
        raise ValueError("mmap length is greater than file size")
    return read_only(array.shape, array.dtype) if mode == "r" else array


always_abstract(np.memmap, memmap)
