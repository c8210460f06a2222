"""`[tool.shapespec.given]`: which entries hold for a function, and the values of its tables."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType, UnionType
from typing import Any, Union, get_args, get_origin

from shapespec.contracts.building import CannotBuildError
from shapespec.contracts.hints import library_fields
from shapespec.core.errors import UsageError
from shapespec.report.settings import did_you_mean
from shapespec.static.targets import Target

_FACTORY = "factory"
_SAMPLES = {int: "2", float: "0.5", bool: "false", str: '"..."'}


class GivenError(UsageError):
    """An entry is needed, and can't be made into a value."""


class MissingError(CannotBuildError):
    """A parameter has no value. Giving one for `name` would unlock the function."""

    def __init__(self, message: str, name: str, hint: object) -> None:
        super().__init__(message)
        self.name, self.hint = name, hint

    @property
    def sample(self) -> str:
        """A value to paste into the settings."""
        hint = str if self.hint is Path or str in get_args(self.hint)[1:] else self.hint
        plain = next((text for cls, text in _SAMPLES.items() if hint is cls), None)
        return plain or f'{{ factory = "tests/tiny.py:make_{self.name}" }}'


class Table(dict[str, Any]):
    """What a table of the settings becomes where no class is asked for. Keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"the given table has no {name!r}") from None


@dataclasses.dataclass
class Entry:
    """A table of the settings that stands for a value."""

    path: str
    table: Mapping[str, Any]

    @property
    def factory(self) -> str | None:
        named = self.table.get(_FACTORY)
        return named if isinstance(named, str) else None

    @property
    def arguments(self) -> dict[str, Any]:
        own = {k: v for k, v in self.table.items() if k != _FACTORY or self.factory is None}
        return _entries(own, self.path)

    def error(self, problem: str) -> GivenError:
        return GivenError(f"tool.shapespec.{self.path} {problem}")


def given_for(target: Target, table: Mapping[str, Any]) -> dict[str, Any]:
    """The settings' values for everything, the class and the function, then the decorators'."""
    given, parts = _entries(table, "given"), target.name.split(".")
    for length in range(1, len(parts) + 1):
        name = ".".join(parts[:length])
        nested = functools.reduce(_scope, parts[:length], table)
        for scope in (nested, _scope(table, name)):
            if _FACTORY in scope and length < len(parts):  # a class's own factory
                given["self"] = Entry(f"given.{name}", {_FACTORY: scope[_FACTORY]})
            given |= _entries(scope, f"given.{name}")
    return given | target.given


def members_of(hint: Any) -> tuple[Any, ...]:
    """Those of a union, or else the annotation itself."""
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def record_class(hint: object) -> type | None:
    """The dataclass, or the like, that an annotation asks for or allows."""
    for option in members_of(hint):
        if isinstance(option, type) and (
            dataclasses.is_dataclass(option) or library_fields(option) or hasattr(option, "_fields")
        ):
            return option
    return None


class Factories:
    """Finds `file.py:name` and `module:name`."""

    def __init__(self, root: Path, load: Callable[[Path], ModuleType]) -> None:
        self._root, self._load = root, load

    def find(self, entry: Entry) -> Callable[..., object]:
        source, _, attribute = str(entry.factory).rpartition(":")
        if not source or not re.fullmatch(r"\w+(\.\w+)*", attribute):
            raise entry.error(
                f"must name file.py:function or module:function, got {entry.factory!r}"
            )
        file = (self._root / source).resolve()
        if source.lower().endswith(".py") and not file.is_file():
            raise entry.error(f"names {source}, which is no file")
        try:
            found: Any = self._load(file) if file.is_file() else import_module(source)
        except (Exception, SystemExit) as error:
            raise entry.error(f"can't import {source}: {type(error).__name__}: {error}") from None
        for name in attribute.split("."):
            if not hasattr(found, name):
                raise entry.error(f"finds no {name!r} in {source}{did_you_mean(name, dir(found))}")
            found = getattr(found, name)
        return found if callable(found) else functools.partial(lambda: found)


def is_factory(value: object, hint: object = None) -> bool:
    """A function or a class builds the value, unless the parameter takes a function itself."""
    builds = inspect.isroutine(value) or isinstance(value, (type, functools.partial))
    return builds and not any(word in str(hint).lower() for word in ("callable", "type"))


def _entries(table: Mapping[str, Any], path: str) -> dict[str, Any]:
    return {
        name: Entry(f"{path}.{name}", value) if isinstance(value, dict) else value
        for name, value in table.items()
    }


def _scope(table: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    entry = table.get(key)
    return entry if isinstance(entry, dict) else {}
