"""Reading sizes from arguments, and the demands that NumPy makes of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from shapespec.core.dims import (
    Dim,
    decide_equal,
    depends_on_data,
    fresh_dim,
    size_bounds,
    undecided,
)
from shapespec.core.struct import MAX_RANK
from shapespec.shapes.numpy.array import AbstractScalar, Array, Shape, Size, is_abstract


def show(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))}{',' if len(shape) == 1 else ''})"


def product(sizes: Iterable[Any]) -> Size:
    total: Size = math.prod(sizes)
    return total


def is_int(size: Size, number: int) -> bool:
    return type(size) is int and size == number


def same(a: Size, b: Size) -> bool:
    if a is b:
        return True
    return a == b if type(a) is int and type(b) is int else decide_equal(a, b) is True


def mismatch(a: Size, b: Size, message: str, kind: type[Exception] = ValueError) -> NoReturn:
    """Two sizes must be equal and are not. That is no fault if data or a bound may settle it."""
    gap = a - b
    if isinstance(gap, Dim) and decide_equal(a, b) is None:
        if depends_on_data(gap) or not gap.is_polynomial:
            undecided(f"{a} == {b}", gap, -gap)
        message += f"; {a} is not {b} at every size"
    raise kind(message)


def require_same(a: Size, b: Size, what: str, kind: type[Exception] = ValueError) -> None:
    if not same(a, b):
        mismatch(a, b, f"{what}: {a} and {b} differ", kind)


def require_shape(got: Shape, wanted: Shape, what: str) -> None:
    if len(got) != len(wanted):
        raise ValueError(f"{what} has shape {show(got)}, but {show(wanted)} is needed")
    for a, b in zip(got, wanted, strict=True):
        if not same(a, b):
            mismatch(a, b, f"{what} has shape {show(got)}, but {show(wanted)} is needed")


def at_least(a: Size, b: Size) -> bool:
    """Whether a demand for `a >= b` is met. Like any value, a size from data is not checked."""
    if type(b) is int and size_bounds(a)[0] >= b:
        return True
    slack = a - b
    if type(slack) is int:
        return slack >= 0
    low, high = size_bounds(slack)
    if low < 0 <= high and not depends_on_data(slack):
        undecided(f"{a} >= {b}", slack)
    return bool(high >= 0)


def exact_quotient(total: Size, parts: Size, message: str) -> Size:
    quotient: Size = total // parts
    if not same(quotient * parts, total) and not depends_on_data(total - quotient * parts):
        if decide_equal(total % parts, 0) is None:
            undecided(f"{parts} divides {total}", -(total % parts))
        raise ValueError(message)
    return quotient


def broadcast(*shapes: Shape) -> Shape:
    merged = shapes[0] if shapes else ()
    for shape in shapes:
        if shape is merged or not shape:
            continue
        if len(shape) == len(merged) and all(map(operator.is_, shape, merged)):
            continue
        long, short = (merged, shape) if len(merged) >= len(shape) else (shape, merged)
        sizes = list(long)
        for axis, new in enumerate(short, len(long) - len(short)):
            old = sizes[axis]
            if old is new or (type(new) is int and new == 1):
                continue
            if type(old) is int and old == 1:
                sizes[axis] = new
            elif not same(old, new) and not same(new, 1):
                for size in (old, new):
                    if depends_on_data(size) and decide_equal(size, 1) is None:
                        undecided(f"{old} and {new} broadcast", size)
                if not same(old, 1):
                    listed = " ".join(map(show, shapes))
                    message = f"operands could not be broadcast together with shapes {listed}"
                    mismatch(old, new, message)
                sizes[axis] = new
        merged = tuple(sizes)
    return merged


def require_broadcast_to(source: Shape, target: Shape) -> None:
    def message() -> str:
        return f"could not broadcast an array from shape {show(source)} into shape {show(target)}"

    if len(source) > len(target):
        raise ValueError(message())
    for a, b in zip(reversed(source), reversed(target), strict=False):
        if not is_int(a, 1) and not same(a, b) and not same(a, 1):
            mismatch(a, b, message())


def require_assignable(source: Shape, target: Shape) -> None:
    """Assignment also drops leading axes of size 1."""
    while len(source) > len(target) and same(source[0], 1):
        source = source[1:]
    require_broadcast_to(source, target)


def known_size(value: Any) -> Size | None:
    """An integer argument as a size; None for an integer that comes from data."""
    if type(value) is int or type(value) is Dim:
        return value
    if is_abstract(value) and value.value is None and not value.shape and value.dtype.kind in "iu":
        symbol = value.symbol if isinstance(value, AbstractScalar) else None
        return symbol if isinstance(symbol, (int, Dim)) else None
    return operator.index(value)


def as_size(value: Any) -> Size:
    """An argument that counts something. One from data gets a name, the same at each use."""
    size = known_size(value)
    if size is None:
        size = size_from_data(("count", identity(value)), None)
        if isinstance(value, AbstractScalar):
            value.symbol = size
    return size


def as_count(value: object, what: str = "dimensions") -> Size:
    size = as_size(value)
    if not at_least(size, 0):
        raise ValueError(f"negative {what} are not allowed")
    return size


def listed(value: Any) -> list[Any]:
    """One integer or a sequence of them, as a list."""
    if type(value) is tuple or type(value) is list:
        return list(value)
    if getattr(value, "ndim", 0) or isinstance(value, (tuple, list, range)):
        return list(value)
    return [value]


def as_shape(value: object) -> Shape:
    sizes = listed(value)
    if len(sizes) > MAX_RANK:
        raise ValueError(f"maximum supported dimension for an ndarray is {MAX_RANK}")
    if any(type(size) is bool for size in sizes):
        raise TypeError("an integer is required")
    return tuple(map(as_count, sizes))


def identity(array: Array) -> Any:
    """A token that is equal only for arrays that are known to hold the same values."""
    if array.sliced_from is not None:
        source, index = array.sliced_from
        ends = [
            end
            for part in index
            if type(part) is slice
            for end in (part.start, part.stop, part.step)
        ]
        if not any(map(is_abstract, ends)):
            return token_for(identity(source), repr(index))
    if array.origin is None:
        array.origin = object()
    writes = array.storage.writes if array.storage is not None else 0
    return (array.origin, id(array), writes) if writes else array.origin


@lru_cache(maxsize=4096)
def token_for(*recipe: object) -> object:
    return object()


@lru_cache(maxsize=4096)
def size_from_data(recipe: tuple[Any, ...], most: Size | None, least: int = 0) -> Size:
    """A fresh dim, or the one that the same recipe gave before."""
    return fresh_dim("n", least, most)


def count_true(mask: Array) -> Size:
    if mask.value is not None:
        return int(np.count_nonzero(mask.value))
    return size_from_data(("true", identity(mask)), mask.size)


def axis_index(axis: Any, ndim: int) -> int:
    index = operator.index(axis)
    if not -ndim <= index < ndim:
        raise np.exceptions.AxisError(index, ndim)
    return index % ndim


def axis_tuple(axis: object, ndim: int) -> tuple[int, ...]:
    axes = tuple([axis_index(one, ndim) for one in listed(axis)])
    if len(set(axes)) != len(axes):
        raise ValueError("repeated axis")
    return axes


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return shape[:axis] + sizes + shape[axis + 1 :]
