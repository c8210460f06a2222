"""`[B]` meets `[B, 1]`, and the result is summed into a loss, which then covers all pairs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from shapespec.report.findings import Finding
from shapespec.report.locations import user_location
from shapespec.run.kernel.events import Kind, Operand, Operation, Pending, Shape
from shapespec.run.kernel.session import Session

_ARITHMETIC = Kind.ADD, Kind.SUBTRACT, Kind.MULTIPLY, Kind.DIVIDE, Kind.COMPARE
_HELP = "give both the same shape, with .squeeze(-1) on one or [..., None] on the other"


def listen(session: Session) -> None:
    def in_loss(operation: Operation) -> Pending | None:
        finding = _finding(*operation.operands)
        if not operation.options["reduces"]:
            return Pending(finding, confirmed_by=Kind.SUM)
        session.add_finding(finding)
        return None

    session.events.on_operation([Kind.ELEMENTWISE_LOSS], in_loss, when=_pair_up)
    session.events.on_operation(_ARITHMETIC, _in_arithmetic, when=_pair_up)


def _pair_up(shapes: Sequence[Shape]) -> bool:
    """[B] and [B, 1], or [B, T] and [B, T, 1]: the same values, with one axis too many."""
    if len(shapes) != 2:
        return False
    short, long = sorted(shapes, key=len)
    if (*short, 1) != long or math.prod(short) < 2:
        return False
    return all(1 in pair or pair[0] == pair[1] for pair in zip(short, long[1:], strict=True))


def _in_arithmetic(operation: Operation) -> Pending | None:
    flat, column = sorted(operation.operands, key=lambda operand: len(operand.shape))
    alike = flat.is_exact == column.is_exact
    if flat.shares_memory(column) or (alike and not (flat.is_trained or column.is_trained)):
        return None
    # Squared norms are added in this way for pairwise distances.
    if alike and operation.kind is Kind.ADD:
        return None
    # An axis is added on purpose for distances or an outer product; on targets, it is a slip.
    is_target = operation.kind is Kind.SUBTRACT and column.is_exact and not flat.is_exact
    if column.has_added_axis and not is_target:
        return None
    return Pending(_finding(*operation.operands), confirmed_by=Kind.SUM)


def _finding(first: Operand, second: Operand) -> Finding:
    both = list(np.broadcast_shapes(first.shape, second.shape))
    message = (
        f"{list(first.shape)} against {list(second.shape)} broadcasts to {both}, "
        "so the loss covers all pairs"
    )
    notes = tuple(dict.fromkeys((*first.describe(), *second.describe())))
    return Finding("warning", "loss-broadcast", message, *user_location(), notes, _HELP)
