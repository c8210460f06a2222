"""Making spec trees from spec trees: batch, unbatch, join and diff."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from shapespec.contracts.building import instance_with
from shapespec.contracts.containers import Either, Fields, Items, Record
from shapespec.contracts.dtype_sets import DTypeSet, dtype_set
from shapespec.contracts.errors import SpecSyntaxError
from shapespec.contracts.hints import is_annotation
from shapespec.contracts.nodes import ArrayNode, Node, array_nodes
from shapespec.contracts.patterns import Axis, Pattern
from shapespec.contracts.spec import Spec, patterns_of, spec_from_patterns
from shapespec.contracts.spec_trees import contract_of
from shapespec.core.dims.expressions import Expression, parse_expression
from shapespec.core.errors import SpecTypeError, SpecValueError
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.core.trees import Path, format_path, is_array, leaves_with_paths, map_with_paths

_ABSENT = "absent"


def spec_tree(spec: object) -> Any:
    """Text, a tree or an annotated type as a tree whose specs are `Spec` or `ShapeDtypeStruct`.

    An optional key is there, and of a union only the arrays stay. Other leaves pass through.
    """
    return Spec(spec) if isinstance(spec, str) else map_with_paths(_normalised, spec)


def batch_spec(spec: object, size: Any = "B") -> Any:
    """The tree with a leading axis of `size` on every array.

    >>> batch_spec({"ids": "int64[T]"})
    {'ids': Spec('int64[B, T]')}
    """
    axes = patterns_of(Spec(f"[{size}]"))[0].axes

    def add(path: Path, leaf: object) -> Any:
        if isinstance(leaf, ShapeDtypeStruct):
            return ShapeDtypeStruct((size, *leaf.shape), leaf.dtype)
        return _edited(leaf, lambda pattern: replace(pattern, axes=axes + pattern.axes))

    return map_with_paths(add, spec_tree(spec))


def unbatch_spec(spec: object) -> Any:
    """The tree without the leading axis, which every array must share."""
    leading: dict[str, Path] = {}

    def drop(path: Path, leaf: object) -> Any:
        for pattern in patterns_of(Spec(leaf)) if _is_spec(leaf) else ():
            if not pattern.axes or pattern.axes[0].variadic:
                raise SpecValueError(f"{_label(path)} is {pattern}, which has no one leading axis")
            if pattern.axes[0].size:
                leading.setdefault(str(pattern.axes[0]), path)
        if len(leading) > 1:
            found = " and ".join(f"{size} in {_label(at)}" for size, at in leading.items())
            raise SpecValueError(f"the leading axes differ: {found}")
        if isinstance(leaf, ShapeDtypeStruct):
            return ShapeDtypeStruct(leaf.shape[1:], leaf.dtype)
        return _edited(leaf, lambda pattern: replace(pattern, axes=pattern.axes[1:]))

    return map_with_paths(drop, spec_tree(spec))


def join_specs(first: object, second: object) -> Any:
    """A tree of `Spec` that fits whatever fits either tree. Axes that differ alike share a name.

    >>> join_specs(["int32[8, 128]", "bool[8]"], ["int64[3, 128]", "bool[3]"])
    [Spec('int32|int64[n1, 128]'), Spec('bool[n1]')]
    """
    first, second = spec_tree(first), spec_tree(second)
    ours, theirs = dict(leaves_with_paths(first)), dict(leaves_with_paths(second))
    if lone := [path for path in (*ours, *theirs) if (path in ours) != (path in theirs)]:
        raise SpecValueError(f"can't join the trees: only one has {_label(lone[0])}")
    specs = [Spec(leaf) for leaf in (*ours.values(), *theirs.values()) if _is_spec(leaf)]
    joiner = _Joiner({name for spec in specs for p in patterns_of(spec) for name in p.names})

    def join(path: Path, leaf: object) -> Any:
        other = theirs[path]
        if _is_spec(leaf) and _is_spec(other):
            return joiner.join(Spec(leaf), Spec(other))
        if type(leaf) is not type(other):
            raise SpecValueError(f"can't join {_text(leaf)} and {_text(other)} at {_label(path)}")
        return leaf

    return map_with_paths(join, first)


def diff_specs(old: object, new: object) -> list[str]:
    """One line for each leaf that differs; none if the trees agree.

    >>> diff_specs({"position_ids": "int64[4, 32]"}, {"position_ids": "int64[4, 64]"})
    ['position_ids: int64[4, 32] -> int64[4, 64]']
    """
    return diff_lines(*(_texts(spec_tree(tree)) for tree in (old, new)))


def diff_lines(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    changed = [path for path in {**old, **new} if old.get(path) != new.get(path)]
    return [f"{path}: {old.get(path, _ABSENT)} -> {new.get(path, _ABSENT)}" for path in changed]


class _Joiner:
    def __init__(self, taken: set[str]) -> None:
        self._fresh: Iterator[str] = (n for i in itertools.count(1) if (n := f"n{i}") not in taken)
        self._names: dict[tuple[str, str], str] = {}

    def join(self, a: Spec, b: Spec) -> Spec:
        patterns = (*patterns_of(a), *patterns_of(b))
        layouts = {(len(pattern.axes), pattern.variadic_index) for pattern in patterns}
        if len(patterns) > 2 or len(layouts) > 1:
            return spec_from_patterns(patterns)
        first, second = patterns
        shared = {condition.text for condition in second.conditions}
        joined = Pattern(
            dtype_set(map(str, first.dtypes.members + second.dtypes.members)),
            tuple(map(self._axis, first.axes, second.axes)),
            tuple(condition for condition in first.conditions if condition.text in shared),
            _outer(first.low, second.low, min),
            _outer(first.high, second.high, max),
            first.device if first.device == second.device else None,
        )
        return spec_from_patterns([joined])

    def _axis(self, a: Axis, b: Axis) -> Axis:
        if str(a) == str(b):
            return a
        if a.size is None or b.size is None or a.broadcast or b.broadcast:
            return Axis(variadic=a.variadic)
        key = str(a), str(b)
        if key not in self._names:
            self._names[key] = next(self._fresh)
        return Axis(parse_expression(self._names[key]))


def _outer(
    a: Expression | None, b: Expression | None, pick: Callable[..., Any]
) -> Expression | None:
    if a is None or b is None or (a.text != b.text and a.names + b.names):
        return None
    outer: Expression = a if a.text == b.text else pick(a, b, key=lambda end: end.evaluate({}))
    return outer


def _normalised(path: Path, leaf: object) -> object:
    if isinstance(leaf, str) and leaf.partition("[")[0].strip() and "[" in leaf:
        try:
            return Spec(leaf)
        except SpecSyntaxError as error:
            raise SpecSyntaxError(f"{_label(path)}: {error}", error.offset) from None
    if is_annotation(leaf):
        return _tree_of(contract_of(leaf), path)
    return ShapeDtypeStruct.from_array(leaf) if is_array(leaf) else leaf


def _tree_of(node: Node, path: Path) -> object:
    if isinstance(node, Either):
        options = [option for option in node.options if array_nodes(option)]
        if options and all(isinstance(option, ArrayNode) for option in options):
            return spec_from_patterns(_native(array) for array in array_nodes(node))
        if len(options) == 1:
            return _tree_of(options[0], path)
    if isinstance(node, ArrayNode):
        return spec_from_patterns([_native(node)])
    if isinstance(node, Items):
        return node.cls(_tree_of(item, (*path, i)) for i, item in enumerate(node.items))
    if isinstance(node, (Record, Fields)):
        fields = {key: _tree_of(field, (*path, key)) for key, field in node.fields.items()}
        return fields if isinstance(node, Record) else instance_with(node.cls, fields)
    if array_nodes(node):
        raise SpecTypeError(f"{_label(path)} is {node}, which has no fixed set of leaves")
    plain = getattr(node, "cls", object)
    return None if plain is type(None) else plain


def _native(node: ArrayNode) -> Pattern:
    """The pattern without another library's name for its dtypes, which `Spec` can't read."""
    return replace(node.pattern, dtypes=DTypeSet(node.pattern.dtypes.members))


def _edited(leaf: object, edit: Callable[[Pattern], Pattern]) -> object:
    return spec_from_patterns(map(edit, patterns_of(leaf))) if isinstance(leaf, Spec) else leaf


def _is_spec(leaf: object) -> bool:
    return isinstance(leaf, (Spec, ShapeDtypeStruct))


def _texts(tree: object) -> dict[str, str]:
    return {_label(path): _text(leaf) for path, leaf in leaves_with_paths(tree)}


def _text(leaf: Any) -> str:
    if _is_spec(leaf):
        return str(Spec(leaf))
    return "None" if leaf is None else (leaf if isinstance(leaf, type) else type(leaf)).__name__


def _label(path: Path) -> str:
    if path and isinstance(path[0], str) and path[0].isidentifier():
        return format_path(path[1:], str(path[0]))
    return format_path(path) or "the spec"
