"""Conversion and inspection."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shapespec.core.dims import Dim, decide_equal
from shapespec.shapes.numpy.arguments import Integers
from shapespec.shapes.numpy.array import (
    CALLS,
    NDARRAY,
    PYTHON_TYPES,
    AbstractArray,
    AbstractNumber,
    AbstractScalar,
    Array,
    DType,
    Size,
    scalar_of,
)
from shapespec.shapes.numpy.errors import needs_values, unsupported
from shapespec.shapes.numpy.families.indexing import check_index, getitem
from shapespec.shapes.numpy.known import MAX_KNOWN_SIZE
from shapespec.shapes.numpy.operands import as_array, probe
from shapespec.shapes.numpy.sizes import axis_tuple, exact_quotient, known_size, product
from shapespec.shapes.numpy.symbols import Comparison, elements_of, symbol_of
from shapespec.shapes.numpy.table import rule


def cast_dtype(source: Array, dtype: DTypeLike) -> DType:
    if dtype is None:
        return source.dtype
    wanted: DType = np.dtype(dtype)
    if wanted.itemsize:
        return wanted
    if source.dtype.kind == "O":
        needs_values("the length of strings made from objects")
    sized: DType = np.empty(0, source.dtype).astype(wanted).dtype
    return sized


def _source(value: object, dtype: DTypeLike) -> Array:
    try:
        return as_array(value)
    except ValueError:
        if dtype is not None and np.dtype(dtype).kind == "O":
            needs_values("an object array of items with different shapes")
        raise


@rule(np.array)
def array(
    object: object, dtype: Any = None, *, copy: object = True, ndmin: int = 0, **_: object
) -> Array:
    source = _source(object, dtype)
    copy = {"ALWAYS": True, "NEVER": False}.get(copy.name) if isinstance(copy, Enum) else copy
    shape, wanted = (1,) * (ndmin - source.ndim) + source.shape, cast_dtype(source, dtype)
    if copy or wanted != source.dtype or not source.mutable:
        if copy is False:
            raise ValueError("Unable to avoid copy while creating an array as requested.")
        new = AbstractArray(shape, wanted)
        new.elements = elements_of(source) if wanted.kind == "i" and wanted.itemsize >= 4 else None
        return new
    return source if len(shape) == source.ndim else source.viewed_as(shape)


@rule(np.asarray, np.asanyarray, np.asarray_chkfinite, np.require)
def asarray(
    a: object,
    dtype: DTypeLike | None = None,
    order: object = None,
    *,
    copy: bool | None = None,
    **_: object,
) -> Array:
    return array(a, dtype, copy=copy)


@rule(np.ascontiguousarray, np.asfortranarray)
def contiguous(a: Array, dtype: DTypeLike | None = None, **_: object) -> Array:
    return array(a, dtype, copy=a.shared_storage().read_only or None, ndmin=1)


@rule(np.copy)
def copy(a: Array, order: str = "K", subok: bool = False) -> Array:
    return AbstractArray(a.shape, a.dtype)


@rule(NDARRAY["copy"])
def copy_method(a: Array, order: str = "C") -> Array:
    return AbstractArray(a.shape, a.dtype) if a.mutable else a


@rule(NDARRAY["astype"], np.astype)
def astype(
    x: Array,
    dtype: DTypeLike,
    order: str = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
    device: str | None = None,
) -> Array:
    wanted = cast_dtype(x, float if dtype is None else dtype)
    if casting not in ("unsafe", "same_value") and not np.can_cast(x.dtype, wanted, casting):
        raise TypeError(
            f"Cannot cast array data from {x.dtype} to {wanted} by the rule {casting!r}"
        )
    if not x.mutable:
        exact = isinstance(symbol_of(x), (int, Dim)) and wanted.itemsize >= 4
        return scalar_of(symbol_of(x) if exact else None, wanted)
    return x if not copy and wanted == x.dtype else AbstractArray(x.shape, wanted)


def cast(kind: type, value: object) -> Any:
    """A call of a scalar type, such as `np.float32(x)`."""
    source = as_array(value)
    return CALLS[np.astype](
        source if source.shape else scalar_of(symbol_of(source), source.dtype), kind
    )


@rule(NDARRAY["view"])
def view(a: Array, dtype: DTypeLike | None = None, type: object = None) -> Array:
    wanted = a.dtype if dtype is None or dtype is np.ndarray else np.dtype(dtype)
    if wanted.kind == "O" and a.dtype.kind != "O":
        unsupported("numpy.ndarray.view as another class")
    if wanted.itemsize == a.itemsize:
        return a.viewed_as(a.shape, wanted)
    if not a.shape:
        raise ValueError("Changing the dtype of a 0d array needs an unchanged itemsize")
    message = "the size of the new dtype must divide the size in bytes of the last axis"
    last = exact_quotient(a.shape[-1] * a.itemsize, wanted.itemsize, message)
    return a.viewed_as((*a.shape[:-1], last), wanted)


def _has_one_element(a: Array) -> bool:
    one = decide_equal(a.size, 1)
    return bool(a.size == 1) if one is None else one


@rule(NDARRAY["item"])
def item(a: Array, *args: object) -> object:
    index = args[0] if len(args) == 1 else args
    if not args and not _has_one_element(a):
        raise ValueError("can only convert an array of size 1 to a Python scalar")
    if args and type(index) is tuple and len(index) != 1:
        if len(index) != a.ndim:
            raise ValueError("incorrect number of indices for array")
        getitem(a, index)
    elif args:
        check_index(known_size(index[0] if type(index) is tuple else index) or 0, a.size, 0)
    kind = float if a.dtype.name.startswith(("bfloat", "float")) else PYTHON_TYPES.get(a.dtype.kind)
    if kind is None:
        needs_values(f"a Python object from {a!r}")
    symbol = symbol_of(a)
    if kind is int and isinstance(symbol, (int, Dim)):
        return symbol
    return scalar_of(symbol, kind, AbstractNumber)


@rule(NDARRAY["tolist"])
def tolist(a: Array) -> Any:
    if not a.shape:
        return item(a)
    if int(a.size) > MAX_KNOWN_SIZE:
        needs_values(f"the list of all that is in {a!r}")
    return [tolist(row) for row in a]


@rule(NDARRAY["__bool__"])
def truth(a: Array) -> bool:
    if decide_equal(a.size, 0):
        return bool(np.empty(0))  # an error since NumPy 2.2
    if decide_equal(a.size, 1) is False:
        raise ValueError(f"The truth value of an array {a!r} is ambiguous. Use a.any() or a.all()")
    symbol = a.symbol if isinstance(a, AbstractScalar) else None
    if isinstance(symbol, Comparison):
        return bool(symbol.test(symbol.left, symbol.right))
    if isinstance(symbol, (int, Dim)):
        return bool(symbol)
    needs_values(f"a branch on {a!r}")


@rule(np.shape, np.ndim)
def attribute(func: Callable[..., object], a: Array) -> object:
    return getattr(a, func.__name__)


@rule(np.size)
def size(a: Array, axis: Integers | None = None) -> Size:
    return a.size if axis is None else product(a.shape[i] for i in axis_tuple(axis, a.ndim))


@rule(np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj, np.common_type)
def about_dtypes(func: Callable[..., object], *args: object, **kwargs: object) -> object:
    return probe(func, *args, **kwargs)


@rule(np.save, np.savez, np.savez_compressed, np.savetxt)
def save(*_: object, **__: object) -> None:
    """There are no values to save, so no file is touched."""
