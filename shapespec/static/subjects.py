"""Building what a function needs besides arrays: `self`, and plain arguments."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from shapespec import integrations
from shapespec.contracts.building import CannotBuildError
from shapespec.core.dims.expressions import Sizes
from shapespec.static.targets import Target

_Parameter = inspect.Parameter
_GATHERING = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
# Sizes for the dims that a model is built with. Any usual number of heads divides them.
_WIDTHS = (96, 192, 48, 384, 288, 480, 144, 240)


def given_for(target: Target, table: Mapping[str, Any]) -> dict[str, Any]:
    """The settings' values for everything, the class and the function, then the decorators'."""
    given = {name: value for name, value in table.items() if not isinstance(value, dict)}
    parts = target.name.split(".")
    for length in range(1, len(parts) + 1):
        nested = functools.reduce(_entry, parts[:length], table)
        for scope in (nested, _entry(table, ".".join(parts[:length]))):
            given |= {name: value for name, value in scope.items() if not isinstance(value, dict)}
    return given | target.given


def is_factory(value: object, hint: object = None) -> bool:
    """A function or a class builds the value, unless the parameter takes a function itself."""
    builds = inspect.isroutine(value) or isinstance(value, (type, functools.partial))
    return builds and not any(word in str(hint).lower() for word in ("callable", "type"))


def widths_for(factories: list[Any], dims: list[str], given: Mapping[str, Any]) -> Sizes:
    """A size for each dim that one of the factories takes as an argument."""
    asked = dict.fromkeys(name for factory in factories for name in _required(factory))
    named = [name for name in asked if name not in given and any(map(_spells(name), dims))]
    widths = {name: _WIDTHS[index % len(_WIDTHS)] for index, name in enumerate(named)}
    return widths | {
        dim: size for name, size in widths.items() for dim in filter(_spells(name), dims)
    }


def built(factory: Callable[..., Any], known: Mapping[str, Any], what: str) -> Any:
    """Call a factory or a class with the known values that its parameters name."""
    arguments = {}
    for name, parameter in _parameters(factory).items():
        if name in known and name != "self":
            value = known[name]
            nested = value is not factory and is_factory(value, parameter.annotation)
            arguments[name] = built(value, _without(known, name), name) if nested else value
        elif parameter.default is not _Parameter.empty:
            continue
        elif (usual := integrations.first_answer("constructor_argument", name)) is not None:
            arguments[name] = usual
        elif _has_only_defaults(parameter.annotation):
            arguments[name] = parameter.annotation()
        else:
            raise CannotBuildError(f"building {what} needs {name}, which is not given")
    try:
        return factory(**arguments)
    except (Exception, SystemExit) as error:
        problem = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise CannotBuildError(f"building {what} raised {problem}") from error


def is_torch_module(subject: object) -> bool:
    return isinstance(subject, getattr(sys.modules.get("torch.nn"), "Module", ()))


def sizes_in(subject: object, dims: list[str]) -> Sizes:
    """The int attributes of an object, or of its config, that are named like a dim."""
    holders = [subject, *(getattr(subject, name, None) for name in ("config", "cfg", "args"))]
    found = ((dim, getattr(holder, dim, None)) for holder in reversed(holders) for dim in dims)
    return {dim: size for dim, size in found if type(size) is int and size > 0}


def weight_sizes(subject: Any) -> list[int]:
    """The sizes of the axes of an object's weights, in the order in which they were made."""
    weights = list(getattr(subject, "__dict__", {}).values())
    if is_torch_module(subject):
        weights = list(subject.parameters())
    elif (held := integrations.first_answer("weights_of", subject)) is not None:
        weights = held
    shapes = (getattr(weight, "shape", None) for weight in weights)
    sizes = (size for shape in shapes if isinstance(shape, tuple) for size in reversed(shape))
    return list(dict.fromkeys(size for size in sizes if type(size) is int and size > 1))


def _entry(table: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    entry = table.get(key)
    return entry if isinstance(entry, dict) else {}


def _without(known: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in known.items() if key != name}


def _spells(name: str) -> Callable[[str], bool]:
    return lambda dim: dim.strip("{}").removeprefix("self.") == name


def _parameters(factory: Callable[..., object]) -> dict[str, _Parameter]:
    try:
        # A metaclass's `__call__` would hide the constructor's signature.
        own = isinstance(factory, type) and inspect.isfunction(factory.__init__)  # type: ignore[misc]
        function = factory.__init__ if own else factory
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return {}
    names = getattr(inspect.unwrap(function), "__globals__", {})
    for index, parameter in enumerate(parameters):
        if isinstance(hint := parameter.annotation, str):
            parameters[index] = parameter.replace(annotation=names.get(hint.strip("'\""), hint))
    return {p.name: p for p in parameters[own:] if p.kind not in _GATHERING}


def _required(factory: Callable[..., object]) -> list[str]:
    return [name for name, p in _parameters(factory).items() if p.default is _Parameter.empty]


def _has_only_defaults(hint: object) -> bool:
    return isinstance(hint, type) and dataclasses.is_dataclass(hint) and not _required(hint)
