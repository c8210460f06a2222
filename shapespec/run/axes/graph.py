"""A forward pass as a graph of a few kinds of operations, to which each engine reduces its own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapespec.report.locations import Location
from shapespec.run.kernel.events import Query, Shape

Array = NDArray[Any]
_serials = itertools.count()


class Op(Enum):
    """The comments name a node's operands, and then what its `detail` holds."""

    INPUT = auto()  # data; the `Samples` on its first axis, if a loader has told us
    WEIGHT = auto()  # whether the job has set a part of it to zero
    CONSTANT = auto()
    UNKNOWN = auto()  # an operator without a rule

    RESHAPE = auto()
    PERMUTE = auto()  # the order of the axes
    BROADCAST = auto()  # of axes of size 1
    SLICE = auto()  # an axis and a range
    PUT = auto()  # the whole and a part; an axis and a range
    CONCAT = auto()  # the axis
    TAKE = auto()  # an array and indices, whose axes replace one of its own; that axis
    PICK = auto()  # an array and indices of the same rank, as for `gather`; the axis

    # The operands of these have the rank of the result.
    KEEP = auto()  # keeps zeros zero and huge values huge, as a cast or a power does
    ADD = auto()  # or subtract; whether it measures a distance
    MULTIPLY = auto()
    DIVIDE = auto()
    SELECT = auto()  # a condition, the values if true, and those if false
    CURVE = auto()  # flat far from zero, as most activations are
    EXP = auto()
    LOG = auto()
    STEP = auto()  # a comparison, a rounding, or any other function that may ignore a change

    # The `detail` of these is their axes, which a reduction leaves with the size 1.
    SUM = auto()
    LENGTH = auto()  # of vectors
    EXTREME = auto()
    NORM = auto()
    BATCH_NORM = auto()
    SOFTMAX = auto()
    LOG_SOFTMAX = auto()

    PRODUCT = auto()  # [..., i, k] and [..., k, j]
    ATTENTION = auto()  # queries, keys, values and perhaps a mask; whether it is causal
    CUMULATE = auto()  # an axis, and whether it runs backwards
    RECUR = auto()  # the inputs and the first states; as for CUMULATE
    WINDOW = auto()  # [batch, channels, ...] and perhaps a kernel; a `Sliding`, if it is known


POINTWISE = frozenset(op for op in Op if Op.KEEP.value <= op.value <= Op.STEP.value)
REDUCTIONS = frozenset({Op.SUM, Op.LENGTH, Op.EXTREME})


class Samples(NamedTuple):
    """The samples of one batch of a loader."""

    batch: object
    is_shuffled: bool


class Sliding(NamedTuple):
    """A window's geometry on each spatial axis."""

    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]  # before the first element
    dilation: Sequence[int]
    groups: int


class Vertex:
    """An array and the operation that made it. It holds no array of the job's."""

    __slots__ = (
        "detail",
        "has_data",
        "has_weights",
        "inputs",
        "known",
        "op",
        "serial",
        "shape",
        "source",
    )

    def __init__(
        self, op: Op, shape: Shape, inputs: Sequence[Vertex], detail: Any, source: Provenance
    ) -> None:
        self.op, self.shape, self.inputs, self.detail = op, shape, inputs, detail
        self.source, self.serial = source, next(_serials)
        self.has_data: bool = op is Op.INPUT
        self.has_weights: bool = op is Op.WEIGHT
        for each in inputs:
            self.has_data |= each.has_data
            self.has_weights |= each.has_weights
        self.known: Array | Callable[[], Array | None] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_weight(self) -> bool:
        return self.has_weights and not self.has_data

    @property
    def values(self) -> Array | None:
        """Its exact values, in an array that broadcasts to its shape."""
        if callable(self.known):
            self.known = self.known()
        return self.known


class Provenance(NamedTuple):
    """The framework's name for an operation, and the way to the user's line."""

    name: str
    locate: Callable[[], Location]


@dataclass
class VertexOf(Query[Vertex]):
    """Which node stands for this array? Only an engine that is recording knows."""

    array: object


class WantsVertices(Query[bool]):
    """Should the first batches of each loader be recorded too, even if they train nothing?"""


def leading_to(ends: Iterable[Vertex]) -> list[Vertex]:
    found, pending = set[Vertex](), list(ends)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.inputs
    return sorted(found, key=lambda node: node.serial)


