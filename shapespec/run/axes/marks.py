"""Following marked elements through a pass, to learn which elements surely depend on them.

A mark is an array of bytes beside a node, with the size 1 on each axis along which it is uniform.
Each of its bits follows other elements. It errs on one side only: where an operator has no rule, a
mask is not known, or the mark would grow too large, the mark is dropped. For that, each node also
has `Gaps`, the elements that may stop a dependence.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from shapespec.run.axes.graph import Array, Op, Sliding, Vertex, reshape_groups, resized
from shapespec.run.kernel.events import Shape

MAX_ELEMENTS = 1 << 24  # of one mark
_MAX_KEPT = 1 << 27  # bytes of gaps, for one pass
_HIDING = 50  # a term of this size takes a score out of a softmax
_HIDING_FACTOR = 1000
_MOVES = frozenset({Op.RESHAPE, Op.PERMUTE, Op.BROADCAST, Op.SLICE, Op.PUT, Op.CONCAT})
_LOOKUPS = frozenset({Op.TAKE, Op.PICK})
_SUMS = frozenset({Op.SUM, Op.LENGTH})
_NORMS = frozenset({Op.NORM, Op.BATCH_NORM})

Watch = Callable[[Vertex, Array], bool]


class _Unsure(Exception):
    pass


class Gaps(NamedTuple):
    zero: Array  # may be zero, and so erase a factor
    huge: Array  # may be so large as to drown a term, as an additive mask does


class Dependence:
    def __init__(self, nodes: Sequence[Vertex]) -> None:
        self._nodes = nodes
        self._gaps: dict[Vertex, Gaps] = {}
        self._room = _MAX_KEPT
        self._last_use = {x: node for node in nodes for x in node.inputs}

    def follow(
        self, start: Mapping[Vertex, Array], ends: Sequence[Vertex], watch: Watch | None = None
    ) -> list[Array]:
        """The marks of `ends`. `watch` sees each mark on the way, and says whether to keep it."""
        marks, wanted = dict(start), set(ends)
        first, last = min(x.serial for x in start), max(x.serial for x in ends)
        for node in self._nodes:
            if not first < node.serial <= last or node in start:
                continue
            if not any(x in marks for x in node.inputs):
                continue
            try:
                given = [marks[x] if x in marks else _nothing(x) for x in node.inputs]
                mark = _compact(self._mark(node, given))
            except _Unsure:
                mark = _nothing(node)
            if mark.any() and (watch is None or watch(node, mark)):
                marks[node] = mark
            for x in node.inputs:
                if self._last_use[x] is node and x not in wanted:
                    marks.pop(x, None)
        return [marks.get(x, _nothing(x)) for x in ends]

    def _mark(self, node: Vertex, marks: list[Array]) -> Array:
        op, inputs, mark = node.op, node.inputs, marks[0]
        if not node.size or op in (Op.UNKNOWN, Op.STEP, Op.EXTREME):
            raise _Unsure  # a maximum is often only subtracted for stability, and cancels out
        if op in _MOVES:
            return _moved(node, marks)
        if op in _LOOKUPS:
            return _looked_up(node, mark)
        if op in (Op.KEEP, Op.LOG, Op.ADD):
            return _either(*marks)
        if op in _SUMS or op in _NORMS:
            return _any(mark, node.detail)
        if op in (Op.CUMULATE, Op.RECUR):
            axis, step = node.detail[0], -1 if node.detail[1] else 1
            turn = (slice(None),) * axis + (slice(None, None, step),)
            return np.asarray(np.bitwise_or.accumulate(mark[turn], axis)[turn])
        if op is Op.SELECT:
            return _selected(inputs[0], marks[1], marks[2], np.bitwise_and)
        gaps = [self.gaps_of(x) for x in inputs]
        if op in (Op.CURVE, Op.EXP):
            return _unless(_either(*marks), _either(*(each.huge for each in gaps)))
        if op in (Op.MULTIPLY, Op.DIVIDE):
            stops = gaps[1].zero if op is Op.MULTIPLY else gaps[1].huge
            return _either(_unless(mark, stops), _unless(marks[1], gaps[0].zero))
        if op in (Op.SOFTMAX, Op.LOG_SOFTMAX):
            return _unless(_any(_unless(mark, gaps[0].huge), node.detail), gaps[0].huge)
        if op is Op.PRODUCT:
            right = _through(_turned(marks[1]), ~_turned(gaps[0].zero))
            return _either(_through(mark, ~gaps[1].zero), _turned(right))
        if op is Op.ATTENTION:
            return self._attended(node, marks)
        if node.detail is None:
            raise _Unsure
        return _slid(node, mark, gaps[1].zero if gaps[1:] else None)

    def _attended(self, node: Vertex, marks: list[Array]) -> Array:
        queries, keys = node.shape[-2], node.inputs[1].shape[-2]
        offered = _either(_any(marks[1], (-1,)), marks[2])
        if len(node.inputs) == 3 and not node.detail:
            return _either(_any(marks[0], (-1,)), _any(offered, (-2,)))
        if len(node.inputs) == 3:
            seen = np.bitwise_or.accumulate(offered, -2)
            if seen.shape[-2] > 1:
                seen = seen.take(np.minimum(np.arange(queries), keys - 1), -2)
            return _either(_any(marks[0], (-1,)), seen)
        mask = node.inputs[3]
        values = mask.values
        is_flags = values is not None and values.dtype == bool
        hidden = self.gaps_of(mask).zero if is_flags else self.gaps_of(mask).huge
        if node.detail:
            _check((queries, keys))
            hidden = _either(hidden, ~np.tri(queries, keys, dtype=bool))
        seen = _turned(_through(_turned(offered), ~_turned(hidden)))
        return _either(_unless(_any(marks[0], (-1,)), _every(hidden, (-1,))), seen)

    def gaps_of(self, wanted: Vertex) -> Gaps:
        pending = [wanted]
        while pending:
            node = pending.pop()
            if node in self._gaps:
                continue
            values = node.values
            if values is None and (missing := [x for x in node.inputs if x not in self._gaps]):
                pending += [node, *missing]
                continue
            try:
                if self._room < 0 or not node.size:
                    raise _Unsure
                found = self._gaps_by_rule(node) if values is None else _gaps_in(values)
                self._gaps[node] = Gaps(*map(_compact, found))
                self._room -= sum(each.size for each in self._gaps[node])
            except _Unsure:
                self._gaps[node] = Gaps(_all(node, True), _all(node, True))
        return self._gaps[wanted]

    def _gaps_by_rule(self, node: Vertex) -> tuple[Array, Array]:
        op, none = node.op, _all(node, False)
        zeros = [self._gaps[x].zero for x in node.inputs]
        huges = [self._gaps[x].huge for x in node.inputs]
        if op is Op.WEIGHT:
            return _all(node, bool(node.detail)), none
        if op in _MOVES:
            return _moved(node, zeros), _moved(node, huges)
        if op is Op.TAKE and node.inputs[0].op is Op.WEIGHT:  # whose row for padding may be zero
            return none, none
        if op in _LOOKUPS:
            zero, huge = (_looked_up(node, each[0]) for each in (zeros, huges))
            return zero, huge
        if op in (Op.KEEP, Op.CUMULATE):
            is_sum = op is Op.CUMULATE
            return zeros[0], _any(huges[0], node.detail[:1]) if is_sum else huges[0]
        if op is Op.ADD:
            return ~_either(*(~zero for zero in zeros)), _either(*huges)
        if op in (Op.MULTIPLY, Op.DIVIDE):
            return self._gaps_of_factors(node, zeros, huges)
        if op is Op.SELECT:
            condition = node.inputs[0]
            zero, huge = (_selected(condition, a, b, np.bitwise_or) for _, a, b in (zeros, huges))
            return zero, huge
        if op is Op.CURVE:
            return _either(*zeros, *huges), _either(*huges)
        if op in (Op.EXP, Op.SOFTMAX):
            return huges[0], none
        if op in (Op.LOG, Op.LOG_SOFTMAX):
            return none, _either(zeros[0], huges[0]) if op is Op.LOG else huges[0]
        if op in _SUMS or op is Op.EXTREME:
            every = _every(huges[0], node.detail)
            huge = every if op is Op.EXTREME else _any(huges[0], node.detail)
            return _every(zeros[0], node.detail), huge
        if op is Op.PRODUCT:
            return ~_through(~zeros[0], ~zeros[1]), none
        if op in _NORMS or op in (Op.ATTENTION, Op.RECUR, Op.WINDOW):
            return none, none
        raise _Unsure

    def _gaps_of_factors(
        self, node: Vertex, zeros: list[Array], huges: list[Array]
    ) -> tuple[Array, Array]:
        if node.op is Op.DIVIDE:
            is_plain = node.inputs[1].values is not None
            return zeros[0] if is_plain else _either(zeros[0], huges[1]), huges[0]
        for n, x in enumerate(node.inputs):  # a scale such as the root of the width hides nothing
            if (values := x.values) is not None and huges[n].any():
                huges[n] = np.abs(values) >= _HIDING_FACTOR
        return _either(*zeros), _either(*huges)


def _gaps_in(values: Array) -> tuple[Array, Array]:
    _check(values.shape)
    if values.dtype == bool:
        return ~values, np.zeros((1,) * values.ndim, bool)
    return values == 0, ~(np.abs(values) < _HIDING)


def _all(node: Vertex, value: bool) -> Array:
    return np.full((1,) * len(node.shape), value)


def _nothing(node: Vertex) -> Array:
    return np.zeros((1,) * len(node.shape), np.uint8)


def _check(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise _Unsure


def _compact(mark: Array) -> Array:
    mark = np.asarray(mark)
    for axis, size in enumerate(mark.shape):
        if size > 1:
            before = (slice(None),) * axis
            first = mark[(*before, slice(1))]
            if (first == mark[(*before, slice(-1, None))]).all() and (first == mark).all():
                mark = first.copy()
    return mark


def _widened(mark: Array, shape: Shape) -> Array:
    _check(shape)
    return mark if mark.shape == shape else np.broadcast_to(mark, shape)


def _check_pair(first: Array, second: Array) -> None:
    if first.size * second.size > MAX_ELEMENTS:
        _check(np.broadcast_shapes(first.shape, second.shape))


def _either(*marks: Array) -> Array:
    def both(first: Array, second: Array) -> Array:
        _check_pair(first, second)
        return np.asarray(first | second)

    return reduce(both, marks)


def _unless(mark: Array, stops: Array) -> Array:
    _check_pair(mark, stops)
    return np.asarray(mark * ~stops)


def _any(mark: Array, axes: Sequence[int]) -> Array:
    return np.asarray(np.bitwise_or.reduce(mark, tuple(axes), keepdims=True))


def _every(flags: Array, axes: Sequence[int]) -> Array:
    return ~_any(~flags, axes)


def _turned(mark: Array) -> Array:
    return mark.swapaxes(-1, -2)


def _through(mark: Array, is_open: Array) -> Array:
    """As a product of matrices, with "or" for its sum."""
    if is_open.shape[-2] == 1:
        return _unless(_any(mark, (-1,)), ~is_open)
    if mark.shape[-1] == 1:
        return _unless(mark, ~_any(is_open, (-2,)))
    return _any(_unless(mark[..., None], ~is_open[..., None, :, :]), (-2,))[..., 0, :]


def _selected(condition: Vertex, yes: Array, no: Array, if_unknown: np.ufunc) -> Array:
    if (values := condition.values) is None:
        _check_pair(yes, no)
        return np.asarray(if_unknown(yes, no))
    flags = _compact(values.astype(bool, copy=False))
    return _either(_unless(yes, ~flags), _unless(no, flags))


def _moved(node: Vertex, marks: list[Array]) -> Array:
    op, mark = node.op, marks[0]
    if op is Op.BROADCAST:
        return mark
    if op is Op.PERMUTE:
        return mark.transpose(node.detail)
    if op is Op.RESHAPE:
        return _reshaped(mark, node.inputs[0].shape, node.shape)
    if op is Op.SLICE:
        axis, part = node.detail
        return mark if mark.shape[axis] == 1 else mark.take(part, axis)
    axis = node.detail if op is Op.CONCAT else node.detail[0]
    common = tuple(map(max, zip(*(each.shape for each in marks), strict=True)))
    if common[axis] == 1 and all(np.array_equal(mark, other) for other in marks[1:]):
        return mark
    _check(resized(common, axis, node.shape[axis]))
    pairs = zip(marks, node.inputs, strict=True)
    parts = [_widened(each, resized(common, axis, x.shape[axis])) for each, x in pairs]
    if op is Op.CONCAT:
        return np.concatenate(parts, axis)
    whole = parts[0].copy()
    whole.swapaxes(0, axis)[list(node.detail[1])] = parts[1].swapaxes(0, axis)
    return whole


def _reshaped(mark: Array, old: Shape, new: Shape) -> Array:
    if mark.size == 1:
        return mark.reshape((1,) * len(new))
    before, after = list[int](), list[int]()
    for sources, targets in reshape_groups(old, new):
        varying = [axis for axis in sources if mark.shape[axis] > 1]
        # Trailing axes that cover only what is uniform stay of size 1.
        uniform = math.prod(old[varying[-1] + 1 : sources.stop]) if varying else 0
        sizes, dropped = [new[axis] if varying else 1 for axis in targets], 1
        for place in reversed(range(len(sizes))):
            if uniform % (dropped * sizes[place]):
                break
            dropped, sizes[place] = dropped * sizes[place], 1
        wide = [old[axis] if varying and axis <= varying[-1] else 1 for axis in sources]
        if varying and varying[-1] + 1 < sources.stop:
            wide[-1] = uniform // dropped
        before += wide
        after += sizes
    return _widened(mark, tuple(before)).reshape(after)


def _looked_up(node: Vertex, mark: Array) -> Array:
    (array, indices), axis = node.inputs, node.detail
    if node.op is Op.PICK:
        mark = mark[tuple(slice(None if n == axis else size) for n, size in enumerate(node.shape))]
    if mark.shape[axis] == 1:
        ones = (1,) * (len(indices.shape) if node.op is Op.TAKE else 1)
        return mark.reshape((*mark.shape[:axis], *ones, *mark.shape[axis + 1 :]))
    if (values := indices.values) is None:
        raise _Unsure
    places = values.astype(np.int64) % array.shape[axis]
    if node.op is Op.TAKE:
        _check((mark.size // mark.shape[axis], places.size))
        return np.asarray(mark.take(places, axis))
    _check(np.broadcast_shapes(resized(mark.shape, axis, 1), places.shape))
    return np.take_along_axis(mark, places, axis)


def _slid(node: Vertex, mark: Array, zero: Array | None) -> Array:
    """A convolution or a pooling, one spatial axis at a time."""
    sliding: Sliding = node.detail
    if mark.shape[1] > 1:
        grouped = mark.reshape(len(mark), sliding.groups, -1, *mark.shape[2:])
        mark = _any(grouped, (2,))[:, :, 0]
        if sliding.groups > 1:
            _check(resized(mark.shape, 1, node.shape[1]))
            mark = mark.repeat(node.shape[1] // sliding.groups, 1)
    for n, size in enumerate(sliding.size):
        axis, length = n + 2, node.inputs[0].shape[n + 2]
        taps = np.arange(size)
        if zero is not None and zero.any():  # a masked kernel
            others = tuple(other for other in range(zero.ndim) if other != axis)
            taps = taps[~np.broadcast_to(zero.any(others), size)]
        starts = np.arange(node.shape[axis]) * sliding.stride[n] - sliding.padding[n]
        _check((len(starts), len(taps), mark.size // mark.shape[axis]))
        places = starts[:, None] + taps * sliding.dilation[n]
        outside = (places < 0) | (places >= length)
        read = mark.take(places, axis, mode="clip")
        read = _unless(read, outside.reshape(*outside.shape, *[1] * (mark.ndim - axis - 1)))
        mark = _compact(np.bitwise_or.reduce(read, axis + 1))
    return mark
