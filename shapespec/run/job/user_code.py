"""The user's functions and classes that a job holds, found without running it."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator
from types import FunctionType, ModuleType
from typing import Any, TypeGuard

from shapespec.core.code import names_in
from shapespec.core.objects import attributes_of, closure_of, own_attributes, wrapped_by
from shapespec.core.walking import breadth_first
from shapespec.report.locations import PACKAGE_ROOT, is_user_file

_MAX_OBJECTS, _MAX_ITEMS = 5000, 32

_Step = tuple[Any, frozenset[str]]  # a value, and the names in the function that led to it


def is_user_function(value: object) -> TypeGuard[FunctionType]:
    return type(value) is FunctionType and is_user_file(value.__code__.co_filename)


def is_user_module(module: object) -> bool:
    return is_user_file(own_attributes(module).get("__file__") or "<")


def is_user_class(cls: type) -> bool:
    module = sys.modules.get(name := str(getattr(cls, "__module__", "")))
    if module is None or name == "__main__":  # as for a file that was loaded by its path
        return name.partition(".")[0] not in sys.modules or name == "__main__"
    return is_user_module(module)


def within_reach(job: object) -> Iterator[object]:
    """What a callable names, holds or inherits, and the same for the user's code among that."""
    steps = breadth_first([(job, frozenset[str]())], _further, key=_key, limit=_MAX_OBJECTS)
    return (value for value, _ in steps)


def _key(step: _Step) -> Hashable:
    """Each function may name other members of a module."""
    return step if type(step[0]) is ModuleType else id(step[0])


def _further(step: _Step) -> list[_Step]:
    value, names = step
    if is_user_function(value):
        names = names_in(value.__code__)
    return [(each, names) for each in _held_by(value, names)]


def _held_by(value: Any, names: frozenset[str]) -> list[object]:
    kind, wrapped = type(value), own_attributes(value).get("__wrapped__")
    if kind is FunctionType:
        held = [wrapped, *(value.__defaults__ or ()), *closure_of(value).values()]
        if is_user_function(value):
            return [*held, *map(value.__globals__.get, sorted(names))]
        return held if value.__code__.co_filename.startswith(PACKAGE_ROOT) else [wrapped]
    if kind is ModuleType:
        return [*map(vars(value).get, sorted(names))] if is_user_module(value) else []
    if kind in (list, tuple, dict):
        return list(value.values() if kind is dict else value) if len(value) <= _MAX_ITEMS else []
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__] if is_user_class(value) else []
    if is_user_class(kind):
        return [kind, *attributes_of(value).values()]
    return wrapped_by(value) or ([] if wrapped is None else [wrapped])
