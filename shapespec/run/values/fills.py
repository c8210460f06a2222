"""Numbers for a source: typical ones, those of a model that has learnt, and skewed ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shapespec.run.values.graph import Data, Node

Skew = Callable[[Data], Data]

_FAR = 12.0  # saturates a sigmoid or a softmax, and is no outlier that a job would test for
_LONGEST_PATTERN = (1 << 20) - 3  # a prime; longer arrays repeat it
_GOLDEN = (math.sqrt(5) - 1) / 2
_MARGIN = 4.0


def typical(node: Node, random: np.random.Generator, *, positive: bool = False) -> Data:
    source, count = node.source(), math.prod(node.shape)
    size = min(count, _LONGEST_PATTERN)
    flat: Data
    if source.is_diagonal and len(node.shape) > 1:
        return np.tril(np.triu(0.1 + 0.8 * random.random(node.shape)))
    if node.kind != "f":
        low, high = source.bounds or (0, 1)
        if source.distinct_along is not None:
            return _distinct(node.shape, source.distinct_along, high + 1, random)
        flat = random.integers(low, high, size, endpoint=True)
    elif positive or source.sign:
        flat = (0.1 + 0.8 * random.random(size, np.float32)) * (source.sign or 1)
    else:
        flat = random.standard_normal(size, np.float32)
    return (flat if size == count else np.resize(flat, count)).reshape(node.shape)


def _distinct(shape: tuple[int, ...], axis: int, places: int, random: np.random.Generator) -> Data:
    rows = list(shape)
    rows[axis] = 1
    steps = random.permutation(places)[: shape[axis]]
    along = np.expand_dims(steps, [n for n in range(len(shape)) if n != axis % len(shape)])
    return np.asarray((random.integers(0, places, rows) + along) % places)


class Target(NamedTuple):
    """Exact data that a source is a prediction of."""

    data: Data
    class_axis: int | None = None  # None: it has one number for each of the source's
    is_binary: bool = False  # the source holds logits for these 0s and 1s


def target_of(
    shape: tuple[int, ...], arrays: Iterable[Data], *, squashed: bool, regression: bool
) -> Target | None:
    """The first of some exact arrays whose size and range fit a source of this shape."""
    count = math.prod(shape)
    for data in arrays:
        is_whole = data.dtype.kind in "iu"
        if not data.size or data.size > count or (data.size == 1 and len(shape) < 2):
            continue
        for axis in _class_axes(shape) if is_whole else ():
            fits = data.size * shape[axis] == count and 0 <= data.max() < shape[axis]
            if fits and shape[axis] > 1 and not _is_counting(data):
                return Target(data, axis)
        if data.size == count and (squashed or regression):
            if squashed and ((data == 0) | (data == 1)).all():
                return Target(data, is_binary=True)
            if regression and data.dtype.kind == "f" and np.isfinite(data).all():
                return Target(data)
    return None


def _class_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1, -1) if len(shape) > 3 else (-1, 1) if len(shape) == 3 else (-1,)[: len(shape)]


def _is_counting(data: Data) -> bool:
    """As the row numbers in `scores[arange(n), labels]` are."""
    return data.size > 4 and np.array_equal(data.ravel(), np.arange(data.size))


def error_at(quality: float) -> float:
    """How far off a prediction is. It goes on falling once all are right."""
    return 1 - quality if quality < 1 else 1e-4 / quality


def aimed(noise: Data, target: Target, quality: float, first_row: int = 0) -> Data:
    """Predictions of which the share `quality` is right. Any loss falls as it rises.

    Which rows are right follows a low-discrepancy sequence, so the share holds for a few rows too.
    """
    data = target.data
    if target.class_axis is None and not target.is_binary:
        return np.asarray(data.reshape(noise.shape) + noise * error_at(quality), np.float32)
    hardness = (np.arange(first_row + 1, first_row + 1 + data.size) * _GOLDEN) % 1
    lead = _MARGIN * (quality - hardness)
    if target.class_axis is None:
        return np.where(data.ravel() > 0, lead, -lead).reshape(noise.shape).astype(np.float32)
    scores = np.moveaxis(noise, target.class_axis, -1)
    rows = scores.reshape(data.size, -1).copy()
    labels, each = np.maximum(data.ravel().astype(np.int64), 0), np.arange(data.size)
    # Swapped and not overwritten, so that the other scores are the same whatever the label is.
    right = rows[:, 1:].max(axis=1) + lead
    rows[:, 0] = rows[each, labels]
    rows[each, labels] = right
    return np.moveaxis(rows.reshape(scores.shape), -1, target.class_axis)


def favouring(position: int, axis: int = -1, by: float = _FAR) -> Skew:
    """Raise one place on an axis in every row, so that all rows pick it."""

    def skew(noise: Data) -> Data:
        if not noise.ndim or not -noise.shape[axis] <= position < noise.shape[axis]:
            return noise
        skewed = noise.copy()
        np.moveaxis(skewed, axis, 0)[position] += 2 * by
        return skewed

    return skew


def rows_alike(noise: Data) -> Data:
    """Every row ranks its places in their order."""
    if not noise.ndim:
        return noise
    order = np.linspace(_FAR, -_FAR, noise.shape[-1], dtype=np.float32)
    return np.broadcast_to(order, noise.shape).copy()


def skews(has_channels: bool) -> Iterator[Skew]:
    yield lambda noise: noise - _FAR
    yield lambda noise: noise + _FAR
    yield rows_alike
    for axis in (-1, 1)[: 1 + has_channels]:
        yield from (favouring(0, axis), favouring(0, axis, -_FAR), favouring(-1, axis))
    yield lambda noise: noise / 1000
    yield lambda noise: noise * _FAR


def mixtures(most: Data, odd: Data) -> Iterator[Data]:
    """`most`, but for its first element or its first row, which are those of `odd`."""
    for axes in dict.fromkeys((most.ndim, max(most.ndim - 1, 0), min(most.ndim, 1))):
        mixed = most.copy()
        mixed[(0,) * axes] = odd[(0,) * axes]
        yield mixed
    if most.ndim > 3:  # the channels of one pixel
        mixed = most.copy()
        mixed[0, :, 0, 0] = odd[0, :, 0, 0]
        yield mixed
