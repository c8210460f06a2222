"""Foreach functions on many DTensors run in pieces: torch takes quadratic time to shard a list."""

from __future__ import annotations

import sys
from typing import Any

import torch

from shapespec.run.torch.engine.calls import call

_PIECE = 32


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


FOREACH = {getattr(torch, name): _in_pieces for name in dir(torch) if name.startswith("_foreach_")}
