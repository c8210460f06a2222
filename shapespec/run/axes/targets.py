"""Where a pass compares predictions with labels, and which labels repeat a later input."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shapespec.run.axes.graph import Array, Op, Vertex

_MIN_TARGETS, _MIN_DISTINCT = 8, 3  # fewer could agree by chance
_MAX_SHIFT = 8
_MAX_COMPARED = 16  # inputs, and losses
_MAX_ELEMENTS = 1 << 22
_MAX_STEPS_BACK = 12


class Comparison(NamedTuple):
    """Its node has an element for each label, or a last axis of classes for each."""

    node: Vertex
    prediction: Vertex
    labels: Array
    is_one_hot: bool = False


class NextInputs(NamedTuple):
    """The label at each position is the input `shift` positions later."""

    comparison: Comparison
    entry: Vertex  # the first node to depend on the inputs; it begins with their axes
    time: int  # the axis of `entry`
    shift: int
    inputs: Array  # [rows, positions, features]
    counted: Array  # [rows, positions of the labels]: whether the label is such an input

    @property
    def rank(self) -> int:
        """How many axes of `entry` are those of rows and positions."""
        return 1 if len(self.inputs) == 1 and self.entry.shape[0] > 1 and not self.time else 2

    def by_position(self, flat: Array) -> Array:
        """Lay what has an element for each label out as [rows, positions, features]."""
        return _by_position(flat, len(self.inputs), self.time, self.inputs.shape[2])


def exact_values(node: Vertex) -> Array | None:
    values = node.values if node.size <= _MAX_ELEMENTS else None
    return None if values is None else np.broadcast_to(values, node.shape)


def is_prediction(node: Vertex) -> bool:
    return node.has_weights and node.has_data


def next_inputs(nodes: Sequence[Vertex]) -> list[NextInputs]:
    entries = list(_entries(nodes))[:_MAX_COMPARED]
    comparisons = list(_comparisons(nodes))[-_MAX_COMPARED:] if entries else []
    found = (
        _aligned(comparison, entry, values, time)
        for comparison in comparisons
        for entry, values in entries
        if entry.serial < comparison.prediction.serial
        for time in (1, 0)
    )
    return [each for each in found if each is not None]


def _entries(nodes: Sequence[Vertex]) -> Iterator[tuple[Vertex, Array]]:
    """Ids that are embedded, and series of numbers that meet weights."""
    seen = set[Vertex]()
    for node in nodes:
        if node.op is Op.TAKE and node.inputs[0].is_weight and node.detail == 0:
            ids = exact_values(node.inputs[1])
            if ids is not None and ids.ndim in (1, 2) and ids.size >= _MIN_TARGETS:
                yield node, ids[..., None]
        elif is_prediction(node) and node.op in (Op.PRODUCT, Op.WINDOW):
            x = node.inputs[0]
            for _ in range(0 if x.has_weights else _MAX_STEPS_BACK):
                series = exact_values(x) if len(x.shape) in (2, 3) and x not in seen else None
                seen.add(x)
                if series is not None and series.dtype.kind == "f":
                    yield from ((x, each) for each in _as_series(series))
                if x.op not in (Op.RESHAPE, Op.PERMUTE, Op.KEEP):
                    break
                x = x.inputs[0]


def _as_series(values: Array) -> Iterator[Array]:
    if values.ndim == 2:
        yield values[..., None]
    elif ((values == 0) | (values == 1)).all() and (values.sum(-1) == 1).all():
        yield values.argmax(-1)[..., None]
    else:
        yield values


def _comparisons(nodes: Sequence[Vertex]) -> Iterator[Comparison]:
    for node in nodes:
        if node.op not in (Op.PICK, Op.ADD, Op.MULTIPLY, Op.SELECT) or not is_prediction(node):
            continue
        guesses = [x for x in node.inputs if x.has_weights]
        given = [x for x in node.inputs if not x.has_weights and x.size >= _MIN_TARGETS]
        if len(guesses) != 1 or not given or given[0].shape != node.shape:
            continue
        if node.op is Op.PICK or (node.op is Op.ADD and node.detail):
            if (labels := exact_values(given[0])) is not None:
                yield Comparison(node, guesses[0], labels)
        elif node.op is not Op.ADD and (labels := _ids_behind(given[0])) is not None:
            yield Comparison(node, guesses[0], labels, is_one_hot=True)


def _ids_behind(one_hot: Vertex) -> Array | None:
    count, pending = math.prod(one_hot.shape[:-1]), [one_hot]
    for node in pending:
        if node.size == count and (ids := exact_values(node)) is not None:
            return ids if ids.dtype.kind in "iu" else None
        if len(pending) < _MAX_STEPS_BACK:
            pending += [x for x in node.inputs if x.has_data and x.size >= count]
    return None


def _by_position(flat: Array, rows: int, time: int, features: int) -> Array:
    if time:
        return flat.reshape(rows, -1, features)
    return flat.reshape(-1, rows, features).swapaxes(0, 1)


def _aligned(comparison: Comparison, entry: Vertex, values: Array, time: int) -> NextInputs | None:
    labels = comparison.labels
    if (values.ndim == 2 and time) or (labels.dtype.kind == "f") != (values.dtype.kind == "f"):
        return None
    inputs = values[None] if values.ndim == 2 else values if time else values.swapaxes(0, 1)
    rows, length, features = inputs.shape
    if labels.size % (rows * features) or labels.size > inputs.size:
        return None
    labels = _by_position(labels, rows, time, features)
    for shift in range(1, min(_MAX_SHIFT + 1, length)):
        width = min(labels.shape[1], length - shift)
        if labels.dtype.kind == "f" and width + shift < length:
            continue  # cropped at both ends, as for an autoencoder without padding
        same = (labels[:, :width] == inputs[:, shift : shift + width]).all(-1)
        # A label that is left out is negative, or is one id for padding.
        others = labels[:, :width][~same]
        if others.size and (labels.dtype.kind == "f" or (others != others.flat[0]).any()):
            continue
        agreed = labels[:, :width][same]
        if len(agreed) >= _MIN_TARGETS and len(np.unique(agreed[:4096])) >= _MIN_DISTINCT:
            return NextInputs(comparison, entry, time, shift, inputs, same)
    return None
