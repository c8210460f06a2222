"""jaxtyping: its annotations are contracts, and keep to its rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shapespec.contracts.containers import Leaves
from shapespec.contracts.dtype_sets import DTypeSet
from shapespec.contracts.nodes import ArrayNode, Node
from shapespec.contracts.patterns import Axis, Pattern
from shapespec.core.dims import parser
from shapespec.core.dims.expressions import Expression, parse_expression
from shapespec.core.dims.parser import DimSyntaxError

_DTYPE_NAMES = {"bool_": "bool", "prng_key": "key"}


def annotation_node(annotation: type, read: Callable[[object], Node]) -> Node | None:
    """The contract of `Float[Array, "b t"]` or `PyTree[leaf]`. `read` reads any other type."""
    if all(hasattr(annotation, name) for name in ("dim_str", "dtypes", "array_type")):
        return _array_node(annotation)
    if type(annotation).__module__.startswith("jaxtyping") and hasattr(annotation, "leaftype"):
        return Leaves(read(annotation.leaftype))
    return None


def _array_node(annotation: Any) -> ArrayNode:
    if isinstance(annotation.dtypes, (tuple, list)):
        names = dict.fromkeys(_DTYPE_NAMES.get(name) or name for name in annotation.dtypes)
        label = annotation.__name__.partition("[")[0] if len(names) > 1 else None
        dtypes = DTypeSet(tuple(names), label)
    else:
        dtypes = DTypeSet(("any",))
    pattern = Pattern(dtypes, tuple(map(_axis, annotation.dim_str.split())))
    cls = None if annotation.array_type is Any else annotation.array_type
    return ArrayNode(pattern, cls, strict=True)


def _axis(word: str) -> Axis:
    if word == "...":
        return Axis(variadic=True)
    marks = ""
    while word and (word[0] in "#*_?" or word.count("=") == 1):
        marks, word = (marks + word[0], word[1:]) if word[0] in "#*_?" else (marks, _after(word))
    # A `?name` differs from leaf to leaf of a tree, so here it binds nothing.
    anonymous = "_" in marks or "?" in marks
    if "*" in marks:
        return Axis(variadic=True, run=None if anonymous else f"*{word}", broadcast="#" in marks)
    if anonymous:
        return Axis()
    try:
        size = parse_expression(word) if word else Expression(parser.Node("name", name="#"))
    except DimSyntaxError:  # jaxtyping runs any Python here, such as `{len(xs)}`; we run none
        return Axis()
    return Axis(size, broadcast="#" in marks)


def _after(word: str) -> str:
    return word.partition("=")[2]
