"""Foreach functions that don't take their lists as a whole.

Many DTensors go in pieces, since torch takes quadratic time to shard a list. A weight whose values
the job has set goes by itself, since a call on a list has no record to draw from.
"""

from __future__ import annotations

import sys
from itertools import compress, count
from typing import Any

import torch

from shapespec.run.torch.engine.calls import call
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import AbstractTensor

_PIECE = 32
_AVERAGING = "_foreach_lerp_", "_foreach_mul_", "_foreach_add_", "_foreach_copy_"


def _in_pieces(func: Any, args: Any, kwargs: dict[str, Any]) -> object:
    lists = [each for each in args if isinstance(each, list | tuple)]
    if not lists or len(lists[0]) <= _PIECE or not _can_split(lists, (*args, *kwargs.values())):
        return call(func, args, kwargs)
    results: list[torch.Tensor] = []
    for start in range(0, len(lists[0]), _PIECE):
        piece = [a[start : start + _PIECE] if isinstance(a, list | tuple) else a for a in args]
        results += (result := call(func, tuple(piece), kwargs)) or ()
    if func.__name__.endswith("_"):
        return result and args[0]
    return type(result)(results)


def _can_split(lists: list[Any], arguments: tuple[object, ...]) -> bool:
    """Not where torch would refuse the lengths, or where a tensor holds a number for each item."""
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return (
        isinstance(lists[0][0], sharded)
        and all(len(each) == len(lists[0]) for each in lists)
        and sum(isinstance(each, list | tuple) for each in arguments) == len(lists)
        and not any(isinstance(each, torch.Tensor) and each.ndim for each in arguments)
    )


def _average(func: Any, args: Any, kwargs: dict[str, Any]) -> object:
    """As into a moving average of a model, which keeps the model's constants."""
    alone = [] if current.run.is_stepping or not args else list(map(_is_set, args[0]))
    lists = [each for each in args if isinstance(each, list | tuple)]
    has_numbers = any(isinstance(each, torch.Tensor) and each.ndim for each in args)
    if not any(alone) or has_numbers or any(len(each) != len(alone) for each in lists):
        return _in_pieces(func, args, kwargs)
    method = getattr(torch.Tensor, func.__name__.removeprefix("_foreach_"))
    for place in compress(count(), alone):
        call(method, tuple(a[place] if isinstance(a, list | tuple) else a for a in args), kwargs)
    if not all(alone):
        others = [not each for each in alone]
        rest = (list(compress(a, others)) if isinstance(a, list | tuple) else a for a in args)
        _in_pieces(func, tuple(rest), kwargs)
    return args[0]


def _is_set(tensor: object) -> bool:
    node = tensor.abstract_state[1].node if isinstance(tensor, AbstractTensor) else None
    return node is not None and node.is_set


FOREACH = {getattr(torch, name): _in_pieces for name in dir(torch) if name.startswith("_foreach_")}
FOREACH |= {getattr(torch, name): _average for name in _AVERAGING}
