"""Two computations of the same thing, as a job compares them in a self-test before it trains.

The result of a convolution, an attention, a norm or a product with a weight is drawn afresh. So
two calls of a model on one input, with and without autocast, would get unrelated numbers. Until
the first step we note what each such result was computed from, and record one that was computed
before as a copy of the first. So we do for any other result that was computed before in another
precision, since drawn scores lie so close that rounding would change their order.
"""

from __future__ import annotations

import zlib
from collections.abc import Hashable
from itertools import count

import torch

from shapespec.run.kernel.events import Conclude, Step
from shapespec.run.kernel.session import Session
from shapespec.run.torch import private
from shapespec.run.torch.engine.layouts import Layout
from shapespec.run.torch.engine.operators import describe
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.private import aten
from shapespec.run.torch.values.records import Call, Lineage, TensorNode, View, copied_view, read
from shapespec.run.values.draws import Draws
from shapespec.run.values.graph import Question

_MAX_RESULTS, _MAX_DRAWN_BYTES = 1 << 15, 1 << 28  # beyond these a job is past its start
_MAX_DRAWS = 256
_MAX_HASHED = 1 << 23
_HALVES = torch.float16, torch.bfloat16
_NO_DATA, _BY_CHANCE = 0, -1
_serials = count(1)


class Twins:
    """One run's results so far, as `session.extension(Twins)`."""

    def __init__(self, session: Session) -> None:
        self.is_on = not session.budget.steps
        self._first: dict[int, TensorNode] = {}
        self._draws = session.extension(Draws)
        self._drawn = self._drawn_before = 0
        session.events.at(Step, self._end)
        session.events.at(Conclude, self._begin)  # a restart may follow, with its own self-test

    def _begin(self) -> None:
        self.is_on, self._drawn_before = True, self._draws.count

    def _end(self) -> None:
        self.is_on = False
        self._first.clear()

    def source_for(self, call: Call, geometry: Layout) -> TensorNode:
        """The node for the first result of a call that is not replayed."""
        node = TensorNode(geometry)
        if thread.watcher is not None:  # its record will stand for calls with other inputs
            return node
        node.lineage = _of_call(call, 0, geometry.dtype)
        if (first := self._first_like(node)) is not node:
            _make_copy(node, first)
        return node

    def note(self, node: TensorNode) -> None:
        """For a result that has a record."""
        if thread.watcher is None and copied_view(node) is None:
            first = self._first_like(node)
            if _of(first).precision != _of(node).precision and first.shape == node.shape:
                _make_copy(node, first)

    def _first_like(self, node: TensorNode) -> TensorNode:
        first = self._first.setdefault(_of(node).key, node)
        if len(self._first) > _MAX_RESULTS or self._holds_too_much():
            self._end()
        return first

    def _holds_too_much(self) -> bool:
        if self._drawn == self._draws.count:
            return False
        self._drawn = self._draws.count
        if self._drawn - self._drawn_before > _MAX_DRAWS:
            return True
        drawn = (node.geometry.nbytes for node in self._first.values() if node.value is not None)
        return sum(drawn) > _MAX_DRAWN_BYTES

    def may_be_equal(self, left: TensorNode, right: TensorNode) -> bool:
        """Whether both come from the same data by different ways, which no draw would relate.

        A fused attention and one that is written out are such a pair.
        """
        data = _of(left).data
        if not self.is_on or data != _of(right).data or data in (_NO_DATA, _BY_CHANCE):
            return False
        apart = set(Question(left).sources) ^ set(Question(right).sources)
        return any(_of(node).data == data for node in apart if isinstance(node, TensorNode))

    def is_difference(self, call: Call) -> bool:
        """Whether a call takes a result from its twin."""
        if call.operator.base not in (aten.sub, aten.mse_loss) or len(call.views) != 2:
            return False
        with private.plain_torch():
            return _of_view(call.views[0]) == _of_view(call.views[1])


def _make_copy(node: TensorNode, first: TensorNode) -> None:
    view, depth = View(first, first.geometry, 0), first.call.depth if first.call else 1
    node.call, node.index = Call(describe(aten.clone.default), [view], {}, [view], (), depth), 0


def _of(node: TensorNode) -> Lineage:
    if node.lineage is None:
        if (copied := copied_view(node)) is not None:
            before = _of(copied.node)
            node.lineage = before._replace(precision=hash((before.precision, node.geometry.dtype)))
        elif node.call is not None:
            node.lineage = _of_call(node.call, node.index, node.geometry.dtype)
        else:
            is_data = node.is_exact or (node.kind != "f" and node.value is not None)
            key = current.run.extension(_Inputs).key_for(node.value) if is_data else next(_serials)
            node.lineage = Lineage(key, key)
        if node.is_weight:
            node.lineage = node.lineage._replace(data=_NO_DATA)
    return node.lineage


class _Inputs:
    """Keys for exact data. A cast of it is exact data too, and has to get the same key."""

    def __init__(self) -> None:
        self.parts: dict[Hashable, int] = {}
        self._given: dict[int, int] = {}
        self._rounded: dict[int, int] = {}

    def key_for(self, values: torch.Tensor) -> int:
        if values.numel() > _MAX_HASHED:
            return next(_serials)
        is_wide = values.is_floating_point() and values.element_size() > 2
        own, casts = _hash_of(values), [_hash_of(values.to(each)) for each in _HALVES if is_wide]
        found = self._given.get(own), self._rounded.get(own), *map(self._given.get, casts)
        key = self._given[own] = next(filter(None, found), own)
        self._rounded |= dict.fromkeys(casts, key)
        return key


def _hash_of(values: torch.Tensor) -> int:
    raw = values.contiguous().as_strided((values.numel(),), (1,)).view(torch.uint8)
    return hash((values.dtype, zlib.crc32(raw.numpy().data)))


def _of_call(call: Call, index: int, dtype: torch.dtype) -> Lineage:
    operator, args = call.operator, call.args
    found = [_of(view.node).data for view in call.views]
    if operator.is_random and operator.bind(args, call.kwargs).get("dropout_p") != 0:
        key = next(_serials)
        return Lineage(key, _BY_CHANCE if call.views and not operator.ignores_values else key)
    is_unread = operator.rules.updates_statistics and args[5] and args[3] is not None
    views = call.views[:-2] if is_unread else call.views  # the statistics, in training
    options = _hashable([args, list(call.kwargs.values())])
    key = hash((operator.base, index, options, *map(_of_view, views)))
    data = _BY_CHANCE if _BY_CHANCE in found else next(filter(None, found), _NO_DATA)
    return Lineage(key, data, hash((dtype, *(_of(view.node).precision for view in views))))


def _of_view(view: View) -> Hashable:
    place = _of(view.node).key, view.geometry.shape, view.geometry.strides, view.offset
    if not view.node.is_exact:
        return place
    inputs = current.run.extension(_Inputs)  # a part of exact data is as good as a copy of it
    if place not in inputs.parts:
        inputs.parts[place] = inputs.key_for(read(view, view.node.value))
    return inputs.parts[place], view.geometry.shape


def _hashable(value: object) -> Hashable:
    """Of an argument, all but the precision."""
    if isinstance(value, View):
        return View
    if isinstance(value, (list, tuple)):
        return tuple(map(_hashable, value))
    if isinstance(value, Layout):
        return value.shape
    return None if isinstance(value, torch.dtype) and value.is_floating_point else repr(value)
