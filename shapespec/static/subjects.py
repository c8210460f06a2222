"""Building what a function needs besides arrays: `self`, and plain arguments.

A parameter takes what is given for its name, or else what a script has passed, its default, or
what its annotation lets us make.
"""

from __future__ import annotations

import copy
import functools
import inspect
import re
import sys
from abc import ABC
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, TypeVar, get_args, get_origin

from shapespec import integrations
from shapespec.contracts.building import CannotBuildError
from shapespec.contracts.errors import ContractError
from shapespec.contracts.hints import annotation_node
from shapespec.contracts.nodes import Node
from shapespec.contracts.scopes import Scope
from shapespec.core.dims.expressions import Sizes
from shapespec.core.errors import InconclusiveError
from shapespec.core.walking import breadth_first
from shapespec.run.job.recipes import name_of
from shapespec.static.absent import Absences
from shapespec.static.arguments import Arguments, resolved, with_sizes_for
from shapespec.static.arrays import Arrays
from shapespec.static.budget import raise_if_out_of_memory
from shapespec.static.given import (
    Entry,
    Factories,
    GivenError,
    MissingError,
    Table,
    is_factory,
    record_class,
)
from shapespec.static.made_up import Numbers
from shapespec.static.refusals import is_about_shapes

_Parameter = inspect.Parameter
_GATHERING = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
# Sizes for the dims that a model is built with. Any usual number of heads divides them.
_WIDTHS = (96, 192, 48, 384, 288, 480, 144, 240)
_KEY_NAMES = ("key", "rng", "rng_key", "prng_key", "prng")
NOTHING = _Parameter.empty


class Examples(Protocol):
    """What scripts have built and passed. Each answer makes the value when it is called."""

    def instance(self, cls: type) -> Callable[[Subjects], object] | None: ...

    def argument(self, function: object, name: str) -> Callable[[Subjects], object] | None: ...

    def shapes(self, function: object) -> dict[str, tuple[int, ...]]:
        """Of the arrays in its first call."""


@dataclass
class Supplies:
    """What the whole project has to offer."""

    given: Mapping[str, Any]
    factories: Factories
    examples: Examples


@dataclass
class Subjects:
    """For one call. `widths` are the sizes that we have chosen for constructors' arguments."""

    supplies: Supplies
    given: Mapping[str, Any]
    arrays: Arrays
    numbers: Numbers
    absences: Absences
    sizes: Sizes = field(default_factory=dict)
    widths: int = 0
    of_the_call: Collection[str] = ()  # the parameters of the checked function
    # The arguments with which each object was built, by its id.
    built_with: dict[int, dict[str, Any]] = field(default_factory=dict)
    _open: set[object] = field(default_factory=set)  # the names and classes that are being built

    def given_value(self, name: str, hint: object) -> object:
        if name not in self.given or name in self._open:
            return NOTHING
        self._open.add(name)
        try:
            return self._value(self.given[name], hint, name)
        finally:
            self._open.remove(name)

    def instance(self, cls: type, what: str) -> object:
        """The one that a script has built, or else a new one of a class of the user's."""
        if example := self.supplies.examples.instance(cls):
            return example(self)
        is_buildable = name_of(cls) is not None and not getattr(cls, "_is_protocol", False)
        if cls in self._open or not (is_buildable or what == "self"):
            message = f"the argument {what} has no spec or default, and is not given"
            raise MissingError(message, re.findall(r"[^\W\d]\w*", what)[-1], cls)
        # The methods of an abstract class run on one that completes it.
        every = breadth_first([cls], type.__subclasses__)
        heirs = [heir for heir in every if heir is not cls and not inspect.isabstract(heir)]
        is_abstract = inspect.isabstract(cls) or ABC in cls.__bases__
        self._open.add(cls)
        try:
            return self.build(heirs[0] if is_abstract and heirs else cls, what)
        finally:
            self._open.remove(cls)

    def builder(self, node: Node, sizes: Sizes | None = None) -> Arguments:
        """For a value that is needed once the evaluation has begun."""
        known = with_sizes_for(node, self.sizes | (sizes or {}), self.numbers)
        arrays = replace(self.arrays, sizes=known, end=None)
        return Arguments(known, arrays.make, None, self.given, self.numbers, self)

    def or_absent(self, make: Callable[[], object]) -> object:
        try:
            return make()
        except CannotBuildError as error:
            self.absences.used = None  # that only kept this value from being made
            return self.absences.stand_in(error)

    def passed(self, function: object, name: str) -> object:
        example = self.supplies.examples.argument(function, name)
        return NOTHING if example is None else example(self)

    def usual(self, function: object, name: str, hint: object) -> object:
        """For a parameter that has no default and is not given."""
        examples, options = self.supplies.examples, (hint, *get_args(hint))
        found = [examples.instance(cls) for cls in options if isinstance(cls, type)]
        if example := examples.argument(function, name) or next(filter(None, found), None):
            return example(self)
        made = integrations.first_answer("constructor_argument", name, options)
        if made is not None:
            return made
        is_key = "key" in str(hint).lower() and "jax" in str(hint)
        if is_key or (
            self.arrays.backend == "jax" and name in _KEY_NAMES and hint not in (str, int)
        ):
            return import_module("jax.random").key(0)
        return NOTHING

    def build(
        self,
        factory: Any,
        what: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        makes_up: bool = True,
    ) -> Any:
        """Call a factory or a class with these arguments, and the known values of its others."""
        parameters = parameters_of(factory)
        values = {
            k: v for k, v in (arguments or {}).items() if k in parameters or _gathers(factory)
        }
        for name, parameter in parameters.items():
            if name not in values:
                value = self._argument(factory, parameter, takes_given=arguments is None)
                if value is NOTHING and parameter.default is NOTHING:
                    make = functools.partial(self._made_up, name, parameter.annotation, what)
                    if makes_up:
                        value = self.or_absent(make)
                    elif (cls := record_class(parameter.annotation)) and not required_by(cls):
                        value = cls()
                    else:
                        raise _needed(what, name, parameter.annotation)
                values |= {} if value is NOTHING else {name: value}
        try:
            made = factory(**values)
        except (CannotBuildError, ContractError, GivenError):
            raise
        except (Exception, SystemExit) as error:
            raise_if_out_of_memory(error)
            self.absences.raise_if_to_blame(error)
            is_shapes = not isinstance(error, InconclusiveError) and self.widths < 2
            if is_shapes and is_about_shapes(error):
                raise  # with two sizes of our choosing, we may have picked a pair that can't be
            problem = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise CannotBuildError(f"building {what} raised {problem}") from error
        defaults = {name: parameter.default for name, parameter in parameters.items()}
        self.built_with.setdefault(id(made), defaults | values)
        return made

    def _argument(self, factory: Any, given: _Parameter, *, takes_given: bool) -> object:
        name, hint, is_needed = given.name, given.annotation, given.default is NOTHING
        if not takes_given and not is_needed:
            return NOTHING
        if given.default is None and name in self.of_the_call:
            return NOTHING  # such a value is taken either here or at the call
        if name != "self" and (value := self.given_value(name, hint)) is not NOTHING:
            return value
        if name in self.sizes:
            return self.sizes[name]
        if not is_needed:
            return NOTHING
        return self.usual(getattr(factory, "__init__", factory), name, hint)

    def _made_up(self, name: str, hint: object, what: str) -> object:
        if cls := record_class(hint):
            return self.instance(cls, name)
        node = annotation_node(Any if hint is NOTHING else hint, Scope({}, {}, []))
        try:
            builder = self.builder(node)
            value = builder.plain(node, hint, name)
            if not builder.made_up:  # such as a list's length, which the object may count on
                return value
        except CannotBuildError as error:
            if isinstance(error, MissingError) and error.name != name:
                raise
        raise _needed(what, name, hint)

    def _value(self, value: object, hint: object, name: str) -> object:
        if not isinstance(value, Entry):
            return self.build(value, name) if is_factory(value, hint) else _fresh(value, hint)
        cls = self.supplies.factories.find(value) if value.factory else record_class(hint)
        hints = {k: p.annotation for k, p in parameters_of(cls).items()} if cls else {}
        parts = {k: self._value(v, hints.get(k), k) for k, v in value.arguments.items()}
        if cls is None:
            return Table(parts)
        for key in () if _gathers(cls) else parts.keys() - hints.keys():
            raise value.error(f"has {key!r}, which {getattr(cls, '__name__', cls)} does not take")
        try:
            return self.build(cls, name, parts, makes_up=False)
        except CannotBuildError as error:
            raise value.error(f"can't be built: {error}") from None


