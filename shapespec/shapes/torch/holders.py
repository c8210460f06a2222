"""Results inside plain objects, such as a cache of keys and values, which are no trees."""

from __future__ import annotations

import copy
from typing import Any

import torch

from shapespec.core.trees import leaves_with_paths, map_leaves, map_with_paths
from shapespec.run.torch.engine.tensor import AbstractTensor

_MAX_DEPTH = 4


class _Opened(dict[str, Any]):
    """An object's attributes, which the functions on trees can reach."""

    original: object


def opened(result: object, depth: int = 0) -> Any:
    def open_leaf(leaf: object) -> object:
        is_plain = hasattr(leaf, "__dict__") and not callable(leaf)
        if not is_plain or isinstance(leaf, torch.Tensor | type(torch)) or depth >= _MAX_DEPTH:
            return leaf
        inside = _Opened(opened(dict(vars(leaf)), depth + 1))
        inside.original = leaf
        holds = any(isinstance(each, AbstractTensor) for _, each in leaves_with_paths(inside))
        return inside if holds else leaf

    return map_leaves(open_leaf, result)


def closed(result: object) -> Any:
    """With a copy of each object that was opened, around what its attributes have become."""

    def close(_: object, leaf: object) -> object:
        if not isinstance(leaf, _Opened):
            return leaf
        holder = copy.copy(leaf.original)
        vars(holder).update(closed(dict(leaf)))
        return holder

    return map_with_paths(close, result, lambda part: isinstance(part, _Opened))
