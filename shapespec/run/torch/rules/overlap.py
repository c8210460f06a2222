"""The writes that a kernel refuses, because they overlap what it reads."""

from __future__ import annotations

import torch

from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.operators import Operator, declare
from shapespec.run.torch.engine.planning import Plan
from shapespec.run.torch.engine.tensor import state_of
from shapespec.run.torch.private import aten
from shapespec.run.torch.rules.strictness import shape_error

declare(
    aten.copy,
    aten.cat,
    aten.index_select,
    aten.gather,
    aten.take,
    aten.index_copy,
    forbids_overlap=True,
)
declare(
    aten.index_add,
    aten.scatter,
    aten.scatter_add,
    aten.put,
    aten.masked_select,
    forbids_overlap=True,
)


def check_overlap(
    operator: Operator, plan: Plan, tensors: list[torch.Tensor], blocks: list[Block]
) -> None:
    """A kernel refuses to write over part of what it reads, where it can tell."""
    for position in plan.written:
        for other, block in enumerate(blocks):
            if block is not blocks[position] or other == position:
                continue
            elementwise = operator.is_pointwise or operator.base is aten.copy
            if not elementwise and not operator.rules.forbids_overlap:
                return
            (a, _, a_start), (b, _, b_start) = state_of(tensors[position]), state_of(tensors[other])
            if not (a.is_dense and b.is_dense and a.numel and b.numel):
                continue
            identical = (a_start, a.numel, a.strides) == (b_start, b.numel, b.strides)
            meets = a_start < b_start + b.numel and b_start < a_start + a.numel
            if meets and not (identical and elementwise):
                raise shape_error(
                    "unsupported operation: some elements of the input tensor and the written-to "
                    "tensor refer to a single memory location. Please clone() the tensor before "
                    "performing the operation."
                )
