"""Following loaded values through their copies, until something else is written over them."""

from __future__ import annotations

import torch

from shapespec.report.locations import user_location
from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.operators import Operator
from shapespec.run.torch.engine.planning import Plan
from shapespec.run.torch.engine.tensor import AbstractTensor, state_of
from shapespec.run.torch.private import aten

_DUPLICATING = frozenset({aten.clone, aten._to_copy})
_CONSTANT = frozenset({aten.fill, aten.zero})


def pass_on(operator: Operator, source: Block, result: object) -> None:
    if operator.base in _DUPLICATING and isinstance(result, AbstractTensor):
        result.abstract_state[1].stamp = source.stamp


def note_writes(
    operator: Operator, plan: Plan, tensors: list[torch.Tensor], blocks: list[Block]
) -> None:
    base, count = operator.base, len(plan.written)
    if base is aten.copy:
        for target, source in zip(blocks[:count], blocks[count:], strict=False):
            target.stamp = source.stamp
    elif (stamp := blocks[0].stamp) is not None and (operator.is_random or base in _CONSTANT):
        is_whole = state_of(tensors[0])[0].nbytes == blocks[0].nbytes
        if is_whole and stamp.reset_at is None:
            blocks[0].stamp = stamp._replace(step=None, reset_at=user_location())
