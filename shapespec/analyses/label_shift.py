"""Comparing a language model's targets with the ids that it embedded."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapespec.report.locations import Location, user_location
from shapespec.run.kernel.events import Conclude, Kind, Operation
from shapespec.run.kernel.session import Session

_MIN_TARGETS, _MIN_DISTINCT = 8, 3  # fewer could agree by chance
_MAX_COMPARISONS = 64
_VERDICTS = {
    0: (
        "each label is the input token at its own position, so the model learns to copy",
        "shift once: compare logits[:, :-1] with labels[:, 1:]",
    ),
    2: (
        "each label is the token two ahead of its position: the labels are shifted twice",
        "shift in the dataset or in the loss, not in both; a model that takes `labels` shifts them",
    ),
}


def listen(session: Session) -> None:
    seen, on = _Evidence(), session.events.on_operation
    on([Kind.EMBEDDING], seen.embedding)
    on([Kind.CLASS_LOSS], seen.loss)
    on([Kind.ATTENTION, Kind.BATCHED_MATMUL, Kind.CONVOLUTION], seen.mixing)
    on([Kind.RECURRENCE], seen.recurrence)
    on([Kind.TRIANGLE], seen.causal_mask)
    session.events.at(Conclude, lambda: seen.report(session))


class _Evidence:
    def __init__(self) -> None:
        self._embedded: deque[tuple[NDArray[Any], int]] = deque(maxlen=4)  # ids, and table rows
        self._mixes_positions = self._is_causal = False
        self._comparisons = self._recurrences = 0
        # The first loss at which each shift was seen: where, whether logits were cut, the operand.
        self._shifts: dict[int, tuple[Location, bool, tuple[str, ...]]] = {}

    @property
    def _is_settled(self) -> bool:
        return 1 in self._shifts or self._comparisons >= _MAX_COMPARISONS

    def mixing(self, operation: Operation) -> None:
        self._mixes_positions = True
        self._is_causal |= bool(operation.options.get("causal"))

    def recurrence(self, operation: Operation) -> None:
        """One forward layer is causal; a second call before the loss may be a decoder's."""
        self._recurrences += 1
        self._mixes_positions |= bool(operation.options["bidirectional"]) or self._recurrences > 1

    def causal_mask(self, operation: Operation) -> None:
        self._is_causal = True

    def embedding(self, operation: Operation) -> None:
        table, ids = operation.operands[:2]
        if (
            len(ids.shape) in (1, 2)
            and not self._is_settled
            and (values := ids.values()) is not None
        ):
            self._embedded.append((np.atleast_2d(values), table.shape[0]))

    def loss(self, operation: Operation) -> None:
        scores, targets = operation.operands[:2]
        if self._is_settled or len(scores.shape) < 2 or (labels := targets.values()) is None:
            return
        self._comparisons, self._recurrences = self._comparisons + 1, 0
        classes = scores.shape[1]
        for ids, rows in self._embedded:
            if abs(rows - classes) <= max(128, classes // 20):
                for shift, logits_cut in _shifts(ids, labels.ravel()):
                    self._shifts.setdefault(
                        shift, (user_location(), logits_cut, targets.describe())
                    )

    def report(self, session: Session) -> None:
        """A run that also has a proper next-token loss, as for multi-token prediction, is fine."""
        if 1 in self._shifts:
            return
        for shift, (location, logits_cut, notes) in self._shifts.items():
            # An autoencoder, which sees all positions, may well have its input for its target.
            if shift == 2 or logits_cut or self._is_causal or not self._mixes_positions:
                message, help = _VERDICTS[shift]
                session.add(
                    "warning", "label-shift", message, notes=notes, help=help, location=location
                )


def _shifts(ids: NDArray[Any], labels: NDArray[Any]) -> list[tuple[int, bool]]:
    """Each distance at which the labels repeat the ids, with the sequence on either axis."""
    found = []
    for axis in (1, 0):
        rows, length = ids.shape[1 - axis], ids.shape[axis]
        if not rows or len(labels) not in (rows * length, rows * (length - 1)):
            continue
        inputs = ids if axis else ids.T
        aligned = labels.reshape(rows, -1) if axis else labels.reshape(-1, rows).T
        for shift in (0, 1, 2):
            width = max(min(aligned.shape[1], length - shift), 0)
            counted = aligned[:, :width] >= 0
            expected = aligned[:, :width][counted]
            if not np.array_equal(expected, inputs[:, shift : shift + width][counted]):
                continue
            if len(expected) >= _MIN_TARGETS and len(np.unique(expected)) >= _MIN_DISTINCT:
                found.append((shift, aligned.shape[1] < length))
    return found
