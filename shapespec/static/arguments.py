"""Making a value from its annotation, with the parts that hold no array."""

from __future__ import annotations

import dataclasses
import inspect
import re
import sys
from collections import abc
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, get_args, get_origin

from shapespec.contracts.building import ANY_RUN, Builder, CannotBuildError, MakeArray
from shapespec.contracts.containers import Each, Either, Fields, Leaves, Record, Stream
from shapespec.contracts.hints import annotation_node
from shapespec.contracts.matching import Matcher
from shapespec.contracts.nodes import Instance, Node, array_nodes
from shapespec.contracts.patterns import Axis, Pattern
from shapespec.contracts.scopes import Scope
from shapespec.core.dims.expressions import Sizes, parse_expression
from shapespec.static.given import MissingError, members_of
from shapespec.static.made_up import Numbers
from shapespec.static.sizes import unnamed_axis

if TYPE_CHECKING:
    from shapespec.static.subjects import Subjects

OBJECT = -1  # the pick of a union's last member, where that is an object and no array


class Arguments(Builder):
    """Without `subjects` no object is built, and None stands in its place."""

    def __init__(
        self,
        sizes: Sizes,
        make_array: MakeArray,
        picks: Mapping[str, int] | None,
        given: Mapping[str, Any],
        numbers: Numbers,
        subjects: Subjects | None,
    ) -> None:
        super().__init__(sizes, make_array, picks)
        self.given, self.numbers, self.subjects = given, numbers, subjects
        self.paths: list[tuple[str, Pattern]] = []  # of the arrays that were made
        self.may_be_objects: list[str] = []  # the unions that end in a class of the user's
        self.lengths: set[int] = set()  # of the lists of plain values, such as a colour
        self._unions: set[str] = set()
        self._hints: dict[str, object] = {}  # of the fields, by their paths
        self._by_fields: type | None = None

    def build(self, node: Node, path: str) -> Any:
        if has_constructor(node) and getattr(node, "cls", None) is not self._by_fields:
            assert isinstance(node, Fields)
            return self.subjects and self._constructed(node, path, self.subjects)
        return super().build(node, path)

    def plain(self, node: Node, hint: object, path: str) -> object:
        """For a parameter or a field without a spec, a default or a known value."""
        if signature := signature_in(hint):
            return self.subjects and _stand_in(*signature, path, self.subjects)
        try:
            return self.build(node, path)
        except CannotBuildError as error:
            if isinstance(error, MissingError) or "has no spec" not in str(error):
                raise
        raise _missing(path, hint)

    def optional(self, node: Node, hint: object, path: str, default: object) -> object:
        """A default, and in further cases the other values that its annotation lists."""
        can_be_function = default is None and signature_in(hint)
        if can_be_function and self._pick(f"={path}", [f"{path}=None", f"a function for {path}"]):
            return self.plain(node, hint, path)
        return self.vary(node, path, default)

    def _constructed(self, node: Fields, path: str, subjects: Subjects) -> object:
        """Its constructor knows how the sizes of its parts belong together."""
        try:
            return subjects.instance(node.cls, path)
        except CannotBuildError as error:
            builder = subjects.builder(node)
            builder._by_fields = node.cls
            try:
                return builder.build(node, path)
            except CannotBuildError:
                raise error from None

    def _shape(self, pattern: Pattern, path: str) -> tuple[Any, ...]:
        self.paths.append((path, pattern))
        fitted = (self.sizes.get(unnamed_axis(pattern, n) or "") for n in range(len(pattern.axes)))
        axes = tuple(
            axis if size is None else Axis(parse_expression(str(size)))
            for axis, size in zip(pattern.axes, fitted, strict=True)
        )
        return super()._shape(replace(pattern, axes=axes), path)

    def _either(self, node: Either, path: str) -> object:
        if array_nodes(node):
            self._unions.add(path)
            last = [option for option in node.options if not array_nodes(option)][-1:]
            if last and getattr(last[0], "cls", object).__module__ != "builtins":
                self.may_be_objects.append(path)
        return super()._either(node, path)

    def _fields(self, node: Fields, path: str) -> dict[str, Any]:
        self._hints |= {
            f"{path}.{name}": resolved(hint, Scope({}, {}, []).within(owner))
            for owner in reversed(node.cls.__mro__)
            for name, hint in inspect.get_annotations(owner).items()
        }
        given = {
            name: self._field(field, name, f"{path}.{name}")
            for name, field in node.fields.items()
            if self._is_given(name, field) and not array_nodes(field)
        }
        return super()._fields(node, path) | given

    def _field(self, node: Node, name: object, path: str) -> object:
        if array_nodes(node) or (getattr(node, "cls", None) is int and name in self.sizes):
            return super()._field(node, name, path)
        hint = self._hints.get(path)
        if isinstance(name, str) and self._is_given(name, node):
            return self.subjects and self.subjects.given_value(name, hint)
        if isinstance(node, Fields):
            return self.subjects and self.subjects.instance(node.cls, path)
        return self.plain(node, hint, path)

    def _is_given(self, name: str, node: Node) -> bool:
        """A text is also given for the items of a list of that name."""
        return name in self.given and not (isinstance(self.given[name], str) and type(node) is Each)

    def _record(self, node: Record, path: str) -> dict[Any, Any]:
        """An optional key is left out if there is no value for it."""
        fields = {
            key: field
            for key, field in node.fields.items()
            if key not in node.optional or key in self.given or not _needs_text(field)
        }
        return super()._record(Record(fields, node.optional, closed=node.closed), path)

    def _many(self, node: Each | Leaves | Stream, path: str) -> object:
        if not array_nodes(node):
            self.lengths.add(2 - self.picks.get(f"[]{path}", 0))
        return super()._many(node, path)

    def _plain(self, node: Node, path: str) -> object:
        cls, torch = node.cls if isinstance(node, Instance) else None, sys.modules.get("torch")
        if cls is int:
            self.numbers.is_passed |= self.subjects is None
            return self.numbers.value(path)
        if cls in (str, bytes):  # one that we made up might be taken for a path, and written to
            if isinstance(text := self.given.get(_name_in(path)), str):
                return text
            raise _missing(path, str)
        for usual in (torch.device("cpu"), torch.float32) if torch else ():
            if type(usual) is cls:
                return usual
        if cls is not None and cls.__module__.startswith("numpy.random"):
            return sys.modules["numpy"].random.default_rng(0)
        try:
            return super()._plain(node, path)
        except CannotBuildError:
            if cls is None or (path in self._unions and self.picks.get(path) != OBJECT):
                raise
        return self.subjects and self.subjects.instance(cls, path)


