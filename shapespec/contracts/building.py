"""Making a value that fits a contract."""

from __future__ import annotations

import collections
import dataclasses
import enum
import inspect
from collections import abc
from collections.abc import Callable, Mapping
from typing import Any

from shapespec import integrations
from shapespec.contracts.containers import (
    Each,
    Either,
    Fields,
    Items,
    Leaves,
    Record,
    Reference,
    Stream,
)
from shapespec.contracts.hints import library_fields
from shapespec.contracts.nodes import ArrayNode, Instance, Node, OneOf, array_nodes
from shapespec.contracts.patterns import Pattern
from shapespec.contracts.spec_trees import Text
from shapespec.core.dims.expressions import Sizes
from shapespec.core.errors import SpecValueError
from shapespec.core.trees import format_path

ANY_RUN = "*"  # the key in `sizes` of what `...` stands for
DTYPES = "dtypes"  # the choice that all unions of dtypes make together
_PLAIN = {type(None): None, int: 2, float: 0.5, complex: 0.5j, str: "text", bytes: b"text"}
_UNNAMED_SIZES = (9, 4, 6, 2, 10, 15)
_MAX_RECURSION = 2

MakeArray = Callable[[ArrayNode, tuple[Any, ...], str], Any]


class CannotBuildError(SpecValueError):
    """The contract does not say enough to make a value."""


