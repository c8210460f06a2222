"""How a job builds its objects and calls its functions, so that `shapespec check` can do the same.

The objects themselves are of no use after their run: their weights are abstract, and their modules
are forgotten. A recipe is plain data, and names each of the user's classes by its file.
"""

from __future__ import annotations

import dataclasses
import enum
import inspect
import pickle
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from shapespec import integrations
from shapespec.contracts.arrays import framework_of
from shapespec.contracts.dtype_sets import name_of_dtype
from shapespec.core.trees import format_path, is_array, leaves_with_paths
from shapespec.report.locations import is_user_file
from shapespec.run.kernel.events import Finish
from shapespec.run.kernel.identities import token_of
from shapespec.run.kernel.session import Session
from shapespec.run.kernel.tracing import trace_user_code

KEY = "recipes"  # in a report's details

_ATOMS = (bool, int, float, complex, str, bytes, type(None))
_MAX_DEPTH, _MAX_ITEMS, _MAX_PICKLED = 8, 256, 1 << 14
_MAX_BUILT = 10_000


class Name(NamedTuple):
    """A class or a function of the user's."""

    file: str
    qualname: str


@dataclasses.dataclass
class BuildRecipe:
    kind: str  # how `static.recipes` makes it
    subject: Any = None
    parts: Any = None


@dataclasses.dataclass
class Recipes:
    # An object is also found by each of its base classes.
    objects: dict[Name, BuildRecipe] = dataclasses.field(default_factory=dict)
    arguments: dict[Name, dict[str, Any]] = dataclasses.field(default_factory=dict)
    shapes: dict[Name, dict[str, tuple[int, ...]]] = dataclasses.field(default_factory=dict)


class _Opaque(Exception):
    """A value can't be made again."""


def install(session: Session) -> None:
    recorder = _Recorder()
    trace_user_code(session.patches, recorder.on_call)
    session.events.at(Finish, lambda: session.report.details.update({KEY: recorder.recipes}))


def name_of(value: Any) -> Name | None:
    code = None if isinstance(value, type) else getattr(value, "__code__", None)
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    file = code.co_filename if code else getattr(module, "__file__", None)
    return Name(file, value.__qualname__) if file and is_user_file(file) else None


