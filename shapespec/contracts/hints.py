"""From type annotations and spec trees to the nodes of a contract."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import types
import typing
from collections import abc
from typing import Annotated, Any, ForwardRef, Literal, TypeVar, Union, get_args, get_origin

import numpy as np

from shapespec import integrations
from shapespec.contracts import arrays
from shapespec.contracts.containers import (
    Each,
    Either,
    Fields,
    Items,
    Record,
    Reference,
    Stream,
)
from shapespec.contracts.nodes import ANYTHING, ArrayNode, Instance, Node, OneOf, array_nodes
from shapespec.contracts.scopes import Scope, Unknown
from shapespec.contracts.spec import Spec, patterns_of
from shapespec.core.errors import SpecTypeError, SpecValueError
from shapespec.core.struct import ShapeDtypeStruct

MAX_DEPTH = 100
_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final", "ClassVar")
_STREAMS = (abc.Iterable, abc.Iterator, abc.Generator)
_ASYNC_STREAMS = (abc.AsyncIterable, abc.AsyncIterator, abc.AsyncGenerator)
_NUMBERS = (bool, int, float, complex)


def spec_node(spec: Spec, cls: type | None = None) -> Node:
    options = [ArrayNode(pattern, cls) for pattern in patterns_of(spec)]
    return options[0] if len(options) == 1 else Either(options)


def annotation_node(annotation: object, scope: Scope) -> Node:
    return _Reader().read(annotation, scope, {})


def enforced_node(annotation: object, scope: Scope, built: type | None = None) -> Node:
    """What `@checked` enforces. Another library's annotations on the fields of a class belong to
    one instance, and hold only at the moment at which it is `built`."""
    return _Reader(lambda cls: cls is built).read(annotation, scope, {})


def is_annotation(value: object) -> bool:
    kinds = (type, TypeVar, ForwardRef, typing.NewType)
    return isinstance(value, kinds) or get_origin(value) is not None or _is_alias(value)


class _Reader:
    def __init__(self, reads_all_fields: abc.Callable[[type], bool] = lambda cls: True) -> None:
        self._reads_all_fields = reads_all_fields
        self._references: dict[Any, Reference] = {}
        self._depth = 0

    def read(self, hint: object, scope: Scope, variables: dict[Any, Any]) -> Node:
        if self._depth >= MAX_DEPTH:
            raise SpecValueError(f"a type is nested too deep: the limit is {MAX_DEPTH} levels")
        self._depth += 1
        try:
            return self._read(hint, scope, variables)
        finally:
            self._depth -= 1

    def _read(self, hint: Any, scope: Scope, variables: dict[Any, Any]) -> Node:
        if isinstance(hint, (str, ForwardRef)):
            source = hint if isinstance(hint, str) else hint.__forward_arg__
            key = source, id(scope.module), *variables.items()
            return self._once(
                key, source, lambda: self.read(_resolved(hint, scope), scope, variables)
            )
        if isinstance(hint, Unknown):
            scope.missing.append(hint.__name__)
            return ANYTHING
        if isinstance(hint, Spec):
            return spec_node(hint)
        if isinstance(hint, type) and type(hint) is not type:  # a library's metaclass made it
            node: Node | None = integrations.first_answer(
                "annotation_node", hint, lambda inner: self.read(inner, scope, variables)
            )
            if node is not None:
                return node
        if isinstance(hint, TypeVar):
            if hint in variables:
                return self.read(variables[hint], scope, {})
            return self._either(hint.__constraints__ or (hint.__bound__ or Any,), scope, {})
        if isinstance(hint, typing.NewType):
            return self.read(hint.__supertype__, scope, variables)
        origin, args = get_origin(hint) or hint, get_args(hint)
        if origin is Annotated:
            return self._annotated(args[0], args[1:], scope, variables)
        if origin in (Union, types.UnionType):
            return self._either(args, scope, variables)
        if origin is Literal:
            return OneOf(args)
        if _special_name(origin) in (*_QUALIFIERS, "Unpack") and args:
            return self.read(args[0], scope, variables)
        if _is_alias(origin) or _is_structure(origin):
            args = tuple(variables.get(a, a) if isinstance(a, TypeVar) else a for a in args)
            return self._once(
                (origin, args), origin.__name__, lambda: self._named(origin, args, scope)
            )
        if hint is None:
            return Instance(type(None))
        if not isinstance(origin, type) or origin in (Any, object) or _is_protocol(origin):
            return ANYTHING
        return self._container(origin, [self._lazily(a, scope, variables) for a in args], args)

    def _lazily(self, hint: object, scope: Scope, variables: dict[Any, Any]) -> object:
        return lambda: self.read(hint, scope, variables)

    def _container(self, origin: type, parts: list[Any], args: tuple[Any, ...]) -> Node:
        if not parts:
            return Instance(origin)
        if origin is tuple:
            if args[-1] is ...:
                return Each(parts[0](), tuple)
            if any(getattr(a, "__unpacked__", 0) or _is_unpack(a) for a in args):
                return Instance(tuple)
            return Items([part() for part in parts])
        if origin in _STREAMS or origin in _ASYNC_STREAMS:
            return Stream(origin, *[part() for part in parts[:3]])
        if origin in (abc.Awaitable, abc.Coroutine):
            return Stream(origin, ANYTHING, result=parts[-1]())
        if issubclass(origin, abc.Mapping) and len(parts) == 2:
            return Each(parts[1](), origin, parts[0]())
        if issubclass(origin, abc.Collection) and len(parts) == 1 and not hasattr(origin, "shape"):
            return Each(parts[0](), origin)
        return Instance(origin)

    def _either(self, hints: tuple[Any, ...], scope: Scope, variables: dict[Any, Any]) -> Node:
        options = [self.read(hint, scope, variables) for hint in hints]
        return options[0] if len(options) == 1 else Either(options)

    def _annotated(
        self, base: object, extras: tuple[Any, ...], scope: Scope, variables: dict[Any, Any]
    ) -> Node:
        specs = [Spec(extra) for extra in extras if isinstance(extra, (Spec, ShapeDtypeStruct))]
        missing = len(scope.missing)
        inner = self.read(base, scope, variables)
        if not specs:
            return inner
        del scope.missing[missing:]  # the spec holds even if the array's class is undefined
        # The outermost spec wins, so that an alias can be narrowed.
        nodes = [_with_spec(option, specs[-1]) for option in _options(inner)]
        if not any(isinstance(option, ArrayNode) for node in nodes for option in _options(node)):
            raise SpecTypeError(
                f"{specs[-1]!r} describes an array, not {inner}; put it on the array inside, "
                "as in list[Annotated[Tensor, Spec(...)]]"
            )
        return nodes[0] if len(nodes) == 1 else Either(nodes)

    def _once(self, key: object, name: str, build: abc.Callable[[], Node]) -> Node:
        """Build a node that may turn up again inside itself."""
        try:
            known = self._references.get(key)
        except TypeError:  # `Annotated` may hold anything
            return build()
        if known is not None:
            return known if known.target is ANYTHING else known.target
        reference = self._references[key] = Reference(name)
        node = build()
        if node is reference or node is ANYTHING:
            del self._references[key]
            return ANYTHING
        reference.target = node
        return node

    def _named(self, origin: Any, args: tuple[Any, ...], scope: Scope) -> Node:
        parameters = getattr(origin, "__type_params__", ()) or getattr(origin, "__parameters__", ())
        variables = dict(zip(parameters, args, strict=False))
        if _is_alias(origin):
            return self.read(origin.__value__, scope.within(origin), variables)
        fields: dict[str, Node] = {}
        optional = set(getattr(origin, "__optional_keys__", ()))
        for owner in reversed(origin.__mro__):
            own = scope.within(owner)
            for name, hint in inspect.get_annotations(owner).items():
                if issubclass(origin, dict) or name in _field_names(origin):
                    hint = _resolved(hint, own)
                    fields[name] = self.read(hint, own, _inherited(origin, variables))
                    # `__optional_keys__` is wrong where the annotations are strings.
                    if "NotRequired" in _qualifiers(hint):
                        optional.add(name)
                    elif "Required" in _qualifiers(hint):
                        optional.discard(name)
        if not issubclass(origin, dict) or dataclasses.is_dataclass(origin):
            return (
                Fields(origin, fields) if self._reads_all_fields(origin) else _ours(origin, fields)
            )
        closed = bool(getattr(origin, "__closed__", False))
        return Record(fields, optional, closed=closed, name=origin.__name__)


def _ours(cls: type, fields: dict[str, Node]) -> Node:
    """A class without the fields that only another library's annotations describe."""
    strict = {name: {a.strict for a in array_nodes(node)} for name, node in fields.items()}
    kept = {name: node for name, node in fields.items() if strict[name] != {True}}
    return Fields(cls, kept) if any(strict[name] for name in kept) else Instance(cls)


