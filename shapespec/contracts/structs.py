"""Declared specs as `ShapeDtypeStruct`s, whose named dims have the declared bounds."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from shapespec.contracts.building import ANY_RUN, Builder
from shapespec.contracts.examples import fitting_dtype
from shapespec.contracts.hints import is_annotation
from shapespec.contracts.nodes import ArrayNode, Node, array_nodes
from shapespec.contracts.patterns import Pattern
from shapespec.contracts.sampling import SizeSpace
from shapespec.contracts.spec import Spec
from shapespec.contracts.spec_trees import contract_of
from shapespec.core.dims import Dim
from shapespec.core.dims.expressions import Sizes
from shapespec.core.errors import SpecValueError
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.core.trees import format_path, leaves_with_paths, map_with_paths


class Structs(NamedTuple):
    tree: Any
    patterns: dict[int, Pattern]  # by the id of each struct that was made


def as_structs(tree: object, framework: str | None = None, fixed: Sizes | None = None) -> Structs:
    """Replace each `Spec`, and each type that holds some, such as a TypedDict.

    A family of dtypes stands for its usual member, a run of axes for one, a union for its first.
    """
    nodes = {path: node for path, leaf in leaves_with_paths(tree) if (node := _declared(leaf))}
    if not nodes:
        return Structs(tree, {})
    patterns = [array.pattern for node in nodes.values() for array in array_nodes(node)]
    space = SizeSpace(patterns, fixed or {})
    if (sample := space.choose()) is None:
        raise SpecValueError("found no sizes that meet the spec's conditions")
    runs = {name for pattern in patterns for name in pattern.names if name[0] == "*"}
    sizes = {run: (Dim(run[1:] or "batch"),) for run in (ANY_RUN, *runs)}
    made, unnamed = dict[int, Pattern](), itertools.count()

    def make(node: ArrayNode, shape: tuple[Any, ...], dtype: str) -> ShapeDtypeStruct:
        axes = zip(node.pattern.axes, shape, strict=True)
        own = [n if a.size or a.variadic else Dim(f"any{next(unnamed)}") for a, n in axes]
        struct = ShapeDtypeStruct(own, fitting_dtype(node.pattern, dtype, sample, framework))
        made[id(struct)] = node.pattern
        return struct

    builder = Builder(sizes | space.fixed | space.symbolic(), make)

    def convert(path: Any, leaf: object) -> object:
        return builder.build(nodes[path], format_path(path, "spec")) if path in nodes else leaf

    return Structs(map_with_paths(convert, tree), made)


def _declared(leaf: object) -> Node | None:
    if not isinstance(leaf, Spec) and not is_annotation(leaf):
        return None
    try:
        node = contract_of(leaf)
    except TypeError:  # a class that is passed as a value, with names that we can't look up
        return None
    return node if array_nodes(node) else None
