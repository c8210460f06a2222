"""Comparing a language model's targets with the ids that it embedded."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from shapespec.report.locations import Location, user_location
from shapespec.run.session import Session
from shapespec.run.torch.operands import describe_operands
from shapespec.run.torch.operators import Operator
from shapespec.run.torch.runtime import current, thread
from shapespec.run.torch.tensor import is_known, values_of

_MIN_TARGETS, _MIN_DISTINCT = 8, 3  # fewer could agree by chance
_MAX_COMPARISONS = 64
_VERDICTS = {
    0: (
        "each label is the input token at its own position, so the model learns to copy",
        "shift once: compare logits[:, :-1] with labels[:, 1:]",
    ),
    2: (
        "each label is the token two ahead of its position: the labels are shifted twice",
        "shift in the dataset or in the loss, not in both; transformers' models shift for you",
    ),
}


@dataclass
class ShiftEvidence:
    embedded: deque[tuple[torch.Tensor, int]] = field(default_factory=lambda: deque(maxlen=4))
    mixes_positions: bool = False
    is_causal: bool = False
    comparisons: int = 0
    recurrences: int = 0
    # The first loss at which each shift was seen: where, whether logits were cut, the operand.
    shifts: dict[int, tuple[Location, bool, tuple[str, ...]]] = field(default_factory=dict)

    @property
    def is_settled(self) -> bool:
        return 1 in self.shifts or self.comparisons >= _MAX_COMPARISONS

    def report(self, session: Session) -> None:
        """A run that also has a proper next-token loss, as for multi-token prediction, is fine."""
        if 1 in self.shifts:
            return
        for shift, (location, logits_cut, notes) in self.shifts.items():
            # An autoencoder, which sees all positions, may well have its input for its target.
            if shift == 2 or logits_cut or self.is_causal or not self.mixes_positions:
                message, help = _VERDICTS[shift]
                session.add(
                    "warning", "label-shift", message, notes=notes, help=help, location=location
                )


def evidence() -> ShiftEvidence:
    return current.run.extension(ShiftEvidence)


def notice_mixing(*_: Any, causal: bool = False) -> None:
    evidence().mixes_positions = True
    evidence().is_causal |= causal


def notice_recurrence(*, bidirectional: bool) -> None:
    """One forward layer is causal; a second call before the loss may be a decoder's."""
    seen = evidence()
    seen.recurrences += 1
    seen.mixes_positions |= bidirectional or seen.recurrences > 1


def notice_causal_mask(*_: Any) -> None:
    evidence().is_causal = True


def _notice_embedding(operator: Operator, tensors: list[torch.Tensor], result: Any) -> None:
    weight, ids = tensors[:2]
    if ids.dim() in (1, 2) and is_known(ids) and not evidence().is_settled:
        evidence().embedded.append((torch.atleast_2d(values_of(ids)).clone(), len(weight)))


def _notice_loss(operator: Operator, tensors: list[torch.Tensor], result: Any) -> None:
    scores, targets = tensors[:2]
    seen = evidence()
    if seen.is_settled or scores.dim() < 2 or not is_known(targets) or thread.call is None:
        return
    seen.comparisons, seen.recurrences = seen.comparisons + 1, 0
    classes, labels = scores.shape[1], values_of(targets).flatten()
    for ids, rows in seen.embedded:
        if abs(rows - classes) <= max(128, classes // 20):
            for shift, logits_cut in _shifts(ids, labels):
                seen.shifts.setdefault(
                    shift, (user_location(), logits_cut, describe_operands([targets]))
                )


def _shifts(ids: torch.Tensor, labels: torch.Tensor) -> list[tuple[int, bool]]:
    """Each distance at which the labels repeat the ids, with the sequence on either axis."""
    found = []
    for axis in (1, 0):
        rows, length = ids.shape[1 - axis], ids.shape[axis]
        if not rows or len(labels) not in (rows * length, rows * (length - 1)):
            continue
        inputs = ids if axis else ids.T
        aligned = labels.view(rows, -1) if axis else labels.view(-1, rows).T
        for shift in (0, 1, 2):
            width = max(min(aligned.shape[1], length - shift), 0)
            counted = aligned[:, :width] >= 0
            expected = aligned[:, :width][counted]
            if not torch.equal(expected, inputs[:, shift : shift + width][counted].long()):
                continue
            if len(expected) >= _MIN_TARGETS and len(expected.unique()) >= _MIN_DISTINCT:
                found.append((shift, aligned.shape[1] < length))
    return found


WATCHES = {
    "embedding": _notice_embedding,
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _notice_loss),
    **dict.fromkeys(("tril", "triu"), notice_causal_mask),
    **dict.fromkeys(("bmm", "baddbmm", "convolution"), notice_mixing),
}
