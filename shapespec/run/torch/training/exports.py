"""TorchScript and exporters, whose own tracers can't follow abstract tensors."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch

from shapespec.run.kernel.patches import Patches
from shapespec.run.torch.engine.planning import unsupported
from shapespec.run.torch.engine.runtime import current

_OWN_FRAMES = 2  # between a wrapped function and its caller


def install_exports(patches: Patches) -> None:
    if hasattr(torch.jit, "script"):  # newer releases have dropped TorchScript
        patches.wrap(torch.jit, "script", _script)
        patches.replace(torch.jit, "trace", _traced)
        patches.replace(torch.jit, "save", _skip)
    patches.replace(
        torch.export, "export", lambda *_, **__: unsupported("torch.export can't be dry-run")
    )
    patches.when_imported("torch.onnx", lambda onnx: patches.replace(onnx, "export", _export_onnx))


def _skip(*_: object, **__: object) -> None:
    current.run.session.assume("an exported model was not saved: it holds abstract tensors")


def _script(original: Callable[..., Any], obj: object, *args: object, **kwargs: Any) -> object:
    """Scripted code would ask C++ for a tensor's device, and be told "cpu"."""
    if not sys._getframe(_OWN_FRAMES).f_globals.get("__name__", "").startswith("torch."):
        return _scripted(obj)
    # torch wants the graph itself, and looks up a class's names in the caller's frame.
    return original(
        obj, *args, **kwargs | {"_frames_up": kwargs.get("_frames_up", 0) + _OWN_FRAMES}
    )


def _scripted(obj: object) -> object:
    if isinstance(obj, torch.nn.Module):
        obj = copy.copy(obj)
        vars(obj)["save"] = _skip
    return obj


def _run_on(model: Any, inputs: Any, **keywords: Any) -> None:
    model(*(inputs if isinstance(inputs, (tuple, list)) else (inputs,)), **keywords)


def _traced(
    func: Callable[..., Any], example_inputs: object = None, *_: object, **__: object
) -> object:
    if example_inputs is not None:
        _run_on(func, example_inputs)
    return _scripted(func)


def _export_onnx(model: Any, args: Any = (), *_: object, **options: Any) -> None:
    _run_on(model, args, **(options.get("kwargs") or {}))
    _skip()
