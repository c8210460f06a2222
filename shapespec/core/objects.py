"""Looking into a Python object without running its code."""

from __future__ import annotations

import functools
import sys
from contextlib import suppress
from itertools import islice
from types import CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any


def is_instance_of(value: object, module: str, name: str) -> bool:
    """`isinstance` that imports nothing."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def has_array_class(value: object) -> bool:
    """Unlike `trees.is_array` it asks only the class, so a lazy or a deleted array can't raise."""
    return hasattr(type(value), "shape") and hasattr(type(value), "dtype")


def own_attributes(value: object) -> dict[str, Any]:
    """An object's `__dict__`, without asking code of its class for it."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return found if type(found) is dict else {}


def slots_of(value: object) -> list[str]:
    """The attributes that it keeps outside its `__dict__`."""
    kind: Any = type(value)
    return _slots(kind) if type(kind).__hash__ is not None else []  # a metaclass may drop that


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[str]:
    members = (item for each in cls.__mro__[:-1] for item in vars(each).items())
    slots = (name for name, member in members if type(member) is MemberDescriptorType)
    return [name for name in slots if not name.startswith("__")]


def attributes_of(value: object) -> dict[str, Any]:
    """Those in its `__dict__`, and those of its slots that have a value."""
    found = dict(own_attributes(value))
    for name in slots_of(value):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    return found


def members_of(value: Any, limit: int) -> dict[Any, Any]:
    """The first items of a list or tuple by index, of a dict by key, or else the attributes."""
    if issubclass(type(value), list | tuple):
        return dict(enumerate(islice(value, limit)))
    table = value if issubclass(type(value), dict) else attributes_of(value)
    return dict(islice(dict.items(table), limit))


def wrapped_by(value: Any) -> list[Any]:
    """The function that a partial, a method or a property calls, and its bound arguments."""
    kind = type(value)
    if issubclass(kind, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind in (functools.cached_property, functools.partialmethod):
        return [value.func]
    return [*filter(None, (value.fget, value.fset))] if issubclass(kind, property) else []


def cells_of(function: FunctionType) -> dict[str, CellType]:
    """The variables of a closure by name, without those that have no value yet."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if _has_value(cell)}


def closure_of(function: FunctionType) -> dict[str, Any]:
    return {name: cell.cell_contents for name, cell in cells_of(function).items()}


def _has_value(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
