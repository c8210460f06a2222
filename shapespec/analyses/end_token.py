"""A language model that reads the token which ends each text, and is never taught to write it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapespec.report.locations import Location, user_location
from shapespec.run.kernel.events import Backward, Batch, Conclude, Kind, Operation, Shape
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
    session.events.on_operation([Kind.MULTIPLY], ends.product, when=_are_two_flat_alike)
    session.events.at(Backward, ends.settle)
    session.events.at(Conclude, lambda: ends.report(session))


def _are_two_flat_alike(shapes: Sequence[Shape]) -> bool:
    return len(shapes) == 2 and shapes[0] == shapes[1] and len(shapes[0]) in (1, 2)


class _Ends:
    def __init__(self) -> None:
        self._embedded: list[Array] = []
        self._tables: list[Array] = []  # of the latest batches, since a loader may read ahead
        self._unweighted: tuple[Array, Array] | None = None  # of a loss for each label
        self._batches = self._rows = 0
        self._learnt: set[int] = set()
        self._after_labels: Counter[int] = Counter()  # the token after each row's last label
        self._unmasked: Counter[int] = Counter()  # those that a mask marks as text
        self._inside: set[int] = set()  # tokens before the last label
        self._widths: set[int] = set()
        self._is_tight = True  # each batch ends one token after its last label
        self._location = Location()

    def batch(self, batch: Batch) -> None:
        if self._batches < _MAX_BATCHES:
            leaves = (x for _, x in batch_leaves(batch.batch) if getattr(x, "ndim", 0) == 2)
            tables = [x for x in map(host_array, leaves) if x is not None and x.dtype.kind != "f"]
            self._tables = [*self._tables, *(table.copy() for table in tables)][-8:]

    def embedding(self, operation: Operation) -> None:
        ids = operation.operands[1]
        if self._batches < _MAX_BATCHES and len(ids.shape) == 2:
            self._embedded = [*self._embedded, *[x for x in [ids.values()] if x is not None]][-4:]

    def loss(self, loss: Loss) -> None:
        embedded, self._embedded = self._embedded, []
        if not embedded or loss.labels is None or loss.ignored is None:
            return
        self._batches += 1
        if (labels := loss.labels.values()) is None:
            return
        for ids in embedded:
            # The loop may have cut the last token off.
            wider = (x for x in self._tables if np.array_equal(x[:, :-1], ids))
            if (rows := _aligned(next(wider, ids), labels, loss.ignored)) is not None:
                self._location, self._unweighted = user_location(), rows
                if loss.reduces:
                    self.settle()
                return

    def product(self, operation: Operation) -> None:
        """Labels may also be left out by weights of zero."""
        if self._unweighted is None:
            return
        (targets, counted), pair = self._unweighted, operation.operands[:2]
        for losses, weights in zip(pair, pair[::-1], strict=True):
            values = weights.values() if losses.is_trained else None
            if values is not None and values.size - counted.size in (0, len(counted)):
                kept = values.reshape(len(counted), -1)[:, : counted.shape[1]] != 0
                self._unweighted = targets, counted & kept

    def settle(self) -> None:
        rows, self._unweighted = self._unweighted, None
        if rows is not None and rows[1].any():
            self._note(*rows)

    def _note(self, targets: Array, counted: Array) -> None:
        """`targets` has the token that follows each position."""
        width, rows = targets.shape[1], np.flatnonzero(counted.any(1))
        self._learnt.update(np.unique(targets[counted]).tolist())
        after = width - counted[:, ::-1].argmax(1)
        self._inside.update(np.unique(targets[rows][np.arange(width) < after[rows, None]]).tolist())
        self._rows += len(rows)
        self._widths.add(width)
        self._is_tight &= bool(after[rows].max() == width - 1)
        # The mask of this batch is the one that ends just after the labels, or else at them.
        fitting = (x.sum(1) for x in self._tables if len(x) == len(after) and _is_mask(x))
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
    if not table.size or (table[:, 0] != 1).any():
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