def widths_for(factories: list[Any], dims: list[str], given: Mapping[str, Any]) -> Sizes:
    """A size for each dim that one of the factories takes as an argument."""
    asked = dict.fromkeys(name for factory in factories for name in required_by(factory))
    named = [name for name in asked if name not in given and any(map(_spells(name), dims))]
    widths = {name: _WIDTHS[index % len(_WIDTHS)] for index, name in enumerate(named)}
    return widths | {
        dim: size for name, size in widths.items() for dim in filter(_spells(name), dims)
    }


def parameters_of(factory: Callable[..., object]) -> dict[str, _Parameter]:
    return {p.name: p for p in _signature(factory) if p.kind not in _GATHERING}


def required_by(factory: Callable[..., object]) -> list[str]:
    return [name for name, p in parameters_of(factory).items() if p.default is NOTHING]


def _gathers(factory: Callable[..., object]) -> bool:
    return any(p.kind is _Parameter.VAR_KEYWORD for p in _signature(factory))


def _signature(factory: Any) -> list[_Parameter]:
    try:
        # A metaclass's `__call__` would hide the constructor's signature.
        own = isinstance(factory, type) and inspect.isfunction(factory.__init__)  # type: ignore[misc]
        own = own and getattr(factory, "__signature__", None) is None
        function = factory.__init__ if own else factory
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []
    module = getattr(sys.modules.get(getattr(factory, "__module__", "")), "__dict__", {})
    scope = Scope({**module, **getattr(inspect.unwrap(function), "__globals__", {})}, {}, [])
    hints = [resolved(p.annotation, scope) for p in parameters[own:]]
    hints = [_filled_in(hint, factory) if isinstance(hint, TypeVar) else hint for hint in hints]
    return [p.replace(annotation=hint) for p, hint in zip(parameters[own:], hints, strict=True)]


def _filled_in(variable: TypeVar, cls: object) -> object:
    """What `class Sub(Base[X])` puts for a type variable of its base."""
    for owner in getattr(cls, "__mro__", ()):
        for base in vars(owner).get("__orig_bases__", ()):
            variables = getattr(get_origin(base), "__parameters__", ())
            filled = dict(zip(variables, get_args(base), strict=False)).get(variable, variable)
            if not isinstance(filled, TypeVar):
                return filled
    return variable


def _needed(what: str, name: str, hint: object) -> MissingError:
    return MissingError(f"building {what} needs {name}, which is not given", name, hint)


def _fresh(value: object, hint: object) -> object:
    if hint is Path and isinstance(value, str):
        return Path(value)
    return copy.deepcopy(value) if type(value) is list else value


def _spells(name: str) -> Callable[[str], bool]:
    return lambda dim: dim.strip("{}").removeprefix("self.") == name
