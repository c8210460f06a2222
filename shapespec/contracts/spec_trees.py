"""From what users pass as a spec, be it text, a tree or a type, to a contract."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import lru_cache
from types import FrameType
from typing import Any

from shapespec.contracts.compiling import is_compiling, run_when_compiling
from shapespec.contracts.containers import Fields, Items, Record
from shapespec.contracts.errors import SpecSyntaxError
from shapespec.contracts.hints import (
    MAX_DEPTH,
    annotation_node,
    is_annotation,
    spec_node,
)
from shapespec.contracts.matching import Matcher
from shapespec.contracts.nodes import Instance, Node, array_nodes
from shapespec.contracts.scopes import Scope, enclosing_names, warn_of_missing
from shapespec.contracts.spec import Spec
from shapespec.core.dims.expressions import Sizes
from shapespec.core.errors import SpecTypeError, SpecValueError
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.core.trees import Attribute, is_array, split_node

_CACHE_LIMIT = 1024

KNOWN_NODES: dict[Any, Node] = {}
_compiled_nodes = Node()


class AnyClass:
    """Base of a dataclass that stands for a class of which only the fields are known."""


class Text(Node):
    """A str in a tree. It is a spec, unless `spec_of` passed it through and a str comes again."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.node: Node = Instance(str)
        self._error: SpecSyntaxError | None = None
        try:
            self.node = spec_node(Spec(text))
        except SpecSyntaxError as error:
            self._error = error.with_traceback(None)

    def fits(self, value: object, sizes: Sizes) -> bool:
        return self.node.fits(value, sizes)

    def walk(self, value: object, path: str, matcher: Matcher) -> None:
        if self._error is not None and is_array(value):
            raise SpecSyntaxError(f"{path}: {self._error}", self._error.offset)
        if self._error is None and (not isinstance(value, str) or self.text[:1] != "["):
            self.node.walk(value, path, matcher)
        elif not isinstance(value, str):
            self.reject(value, path, matcher)

    def children(self) -> list[Node]:
        return [self.node]

    def __str__(self) -> str:
        return str(self.node)


_text = lru_cache(maxsize=_CACHE_LIMIT)(Text)


@lru_cache(maxsize=_CACHE_LIMIT)
def _fixed(spec: ShapeDtypeStruct) -> Node:
    return spec_node(Spec(spec))


def contract_of(spec: object) -> Node:
    """Types that are defined inside a function are looked up in the caller's frame."""
    if isinstance(spec, str):
        return _leaf(spec)
    if not (isinstance(spec, Spec) or is_annotation(spec) or is_array(spec) or split_node(spec)):
        raise SpecTypeError(
            'expected a spec such as "int32[B, T]", a tree of specs or an annotated type, '
            f"got {type(spec).__name__}"
        )
    return _node(spec, 0)


def _node(spec: object, depth: int) -> Node:
    if type(spec) is dict and depth < MAX_DEPTH:
        return Record({key: _node(item, depth + 1) for key, item in spec.items()}, closed=True)
    if isinstance(spec, str):
        return _leaf(spec) if is_compiling() and "[" in spec else _text(spec)
    if isinstance(spec, Spec) or is_annotation(spec):
        return _leaf(spec)
    if (
        type(spec) is ShapeDtypeStruct
        and set(map(type, spec.shape)) <= {int}
        and not is_compiling()
    ):
        return _fixed(spec)
    if is_array(spec):
        return _leaf(Spec(spec))
    parts = split_node(spec)
    if parts is None:
        return Instance(type(spec))
    if depth >= MAX_DEPTH:
        raise SpecValueError(f"the spec contains itself, or is over {MAX_DEPTH} levels deep")
    nodes = {key: _node(item, depth + 1) for key, item in zip(*parts[:2], strict=True)}
    if isinstance(spec, Mapping):
        return Record(nodes, closed=True)
    if nodes and all(isinstance(key, Attribute) for key in nodes):
        cls = object if isinstance(spec, AnyClass) else type(spec)
        return Fields(cls, {str(key): node for key, node in nodes.items()})
    if isinstance(spec, (list, tuple)):
        return Items(list(nodes.values()), list if isinstance(spec, list) else tuple)
    raise SpecTypeError(f"a {type(spec).__name__} can't hold specs; use a dict or a dataclass")


def _leaf(spec: object) -> Node:
    if is_compiling():
        node: Node = getattr(
            _compiled_nodes, _cache_contract(str(spec) if isinstance(spec, Spec) else spec)
        )
        return node
    return _cached(spec)


@run_when_compiling
def _cache_contract(spec: object) -> str:
    """`torch.compile` can't trace the reading of a spec, and takes only a constant back from a
    function that it runs. So the node is stored as an attribute, whose name is returned."""
    if len(vars(_compiled_nodes)) >= _CACHE_LIMIT:
        vars(_compiled_nodes).clear()
    node = _cached(spec)
    setattr(_compiled_nodes, f"node{id(node)}", node)
    return f"node{id(node)}"


def _cached(spec: object) -> Node:
    try:
        return KNOWN_NODES[spec]
    except KeyError:
        node = _read(spec)
    except TypeError:  # `Annotated` may hold anything
        return _read(spec)
    if len(KNOWN_NODES) >= _CACHE_LIMIT:
        KNOWN_NODES.clear()
    KNOWN_NODES[spec] = node
    return node


def _read(spec: object) -> Node:
    if isinstance(spec, (str, Spec)):
        return spec_node(Spec(spec))
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    missing: list[str] = []
    node = annotation_node(spec, Scope(frame.f_globals, enclosing_names(frame), missing))
    if missing and not array_nodes(node):
        raise SpecTypeError(f"can't check {node}: {missing[0]!r} is not defined at run time")
    warn_of_missing(missing, str(node))
    return node
