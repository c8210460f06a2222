"""The nodes of a contract that hold other nodes."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from shapespec.contracts.matching import Matcher
from shapespec.contracts.nodes import ANYTHING, ArrayNode, Node, describe
from shapespec.core.dims.expressions import Sizes
from shapespec.core.trees import format_path, is_array, leaves_with_paths

_MISSING = object()


class Record(Node):
    """A mapping with known keys. Like a `TypedDict`, it may have others unless it is `closed`."""

    def __init__(
        self,
        fields: dict[Any, Node],
        optional: Collection[Any] = (),
        *,
        closed: bool,
        name: str = "a mapping",
    ) -> None:
        self.fields, self.optional, self.closed, self.name = fields, optional, closed, name

    def fits(self, value: object, sizes: Sizes) -> bool:
        if type(value) is not dict and not isinstance(value, Mapping):
            return False
        # A mapping of tensors may count and iterate its rows, and not its keys.
        absent, keys = 0, value if type(value) is dict else value.keys()
        for key, node in self.fields.items():
            if key in keys:
                if not node.fits(value[key], sizes):
                    return False
            elif key in self.optional:
                absent += 1
            else:
                return False
        return not self.closed or len(keys) == len(self.fields) - absent

    def walk(self, value: object, path: str, matcher: Matcher) -> None:
        if not isinstance(value, Mapping):
            return self.reject(value, path, matcher)
        keys = dict.fromkeys(value.keys())
        others = [key for key in keys if key not in self.fields]
        for key, node in self.fields.items():
            if key in keys:
                node.walk(value[key], format_path((key,), path), matcher)
            elif key not in self.optional:
                close = difflib.get_close_matches(str(key), [str(k) for k in others[:200]], n=1)
                hint = f"; there is a {close[0]!r}" if close else ""
                matcher.fail(format_path((key,), path), f"missing, expected {node}{hint}")
        for key in others if self.closed else ():
            matcher.fail(format_path((key,), path), f"unexpected key, with {describe(value[key])}")

    def children(self) -> Sequence[Node]:
        return list(self.fields.values())

    def __str__(self) -> str:
        return self.name


class Fields(Node):
    """A dataclass or a named tuple; with the class `object`, anything with these attributes."""

    def __init__(self, cls: type, fields: dict[str, Node]) -> None:
        self.cls, self.fields = cls, fields
        self.has_own_dims = False  # which each instance binds for itself

    def fits(self, value: object, sizes: Sizes) -> bool:
        if not isinstance(value, self.cls):
            return False
        for name, node in self.fields.items():  # noqa: SIM110  # `all` costs twice as much
            if not node.fits(getattr(value, name), sizes):
                return False
        return True

    def walk(self, value: object, path: str, matcher: Matcher) -> None:
        if not isinstance(value, self.cls):
            return self.reject(value, path, matcher)
        if not self.has_own_dims:
            return self._walk_fields(value, path, matcher)
        own = Matcher()
        own.try_out(functools.partial(self._walk_fields, value, path))
        matcher.mismatches += own.mismatches

    def _walk_fields(self, value: object, path: str, matcher: Matcher) -> None:
        for name, node in self.fields.items():
            item = getattr(value, name, _MISSING)
            if item is not _MISSING:
                node.walk(item, f"{path}.{name}", matcher)
            elif self.cls is object:  # in its own class, a field may be set later
                matcher.fail(f"{path}.{name}", f"missing, expected {node}")

    def children(self) -> Sequence[Node]:
        return list(self.fields.values())

    def __str__(self) -> str:
        return self.cls.__name__


class Items(Node):
    """A tuple or list of a fixed length. A DataLoader turns one into the other, so both fit."""

    def __init__(self, items: Sequence[Node], cls: type = tuple) -> None:
        self.items, self.cls = items, cls

    def fits(self, value: object, sizes: Sizes) -> bool:
        if not isinstance(value, (tuple, list)) or len(value) != len(self.items):
            return False
        for node, item in zip(self.items, value, strict=True):  # noqa: SIM110
            if not node.fits(item, sizes):
                return False
        return True

    def walk(self, value: object, path: str, matcher: Matcher) -> None:
        if not isinstance(value, (tuple, list)):
            return self.reject(value, path, matcher)
        if len(value) != len(self.items):
            self.reject(value, path, matcher)
        for index, (node, item) in enumerate(zip(self.items, value, strict=False)):
            node.walk(item, f"{path}[{index}]", matcher)

    def children(self) -> Sequence[Node]:
        return self.items

    def __str__(self) -> str:
        return f"a {self.cls.__name__} of {len(self.items)}"


class Each(Node):
    """Any number of items of one kind: a collection, or the values of a mapping."""

    def __init__(self, item: Node, cls: type, key: Node = ANYTHING) -> None:
        self.item, self.cls, self.key = item, cls, key
        self.is_mapping = issubclass(cls, Mapping)
        self._accepted: Any = (tuple, list) if cls in (tuple, list) else cls
        if cls is dict:  # such as a tokenizer's output
            self._accepted = Mapping

    def fits(self, value: object, sizes: Sizes) -> bool:
        if not isinstance(value, self._accepted):
            return False
        for item in value.values() if self.is_mapping else value:
            if not self.item.fits(item, sizes):
                return False
        return True

    def walk(self, value: object, path: str, matcher: Matcher) -> None:
        if not isinstance(value, self._accepted):
            return self.reject(value, path, matcher)
        for key, item in value.items() if self.is_mapping else enumerate(value):
            self.item.walk(item, format_path((key,), path), matcher)

    def children(self) -> Sequence[Node]:
        return (self.item,)

    def __str__(self) -> str:
        return f"a {self.cls.__name__} of {self.item}"


class Leaves(Node):
    """Containers of any kind and depth, whose leaves all fit one node."""

    def __init__(self, item: Node) -> None:
        self.item = item

    def fits(self, value: object, sizes: Sizes) -> bool:
        if type(self.item) is not ArrayNode:  # a container may then be a leaf
            return False
        leaves = leaves_with_paths(value)
        return all(leaf is None or self.item.fits(leaf, sizes) for _, leaf in leaves)

    def is_leaf(self, part: object, path: str) -> bool:
        return is_array(part) or not _problems(self.item, part, path)

    def walk(self, value: object, path: str, matcher: Matcher) -> None:
        for steps, leaf in leaves_with_paths(value, lambda part: self.is_leaf(part, path)):
            if leaf is not None:
                self.item.walk(leaf, format_path(steps, path), matcher)

    def children(self) -> Sequence[Node]:
        return (self.item,)

    def __str__(self) -> str:
        return f"a tree of {self.item}"


class Stream(Node):
    """An iterable, a generator or an awaitable. `streams` checks its items as they come."""

    def __init__(
        self, cls: type, item: Node, sent: Node = ANYTHING, result: Node = ANYTHING
    ) -> None:
        self.cls, self.item, self.sent, self.result = cls, item, sent, result

    def fits(self, value: object, sizes: Sizes) -> bool:
        return False

    def walk(self, value: Any, path: str, matcher: Matcher) -> None:
        # A DataLoader is an `Iterable` to type checkers and users, and so is a bare `__getitem__`.
        indexable = self.cls is Iterable and hasattr(type(value), "__getitem__")
        if not isinstance(value, self.cls) and not indexable:
            self.reject(value, path, matcher)
        elif self.holds_its_items(value):
            for index, item in enumerate(value):
                self.item.walk(item, f"{path}[{index}]", matcher)

    @staticmethod
    def holds_its_items(value: object) -> bool:
        """Whether reading all items is cheap and changes nothing."""
        is_scalar = is_array(value) and not value.shape  # type: ignore[attr-defined]
        return isinstance(value, Collection) and not hasattr(value, "__next__") and not is_scalar

    def children(self) -> Sequence[Node]:
        return self.item, self.sent, self.result

    def __str__(self) -> str:
        return f"{self.cls.__name__}[{self.item}]"


class Either(Node):
    """A union."""

    def __init__(self, options: Sequence[Node]) -> None:
        nested = (o.options if isinstance(o, Either) else (o,) for o in options)
        self.options: list[Node] = [option for group in nested for option in group]

    def fits(self, value: object, sizes: Sizes) -> bool:
        for option in self.options:
            trial = dict(sizes)
            if option.fits(value, trial):
                sizes.update(trial)
                return True
        return False

    def walk(self, value: object, path: str, matcher: Matcher) -> None:
        tried = [(option, _problems(option, value, path)) for option in self.options]
        fitting = [option for option, problems in tried if not problems]
        # An option whose faults all lie deeper is the one that was meant.
        likely = [(len(found), i) for i, (_, found) in enumerate(tried) if path not in found]
        specs = [option for option in self.options if hasattr(option, "pattern")]
        if len(fitting) > 1:
            matcher.choose([functools.partial(option.walk, value, path) for option in fitting])
        elif likely:
            self.options[min(likely)[1]].walk(value, path, matcher)
        elif len(specs) == 1 and is_array(value):
            specs[0].walk(value, path, matcher)
        else:
            self.reject(value, path, matcher)

    def children(self) -> Sequence[Node]:
        return self.options

    def __str__(self) -> str:
        return " | ".join(map(str, self.options))


class Reference(Node):
    """Where a type contains itself."""

    def __init__(self, name: str) -> None:
        self.name, self.target = name, ANYTHING

    def fits(self, value: object, sizes: Sizes) -> bool:
        return self.target.fits(value, sizes)

    def walk(self, value: object, path: str, matcher: Matcher) -> None:
        self.target.walk(value, path, matcher)

    def children(self) -> Sequence[Node]:
        return (self.target,)

    def __str__(self) -> str:
        return self.name


def _problems(node: Node, value: object, path: str) -> list[str]:
    """The paths at which a value's structure, classes, dtypes or ranks don't fit."""
    scratch = Matcher()
    node.walk(value, path, scratch)
    return [mismatch.path for mismatch in scratch.mismatches]
