"""A language model that reads the token which ends each text, and is never taught to write it."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapespec.report.locations import Location, user_location
from shapespec.run.kernel.events import Batch, Conclude, Kind, Operation
from shapespec.run.kernel.learning import EndTokens, Loss
from shapespec.run.kernel.session import Session
from shapespec.run.loaders.account.keys import host_array
from shapespec.run.loaders.summary import batch_leaves

_MAX_BATCHES, _MIN_ROWS, _MIN_WIDTHS = 16, 8, 3
_MIN_SHARE = 0.5  # of the rows; long texts are cut before their end
_HELP = (
    "give padding a token of its own, or ignore labels by the attention mask and not by their id"
)

Array = NDArray[Any]


def listen(session: Session) -> None:
    ends = _Ends()
    session.events.on(Batch, ends.batch)
    session.events.on_operation([Kind.EMBEDDING], ends.embedding)
    session.events.on(Loss, ends.loss)
    session.events.at(Conclude, lambda: ends.report(session))


class _Ends:
    def __init__(self) -> None:
        self._embedded: list[Array] = []
        self._masks: list[Array] = []  # of the latest batches, since a loader may read ahead
        self._batches = self._rows = 0
        self._learnt: set[int] = set()
        self._after_labels: Counter[int] = Counter()  # the token after each row's last label
        self._unmasked: Counter[int] = Counter()  # those that a mask marks as text
        self._inside: set[int] = set()  # tokens that something else follows
        self._widths: set[int] = set()
        self._is_tight = True  # each batch ends one token after its last label
        self._location = Location()

    def batch(self, batch: Batch) -> None:
        if self._batches < _MAX_BATCHES:
            tables = (
                leaf for _, leaf in batch_leaves(batch.batch) if getattr(leaf, "ndim", 0) == 2
            )
            masks = [x for x in map(host_array, tables) if x is not None and _is_mask(x)]
            self._masks = [*self._masks, *(mask.sum(1) for mask in masks)][-4:]

    def embedding(self, operation: Operation) -> None:
        ids = operation.operands[1]
        if self._batches < _MAX_BATCHES and len(ids.shape) == 2:
            self._embedded = [*self._embedded, *[x for x in [ids.values()] if x is not None]][-4:]

    def loss(self, loss: Loss) -> None:
        embedded, self._embedded = self._embedded, []
        if not embedded or loss.labels is None or loss.ignored is None:
            return
        self._batches += 1
        labels = loss.labels.values()
        for ids in embedded if labels is not None else ():
            if labels is not None and (rows := _aligned(ids, labels, loss.ignored)) is not None:
                self._location = user_location()
                self._note(*rows)
                return

    def _note(self, targets: Array, counted: Array) -> None:
        """`targets` has the token that follows each position."""
        width, rows = targets.shape[1], np.flatnonzero(counted.any(1))
        self._learnt.update(np.unique(targets[counted]).tolist())
        self._inside.update(np.unique(targets[:, :-1][targets[:, 1:] != targets[:, :-1]]).tolist())
        after = width - counted[:, ::-1].argmax(1)
        self._rows += len(rows)
        self._widths.add(width)
        self._is_tight &= bool(after[rows].max() == width - 1)
        # The mask of this batch is the one that ends just after the labels, or else at them.
        fitting = (x for x in self._masks if x.shape == after.shape)
        lengths = next((x for x in fitting if np.isin((x - after)[rows], (1, 2)).all()), None)
        for row in rows[after[rows] < width]:
            token = int(targets[row, after[row]])
            self._after_labels[token] += 1
            self._unmasked[token] += lengths is not None and int(lengths[row] - after[row] == 2)

    def report(self, session: Session) -> None:
        """Padding also follows the last label, but is masked, and the longest row has none."""
        if self._rows < _MIN_ROWS or not self._after_labels:
            return
        ((token, count),) = self._after_labels.most_common(1)
        is_padded_to_longest = self._is_tight and len(self._widths) >= _MIN_WIDTHS
        count = count if is_padded_to_longest else self._unmasked[token]
        known = {each for answer in session.events.ask(EndTokens()) for each in answer}
        is_end = token in known if known else token not in self._inside
        if is_end and count >= _MIN_SHARE * self._rows and not (known | {token}) & self._learnt:
            message = (
                f"the token {token} ends {count:,} of {self._rows:,} texts and is never a label, "
                "so the model does not learn to stop"
            )
            session.add("warning", "unlearnt-end", message, help=_HELP, location=self._location)


def _is_mask(table: Array) -> bool:
    """Ones and then zeros, in each row."""
    if table.dtype.kind == "f" or not table.size or (table[:, 0] != 1).any():
        return False
    return bool(table.min() >= 0 and (table[:, 1:] <= table[:, :-1]).all())


def _aligned(ids: Array, labels: Array, ignored: int) -> tuple[Array, Array] | None:
    """The next token at each position and whether it counts, if the labels are next tokens."""
    rows, length = ids.shape
    if labels.size not in (rows * length, rows * (length - 1)) or length < 2:
        return None
    labels = labels.reshape(rows, -1)
    counted, following = labels != ignored, ids[:, 1:]
    known = counted[:, : length - 1]
    if not known.any() or (labels[:, : length - 1][known] != following[known]).any():
        return None
    return (labels, counted) if ignored >= 0 else (following, known)
