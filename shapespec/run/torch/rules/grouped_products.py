"""The grouped matmul of a mixture of experts. Its meta kernel takes less than the real ones do."""

from __future__ import annotations

import torch

from shapespec.run.torch.engine.layouts import Layout, contiguous, dtype_text
from shapespec.run.torch.engine.operators import Args, Kwargs, Operator, rule
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.engine.tensor import map_tensors, state_of, unknown
from shapespec.run.torch.engine.work import emit_fused
from shapespec.run.torch.private import aten
from shapespec.run.torch.rules.placement import device_for
from shapespec.run.torch.rules.strictness import dtype_error, shape_error

_DTYPES = torch.bfloat16, torch.float16, torch.float32
_ALIGNMENT = 16  # bytes


@rule("run", aten._grouped_mm)
def _grouped_mm(planned: object, operator: Operator, args: Args, kwargs: Kwargs) -> torch.Tensor:
    current.run.session.budget.count_ops()
    given = map_tensors(lambda tensor: state_of(tensor)[0], operator.bind(args, kwargs))
    device = device_for(operator, given, strict=not thread.in_autograd)
    left, right, offsets = given["self"], given["mat2"], given["offs"]
    if left.dtype not in _DTYPES or left.dtype != right.dtype:
        names = " and ".join(dtype_text(side.dtype) for side in (left, right))
        raise dtype_error(f"a grouped matmul takes two matrices of one float dtype, got {names}")
    if offsets is not None and (offsets.dtype != torch.int32 or offsets.ndim != 1):
        raise dtype_error(f"Offsets have to be a vector of int32, got {offsets}")
    result = contiguous(_result_shape(left, right, offsets), left.dtype, device)
    # Groups that split the inner axis, or the columns of a matrix, do one product between them.
    products = left.numel * right.shape[-1] // (left.shape[0] if left.ndim > right.ndim else 1)
    emit_fused([left, right, result], 2 * products)
    return unknown(result)


def _result_shape(left: Layout, right: Layout, offsets: Layout | None) -> tuple[int, ...]:
    """A matrix is cut into groups at the offsets; a stack has one matrix for each group."""
    if not {left.ndim, right.ndim} <= {2, 3} or (offsets is None) != (left.ndim == right.ndim == 3):
        raise shape_error(
            f"a grouped matmul takes offsets exactly if one side is 2D, got {left} and {right}"
        )
    groups = {side.shape[0] for side in (left, right) if side.ndim == 3}
    groups |= set(offsets.shape if offsets else ())
    if len(groups) > 1:
        raise shape_error(f"{left}, {right} and the offsets disagree on the number of groups")
    if 3 in (left.ndim, right.ndim) and left.shape[-1] != right.shape[-2]:
        raise shape_error(f"contraction dimension of {left} and {right} must match")
    for side in () if thread.in_autograd else (left, right):
        if max(side.strides[-2:]) * side.dtype.itemsize % _ALIGNMENT:
            raise shape_error(f"strides should be multiple of 16 bytes, got {side}")
    stacked = tuple(groups) if left.ndim == right.ndim else ()
    return *stacked, left.shape[-2], right.shape[-1]
