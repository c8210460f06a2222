"""Changing, for one call, what the names in a function and its helpers refer to."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from shapespec.core.code import names_in
from shapespec.core.walking import breadth_first
from shapespec.integrations import catalog
from shapespec.report.locations import is_user_file

MISSING: Any = object()  # the value of a name that the module leaves to the builtins
_MAX_VISITED = 1000
_NOT_USER_CODE = ("numpy", "jax", "torch", "shapespec", *catalog.DEFINE_JAX_MODULES)

Holder = dict[str, Any] | CellType | type
Place = tuple[Holder, str]

_lock = threading.RLock()
# For each changed place: how many calls need it changed, what it held, and what it holds now.
_changed: dict[tuple[int, str], list[Any]] = {}


@contextmanager
def substituted(
    fn: Callable[..., object], replacement: Callable[[str, Any], Any], also: Iterable[Place] = ()
) -> Iterator[None]:
    """Bind each name that `fn` can reach to `replacement(name, value)`, unless that is None.

    Other threads see the change too, so a replacement must act as the original for them.
    """
    mine: list[Place] = []
    try:
        with _lock:
            for holder, name in [*_places(fn), *also]:
                entry = _changed.get((id(holder), name))
                if entry is None:
                    old = _read(holder, name)
                    new = replacement(name, old)
                    if new is None:
                        continue
                    entry = _changed[id(holder), name] = [0, old, new]
                    _write(holder, name, new)
                entry[0] += 1
                mine.append((holder, name))
        yield
    finally:
        with _lock:
            for holder, name in mine:
                entry = _changed[id(holder), name]
                entry[0] -= 1
                if not entry[0]:
                    del _changed[id(holder), name]
                    if _read(holder, name) is entry[2]:
                        _write(holder, name, entry[1])


def _read(holder: Holder, name: str) -> object:
    if isinstance(holder, dict):
        return holder.get(name, MISSING)
    if isinstance(holder, type):
        return vars(holder).get(name)
    with suppress(ValueError):  # the variable has no value yet
        return holder.cell_contents
    return None


def _write(holder: Holder, name: str, value: object) -> None:
    if isinstance(holder, type):
        setattr(holder, name, value)
    elif not isinstance(holder, dict):
        holder.cell_contents = value
    elif value is MISSING:
        del holder[name]
    else:
        holder[name] = value


def _places(fn: Callable[..., object]) -> list[Place]:
    """The globals, closure variables, module attributes and methods that the user's code names."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    home = str(getattr(fn, "__module__", None)).partition(".")[0]
    home = "" if home in _NOT_USER_CODE else home
    places: list[Place] = []

    def further(value: Any) -> list[Any]:
        if type(value) is not FunctionType:
            classes = _own_classes(value, home)
            places.extend((k, name) for k in classes for name, m in vars(k).items() if is_method(m))
            return _members(value, classes)
        own = is_user_file(value.__code__.co_filename) or _is_from(value.__globals__, home)
        places.extend(named := _named_by(value) if own else [])
        reached = [_read(*place) for place in named] + [getattr(value, "__wrapped__", None)]
        return [each for each in reached if callable(each)]

    list(breadth_first([fn], further, limit=_MAX_VISITED))
    return places


def _is_from(namespace: Any, package: str) -> bool:
    return str(namespace.get("__name__")).partition(".")[0] == package


def is_method(member: object) -> bool:
    return type(member) in (FunctionType, staticmethod)


def _own_classes(value: Any, home: str) -> list[type]:
    found = []
    for kind in (value if issubclass(type(value), type) else type(value)).__mro__:
        module = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        if _is_from(module, home) or is_user_file(module.get("__file__") or "<none>"):
            found.append(kind)
    return found


def _members(value: object, classes: list[type]) -> list[Any]:
    if type(value) is MethodType:
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func]
    found = [getattr(m, "__func__", m) for kind in classes for m in vars(kind).values()]
    is_class = issubclass(type(value), type)
    state = {} if is_class else getattr(value, "__dict__", {})
    found += [*state.values(), *state.get("_modules", {}).values()]  # the latter are torch's
    return [member for member in found if callable(member)]


def _named_by(function: FunctionType) -> list[Place]:
    names = names_in(function.__code__)
    places: list[Place] = [(function.__globals__, name) for name in names]
    places += [(cell, "") for cell in function.__closure__ or ()]
    modules: set[int] = set()
    for place in places:  # grows, for `package.module.function`
        module = _read(*place)
        if isinstance(module, ModuleType) and id(module) not in modules:
            modules.add(id(module))
            if not any(_is_from(vars(module), package) for package in ("numpy", "jax", "torch")):
                places += [(vars(module), name) for name in names if name in vars(module)]
    return places
