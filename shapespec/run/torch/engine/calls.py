"""Calling into C++ with a note of what Python asked for."""

from __future__ import annotations

from typing import Any

import torch

from shapespec.run.torch.engine.caught import CaughtErrors
from shapespec.run.torch.engine.operands import describe_operands
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.engine.tensor import device_of, tensors_in

_NOTES = "shapespec_operands"


def call(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], target: torch.device | None = None
) -> Any:
    """Call a built-in. `target` is the device that its result is to report."""
    state = thread.__dict__
    outer = thread.call, thread.target
    state["call"], state["target"] = (func, args, kwargs), target
    try:
        return func(*args, **kwargs)
    except Exception as error:
        note_operands(error, args, kwargs)
        raise
    finally:
        state["call"], state["target"] = outer


def note_operands(error: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if _NOTES not in vars(error):
        vars(error)[_NOTES] = describe_operands(tensors_in([args, kwargs]))
        on_gpu = any(device_of(x).type == "cuda" for x in tensors_in([args, kwargs]))
        current.run.extension(CaughtErrors).notice(error, on_gpu=on_gpu)


def operand_notes(error: BaseException) -> tuple[str, ...] | None:
    """None unless the error came out of a torch function."""
    notes: tuple[str, ...] | None = vars(error).get(_NOTES)
    return notes
