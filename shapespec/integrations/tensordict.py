"""tensordict: a `TensorDict` or a tensorclass has a shape, but is a container and no array."""

from __future__ import annotations

import dataclasses
import sys
from functools import lru_cache
from typing import Any

from shapespec.contracts.spec_trees import AnyClass
from shapespec.core.trees import Attribute


def tree_node(tree: Any) -> object:
    """Its keys, its children and a way to rebuild it. Specs go into a dict or a dataclass."""
    library = sys.modules["tensordict"]
    if not library.is_tensor_collection(tree):
        return None
    keys: list[Any]
    if is_class := library.is_tensorclass(tree):
        keys = [Attribute(field.name) for field in dataclasses.fields(tree)]
    else:
        keys = list(tree.keys())
    children = [getattr(tree, key) if is_class else tree[key] for key in keys]

    def rebuild(values: list[Any]) -> object:
        items = dict(zip(map(str, keys), values, strict=True))
        changed = {
            k: v for (k, v), old in zip(items.items(), children, strict=True) if v is not old
        }
        tensor = sys.modules["torch"].Tensor
        if not all(
            isinstance(v, tensor) or library.is_tensor_collection(v) for v in changed.values()
        ):
            return _plain_class(type(tree).__name__, tuple(items))(**items) if is_class else items
        rebuilt = tree.copy()
        for key, value in changed.items():
            rebuilt.set(key, value)
        return rebuilt

    return keys, children, rebuild


@lru_cache(maxsize=256)
def _plain_class(name: str, fields: tuple[str, ...]) -> type:
    return dataclasses.make_dataclass(name, fields, bases=(AnyClass,))
