"""Walking nested containers of arrays."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

from shapespec.core.errors import SpecValueError, as_ours
from shapespec.core.objects import has_array_class

MAX_DEPTH = 200

Path = tuple[Any, ...]
_Node = tuple[list[Any], list[Any], Callable[[list[Any]], Any]]  # keys, children, rebuild
_ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None)})
_MAX_LEAF_CLASSES = 256
# Atoms, and the array classes that have been met. Their instances need no closer look.
_leaf_classes: set[object] = set(_ATOMS)


class Attribute(str):
    """A step in a path that is written `.name` and not `["name"]`."""

    __slots__ = ()


def is_array(value: object) -> bool:
    """Whether a value has a shape and a dtype: an array of any framework, or a spec."""
    if type(value) in _ATOMS or isinstance(value, (type, Mapping)):
        return False
    try:
        return isinstance(getattr(value, "shape", None), tuple) and hasattr(value, "dtype")
    except RuntimeError:
        if getattr(value, "is_nested", False) is not True:
            raise
        problem = "a nested tensor of the strided layout has no shape; use layout=torch.jagged"
        raise as_ours(RuntimeError(problem)) from None


def format_path(path: Path, root: str = "") -> str:
    """A path as the Python that reaches it, such as `batch["ids"][0]`."""
    return root + "".join(map(_format_step, path))


def map_leaves(fn: Callable[[Any], Any], tree: object) -> Any:
    """The same tree with `fn` of each leaf. A container that occurs twice is mapped once."""
    return _walk(lambda _, __, leaves: list(map(fn, leaves)), tree, (), set(), {}, None)


def map_with_paths(
    fn: Callable[[Path, Any], Any], tree: object, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """The same tree with `fn(path, leaf)` for each leaf, called in order."""

    def visit(path: Path, keys: list[Any] | None, leaves: list[Any]) -> list[Any]:
        return list(map(fn, _paths(path, keys), leaves))

    return _walk(visit, tree, (), set(), None, is_leaf)


def leaves_with_paths(
    tree: object, is_leaf: Callable[[Any], bool] | None = None
) -> list[tuple[Path, Any]]:
    """Each leaf with its path, in order. None is a leaf."""
    found: list[tuple[Path, Any]] = []

    def visit(path: Path, keys: list[Any] | None, leaves: list[Any]) -> list[Any]:
        found.extend(zip(_paths(path, keys), leaves, strict=True))
        return leaves

    _walk(visit, tree, (), set(), None, is_leaf, rebuild=False)
    return found


def _paths(path: Path, keys: list[Any] | None) -> list[Path]:
    return [path] if keys is None else [path + step for step in zip(keys, strict=True)]


def _walk(
    visit: Callable[[Path, list[Any] | None, list[Any]], list[Any]],
    tree: object,
    path: Path,
    ancestors: set[int],
    done: dict[int, tuple[Any, Any]] | None,
    is_leaf: Callable[[Any], bool] | None,
    rebuild: bool = True,
) -> object:
    """`visit` maps the leaves under these keys of a path, or with no keys the one at the path."""
    if done is not None and id(tree) in done:
        return done[id(tree)][1]
    node = None if is_leaf is not None and is_leaf(tree) else split_node(tree)
    if node is None:
        return visit(path, None, [tree])[0]
    if id(tree) in ancestors:
        raise SpecValueError(f"the tree is cyclic: {format_path(path, 'tree')} contains itself")
    if len(path) >= MAX_DEPTH:
        raise SpecValueError(f"the tree is nested too deep: the limit is {MAX_DEPTH} levels")
    keys, children, build = node
    if _leaf_classes.issuperset(map(type, children)):
        mapped = visit(path, keys, children)
    else:
        ancestors.add(id(tree))
        mapped = []
        for key, child in zip(keys, children, strict=True):
            mapped.append(_walk(visit, child, (*path, key), ancestors, done, is_leaf, rebuild))
        ancestors.discard(id(tree))
    result = build(mapped) if rebuild else None
    if done is not None:
        done[id(tree)] = (tree, result)  # holding the tree keeps its id from being reused
    return result


def split_node(tree: Any) -> _Node | None:
    """A container's keys, its children, and a way to rebuild it. None for a leaf."""
    cls = type(tree)
    if cls is dict:
        names = list(tree)
        return names, list(tree.values()), lambda new: dict(zip(names, new, strict=True))
    if cls is list or cls is tuple:
        return list(range(len(tree))), list(tree), cls
    if cls in _leaf_classes:
        return None
    node = _split_object(tree)
    if node is None and has_array_class(tree) and len(_leaf_classes) < _MAX_LEAF_CLASSES:
        _leaf_classes.add(cls)
    return node


