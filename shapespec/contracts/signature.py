"""The contract of a function: its parameters and result, and the dims they share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from shapespec.contracts.arrays import is_ours
from shapespec.contracts.containers import Each, Record
from shapespec.contracts.hints import annotation_node
from shapespec.contracts.matching import Matcher
from shapespec.contracts.nodes import ANYTHING, Node, array_nodes
from shapespec.contracts.scopes import Scope
from shapespec.core.dims import Dim, own_size

_Parameter = inspect.Parameter
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__setattr__", "__getattr__")


class SizeArgument(NamedTuple):
    """A name in a spec that an argument gives a size: `cp`, `self.width` or `*shape`."""

    name: str
    parameter: str
    attributes: tuple[str, ...]

    def read(self, argument: object) -> Any:
        for attribute in self.attributes:
            argument = getattr(argument, attribute, None)
        return argument


class Contract:
    """`parameters` has the nodes of the parameters that hold a spec; `plain` has the others'."""

    def __init__(
        self,
        fn: Callable[..., Any],
        local_names: Mapping[str, Any],
        owner: type | None = None,
        read: Callable[[object, Scope], Node] = annotation_node,
    ) -> None:
        self.function = inspect.unwrap(fn)
        qualified = getattr(fn, "__qualname__", type(fn).__name__)
        self.name = qualified.rpartition("<locals>.")[2]
        self.signature = inspect.signature(fn)
        self.missing: list[str] = []
        local = {p.__name__: p for p in getattr(self.function, "__type_params__", ())}
        if owner is not None:
            local[owner.__name__] = owner
        scope = Scope(_globals_of(self.function), {**local_names, **local}, self.missing)
        self.parameters: dict[str, Node] = {}
        self.plain: dict[str, Node] = {}
        for index, (name, parameter) in enumerate(self.signature.parameters.items()):
            hint = parameter.annotation
            if index == 0 and name == "self" and hint is _Parameter.empty:
                hint = Any if self.name.endswith(_CONSTRUCTORS) else owner or Any
            node = ANYTHING if hint is _Parameter.empty else read(hint, scope)
            if array_nodes(node):
                self.parameters[name] = _gathered(node, parameter)
            else:
                self.plain[name] = node
        result = read(self.signature.return_annotation, scope)
        self.result = result if array_nodes(result) else ANYTHING
        # A class that is defined inside a function can't be looked up by its own methods.
        if "<locals>" in qualified:
            self.missing = [name for name in self.missing if name not in self.name.split(".")]
        self.size_arguments = list(dict.fromkeys(self._size_arguments()))

    @property
    def result_is_plain(self) -> bool:
        return self.result is ANYTHING

    @property
    def is_empty(self) -> bool:
        return self.result_is_plain and not self.parameters

    def _size_arguments(self) -> Iterator[SizeArgument]:
        nodes = (*self.parameters.values(), self.result)
        for array in (array for node in nodes for array in array_nodes(node)):
            for name in array.pattern.names:
                parameter, *attributes = name.strip("*{}").split(".")
                refers = name.startswith("{") or not array.strict
                known = parameter in self.plain or (attributes and parameter in self.parameters)
                if refers and known:
                    yield SizeArgument(name, parameter, tuple(attributes))

    def bind_sizes(self, arguments: Mapping[str, Any], matcher: Matcher) -> None:
        for source in self.size_arguments:
            size = as_size(source.read(arguments.get(source.parameter)))
            if size is not None and isinstance(size, tuple) == source.name.startswith("*"):
                matcher.bind(source.name, size, f"the argument {source.name.strip('*{}')}")

    def walk_arguments(self, arguments: Mapping[str, Any], matcher: Matcher) -> None:
        self.bind_sizes(arguments, matcher)
        for name, node in self.parameters.items():
            value = arguments.get(name)
            # `mask: Tensor = None` is a common way to write an optional array.
            if value is not None or self.signature.parameters[name].default is not None:
                node.walk(value, name, matcher)

    def check_arguments(self, arguments: Mapping[str, Any]) -> Matcher:
        matcher = Matcher()
        walk = functools.partial(self.walk_arguments, arguments)
        matcher.run(walk, f"the arguments of {self.name}() don't fit its contract")
        return matcher

    def check(self, node: Node, value: object, path: str, matcher: Matcher) -> None:
        """Check a result or an item of a stream, with the dims that the call has bound."""
        walk = functools.partial(node.walk, value, path)
        subject = "the result" if path == "return" else path
        matcher.run(walk, f"{subject} of {self.name}() does not fit its contract")


def as_size(value: object) -> Any:
    """An argument as a size: an int, a dim or a tuple of them. None for anything else."""
    if isinstance(value, (tuple, list)):
        sizes = tuple(as_size(item) for item in value)
        return None if any(size is None or isinstance(size, tuple) for size in sizes) else sizes
    if isinstance(value, (int, np.integer)):
        if type(value) is int:  # under `torch.compile`, `int()` would fix the size
            return value
        return None if isinstance(value, bool) or is_ours(value) else int(value)
    symbolic = isinstance(value, Dim) or type(value).__name__ in ("SymInt", "_DimExpr")
    return own_size(value) if symbolic else None


def _gathered(node: Node, parameter: _Parameter) -> Node:
    """The annotation of `*args` or `**kwargs` is that of each item, unless it is unpacked."""
    if parameter.kind is _Parameter.VAR_POSITIONAL:
        return Each(node, tuple)
    if parameter.kind is _Parameter.VAR_KEYWORD:
        text = str(parameter.annotation)  # Python 3.11 prints `Unpack[X]` as `*X`
        unpacked = isinstance(node, Record) and ("Unpack[" in text or text.startswith("*"))
        return node if unpacked else Each(node, dict)
    return node


def _globals_of(fn: Callable[..., object]) -> Mapping[str, Any]:
    while isinstance(fn, functools.partial):
        fn = inspect.unwrap(fn.func)
    call = fn if hasattr(fn, "__globals__") else type(fn).__call__
    names: Mapping[str, Any] = getattr(inspect.unwrap(call), "__globals__", {})
    return names