class Builder:
    """`picks` selects among alternatives by their path; the first is the default.

    Afterwards `choices` has the labels of the alternatives met, and `made_up` the paths whose
    length or keys the contract left open although they could decide a shape.
    """

    def __init__(
        self, sizes: Sizes, make_array: MakeArray, picks: Mapping[str, int] | None = None
    ) -> None:
        self.sizes, self.make_array, self.picks = sizes, make_array, picks or {}
        self.choices: dict[str, list[str]] = {}
        self.made_up: dict[str, str] = {}
        self.framework: str | None = None  # if set, a union's arrays of other ones are left out
        self._open: collections.Counter[Node] = collections.Counter()

    def build(self, node: Node, path: str) -> Any:
        if isinstance(node, ArrayNode):
            dtypes = node.pattern.dtypes.typical()
            if not dtypes:
                raise CannotBuildError(f"no usual dtype fits {path}: {node}")
            if len(dtypes) > len(self.choices.get(DTYPES, "1")):
                self.choices[DTYPES] = [f"dtype {name}" for name in dtypes]
            dtype = dtypes[min(self.picks.get(DTYPES, 0), len(dtypes) - 1)]
            return self.make_array(node, self._shape(node.pattern, path), dtype)
        if isinstance(node, Either):
            return self._either(node, path)
        if isinstance(node, Record):
            return self._record(node, path)
        if isinstance(node, Fields):
            return instance_with(node.cls, self._fields(node, path))
        if isinstance(node, Items):
            return node.cls(self.build(item, f"{path}[{i}]") for i, item in enumerate(node.items))
        if isinstance(node, (Each, Leaves, Stream)):
            return self._many(node, path)
        if isinstance(node, Reference):
            self._open[node] += 1
            try:
                if self._open[node] > _MAX_RECURSION:
                    raise CannotBuildError(f"{node} contains itself without end")
                return self.build(node.target, path)
            finally:
                self._open[node] -= 1
        if isinstance(node, Text):
            return self.build(node.node, path)
        return self._plain(node, path)

    def run_or_size(self, name: str) -> Any:
        return self.sizes.get(name, self.sizes[ANY_RUN]) if name[0] == "*" else self.sizes[name]

    def vary(self, node: Node, path: str, default: object) -> object:
        """A default, or another of the few values that a bool or a `Literal` allows."""
        options = [default, *([not default] if isinstance(default, bool) else [])]
        for each in node.options if isinstance(node, Either) else [node]:
            is_flag = isinstance(each, Instance) and each.cls is bool
            values = each.values if isinstance(each, OneOf) else (False, True) * is_flag
            options += [value for value in values if repr(value) not in map(repr, options)]
        if len(options) == 1:
            return default
        return options[self._pick(f"={path}", [f"{path}={option!r}" for option in options])]

    def _pick(self, path: str, labels: list[str]) -> int:
        if len(labels) > 1:
            self.choices[path] = labels
        return self.picks.get(path, 0)

    def _shape(self, pattern: Pattern, path: str) -> tuple[Any, ...]:
        shape: list[Any] = []
        ones = any(axis.broadcast for axis in pattern.axes) and self._pick(
            f"#{path}", [path, f"1 on the broadcast axes of {path}"]
        )
        for index, axis in enumerate(pattern.axes):
            if axis.variadic:
                sizes = self.run_or_size(axis.run or ANY_RUN)
            elif axis.size is None:  # the same from the end in every array, as people mean it
                sizes = (_UNNAMED_SIZES[(len(pattern.axes) - index - 1) % len(_UNNAMED_SIZES)],)
            else:
                sizes = (axis.size.evaluate(self.sizes),)
            shape += (1,) * len(sizes) if axis.broadcast and ones else sizes
        return tuple(shape)

    def _either(self, node: Either, path: str) -> object:
        options = sorted(node.options, key=lambda option: not array_nodes(option))
        frameworks = {option: getattr(option, "framework", None) for option in options}
        if self.framework is not None and self.framework in frameworks.values():
            options = [each for each in options if frameworks[each] in (None, self.framework)]
        # A library's type for random keys may also list raw keys; we try only typed ones.
        keys = [
            o for o in options if isinstance(o, ArrayNode) and o.pattern.dtypes.members == ("key",)
        ]
        if keys and keys[0].strict:
            options = [keys[0]]
        first = self._pick(path, [f"{path} as {option}" for option in options])
        for option in options[first:-1] if path not in self.picks else ():
            try:
                return self.build(option, path)
            except CannotBuildError:
                continue
        return self.build(options[self.picks.get(path, -1)], path)

    def _record(self, node: Record, path: str) -> dict[Any, Any]:
        built = {}
        for key, field in node.fields.items():
            at = format_path((key,), path)
            if key not in node.optional or not self._pick(f"?{at}", [at, f"no {at}"]):
                built[key] = self._field(field, key, at)
        return built

    def _fields(self, node: Fields, path: str) -> dict[str, Any]:
        defaults = _defaults(node.cls)
        return {
            name: defaults[name]()
            if name in defaults and not array_nodes(field)
            else self._field(field, name, f"{path}.{name}")
            for name, field in node.fields.items()
        }

    def _field(self, node: Node, name: object, path: str) -> object:
        if isinstance(node, Instance) and node.cls is int and name in self.sizes:
            return self.sizes[name]
        return self.build(node, path)

    def _many(self, node: Each | Leaves | Stream, path: str) -> object:
        if isinstance(node, Stream) and not issubclass(node.cls, (abc.Iterable, abc.AsyncIterable)):
            raise CannotBuildError(f"{path} is {node}")
        count = 2 - self._pick(f"[]{path}", [f"two items in {path}", f"one item in {path}"])
        try:
            items = [self.build(node.item, f"{path}[...]") for _ in range(count)]
        except CannotBuildError:
            if not +self._open:
                raise
            items = []  # a recursive type ends here
        if isinstance(node, Stream):
            if issubclass(node.cls, abc.AsyncIterable):
                return _async_generator(items)
            return items if node.cls is abc.Iterable else _generator(items)
        if isinstance(node, Leaves) or node.is_mapping:
            self.made_up[path] = "keys"
            key = getattr(node, "key", None)
            keys = key.values if isinstance(key, OneOf) else "ab"
            numbered = isinstance(key, Instance) and key.cls is int
            mapping = dict(zip(range(2) if numbered else keys, items * len(keys), strict=False))
            ordered = getattr(node, "cls", None) is collections.OrderedDict
            return collections.OrderedDict(mapping) if ordered else mapping
        self.made_up[path] = "length"
        if inspect.isabstract(node.cls) and isinstance(items, node.cls):
            return items
        if node.cls not in (list, tuple, collections.deque):
            raise CannotBuildError(f"{path} is a {node.cls.__name__}")
        return node.cls(items)

    def _plain(self, node: Node, path: str) -> object:
        cls = node.cls if isinstance(node, Instance) else None
        options = node.values if isinstance(node, OneOf) else (False, True) if cls is bool else ()
        if cls is not None and issubclass(cls, enum.Enum):
            options = tuple(cls)
        if options:
            return options[self._pick(f"={path}", [f"{path}={option!r}" for option in options])]
        if cls not in _PLAIN:
            raise CannotBuildError(f"{path} has no spec, and no value for it is given")
        return _PLAIN[cls]


def _generator(items: list[Any]) -> object:
    yield from items


async def _async_generator(items: list[Any]) -> object:
    for item in items:
        yield item


def _defaults(cls: type) -> dict[str, Callable[[], Any]]:
    values = dict(getattr(cls, "_field_defaults", {}))
    factories = {name: make for name, make in (library_fields(cls) or {}).items() if make}
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        if field.default is not dataclasses.MISSING:
            values[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            factories[field.name] = field.default_factory
    return factories | {name: (lambda value=value: value) for name, value in values.items()}


def instance_with(cls: type, fields: dict[str, Any]) -> Any:
    """An instance with these fields, made without its constructor, which expects real values."""
    if cls is object:
        cls = dataclasses.make_dataclass("Example", fields)
    if issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    if library_fields(cls) and (made := integrations.first_answer("instance_with", cls, fields)):
        return made
    instance = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance
