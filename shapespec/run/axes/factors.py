"""What each axis of a pass is made of.

Each axis of an input or a weight is a `Dimension`. A reshape merges and splits them, so an axis of
a later array is a list of factors, the slowest first, like the digits of its index.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

from shapespec.run.axes.graph import POINTWISE, REDUCTIONS, Op, Samples, Vertex, reshape_groups


class Meaning(IntEnum):
    """Where two axes meet, the result keeps the higher one."""

    COPY = 0
    OTHER = 1
    FEATURE = 2  # it comes from a weight
    DATA = 3  # it comes from an input
    BATCH = 4  # it holds the samples of a loader


@dataclass(eq=False, slots=True)
class Dimension:
    size: int
    meaning: Meaning
    place: int | None = None  # among the axes of its input
    parent: Dimension | None = None  # of which it is a part, or a padded or pooled form
    samples: Samples | None = None

    @property
    def root(self) -> Dimension:
        root = self
        while root.parent is not None:
            root = root.parent
        return root

    def resized(self, size: int) -> Dimension:
        return replace(self, size=size, parent=self)


@dataclass(frozen=True, slots=True)
class Factor:
    """The digit `index // low % size` of a dimension's index."""

    dimension: Dimension
    size: int
    low: int = 1
    merged_by: Vertex | None = field(default=None, compare=False)
    recut: Recut | None = field(default=None, compare=False)

    @property
    def is_whole(self) -> bool:
        return self.size == self.dimension.size

    @property
    def is_data(self) -> bool:
        return self.dimension.meaning >= Meaning.DATA

    @property
    def is_feature(self) -> bool:
        return self.dimension.meaning is Meaning.FEATURE


Axis = tuple[Factor, ...]
Axes = tuple[Axis, ...]


@dataclass(eq=False, slots=True)
class Recut:
    """An axis from a reshape that has the sizes of a transpose. Its use shows if one was meant."""

    node: Vertex
    before: Axis  # all the factors that the reshape cut anew
    axis: Axis
    twin: Factor | None  # the factor whose size this axis has
    is_last: bool
    is_tangled: bool  # the cut fell between no two digits


def recut_of(axis: Axis) -> Recut | None:
    recut = axis[-1].recut if axis else None
    return recut if recut is not None and recut.axis == axis else None


def whole(dimension: Dimension) -> Axis:
    return (Factor(dimension, dimension.size),) if dimension.size > 1 else ()


def size_of(axis: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in axis)


def with_strides(axis: Axis) -> Iterator[tuple[Factor, int]]:
    return ((factor, size_of(axis[n + 1 :])) for n, factor in enumerate(axis))


def _fresh(size: int, meaning: Meaning = Meaning.OTHER) -> Axis:
    return whole(Dimension(size, meaning))


def _plain(node: Vertex) -> Meaning:
    return Meaning.FEATURE if node.is_weight else Meaning.OTHER


def _meaning(axis: Axis) -> Meaning:
    return max((factor.dimension.meaning for factor in axis), default=Meaning.COPY)