def _with_spec(node: Node, spec: Spec) -> Node:
    """Give one member of the annotated type the spec, unless it is `None` or a placeholder."""
    if isinstance(node, ArrayNode):
        return spec_node(spec, node.cls)
    if node is ANYTHING:
        return spec_node(spec)
    if isinstance(node, Instance):
        cls = node.cls
        if cls is ShapeDtypeStruct or cls in _NUMBERS:
            return spec_node(spec, None if cls is ShapeDtypeStruct else cls)
        if hasattr(cls, "shape") or arrays.framework_of(cls) == "jax":
            return spec_node(spec, np.generic if issubclass(cls, np.generic) else cls)
    return node


def _options(node: Node) -> list[Node]:
    return node.options if isinstance(node, Either) else [node]


def _resolved(hint: object, scope: Scope) -> object:
    if isinstance(hint, ForwardRef):
        module = sys.modules.get(hint.__forward_module__ or "")  # an inherited key of a TypedDict
        if module is not None and module.__name__ != scope.module.get("__name__"):
            scope = Scope(vars(module), {}, scope.missing)
        hint = hint.__forward_arg__
    return scope.resolve(hint) if isinstance(hint, str) else hint


def _inherited(cls: type, variables: dict[Any, Any]) -> dict[Any, Any]:
    """Adds the type variables that `class Sub(Base[X])` fills in."""
    found = dict(variables)
    for base in getattr(cls, "__orig_bases__", ()):
        parameters = getattr(get_origin(base), "__parameters__", ())
        for parameter, arg in zip(parameters, get_args(base), strict=False):
            if arg is not parameter:
                found[parameter] = variables.get(arg, arg) if isinstance(arg, TypeVar) else arg
    return found


