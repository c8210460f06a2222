"""Indexing and assignment."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shapespec.core.dims import (
    Dim,
    ceil_div,
    decide_equal,
    fresh_dim,
    max_dim,
    min_dim,
    size_bounds,
)
from shapespec.shapes.numpy.array import (
    NDARRAY,
    AbstractArray,
    AbstractNumber,
    Array,
    Shape,
    Size,
    is_abstract,
    result,
    scalar_of,
)
from shapespec.shapes.numpy.errors import needs_values
from shapespec.shapes.numpy.operands import as_array, one_element
from shapespec.shapes.numpy.sizes import (
    at_least,
    broadcast,
    count_true,
    identity,
    is_int,
    known_size,
    mismatch,
    require_assignable,
    same,
    show,
    size_from_data,
)
from shapespec.shapes.numpy.symbols import elements_of
from shapespec.shapes.numpy.table import Target, rule

_NOT_AN_INDEX = (
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or "
    "boolean arrays are valid indices"
)
_BASIC = (int, slice, type(None), type(...))
_FIXED = (int, type(None))
_SLICE_LIMIT = 4096
_named_slices: dict[Any, tuple[Size, Any]] = {}


class Selection(NamedTuple):
    shape: Shape
    kind: str  # "element", "view", "copy", or "mask" for one mask over all axes


def slice_length(part: slice, size: Size) -> Size:
    start, stop, step = part.start, part.stop, part.step
    if start is None and stop is None and step is None:
        return size
    ends = start, stop, step
    plain = type(start) in _FIXED and type(stop) in _FIXED and type(step) in _FIXED
    if plain and type(size) is int:
        return len(range(size)[part])
    # By identity, since equal dims may differ in their bounds. The entry keeps them alive.
    key = (id(size), ends) if plain else (id(size), *map(id, ends))
    if key in _named_slices:
        return _named_slices[key][0]
    length = _slice_length(ends, size)
    if not any(map(is_abstract, ends)):
        if len(_named_slices) >= _SLICE_LIMIT:
            _named_slices.clear()
        _named_slices[key] = length, (size, ends)
    return length


def _slice_length(ends: tuple[Any, Any, Any], size: Size) -> Size:
    try:
        start, stop, step = sizes = [None if end is None else known_size(end) for end in ends]
    except TypeError:
        raise TypeError("slice indices must be integers or None") from None
    pairs = list(zip(ends, sizes, strict=True))
    if any(end is not None and known is None for end, known in pairs):
        recipe = [n if end is None or n is not None else identity(end) for end, n in pairs]
        return size_from_data(("slice", *recipe), size)
    step = 1 if step is None else step
    if not step:
        raise ValueError("slice step cannot be zero")
    forward = step > 0
    low, high = (0, size) if forward else (-1, size - 1)

    def place(end: Size | None, default: Size) -> Size:
        if end is None:
            return default
        counts_back = size_bounds(end)[0] < 0 and end < 0
        return max_dim(end + size, low) if counts_back else min_dim(end, high)

    first, last = place(start, low if forward else high), place(stop, high if forward else low)
    distance = last - first if forward else first - last
    if forward and start is not None and size_bounds(start)[0] >= 0:
        distance = last - start  # the same once it is clipped at 0, and simpler
    return ceil_div(max_dim(distance, 0), abs(step))


def check_index(index: Size, size: Size, axis: int, negative: bool = True) -> None:
    if not at_least(size - 1, index) or not at_least(index, -size if negative else 0):
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {size}")


def check_indices(indices: Array, size: Size, axis: int, negative: bool = True) -> None:
    if any(is_int(n, 0) for n in indices.shape):
        return
    if indices.value is not None:
        for index in (np.min(indices.value), np.max(indices.value)):
            check_index(int(index), size, axis, negative)
    elif is_int(size, 0) and at_least(indices.size, 1):
        raise IndexError(f"every index is out of bounds for axis {axis} with size 0")


def _as_index(part: object) -> Any:
    """A slice, None, an ellipsis, a size, or an array of integers or bools."""
    if part is None or part is ... or type(part) in (int, slice, Dim):
        return part
    if not is_abstract(part) and not isinstance(part, (bool, np.bool_, np.ndarray, list, tuple)):
        try:
            return known_size(part)
        except TypeError:
            pass
    array = as_array(part)
    if isinstance(part, (list, tuple, range)) and is_int(array.size, 0):
        array = AbstractArray(array.shape, np.dtype(np.intp))
    if array.dtype.kind not in "biu":
        raise IndexError(_NOT_AN_INDEX)
    size = None if array.shape or array.dtype.kind == "b" else known_size(array)
    return array if size is None else size


def select(array: Array, index: object) -> Selection:
    shape = array.shape
    parts = [*map(_as_index, index)] if isinstance(index, tuple) else [_as_index(index)]
    used = ellipses = 0
    advanced = False
    for part in parts:
        if part is ...:
            ellipses += 1
        elif isinstance(part, AbstractArray):
            advanced = advanced or part.dtype.kind == "b" or bool(part.shape)
            used += part.ndim if part.dtype.kind == "b" else 1
        elif part is not None:
            used += 1
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > len(shape):
        raise IndexError(
            f"too many indices for array: array is {len(shape)}-dimensional, "
            f"but {used} were indexed"
        )
    sizes: list[Size] = []
    picked: list[tuple[int, int, Shape]] = []  # place in the index, place in the result, shape
    unchecked = []
    axis = 0
    for place, part in enumerate(parts):
        taken = 1
        if part is None:
            sizes.append(1)
            taken = 0
        elif part is ...:
            taken = len(shape) - used
            sizes += shape[axis : axis + taken]
        elif type(part) is slice:
            sizes.append(slice_length(part, shape[axis]))
        elif not isinstance(part, AbstractArray):
            check_index(part, shape[axis], axis)
            picked.append((place, len(sizes), ()))
        elif part.dtype.kind == "b":
            taken = part.ndim
            _check_mask(part, shape, axis)
            picked.append((place, len(sizes), (count_true(part),)))
        else:
            unchecked.append((part, shape[axis], axis))
            picked.append((place, len(sizes), part.shape))
        axis += taken
    sizes += shape[axis:]
    block = broadcast_indices([one for *_, one in picked]) if advanced else ()
    for indices, size, axis in unchecked:
        if not indices.shape or not any(is_int(n, 0) for n in block):
            check_indices(indices, size, axis)
    if not advanced:
        return Selection(tuple(sizes), "view" if sizes or ellipses else "element")
    adjacent = picked[-1][0] - picked[0][0] == len(picked) - 1
    at = picked[0][1] if adjacent else 0
    whole_mask = len(parts) == 1 and parts[0].dtype.kind == "b" and used == len(shape)
    return Selection((*sizes[:at], *block, *sizes[at:]), "mask" if whole_mask else "copy")


def _check_mask(mask: Array, shape: Shape, first: int) -> None:
    for axis, size in enumerate(mask.shape, first):
        if not same(size, shape[axis]) and not is_int(size, 0):
            message = (
                f"boolean index did not match indexed array along axis {axis}; size of axis is "
                f"{shape[axis]} but size of corresponding boolean axis is {size}"
            )
            mismatch(size, shape[axis], message, IndexError)


def broadcast_indices(shapes: list[Shape]) -> Shape:
    try:
        return broadcast(*shapes)
    except ValueError:
        raise IndexError(
            "shape mismatch: indexing arrays could not be broadcast together with shapes "
            + " ".join(map(show, shapes))
        ) from None


def _basic_view(shape: Shape, parts: tuple[Any, ...]) -> Shape | None:
    """A shortcut for the commonest indices. All else, and every error, is left to `select`."""
    sizes: list[Size] = []
    axis, ndim, spread = 0, len(shape), False
    for part in parts:
        kind = type(part)
        if part is None:
            sizes.append(1)
        elif part is ... and not spread:
            spread, end = True, axis + ndim - len([p for p in parts if p is not None]) + 1
            if end < axis or any(type(p) not in _BASIC for p in parts):
                return None
            sizes += shape[axis:end]
            axis = end
        elif axis >= ndim:
            return None
        elif kind is slice:
            sizes.append(slice_length(part, shape[axis]))
            axis += 1
        elif kind is int and (~part if part < 0 else part) < size_bounds(shape[axis])[0]:
            axis += 1
        else:
            return None
    return (*sizes, *shape[axis:])


def _field(array: Array, index: Any) -> Array | None:
    names = index if type(index) is list and index else [index]
    if array.dtype.names is None or not all(type(name) is str for name in names):
        return None
    field = np.empty((), array.dtype)[index]
    return array.viewed_as(array.shape + field.shape, field.dtype)


@rule(NDARRAY["__getitem__"])
def getitem(array: object, index: object) -> Array:
    source = array if type(array) is AbstractArray else as_array(array)
    parts = index if type(index) is tuple else (index,)
    sliced = _basic_view(source.shape, parts)
    if sliced:
        view = source.viewed_as(sliced)
        if source.sliced_from is None:  # one level, or a loop would keep all its arrays alive
            view.sliced_from = source, parts
        return view
    field = _field(source, index) if source.dtype.names else None
    if field is not None:
        return field
    shape, kind = select(source, index)
    if kind == "view":
        return source.viewed_as(shape)
    if kind != "element":
        return AbstractArray(shape, source.dtype)
    if source.dtype.kind == "O":
        needs_values("an element of an object array")
    elements = elements_of(source)
    if elements is not None and type(index) is int:
        return scalar_of(elements[index], source.dtype)
    if source.span is not None and not source.shared_storage().writes:
        return scalar_between(*source.span, source.dtype)
    return result((), source.dtype)


def scalar_between(low: Size, high: Size, dtype: DTypeLike) -> Array:
    return scalar_of(low + fresh_dim("i", 0, high - low), dtype)


@rule(NDARRAY["__setitem__"])
def setitem(array: Target, index: object, value: object) -> None:
    field = _field(array, index)
    shape, kind = select(array, index) if field is None else (field.shape, "view")
    dtype = (array if field is None else field).dtype
    if dtype.kind == "O" and kind == "element":
        return
    if dtype.names and type(value) is tuple:
        value = np.array(value, dtype)
    source = as_array(value)
    if type(source) is AbstractNumber:
        np.empty(1, dtype)[0] = one_element(source)
    if kind == "element" and source.shape and decide_equal(source.size, 0):
        np.empty(1, dtype)[0] = np.empty(0, source.dtype)  # NumPy 2.1 takes it for False
        return
    if kind == "element" and source.shape:
        np.empty(1, dtype)[0] = one_element(
            source
        )  # whether one element will do depends on the version
    if kind == "mask" and source.ndim > 1:
        raise TypeError(
            "NumPy boolean array indexing assignment requires a 0 or 1-dimensional input, "
            f"input has {source.ndim} dimensions"
        )
    require_assignable(source.shape, shape)
