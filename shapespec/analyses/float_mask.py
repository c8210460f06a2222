"""A mask of 0s and 1s that is added to attention scores, and so hides nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence

from shapespec.report.findings import Finding
from shapespec.report.locations import user_location
from shapespec.run.kernel.events import Kind, Operand, Operation, Pending, Shape
from shapespec.run.kernel.session import Session

_MESSAGE = "a float mask of 0s and 1s is added to the attention scores, so it hides nothing"
_HELP = "pass a bool mask, or a float bias that is 0 where visible and -inf where hidden"
_MAX_SCANNED = 1 << 20


def listen(session: Session) -> None:
    def in_attention(operation: Operation) -> None:
        for mask in filter(_is_zeros_and_ones, operation.operands):
            session.add_finding(_finding(mask))

    session.events.on_operation([Kind.ATTENTION], in_attention)
    session.events.on_operation([Kind.ADD], _added_by_hand, when=_may_be_scores_and_mask)


def _may_be_scores_and_mask(shapes: Sequence[Shape]) -> bool:
    """Attention scores have at least a batch, a query and a key axis; a mask is broadcast."""
    if len(shapes) != 2 or min(map(len, shapes)) < 2:
        return False
    scores = max(shapes, key=math.prod)
    return len(scores) == 4 or (len(scores) >= 3 and scores[-1] == scores[-2])


def _added_by_hand(operation: Operation) -> Pending | None:
    exact = [x for x in operation.operands if x.is_exact and not x.is_trained]
    if len(exact) == 1 and _is_zeros_and_ones(exact[0]):
        return Pending(_finding(exact[0]), confirmed_by=Kind.SOFTMAX)
    return None


def _is_zeros_and_ones(mask: Operand) -> bool:
    if not mask.is_float or mask.is_trained:
        return False
    values = mask.values(repeats=False, limit=_MAX_SCANNED)
    if values is None or not values.size:
        return False
    return bool(values.min() == 0 and values.max() == 1 and (values == values.round()).all())


def _finding(mask: Operand) -> Finding:
    return Finding("warning", "float-mask", _MESSAGE, *user_location(), mask.describe(), _HELP)
