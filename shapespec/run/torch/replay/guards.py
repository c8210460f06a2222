"""Checking that the Python state which a module's call can read is still the same.

The state is found by a walk from the module, and from the globals of the functions that ran. Of an
object that is no module, the walk follows the attributes that those functions name.
"""

from __future__ import annotations

import array
import operator
import random
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, compress, repeat
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from shapespec.core.objects import own_attributes, slots_of
from shapespec.core.walking import breadth_first
from shapespec.report.locations import is_user_file

Scopes = dict[CodeType, dict[str, Any]]  # each function that ran, with its globals

_MAX_OBJECTS, _MAX_ITEMS = 100_000, 2048
_ATOMS = {int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size}
# These change in ways that comparing references would not show.
_OPAQUE = Iterator, random.Random, np.random.RandomState, np.random.Generator, torch.Generator
_BUFFERS = np.ndarray, array.array, bytearray, memoryview
_LINKS = "__self__", "__func__", "fget", "func", "args", "keywords"


class NotReplayable(Exception):
    """The call does something that a replay would hide."""


class Guard:
    """It holds modules and tensors weakly, so that the job can still free them."""

    def __init__(self, module: nn.Module, scopes: Scopes) -> None:
        self.tensors: list[weakref.ref[torch.Tensor]] = []
        self._codes = set(scopes)
        constants = (each for code in scopes for each in code.co_consts if type(each) is str)
        self._names = {name for code in scopes for name in code.co_names}.union(constants)
        self._sized: list[Collection[Any]] = []
        self._contents: list[Iterable[Any]] = []
        self._getters: list[Callable[[str], object]] = []
        self._keys: list[str] = []
        found: list[object] = [module]
        for code, names in scopes.items():
            found += self._entries(names, code.co_names)
        for count, _ in enumerate(breadth_first(_objects(found), self._objects_in)):
            if count > _MAX_OBJECTS:
                raise NotReplayable
        self._sizes, values = list(map(len, self._sized)), list(self._values())
        self._is_weak = [isinstance(x, nn.Module | torch.Tensor) for x in values]
        self._is_kept = [not is_weak for is_weak in self._is_weak]
        self._weak = list(map(weakref.ref, compress(values, self._is_weak)))
        self._kept = list(compress(values, self._is_kept))

    def holds(self) -> bool:
        """No ids are taken, since each would call the audit hooks that libraries add."""
        if list(map(len, self._sized)) != self._sizes:
            return False
        values, alive = list(self._values()), list(map(operator.call, self._weak))
        return (
            not any(map(operator.is_, alive, repeat(None)))
            and all(map(operator.is_, compress(values, self._is_weak), alive))
            and all(map(operator.is_, compress(values, self._is_kept), self._kept))
        )

    def covers(self, scopes: Scopes) -> bool:
        """Whether a call has run no other code of the job's than the one that it was made for."""
        return not any(is_user_file(code.co_filename) for code in scopes.keys() - self._codes)

    def _values(self) -> Iterator[object]:
        return chain(*self._contents, map(operator.call, self._getters, self._keys))

    def _objects_in(self, value: object) -> list[object]:
        return _objects(self._look_into(value))

    def _look_into(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            self.tensors.append(weakref.ref(value))
            return ()
        if issubclass(kind, _OPAQUE + _BUFFERS):
            raise NotReplayable
        if kind is FunctionType:
            return self._of_function(value)
        if kind in (MethodType, BuiltinFunctionType, property, staticmethod, classmethod, partial):
            return [getattr(value, name, None) for name in _LINKS]
        if issubclass(kind, type | ModuleType):
            home = str(vars(value).get("__module__" if issubclass(kind, type) else "__name__"))
            if home.partition(".")[0] in ("torch", "builtins", "shapespec", "None"):
                return ()
            return [*self._entries(vars(value), self._names), *getattr(value, "__bases__", ())]
        return [*self._items(value), *self._attributes(value), kind]

    def _items(self, value: Any) -> Iterable[object]:
        if not issubclass(type(value), list | tuple | dict | set | frozenset | deque):
            return ()
        items = dict.values(value) if isinstance(value, dict) else value
        if not isinstance(value, tuple):
            self._sized.append(items)
            self._contents += [items] * (0 < len(items) <= _MAX_ITEMS)
        return items if len(items) <= _MAX_ITEMS else ()

    def _attributes(self, value: Any) -> Iterable[object]:
        kind = type(value)
        own = vars(value) if issubclass(kind, threading.local) else own_attributes(value)
        if issubclass(kind, nn.Module):  # whose code may compute a name, as for its layers
            self._items(own)
            return [own[name] for name in own.keys() & self._names]
        read = partial(_attribute, value)
        found = [self._read(read, name) for name in self._names.intersection(slots_of(value))]
        return [*found, *(self._entries(own, self._names) if own else ())]

    def _of_function(self, function: FunctionType) -> Iterable[object]:
        if function.__code__ not in self._codes:  # a wrapper of ours may lead to one that ran
            return [vars(function).get("__wrapped__")]
        cells = function.__closure__ or ()
        held = [self._read(partial(_attribute, cell), "cell_contents") for cell in cells]
        return [*held, function.__defaults__, function.__kwdefaults__, *self._attributes(function)]

    def _entries(self, table: Mapping[str, Any], names: Iterable[str]) -> list[object]:
        self._sized.append(table)
        return [self._read(table.get, name) for name in table.keys() & names]

    def _read(self, getter: Callable[[str], object], key: str) -> object:
        self._getters.append(getter)
        self._keys.append(key)
        return getter(key)


def _objects(values: Iterable[object]) -> list[object]:
    return [value for value in values if type(value) not in _ATOMS]


def _attribute(owner: object, name: str) -> object:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):
        return None
