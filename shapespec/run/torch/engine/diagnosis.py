"""Giving an error that came out of torch a code and its operands."""

from __future__ import annotations

import re
import traceback
from dataclasses import replace

from shapespec.run.kernel.session import Diagnosis, diagnosis_of
from shapespec.run.torch.engine.calls import operand_notes
from shapespec.run.torch.engine.messages import code_for

# What torch and kernel libraries say when they need the hardware itself.
_NEEDS_HARDWARE = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|CUDA driver|libcuda|active drivers"
    r"|Cannot access accelerator|not linked with support for cuda|module 'torch\._C' has no attr"
    r"|dummy base class|without ATen_cuda|CUDA_HOME|Cannot access data pointer"
    r"|data is not allocated yet|Multiple dispatch failed"
    r"|cannot import name '_cuda\w+' from 'torch\._C'|find any NVRTC"
    r"|no rule registered for HOP|[Ww]ait timeout"
    r"|Could not run '.*' with arguments from the '\w*Meta'|already associated to a python object"
)


def explain(error: BaseException) -> Diagnosis | None:
    notes, known = operand_notes(error), diagnosis_of(error)
    if known is not None:
        return replace(known, notes=(*(notes or ()), *known.notes))
    if "autograd's threading" in str(error):
        message = "ranks can't be forked from a process in which autograd has seen a GPU"
        return Diagnosis(
            "unsupported", message, help="use `shapespec run`, or set CUDA_VISIBLE_DEVICES="
        )
    if _NEEDS_HARDWARE.search(str(error)):
        return Diagnosis("unsupported", f"this needs real GPU memory or a driver: {error}")
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    module = frames[-1].f_globals.get("__name__", "") if frames else ""
    if notes is None and not module.startswith("torch."):
        return None
    kinds = (RuntimeError, ValueError, IndexError, AssertionError)
    if not isinstance(error, kinds) and not (notes and isinstance(error, TypeError)):
        return None
    return Diagnosis(code_for(error) or "exception", notes=notes or ())