class _Recorder:
    def __init__(self) -> None:
        self.recipes = Recipes()
        self._seen: set[tuple[CodeType, type | None]] = set()
        self._built: dict[int, BuildRecipe | None] = {}  # by an object's token

    def on_call(self, frame: FrameType) -> None:
        if frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount:
            with suppress(Exception):  # the job's objects may raise when they are only looked at
                self._note_call(frame, frame.f_code)

    def _note_call(self, frame: FrameType, code: CodeType) -> None:
        first = frame.f_locals.get(code.co_varnames[0])
        owner = type(first) if "." in code.co_qualname and name_of(type(first)) else None
        if code.co_name == "__init__" and owner and len(self._built) < _MAX_BUILT:
            if (token := token_of(first)) not in self._built:
                self._built[token] = self._construction(owner, frame)
            self._offer(owner, self._built[token])
        if (code, owner) not in self._seen:
            self._seen.add((code, owner))
            given = _arguments(frame)
            known = self.recipes.arguments.setdefault(Name(code.co_filename, code.co_qualname), {})
            shapes = self.recipes.shapes.setdefault(Name(code.co_filename, code.co_qualname), {})
            for name, value in given.items():
                for steps, each in leaves_with_paths(value)[:_MAX_ITEMS]:
                    if is_array(each):
                        shapes.setdefault(format_path(steps, name), tuple(map(int, each.shape)))
            for name, recipe in self._possible(given.items()).items():
                known.setdefault(name, recipe)
                if isinstance(recipe, BuildRecipe) and (value := given[name]) is not None:
                    is_unfinished = code.co_name in ("__init__", "__post_init__") and value is first
                    self._offer(type(value), None if is_unfinished else recipe)

    def _offer(self, cls: type, recipe: BuildRecipe | None) -> None:
        objects = self.recipes.objects
        for name in filter(None, map(name_of, cls.__mro__)) if recipe else ():
            if name not in objects or (objects[name].subject != name == recipe.subject):  # type: ignore[union-attr]
                objects[name] = recipe  # type: ignore[assignment]

    def _construction(self, owner: type, frame: FrameType) -> BuildRecipe | None:
        """What can't be made again is left to its default, or to the settings."""
        _, *given = _arguments(frame).items()
        if getattr(inspect.unwrap(owner.__init__), "__qualname__", "") != frame.f_code.co_qualname:  # type: ignore[misc]
            return None
        return BuildRecipe("call", name_of(owner), self._possible(given))

    def _possible(self, items: Iterable[tuple[str, object]], depth: int = 0) -> dict[str, Any]:
        found = {}
        for name, value in items:
            try:
                found[name] = self._recipe(value, depth)
            except _Opaque:
                continue
        return found

    def _recipe(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls in _ATOMS or isinstance(value, np.generic):
            return value
        if depth > _MAX_DEPTH or (cls in (list, tuple, dict) and len(value) > _MAX_ITEMS):
            raise _Opaque
        if cls in (list, tuple):
            return BuildRecipe("items", cls, [self._recipe(item, depth + 1) for item in value])
        if cls is dict and all(type(key) in _ATOMS for key in value):
            return BuildRecipe("table", None, self._all(value, depth))
        if is_array(value):
            facts = framework_of(cls), tuple(map(int, value.shape)), name_of_dtype(value.dtype)
            return BuildRecipe("array", None, facts)
        if isinstance(value, type | FunctionType) and (name := name_of(value)):
            if "<" in name.qualname:
                raise _Opaque
            return BuildRecipe("name", name)
        if (name := name_of(cls)) is None:
            return _of_a_library(value)
        if isinstance(value, enum.Enum):
            return BuildRecipe("name", name._replace(qualname=f"{name.qualname}.{value.name}"))
        if "<" in name.qualname:
            raise _Opaque
        return self._of_the_users(value, name, depth)

    def _of_the_users(self, value: Any, name: Name, depth: int) -> BuildRecipe:
        """Settings may have changed since they were built, and a model's weights are made anew."""
        built = self._built.get(token_of(value))
        if not callable(value) and hasattr(value, "__dict__") and not isinstance(value, Mapping):
            try:
                state = self._all(vars(value), depth)
                if built is None or not _holds_arrays(state):
                    return BuildRecipe("state", name, state)
            except _Opaque:
                pass
        if built is not None:
            return built
        fields = getattr(value, "_fields", None) or getattr(value, "__dataclass_fields__", None)
        if fields is None:
            raise _Opaque
        own = [each for each in fields if each not in integrations.catalog.FIELDS_OF_A_CALL]
        return BuildRecipe(
            "call", name, self._possible(((n, getattr(value, n, None)) for n in own), depth + 1)
        )

    def _all(self, table: Mapping[Any, object], depth: int) -> dict[Any, Any]:
        return {key: self._recipe(item, depth + 1) for key, item in table.items()}


def _arguments(frame: FrameType) -> dict[str, object]:
    names, _, keywords, values = inspect.getargvalues(frame)
    gathered = values.get(keywords or "") or {}
    return {name: values[name] for name in names if name in values} | gathered


def _holds_arrays(parts: Any) -> bool:
    items = parts.values() if isinstance(parts, dict) else parts if isinstance(parts, list) else ()
    recipes = (item for item in items if isinstance(item, BuildRecipe))
    return any(each.kind == "array" or _holds_arrays(each.parts) for each in recipes)


class _Refusing(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        holder = value if isinstance(value, type | FunctionType) else type(value)
        if is_array(value) or name_of(holder) or holder.__module__.startswith("shapespec."):
            raise _Opaque
        return NotImplemented


class _Bounded(bytearray):
    def write(self, data: bytes) -> None:
        self.extend(data)
        if len(self) > _MAX_PICKLED:
            raise _Opaque


def _of_a_library(value: object) -> BuildRecipe:
    """Such as a dtype, a path or a namespace of flags."""
    try:
        _Refusing(data := _Bounded()).dump(value)
    except Exception:
        raise _Opaque from None
    return BuildRecipe("pickle", None, bytes(data))
