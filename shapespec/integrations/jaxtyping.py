"""jaxtyping: its annotations are contracts, and keep to its rules."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from shapespec.contracts.containers import Leaves
from shapespec.contracts.dtype_sets import DTypeSet
from shapespec.contracts.matching import Matcher
from shapespec.contracts.nodes import JOINT, ArrayNode, Node, array_nodes
from shapespec.contracts.patterns import Axis, Pattern
from shapespec.core.dims import parser
from shapespec.core.dims.expressions import Expression, Sizes, parse_expression
from shapespec.core.dims.parser import DimSyntaxError

_DTYPE_NAMES = {"bool_": "bool", "prng_key": "key"}
_leaf_name = ContextVar("shapespec_leaf_name", default="")  # while a tree's leaf type is read


def annotation_node(annotation: Any, read: Callable[[object], Node]) -> Node | None:
    """The contract of `Float[Array, "b t"]` or `PyTree[leaf]`. `read` reads any other type."""
    if not type(annotation).__module__.startswith("jaxtyping"):
        return None
    if hasattr(annotation, "dim_str"):
        return _array_node(annotation)
    if hasattr(annotation, "dtypes"):  # a bare `Float` stands for any float, also Python's
        return ArrayNode(Pattern(_dtypes(annotation), (Axis(variadic=True),)))
    if hasattr(annotation, "leaftype"):
        if annotation.structure is None:
            return Leaves(read(annotation.leaftype))
        return _StructuredTree(annotation.structure, lambda: read(annotation.leaftype))
    return None


class _StructuredTree(Leaves):
    """`PyTree[leaf, "T"]`. Trees of one name have one structure, and share `?` axes by leaf."""

    def __init__(self, structure: str, read_leaf: Callable[[], Node]) -> None:
        self._structure, self._read_leaf = structure, read_leaf
        self._items: dict[int, Node] = {}
        super().__init__(self._item(0))

    def _item(self, index: int) -> Node:
        if index not in self._items:
            token = _leaf_name.set(re.sub(r"\W", "_", f"_of_leaf_{index}_of_{self._structure}"))
            try:
                self._items[index] = self._read_leaf()
            finally:
                _leaf_name.reset(token)
        return self._items[index]

    def fits(self, value: object, sizes: Sizes) -> bool:
        return False

    def walk(self, value: object, path: str, matcher: Matcher) -> None:
        import jax

        entries, found = jax.tree.flatten_with_path(value, lambda part: self.is_leaf(part, path))
        if self._structure.isidentifier():
            matcher.sizes.setdefault(_key(self._structure), found)
        words = self._structure.split()
        named: list[Any] = [matcher.sizes.get(_key(word)) for word in words if word != "..."]
        if all(each is not None for each in named) and named:
            expected = functools.reduce(lambda outer, inner: outer.compose(inner), named)
            if not _has_structure(found, expected, words):
                problem = f"expected the structure {self._structure}, with {expected}, got {found}"
                return matcher.fail(path, problem)
        has_own_axes = any("_of_leaf_" in str(array) for array in array_nodes(self.item))
        for index, (steps, leaf) in enumerate(entries):
            item = self._item(index * has_own_axes)
            item.walk(leaf, path + jax.tree_util.keystr(steps), matcher)


def _key(structure: str) -> str:
    """Among a call's sizes, where `check` does not return it."""
    return f"{JOINT}*structure {structure}"


def _has_structure(found: Any, expected: Any, words: list[str]) -> bool:
    if words[0] == "...":
        children = found.children()
        is_empty = not found.num_leaves
        return bool(found == expected or is_empty) or (
            bool(children) and all(_has_structure(child, expected, words) for child in children)
        )
    if words[-1] != "...":
        return bool(found == expected)
    try:
        expected.flatten_up_to(found.unflatten([0] * found.num_leaves))
    except ValueError:
        return False
    return True


def _dtypes(annotation: Any) -> DTypeSet:
    if not isinstance(annotation.dtypes, (tuple, list)):
        return DTypeSet(("any",))
    names = dict.fromkeys(_DTYPE_NAMES.get(name) or name for name in annotation.dtypes)
    return DTypeSet(tuple(names), annotation.__name__.partition("[")[0] if len(names) > 1 else None)


def _array_node(annotation: Any) -> ArrayNode:
    pattern = Pattern(_dtypes(annotation), tuple(map(_axis, annotation.dim_str.split())))
    cls = None if annotation.array_type is Any else annotation.array_type
    return ArrayNode(pattern, cls, strict=True)


def _axis(word: str) -> Axis:
    if word == "...":
        return Axis(variadic=True)
    marks = ""
    while word and (word[0] in "#*_?" or word.count("=") == 1):
        marks, word = (marks + word[0], word[1:]) if word[0] in "#*_?" else (marks, _after(word))
    # A `?name` differs from leaf to leaf of a tree, so outside one it binds nothing.
    anonymous = "_" in marks or ("?" in marks and not _leaf_name.get())
    word += _leaf_name.get() * ("?" in marks)
    word = re.sub(r"\{([\w.]*[-+*/%][-+*/%\w.]*)\}", _with_braced_names, word)
    if "*" in marks:
        return Axis(variadic=True, run=None if anonymous else f"*{word}", broadcast="#" in marks)
    if anonymous:
        return Axis()
    try:
        size = parse_expression(word) if word else Expression(parser.Node("name", name="#"))
    except DimSyntaxError:  # jaxtyping runs any Python here, such as `{len(xs)}`; we run none
        return Axis()
    return Axis(size, broadcast="#" in marks)


def _with_braced_names(arithmetic: re.Match[str]) -> str:
    """`{size-1}` is `({size}-1)`."""
    return "(" + re.sub(r"\b[A-Za-z_][\w.]*", r"{\g<0>}", arithmetic[1]) + ")"


def _after(word: str) -> str:
    return word.partition("=")[2]