def _qualifiers(hint: object) -> list[str]:
    name = _special_name(get_origin(hint))
    wraps = name in _QUALIFIERS or get_origin(hint) is Annotated
    return [name, *_qualifiers(get_args(hint)[0])] if wraps else []


def _special_name(form: object) -> str:
    """The same for `typing` and for `typing_extensions`."""
    return getattr(form, "_name", None) or "" if type(form).__module__.startswith("typing") else ""


def _field_names(cls: type) -> abc.Collection[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    names: abc.Collection[str] = getattr(cls, "_fields", None) or library_fields(cls) or ()
    return names


def library_fields(cls: type) -> dict[str, abc.Callable[[], object] | None] | None:
    """Of another library's kind of dataclass: each field, with what makes its default."""
    has_fields = any(getattr(base, "__annotations__", None) for base in cls.__mro__[:-1])
    is_framework = arrays.framework_of(cls) is not None
    return integrations.first_answer("fields_of", cls) if has_fields and not is_framework else None


def _is_alias(hint: object) -> bool:
    return type(hint).__name__ == "TypeAliasType"


def _is_unpack(hint: object) -> bool:
    return _special_name(get_origin(hint)) == "Unpack"


def _is_protocol(cls: type) -> bool:
    return bool(getattr(cls, "_is_protocol", False))


def _is_structure(cls: type) -> bool:
    if not isinstance(cls, type) or cls is ShapeDtypeStruct:
        return False
    typed_dict = issubclass(cls, dict) and hasattr(cls, "__required_keys__")
    named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    return typed_dict or named_tuple or dataclasses.is_dataclass(cls) or bool(library_fields(cls))