def has_constructor(node: Node) -> bool:
    """Whether this is a dataclass whose `__init__` was written by hand, as a layer's is."""
    if not isinstance(node, Fields) or not dataclasses.is_dataclass(node.cls):
        return False
    code = getattr(inspect.unwrap(node.cls.__init__), "__code__", None)
    return code is not None and not code.co_filename.startswith("<")


def signature_in(hint: object) -> tuple[list[Node], Node] | None:
    """The parameters and the result of a `Callable[[...], ...]`, or of a protocol's `__call__`."""
    for member in members_of(hint):
        scope = Scope({}, {}, [])
        if get_origin(member) is abc.Callable and get_args(member):
            parameters, result = get_args(member)
            hints = [*(parameters if isinstance(parameters, list) else ()), result]
        elif getattr(member, "_is_protocol", False) and "__call__" in vars(member):
            call, scope = inspect.signature(member.__call__), scope.within(member)
            hints = [*(p.annotation for p in call.parameters.values()), call.return_annotation][1:]
        else:
            continue
        *nodes, last = (annotation_node(each, scope) for each in hints)
        if array_nodes(last) or getattr(last, "cls", None) in (type(None), float):
            return nodes, last
    return None


def resolved(hint: object, scope: Scope) -> object:
    for _ in range(2):  # it may be quoted although all annotations are
        hint = scope.resolve(hint) if isinstance(hint, str) else hint
    return hint


def with_sizes_for(node: Node, sizes: Sizes, numbers: Numbers) -> Sizes:
    """Also made-up ones, for the dims that only this annotation has."""
    names = [name for array in array_nodes(node) for name in array.pattern.names]
    own = {name: numbers.value(name) for name in names if name not in sizes and name[0] != "*"}
    return {ANY_RUN: (2,), **sizes, **own}


def _stand_in(
    parameters: list[Node], result: Node, path: str, subjects: Subjects
) -> Callable[..., object]:
    """It checks its arguments, and returns what its annotation promises for them."""

    def function(*args: object, **_: object) -> object:
        def walk(matcher: Matcher) -> None:
            for place, (node, value) in enumerate(zip(parameters, args, strict=False)):
                if array_nodes(node):
                    node.walk(value, f"argument {place}", matcher)

        matcher = Matcher()
        matcher.run(walk, f"the arguments of {path}() don't fit its annotation")
        return subjects.builder(result, matcher.sizes).build(result, f"{path}()")

    return function


def _needs_text(node: Node) -> bool:
    return any(getattr(each, "cls", None) is str for each in (node, *node.children()))


def _name_in(path: str) -> str:
    return str((re.findall(r"[^\W\d]\w*", path) or [path])[-1])


def _missing(path: str, hint: object) -> MissingError:
    message = f"the argument {path} has no spec or default, and is not given"
    return MissingError(message, _name_in(path), hint)