class Factors:
    """The axes of any node, worked out when they are first asked for."""

    def __init__(self) -> None:
        self._axes: dict[Vertex, Axes] = {}
        self._batches: dict[tuple[Samples, int], Dimension] = {}
        self._parts: dict[tuple[Dimension, range], Dimension] = {}
        # The axes that were lined up element by element, and the node that did it.
        self.meetings: list[tuple[Vertex, Axis, Axis]] = []

    def of(self, wanted: Vertex) -> Axes:
        pending = [wanted]
        while pending:
            node = pending.pop()
            if node in self._axes:
                continue
            if node.op in (Op.WEIGHT, Op.CONSTANT) or not node.size:
                meaning = Meaning.FEATURE if node.has_weights else Meaning.OTHER
                self._axes[node] = tuple(_fresh(size, meaning) for size in node.shape)
            elif missing := [x for x in node.inputs if x not in self._axes]:
                pending += [node, *missing]
            else:
                self._axes[node] = tuple(self._derive(node, [self._axes[x] for x in node.inputs]))
        return self._axes[wanted]

    def _derive(self, node: Vertex, given: list[Axes]) -> Iterable[Axis]:
        op, shape = node.op, node.shape
        if op is Op.INPUT:
            return [self._of_input(node, place) for place in range(len(shape))]
        if op is Op.UNKNOWN:
            return [_fresh(size, _plain(node)) for size in shape]
        axes = list(given[0])
        if op is Op.RESHAPE:
            return _reshaped(node, given[0])
        if op is Op.PERMUTE:
            return [axes[axis] for axis in node.detail]
        if op is Op.BROADCAST:
            return [axis or _fresh(n, Meaning.COPY) for axis, n in zip(axes, shape, strict=True)]
        if op in POINTWISE:
            return self._met(node, given, range(len(shape)))
        if op in REDUCTIONS:
            return [() if n in node.detail else axis for n, axis in enumerate(axes)]
        if op is Op.SLICE:
            axes[node.detail[0]] = self._sliced(axes[node.detail[0]], node.detail[1])
        elif op in (Op.CONCAT, Op.PUT):
            along = node.detail if op is Op.CONCAT else node.detail[0]
            axes = self._met(node, given, [n for n in range(len(shape)) if n != along])
            axes.insert(along, _joined(node, given) if op is Op.CONCAT else given[0][along])
        elif op is Op.TAKE:
            axes[node.detail : node.detail + 1] = _taken(node, axes[node.detail], given[1])
        elif op is Op.PICK:
            same = [n for n, size in enumerate(node.inputs[0].shape) if size == shape[n]]
            same = [n for n in same if n != node.detail]
            met = dict(zip(same, self._met(node, given, same), strict=True))
            return [met.get(n, axis) for n, axis in enumerate(given[1])]
        elif op is Op.PRODUCT:
            self._meet(node, [axes[-1], given[1][-2]])
            return [*self._met(node, given, range(len(shape) - 2)), axes[-2], given[1][-1]]
        elif op is Op.RECUR:
            for state in given[1:]:
                self._meet(node, [axes[1 - node.detail[0]], state[1]])
        elif op is Op.ATTENTION:
            return [*self._met(node, given, range(len(shape) - 2)), axes[-2], given[2][-1]]
        elif op is Op.WINDOW and not node.has_data:
            return [_fresh(size, _plain(node)) for size in shape]
        elif op is Op.WINDOW:
            channels = _fresh(shape[1], Meaning.FEATURE) if given[1:] else axes[1]
            return [axes[0], channels, *map(_spatial, axes[2:], shape[2:])]
        return axes

    def _of_input(self, node: Vertex, place: int) -> Axis:
        size, samples = node.shape[place], node.detail
        if place or samples is None:
            return whole(Dimension(size, Meaning.DATA, place))
        made = Dimension(size, Meaning.BATCH, 0, samples=samples)
        return whole(self._batches.setdefault((samples, size), made))

    def _met(self, node: Vertex, given: list[Axes], places: Iterable[int]) -> list[Axis]:
        pairs = sorted(zip(node.inputs, given, strict=True), key=lambda pair: -_weight(*pair))
        return [
            self._meet(node, [axes[n] for x, axes in pairs if x.shape[n] == node.shape[n]])
            for n in places
        ]

    def _meet(self, node: Vertex, axes: list[Axis]) -> Axis:
        best = max(axes, key=_meaning)
        if _meaning(best) >= Meaning.DATA:
            self.meetings += [(node, best, other) for other in axes if other and other != best]
        return best

    def _sliced(self, axis: Axis, part: range) -> Axis:
        if len(part) < 2:
            return ()
        first, inner = axis[0], size_of(axis[1:])
        is_aligned = part.step == 1 and not part.start % inner and not len(part) % inner
        if (inner > 1 and not is_aligned) or not first.is_whole or part.step < 0:
            are_features = all(factor.is_feature for factor in axis)
            return _fresh(len(part), Meaning.FEATURE if are_features else Meaning.OTHER)
        made = first.dimension.resized(len(part) // inner)
        return whole(self._parts.setdefault((first.dimension, part), made)) + axis[1:]


def _weight(node: Vertex, axes: Axes) -> int:
    """A model's activations know more about their axes than a mask or a table that meets them."""
    return (node.has_weights and node.has_data) * 100 + sum(map(_meaning, axes))


def _spatial(axis: Axis, size: int) -> Axis:
    if size == size_of(axis) and _meaning(axis) >= Meaning.DATA:
        return axis
    is_one = len(axis) == 1 and axis[0].is_data
    return whole(axis[0].dimension.resized(size)) if is_one else _fresh(size, Meaning.DATA)


def _taken(node: Vertex, replaced: Axis, indices: Axes) -> Axes:
    """Rows that are drawn from a data set are data, whatever made their numbers."""
    if node.has_weights or len(indices) != 1 or _meaning(replaced) is not Meaning.DATA:
        return indices
    return (whole(Dimension(size_of(indices[0]), Meaning.DATA, node.detail)),)


def _joined(node: Vertex, given: list[Axes]) -> Axis:
    along, parts = node.detail, [axes[node.detail] for axes in given]
    size = node.shape[along]
    if not any(parts):
        is_data = node.has_data and not node.has_weights
        return (
            whole(Dimension(size, Meaning.DATA, along)) if is_data else _fresh(size, _plain(node))
        )
    if all(part == parts[0] for part in parts) and _meaning(parts[0]) >= Meaning.DATA:
        factors = _fresh(len(parts), Meaning.COPY) + parts[0]
        return tuple(replace(factor, merged_by=node) for factor in factors)
    best = max(parts, key=lambda part: (_meaning(part), size_of(part)))
    if len(best) == 1 and best[0].is_whole and _meaning(best) is Meaning.DATA:
        return whole(best[0].dimension.resized(size))
    are_features = all(_meaning(part) is Meaning.FEATURE for part in parts)
    return _fresh(size, Meaning.FEATURE if are_features else Meaning.OTHER)


def _reshaped(node: Vertex, given: Axes) -> list[Axis]:
    factors = [factor for axis in given for factor in axis]
    axes: list[Axis] = []
    for sources, targets in reshape_groups([factor.size for factor in factors], node.shape):
        before = tuple(factors[sources.start : sources.stop])
        sizes = node.shape[targets.start : targets.stop]
        cut = _cut(before, sizes)
        made = [_fresh(size) for size in sizes] if cut is None else cut
        made = [axis if axis in given else _merged(axis, node) for axis in made]
        if len(before) > 1 and len(sizes) > 1 and any(factor.is_data for factor in before):
            made = _noted(node, before, made, is_tangled=cut is None)
        axes += made
    return axes


def _cut(factors: Axis, sizes: Sequence[int]) -> list[Axis] | None:
    left, axes = list(factors), []
    for size in sizes:
        axis = []
        while size > 1:
            factor = left.pop(0)
            if size % factor.size:
                if factor.size % size:
                    return None
                rest = factor.size // size
                left.insert(0, Factor(factor.dimension, rest, factor.low))
                factor = Factor(factor.dimension, size, factor.low * rest)
            axis.append(factor)
            size //= factor.size
        axes.append(tuple(axis))
    return axes


def _merged(axis: Axis, node: Vertex) -> Axis:
    """Neighbouring digits of one dimension become one again."""
    factors: list[Factor] = []
    for factor in axis:
        last = factors[-1] if factors else None
        if last and last.dimension is factor.dimension and last.low == factor.low * factor.size:
            factors[-1] = Factor(factor.dimension, last.size * factor.size, factor.low)
        else:
            factors.append(factor)
    if len(factors) < 2:
        return tuple(factors)
    return tuple(replace(factor, merged_by=node) for factor in factors)


def _noted(node: Vertex, before: Axis, axes: list[Axis], *, is_tangled: bool) -> list[Axis]:
    twins = [next((f for f in before if f.size == size_of(axis)), None) for axis in axes]
    features = size_of(factor for factor in before if factor.is_feature)
    if not any(twins) and not any(size_of(axis) == features > 1 for axis in axes):
        return axes
    noted = []
    for axis, twin in zip(axes, twins, strict=True):
        recut = Recut(node, before, axis, twin, axis is axes[-1], is_tangled)
        noted.append(tuple(replace(factor, recut=recut) for factor in axis))
    return noted
