"""Calling into C++ with a note of what Python asked for."""

from __future__ import annotations

from typing import Any

import torch

from shapespec.run.session import diagnosis_of
from shapespec.run.standins import STAND_IN_TYPES, cannot_know, holds_stand_in, require_known_shape
from shapespec.run.torch.caught import CaughtErrors
from shapespec.run.torch.layouts import layout_like
from shapespec.run.torch.operands import describe_operands
from shapespec.run.torch.reads import SUBSCRIPTS, decides_size, takes_sizes
from shapespec.run.torch.runtime import current, thread
from shapespec.run.torch.tensor import device_of, is_known, tensors_in, unknown

_MAY_NEST_SIZES = {*SUBSCRIPTS, "full", "new_full", "randint"}
_NOTES = "shapespec_operands"


def call(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], target: torch.device | None = None
) -> Any:
    """Call a built-in. `target` is the device that its result is to report."""
    state = thread.__dict__
    outer = thread.call, thread.target, thread.guessed
    state["call"], state["target"] = (func, args, kwargs), target
    try:
        state["guessed"] = current.run.session.stand_ins and _takes_stand_in(func, args, kwargs)
        result = func(*args, **kwargs)
        if thread.guessed and isinstance(result, torch.Tensor) and is_known(result):
            return unknown(layout_like(result, device_of(result)))  # a view at a guessed index
        return result
    except Exception as error:
        if thread.guessed and thread.guessed_check and diagnosis_of(error) is None:
            cannot_know(f"torch checks values that are unknown: {error}", None)
        note_operands(error, args, kwargs)
        raise
    finally:
        if thread.guessed:
            state["guessed_check"] = False
        state["call"], state["target"], state["guessed"] = outer


def note_operands(error: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if _NOTES not in vars(error):
        vars(error)[_NOTES] = describe_operands(tensors_in([args, kwargs]))
        on_gpu = any(device_of(x).type == "cuda" for x in tensors_in([args, kwargs]))
        current.run.extension(CaughtErrors).notice(error, on_gpu=on_gpu)


def operand_notes(error: BaseException) -> tuple[str, ...] | None:
    """None unless the error came out of a torch function."""
    notes: tuple[str, ...] | None = vars(error).get(_NOTES)
    return notes


def _takes_stand_in(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    name = getattr(func, "__name__", "")
    if name in SUBSCRIPTS:
        require_known_shape(args[1])
    if name not in _MAY_NEST_SIZES and not takes_sizes(name):
        return any(isinstance(arg, STAND_IN_TYPES) for arg in args)
    if not holds_stand_in([args, kwargs], depth=4):
        return False
    if decides_size(func, args, kwargs, holds_stand_in):
        cannot_know("a size comes from a stand-in for an unknown value")
    return True
