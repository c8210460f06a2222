"""The job's counters and lists: finding them, and moving them as skipped steps would have."""

from __future__ import annotations

import argparse
import ctypes
import dataclasses
import datetime
import functools
import inspect
import io
import operator
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import (
    BuiltinFunctionType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Literal, NamedTuple

import numpy as np

from shapespec.core.objects import (
    attributes_of,
    cells_of,
    has_array_class,
    own_attributes,
    wrapped_by,
)
from shapespec.core.walking import breadth_first
from shapespec.report.locations import is_user_file
from shapespec.run.job.frames import locals_of
from shapespec.run.job.user_code import is_user_class, is_user_module
from shapespec.run.skipping import iterators

Path = tuple[Any, ...]  # a scope, a variable, then attributes and keys
# `value`: only its numbers are unknown; `size`: a dict, set or buffer;
# `token`: only tells that it changed.
Kind = Literal["number", "list", "count", "size", "token", "value"]
Number = int | float
Store = Callable[[Any], None]

_MAX_DEPTH, _MAX_OBJECTS, _MAX_ITEMS, _MAX_ELEMENTS = 7, 1500, 256, 16
_MAX_PLAIN_FILL, _MAX_OTHER_FILL = 100_000, 300
_DICTS = (dict, defaultdict, OrderedDict, Counter)
_NAMESPACES = (SimpleNamespace, argparse.Namespace)
_PLAIN = (int, float, str, bool, type(None))


class Member(str):
    """An attribute or a key in a path."""

    __slots__ = ("family",)
    family: Hashable  # of its owner


def family_of(owner: object) -> Hashable:
    """What objects have in common if their members of one name mean the same."""
    kind = owner if issubclass(type(owner), type) else type(owner)
    assert isinstance(kind, type)
    if issubclass(kind, (dict, *_NAMESPACES)):
        return id(owner)
    return next((base for base in kind.__mro__[::-1] if is_user_class(base)), kind)


def _member(owner_s_family: Hashable, name: object) -> object:
    if type(name) is str:
        name = Member(name)
        name.family = owner_s_family
    return name


class Slot(NamedTuple):
    kind: Kind
    number: Number
    value: Any
    store: Store | None  # None where a library keeps it


_Place = tuple[Path, Any, Store | None]  # no class, since a large job has many thousands


class State:
    def __init__(self, as_number: Callable[[object], Number | None]) -> None:
        self.movable: tuple[type, ...] = ()  # the classes of libraries whose counters may be moved
        self._as_number = as_number
        self._is_users: dict[type, bool] = {}
        self._families: dict[type, Hashable] = {}
        self._are_values: dict[int, tuple[type, bool]] = {}  # by the class's id, within one walk

    def slots(self, frames: list[FrameType], others: Iterable[object]) -> dict[Path, Slot]:
        """All that can be found from some frames, outermost first, and some more objects."""
        self._are_values.clear()
        roots = list(_variables(frames))
        roots += (((type(x).__name__, id(x)), x, None) for x in others)
        places = breadth_first(roots, self._inside, key=self._identity, limit=_MAX_OBJECTS)
        return {place[0]: slot for place in places if (slot := self._slot(place))}

    def _identity(self, place: _Place) -> int | None:
        """Two variables that hold one number are two counters, unlike two that hold one list."""
        return None if self._is_value(place[1]) else id(place[1])

    def _is_value(self, value: object) -> bool:
        """A box, as around a weight in a JAX module, only looks like the array that it holds."""
        if (known := self._are_values.get(id(kind := type(value)))) is None:
            is_array = has_array_class(value) and not issubclass(kind, self.movable)
            known = self._are_values[id(kind)] = kind, kind in _PLAIN or is_array
        return known[1]

    def _slot(self, place: _Place) -> Slot | None:
        _, value, store = place
        kind = type(value)
        if kind is int or kind is float:
            return Slot("number", value, value, store)
        if kind in _PLAIN:
            return Slot("token", hash(value) % (1 << 40), None, None)
        if self._is_value(value):
            return self._array(value, store)
        if kind is list or kind is deque:
            return Slot("list", len(value), value, store)
        if kind in _DICTS or kind is set:
            return Slot("size", len(value), None, None)
        if kind in (io.StringIO, io.BytesIO) and not value.closed:
            return Slot("size", value.tell(), None, None)
        position = iterators.position_of(value) if store else None
        return None if position is None else Slot("count", position, value, store)

    def _array(self, value: Any, store: Store | None) -> Slot:
        with suppress(Exception):  # a lazy or a deleted array
            if (number := self._as_number(value)) is not None:
                return Slot("number", number, value, store)
            return Slot("value", hash(tuple(value.shape)) % (1 << 40), None, None)
        return Slot("value", 0, None, None)

    def _inside(self, place: _Place) -> Iterator[_Place]:
        path, value, store = place
        kind: Any = type(value)
        if len(path) > _MAX_DEPTH or self._is_value(value):
            return
        if kind in _DICTS:
            if len(value) <= _MAX_ITEMS:
                for key, item in list(value.items()):
                    if type(key) in (str, int):
                        yield (
                            (*path, _member(id(value), key)),
                            item,
                            store and _setter(value, key),
                        )
        elif kind is list or issubclass(kind, tuple):
            if len(value) <= _MAX_ELEMENTS:
                items = value if kind is list else list(value)
                for index, (key, item) in enumerate(zip(_fields(value), items, strict=False)):
                    setter = store and _element_setter(kind, items, index, store)
                    yield ((*path, _member(kind, key)), item, setter)
        elif kind is GeneratorType:
            if value.gi_frame is not None and is_user_file(value.gi_code.co_filename):
                yield from _locals(value.gi_frame)
        elif kind is functools.partial:
            for index, item in enumerate(wrapped_by(value)):
                yield ((*path, index), item, lambda _: None)
        elif kind is MethodType:
            yield (path, value.__self__, store)
        elif kind is FunctionType:
            if is_user_file(value.__code__.co_filename):
                yield from _function_state(path, value)
        elif issubclass(kind, ModuleType):
            if is_user_module(value):
                yield from _globals(value.__dict__)
        elif issubclass(kind, type):
            for name, item in vars(value).items() if self._belongs_to_user(value) else ():
                if not name.startswith("__") and _may_hold_state(item):
                    key = _member(self._family_of(value, value), name)
                    yield (*path, key), item, functools.partial(setattr, value, name)
        elif not str(kind.__module__).startswith("shapespec."):
            yield from self._attributes(path, value)

    def _attributes(self, path: Path, value: object) -> Iterator[_Place]:
        is_open, family = self._is_open(type(value)), self._family_of(value, type(value))
        own = own_attributes(value)
        for name, item in islice(attributes_of(value).items(), _MAX_ITEMS):
            if type(item) in _DICTS and not item:
                continue  # a module has a dozen for its hooks
            if is_open:
                store = _setter(own, name) if name in own else _slot_setter(value, name)
                yield (*path, _member(family, name)), item, store
            elif len(path) <= 2 or self._leads_on(item):
                yield (*path, _member(family, name)), item, None

    def _family_of(self, owner: object, cls: type) -> Hashable:
        if cls not in self._families and not issubclass(cls, (dict, *_NAMESPACES)):
            self._families[cls] = family_of(owner)
        return self._families.get(cls) or id(owner)

    def _leads_on(self, item: Any) -> bool:
        """Whether the inside of a library's object is worth a look."""
        kind = type(item)
        if kind in _DICTS or kind is list:
            first = next(iter(item.values() if kind in _DICTS else item), None)
            return type(first) not in _PLAIN and not hasattr(type(first), "shape")
        return self._is_open(kind)

    def _is_open(self, cls: type) -> bool:
        """Whether the numbers in such an object may be moved. A library's may count resources."""
        is_record = dataclasses.is_dataclass(cls) or issubclass(cls, (*_NAMESPACES, *self.movable))
        return is_record or self._belongs_to_user(cls)

    def _belongs_to_user(self, cls: type) -> bool:
        if cls not in self._is_users:
            self._is_users[cls] = is_user_class(cls)
        return self._is_users[cls]


def number_in(readers: Iterable[Callable[[object], Any]], value: Any) -> Number | None:
    """A value as a Python number. `readers` give the data of an engine's exact arrays."""
    kind = type(value)
    if kind is int or kind is float:
        return value if abs(value) < 1e300 else None
    if issubclass(kind, np.integer | np.floating):
        return int(value) if issubclass(kind, np.integer) else float(value)
    if kind is datetime.timedelta or kind is datetime.datetime:
        return float(value.total_seconds() if kind is datetime.timedelta else value.timestamp())
    if has_array_class(value) and "int" in str(value.dtype):
        for read in readers if value.shape in ((), (1,)) else ():
            if (data := value if kind is np.ndarray else read(value)) is not None:
                return int(data.item())
    return None


def put_back(slots: Iterable[Slot]) -> None:
    """Give numbers the values, and lists the lengths, that they had."""
    for kind, number, value, store in slots:
        if kind == "number" and store is not None:
            store(value)
        while kind == "list" and store is not None and len(value) > number:
            value.pop()


def move(slot: Slot, growth: Number) -> Literal["exact", "roughly", "not"]:
    """Add to a number, or to the length of a list. Says how well that worked."""
    value = slot.value
    if slot.store is None or slot.kind not in ("number", "list", "count"):
        return "not"
    if slot.kind == "number":
        slot.store(value + growth)
        return "exact" if isinstance(growth, int) else "roughly"
    if slot.kind == "count":
        if iterators.position_of(value) == slot.number:  # or the loop itself has moved it
            iterators.seek(value, max(int(growth), 0))
        return "exact" if growth >= 0 else "not"
    if growth < 0 or not value:
        for _ in range(min(-int(growth), len(value))):
            value.pop()
        return "roughly" if growth < 0 else "not"
    count, last = int(growth), value[-1]
    if count > (_MAX_PLAIN_FILL if _is_plain(last) else _MAX_OTHER_FILL):
        return "not"
    recent = [value[-n] for n in range(min(len(value), 4), 0, -1)]
    if all(type(each) is int for each in recent):
        if len(strides := set(np.diff(recent).tolist())) == 1:
            stride = strides.pop()
            value.extend(last + stride * n for n in range(1, count + 1))
            return "exact"
        value.extend([last] * count)
        return "not"
    value.extend([last] * count)
    return "roughly"


def _is_plain(value: Any) -> bool:
    parts = value.values() if type(value) is dict else value if type(value) is tuple else [value]
    return all(type(part) in _PLAIN or isinstance(part, np.generic) for part in parts)


def scope_of(frame: FrameType) -> str:
    return frame.f_code.co_qualname if frame.f_code.co_flags & inspect.CO_OPTIMIZED else ""


def _variables(frames: list[FrameType]) -> Iterator[_Place]:
    """The globals of a file come once, however many of its functions are running."""
    files: set[int] = set()
    for frame in frames:
        if scope_of(frame):
            yield from _locals(frame)
        if is_user_file(frame.f_code.co_filename) and id(frame.f_globals) not in files:
            files.add(id(frame.f_globals))
            yield from _globals(frame.f_globals)


def _globals(names: dict[str, Any]) -> Iterator[_Place]:
    scope = f":{names.get('__name__')}"
    for name, value in list(names.items()):
        if not name.startswith(("__", "@")) and _may_hold_state(value):
            yield (scope, name), value, _setter(names, name)


def _may_hold_state(value: Any) -> bool:
    """Most of a module's names are for what it has imported from libraries."""
    if type(value) is FunctionType:
        return is_user_file(value.__code__.co_filename)
    return type(value) is not BuiltinFunctionType


def _locals(frame: FrameType) -> Iterator[_Place]:
    for name, value in locals_of(frame).items():
        yield ((scope_of(frame), name), value, _local_setter(frame, name))


def _function_state(path: Path, function: FunctionType) -> Iterator[_Place]:
    scope = function.__code__.co_qualname
    for name, cell in cells_of(function).items():
        setter = _slot_setter(cell, "cell_contents")
        yield ((f"{scope}.<{id(cell)}>", name), cell.cell_contents, setter)
    for name, item in vars(function).items():
        yield ((*path, _member(FunctionType, name)), item, _setter(vars(function), name))
    yield (path, sys.modules.get(function.__module__), None)


def _local_setter(frame: FrameType, name: str) -> Store:
    def store(value: Any) -> None:
        frame.f_locals[name] = value
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
            locals_of(frame)  # which drops the copy that the frame has kept

    return store


def _setter(owner: Any, key: object) -> Store:
    return functools.partial(operator.setitem, owner, key)


def _slot_setter(owner: object, name: str) -> Store:
    return functools.partial(object.__setattr__, owner, name)


def _element_setter(kind: Any, items: list[Any], index: int, store: Store) -> Store:
    def assign(value: Any) -> None:
        if index < len(items):
            items[index] = value
        if kind is not list:
            store(tuple.__new__(kind, items))

    return assign


def _fields(value: Any) -> Iterable[str | int]:
    names: Iterable[str | int] = getattr(type(value), "_fields", None) or range(len(value))
    return names
