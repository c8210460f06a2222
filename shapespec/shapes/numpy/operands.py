"""Turning arguments into abstract arrays, and into small real ones to try NumPy on."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shapespec.core.dims import Dim
from shapespec.core.struct import MAX_RANK, ShapeDtypeStruct
from shapespec.shapes.numpy.array import (
    PYTHON_NUMBERS,
    PYTHON_TYPES,
    AbstractArray,
    AbstractNumber,
    AbstractScalar,
    Array,
    is_abstract,
    scalar_of,
)
from shapespec.shapes.numpy.sizes import mismatch, same, show
from shapespec.shapes.numpy.symbols import symbol_of

Arrays = list[Array]
_PROBE_LIMIT = 4096
_PLAIN = frozenset({int, float, bool, complex, str, type(None)})
_NUMBER_DTYPES = {kind: np.dtype(kind) for kind in PYTHON_NUMBERS}
_probes: dict[Any, Any] = {}


def as_array(value: Any, depth: int = 0) -> Array:
    kind = type(value)
    if kind is AbstractArray or issubclass(kind, AbstractArray):
        abstract: Array = value
        return abstract
    if kind in PYTHON_NUMBERS:
        wide = kind is int and not -(2**63) <= value < 2**63
        number = AbstractNumber((), np.asarray(value).dtype if wide else _NUMBER_DTYPES[kind])
        number.held = value
        return number
    if kind is Dim:
        return scalar_of(value, int, AbstractNumber)
    if kind is ShapeDtypeStruct:
        return AbstractArray(value.shape, value.dtype)
    if isinstance(value, (list, tuple)) and has_unknown(value):
        if depth >= MAX_RANK:
            raise ValueError(f"a nested sequence is deeper than NumPy's limit of {MAX_RANK}")
        return _from_items([as_array(item, depth + 1) for item in value])
    if hasattr(kind, "as_numpy_array"):  # it has crossed into another framework
        return as_array(value.as_numpy_array())
    real = np.asarray(value)
    array = holding(real, AbstractScalar if isinstance(value, np.generic) else AbstractArray)
    if isinstance(value, np.ndarray):
        storage = array.shared_storage()
        storage.external, storage.read_only = True, not real.flags.writeable
    return array


def holding(real: Any, kind: type[Array] = AbstractArray) -> Array:
    array = kind(real.shape, real.dtype)
    array.held = real
    return array


def _from_items(items: Arrays) -> Array:
    first = items[0]
    for item in items:
        problem = (
            "setting an array element with a sequence: the items have the inhomogeneous shapes "
            f"{show(first.shape)} and {show(item.shape)}"
        )
        if item.ndim != first.ndim:
            raise ValueError(problem)
        for a, b in zip(first.shape, item.shape, strict=True):
            if not same(a, b):
                mismatch(a, b, problem)
    dtypes = dict.fromkeys(item.dtype for item in items)
    dtype = np.array([np.zeros(1, one) for one in dtypes]).dtype
    array = AbstractArray((len(items), *first.shape), dtype)
    symbols = tuple(map(symbol_of, items))
    if dtype.kind == "i" and all(isinstance(symbol, (int, Dim)) for symbol in symbols):
        array.elements = symbols
    return array


def as_arrays(values: Any) -> Arrays:
    if type(values) is not list and (not hasattr(values, "__getitem__") or type(values) is dict):
        raise TypeError('arrays must be passed as a "sequence" type such as list or tuple')
    return [value if type(value) is AbstractArray else as_array(value) for value in values]


def parts_of(values: Any) -> Iterator[Any]:
    """What is inside nested lists, tuples, dicts and slices, other than plain Python values."""
    pending, seen = [values], set()
    while pending:
        for value in pending.pop():
            kind: Any = type(value)
            if kind in _PLAIN:
                continue
            if kind is slice:
                pending.append((value.start, value.stop, value.step))
            elif kind is not dict and not issubclass(kind, (list, tuple)):
                yield value
            elif id(value) not in seen:  # a list may hold itself
                seen.add(id(value))
                pending.append(value.values() if kind is dict else value)


def has_unknown(values: object) -> bool:
    for part in parts_of(values):
        kind = type(part)
        if part.value is None if issubclass(kind, AbstractArray) else kind is Dim:
            return True
        if kind is ShapeDtypeStruct or hasattr(kind, "as_numpy_array"):
            return True
    return False


def map_arrays(convert: Callable[[Any], Any], value: Any) -> Any:
    """Convert each abstract array and dim inside lists, tuples, slices and dicts."""
    kind = type(value)
    if kind is list or kind is tuple:
        items = [item if type(item) in _PLAIN else map_arrays(convert, item) for item in value]
        return value if all(map(operator.is_, items, value)) else kind(items)
    if kind is dict:
        return dict(zip(value, map_arrays(convert, list(value.values())), strict=True))
    if kind is slice:
        return slice(*map_arrays(convert, (value.start, value.stop, value.step)))
    ours = kind is Dim or is_abstract(value) or hasattr(kind, "as_numpy_array")
    return convert(value) if ours else value


def one_element(array: object) -> Any:
    """A real stand-in with the same rank and dtype, and one element."""
    if type(array) is Dim:
        return 1
    array = as_array(array)
    if type(array) is AbstractNumber:
        return PYTHON_TYPES[array.dtype.kind](1) if array.held is None else array.held
    ones = np.ones((1,) * array.ndim, array.dtype)
    return ones if array.mutable else ones[()]


def _signature(value: Any) -> object:
    kind = type(value)
    if kind is AbstractArray or kind is AbstractScalar:
        return kind, len(value._shape), value.dtype
    if kind is AbstractNumber:
        return kind, value.dtype, value.held
    if kind is list or kind is tuple:
        return kind, *map(_signature, value)
    return Dim if kind is Dim else (kind, value)


def probe(func: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
    """What NumPy returns for one-element arrays, which shows the dtype and any bad argument."""
    parts: list[Any] = [func, *kwargs]
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind = type(value)
        if kind is AbstractArray:
            parts += (len(value._shape), value.dtype)
        else:
            parts += (kind, value if kind in _PLAIN else _signature(value))
    key: Any = tuple(parts)
    try:
        return _probes[key]
    except KeyError:
        pass
    except TypeError:  # an argument is not hashable
        key = None
    with np.errstate(all="ignore"):
        found = func(*map_arrays(one_element, args), **map_arrays(one_element, kwargs))
    if key is not None:
        if len(_probes) >= _PROBE_LIMIT:
            _probes.clear()
        _probes[key] = found
    return found


def like(example: Any, shape: Any) -> Any:
    """What a probe returned, with the true shape. A list holds one shape for each output."""
    kind = type(example)
    if kind is np.ndarray:
        return AbstractArray(shape, example.dtype)
    if type(shape) is list:
        outputs = [like(one, its) for one, its in zip(example, shape, strict=False)]
        return kind(*outputs) if hasattr(kind, "_fields") else kind(outputs)
    if isinstance(example, np.generic):
        return (AbstractArray if shape else AbstractScalar)(shape, example.dtype)
    if kind in PYTHON_NUMBERS:
        return AbstractNumber((), np.dtype(kind))
    return AbstractArray(shape, np.dtype(object))