def _split_object(tree: Any) -> _Node | None:
    cls = type(tree)
    # A container of tensors that share their leading axes may itself act as an array.
    if (isinstance(tree, Mapping) or dataclasses.is_dataclass(cls)) and hasattr(cls, "batch_size"):
        from shapespec import integrations

        node: _Node | None = integrations.first_answer("tree_node", tree)
        if node is not None:
            return node
    if isinstance(tree, Mapping):
        keys = list(tree)
        return keys, [tree[key] for key in keys], lambda new: _mapping_like(tree, keys, new)
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return [*map(Attribute, tree._fields)], list(tree), lambda new: tuple.__new__(cls, new)
    if isinstance(tree, (list, tuple)):
        return list(range(len(tree))), list(tree), lambda new: _sequence_like(tree, new)
    if dataclasses.is_dataclass(cls):
        fields = dataclasses.fields(tree)
        names = [Attribute(field.name) for field in fields if hasattr(tree, field.name)]
        if names == ["shape", "dtype"] or (is_array(tree) and "dtype" not in names):
            return None
        return names, [getattr(tree, n) for n in names], lambda new: _with_fields(tree, names, new)
    return _split_jax_node(tree)


def _split_jax_node(tree: object) -> _Node | None:
    tree_util = sys.modules.get("jax.tree_util")
    if tree_util is None or not tree_util.is_tree_node(type(tree)):
        return None
    visits = iter([False])  # only the root is opened, even where it is its own child
    entries, treedef = tree_util.tree_flatten_with_path(tree, is_leaf=lambda _: next(visits, True))
    keys = [_from_jax_key(path[0]) for path, _ in entries]
    return keys, [child for _, child in entries], treedef.unflatten


def _from_jax_key(key: object) -> object:
    if hasattr(key, "name"):
        return Attribute(key.name)
    return getattr(key, "key", getattr(key, "idx", key))


def _mapping_like(original: Any, keys: list[Any], values: list[Any]) -> object:
    items = dict(zip(keys, values, strict=True))
    try:
        # Copies of other mappings may share their store with the original.
        if not isinstance(original, (dict, UserDict)):
            return type(original)(items)
        rebuilt = copy.copy(original)
        for key, value in items.items():
            rebuilt[key] = value
    except Exception:  # the class has its own idea of what it may hold
        return items
    return rebuilt


def _sequence_like(original: Any, values: list[Any]) -> object:
    try:
        return type(original)(values)
    except Exception:
        return values if isinstance(original, list) else tuple(values)


def _with_fields(
    original: Callable[..., object], names: list[Attribute], values: list[Any]
) -> object:
    rebuilt = copy.copy(original)  # not the constructor: `__post_init__` expects real arrays
    for name, value in zip(names, values, strict=True):
        object.__setattr__(rebuilt, str(name), value)
    return rebuilt


def _format_step(step: object) -> str:
    if isinstance(step, Attribute):
        return f".{step}"
    plain = isinstance(step, str) and step.isprintable() and not {'"', "\\"} & set(step)
    return f'["{step}"]' if plain else f"[{step!r}]"