class Builder:
    """Makes the nodes for one operation of a framework."""

    def __init__(self, source: Provenance) -> None:
        self.source = source

    def node(self, op: Op, shape: Sequence[int], *inputs: Vertex, detail: object = None) -> Vertex:
        return Vertex(op, tuple(shape), inputs, detail, self.source)

    def constant(self, values: object) -> Vertex:
        array = np.asarray(values)
        node = self.node(Op.CONSTANT, array.shape)
        node.known = array
        return node

    def reshape(self, x: Vertex, shape: Sequence[int]) -> Vertex:
        if x.shape == tuple(shape):
            return x
        node = self.node(Op.RESHAPE, shape, x)
        if x.known is not None:
            node.known = lambda: _reshaped_values(x, node.shape)
        return node

    def permute(self, x: Vertex, order: Sequence[int]) -> Vertex:
        if list(order) == sorted(order):
            return x
        return self.node(Op.PERMUTE, [x.shape[axis] for axis in order], x, detail=tuple(order))

    def swap(self, x: Vertex, first: int, second: int) -> Vertex:
        order = list(range(len(x.shape)))
        order[first], order[second] = order[second], order[first]
        return self.permute(x, order)

    def with_rank(self, x: Vertex, rank: int) -> Vertex:
        return self.reshape(x, (1,) * (rank - len(x.shape)) + x.shape)

    def broadcast(self, x: Vertex, shape: Sequence[int]) -> Vertex:
        x = self.with_rank(x, len(shape))
        return x if x.shape == tuple(shape) else self.node(Op.BROADCAST, shape, x)

    def tile(self, x: Vertex, counts: Sequence[int], *, interleaves: bool = False) -> Vertex:
        x = self.with_rank(x, len(counts))
        pairs = list(zip(counts, x.shape, strict=True))
        order = -1 if interleaves else 1
        spaced = self.reshape(x, [n for _, size in pairs for n in (1, size)[::order]])
        copies = self.broadcast(spaced, [n for pair in pairs for n in pair[::order]])
        return self.reshape(copies, [count * size for count, size in pairs])

    def slice(self, x: Vertex, axis: int, part: range) -> Vertex:
        axis %= len(x.shape)
        if part == range(x.shape[axis]):
            return x
        return self.node(Op.SLICE, resized(x.shape, axis, len(part)), x, detail=(axis, part))

    def split(self, x: Vertex, axis: int, sizes: Sequence[int]) -> list[Vertex]:
        ends = zip(sizes, itertools.accumulate(sizes), strict=True)
        return [self.slice(x, axis, range(end - size, end)) for size, end in ends]

    def concat(self, parts: Sequence[Vertex], axis: int) -> Vertex:
        parts = [part for part in parts if part.size] or parts[:1]
        axis %= len(parts[0].shape)
        shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return parts[0] if len(parts) == 1 else self.node(Op.CONCAT, shape, *parts, detail=axis)

    def stack(self, parts: Sequence[Vertex], axis: int) -> Vertex:
        axis %= len(parts[0].shape) + 1
        shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
        return self.concat([self.reshape(part, shape) for part in parts], axis)

    def pad(self, x: Vertex, axis: int, before: int, after: int, fill: Vertex) -> Vertex:
        x = self.slice(x, axis, range(max(-before, 0), x.shape[axis] + min(after, 0)))
        ends = [self.broadcast(fill, resized(x.shape, axis, max(n, 0))) for n in (before, after)]
        return self.concat([ends[0], x, ends[1]], axis)

    def take(self, x: Vertex, indices: Vertex, axis: int) -> Vertex:
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return self.node(Op.TAKE, shape, x, indices, detail=axis)

    def pointwise(self, op: Op, *inputs: Vertex, detail: object = None) -> Vertex:
        shape = inputs[0].shape
        if any(x.shape != shape for x in inputs):
            shape = np.broadcast_shapes(*(x.shape for x in inputs))
        return self.node(op, shape, *[self.with_rank(x, len(shape)) for x in inputs], detail=detail)

    def along(self, op: Op, x: Vertex, axes: Iterable[int]) -> Vertex:
        chosen = tuple(sorted(axis % len(x.shape) for axis in axes)) if x.shape else ()
        shape = [1 if op in REDUCTIONS and n in chosen else size for n, size in enumerate(x.shape)]
        return self.node(op, shape, x, detail=chosen)

    def product(self, left: Vertex, right: Vertex) -> Vertex:
        rank = max(len(left.shape), len(right.shape))
        left, right = self.with_rank(left, rank), self.with_rank(right, rank)
        shape = (*map(max, left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
        return self.node(Op.PRODUCT, shape, left, right)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def reshape_groups(old: Sequence[int], new: Sequence[int]) -> list[tuple[range, range]]:
    """The shortest runs of axes that hold the same elements before and after a reshape."""
    groups, i, j = [], 0, 0
    while i < len(old) or j < len(new):
        first, second = i, j
        if i < len(old) and old[i] == 1:
            i += 1
        elif j < len(new) and new[j] == 1:
            j += 1
        else:
            before, after, i, j = old[i], new[j], i + 1, j + 1
            while before != after:
                if before < after:
                    before, i = before * old[i], i + 1
                else:
                    after, j = after * new[j], j + 1
        groups.append((range(first, i), range(second, j)))
    return groups


def _reshaped_values(x: Vertex, shape: Shape) -> Array | None:
    if (values := x.values) is None:
        return None
    if [n for n in x.shape if n != 1] == [n for n in shape if n != 1]:
        sizes = (n for n, whole in zip(values.shape, x.shape, strict=True) if whole != 1)
        return values.reshape([1 if n == 1 else next(sizes) for n in shape])
    return values.reshape(shape) if values.shape == x.shape else None
