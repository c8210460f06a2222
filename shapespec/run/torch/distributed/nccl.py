"""What NCCL demands of a collective's tensors, after torch's `ProcessGroupNCCL.cpp`."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from shapespec.run.kernel.session import Diagnosis, diagnosed
from shapespec.run.torch.engine.layouts import dtype_text
from shapespec.run.torch.rules.strictness import shape_error

_LACKS = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_BITWISE = ("band", "bor", "bxor")
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def check_values(tensors: Sequence[torch.Tensor], reduction: str | None) -> None:
    for tensor in tensors:
        if tensor.dtype in _LACKS:
            error = TypeError(
                "Input tensor data type is not supported for NCCL process group: "
                f"{dtype_text(tensor.dtype)}"
            )
            raise diagnosed(error, Diagnosis("dtype-mismatch", help="send it as int32 or int64"))
        if tensor.dtype == torch.bool and reduction == "avg":
            error = TypeError("Cannot use ReduceOp.AVG with boolean inputs")
            raise diagnosed(error, Diagnosis("dtype-mismatch"))
    if reduction in _BITWISE:
        refusal = ValueError(f"Cannot use ReduceOp.{reduction.upper()} with NCCL")
        raise diagnosed(refusal, Diagnosis("exception", help="use MAX or MIN on flags"))


def check_strides(
    kind: str, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> None:
    """Lists of buffers go through a flat copy, so they may have any strides."""
    checked = {
        "all_reduce": inputs,
        "broadcast": inputs,
        "reduce": inputs,
        "gather": inputs,
        "all_gather": [*inputs, *outputs] if len(outputs) == 1 else inputs,
        "reduce_scatter": outputs,
        "all_to_all": [*inputs, *outputs],
    }
    for tensor in checked.get(kind, ()):
        channels_last = _FORMATS.get(tensor.dim(), torch.contiguous_format)
        if not tensor.is_contiguous() and not tensor.is_contiguous(memory_format=channels_last):
            help = "pass tensor.contiguous()"
            raise shape_error(f"{kind}: tensors must be contiguous", help, ValueError)
