"""How each unknown tensor was made, so that `values` can draw it. A record holds no tensor.

A node is one version of a block's contents: writing in place gives the block a new node, and the
old one lives on in the records that read it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from shapespec.run.events import Bounds, Kind
from shapespec.run.torch import factories, private
from shapespec.run.torch.blocks import Block
from shapespec.run.torch.layouts import CPU, META, Layout, contiguous, is_integral
from shapespec.run.torch.operators import Args, Kwargs, Operator, declare
from shapespec.run.torch.private import aten
from shapespec.run.torch.runtime import current
from shapespec.run.torch.tensor import (
    AbstractTensor,
    layout_without_repeats,
    map_tensors,
    state_of,
    tensors_in,
)
from shapespec.run.values.draws import Draws
from shapespec.run.values.graph import Data, Effect, Node, Recipe, Source

MAX_DEPTH = 96
# An operation on more elements is not replayed: its result is drawn as it is, within its range.
_MAX_REPLAYED = 1 << 24
_MAX_PICKED_FROM = 1 << 22  # as by an argmax over a vocabulary
_MAX_REDUCED = 1 << 18  # floats that are boiled down to few
_MAX_SCORED = 1 << 16  # ... or to one float, which most jobs only log
_MAX_TESTED = 1 << 12  # for NaN
_MIN_SPLIT = 1 << 18  # from this size on, a small view of a source is drawn by itself

_VALUES_FIRST = aten.max, aten.min, aten.topk, aten.sort  # and then their positions
_STORING = aten.copy, aten.index_put, aten._index_put_impl
# With a weight among its operands, a product could be anything.
_PRODUCTS = aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot
declare(
    aten.convolution,
    aten.embedding,
    aten._embedding_bag,
    aten._embedding_bag_forward_only,
    is_heavy=True,
)
declare(aten.native_batch_norm, aten.native_layer_norm, aten.native_group_norm, is_heavy=True)
declare(
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
    is_heavy=True,
)
declare(aten._scaled_dot_product_flash_attention_for_cpu, is_heavy=True)
declare(
    aten.argmax,
    aten.argmin,
    aten.max,
    aten.min,
    aten.topk,
    aten.sort,
    aten.multinomial,
    effect=Effect.PICKS,
)
declare(
    aten.sum, aten.cumsum, aten.any, aten.all, aten.count_nonzero, aten.histc, effect=Effect.COUNTS
)
declare(aten.scatter_add, aten.index_add, aten.bincount, effect=Effect.COUNTS)
declare(
    aten.sigmoid, aten.binary_cross_entropy_with_logits, aten.gt, aten.ge, effect=Effect.SQUASHES
)
declare(aten._softmax, aten._safe_softmax, aten.sigmoid, aten.relu, aten.abs, aten.exp, sign=1)
declare(aten.sqrt, aten.rsqrt, aten.softplus, aten.linalg_vector_norm, aten.var, aten.std, sign=1)
declare(aten.nll_loss_forward, aten.nll_loss2d_forward, aten._ctc_loss, aten.mse_loss, sign=1)
declare(aten.binary_cross_entropy, aten.binary_cross_entropy_with_logits, sign=1)
declare(aten._log_softmax, aten.log_sigmoid_forward, sign=-1)


@dataclass(slots=True, eq=False)
class View:
    """A tensor argument, as it was when the operator ran."""

    node: TensorNode
    geometry: Layout
    offset: int


@dataclass(slots=True, eq=False)
class Call:
    operator: Operator
    args: Any
    kwargs: Any
    views: list[View]
    written: tuple[int, ...]  # positions in `views`
    depth: int
    seed: int | None = None


class TensorNode(Node):
    """Its value is a real tensor of `geometry`, whose storage is that of the whole block."""

    __slots__ = ("bounds", "call", "geometry", "index", "is_exact", "is_weight", "parts", "value")

    def __init__(self, geometry: Layout, call: Call | None = None, index: int = 0) -> None:
        self.geometry, self.call = geometry, call
        self.index = index  # among the tensors that the call writes, and then those that it returns
        self.value: Any = None
        self.bounds: Bounds | None = None
        self.is_exact = self.is_weight = False
        self.parts: dict[tuple[Layout, int], TensorNode] | None = None

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.geometry.shape

    @property
    def kind(self) -> Literal["f", "i", "b"]:  # type: ignore[override]
        dtype = self.geometry.dtype
        return "b" if dtype == torch.bool else "i" if is_integral(dtype) else "f"

    def recipe(self) -> Recipe | None:
        call = self.call
        return None if call is None or not self.is_worth_replaying(call) else self._recipe(call)

    def costly_recipe(self) -> Recipe | None:
        if self.call is None or not self.is_cut_off():
            return None
        sizes = self.geometry.numel, *(view.geometry.numel for view in self.call.views)
        return self._recipe(self.call) if max(sizes) <= _MAX_REPLAYED else None

    def is_cut_off(self) -> bool:
        if self.call is None or (self.kind == "i" and self.bounds is not None):
            return False
        if self.kind == "f":
            return self.geometry.numel > 1  # one float is a score
        return len(set(self.source().bounds or (0, 1))) > 1

    def _recipe(self, call: Call) -> Recipe:
        written = {call.views[position].node for position in call.written}
        views = [view if view.node in written else narrowed(view) for view in call.views]
        inputs = list(dict.fromkeys(view.node for view in views))

        def run(values: Sequence[torch.Tensor]) -> torch.Tensor:
            return self._replay(call, views, dict(zip(inputs, values, strict=True)))

        effect = call.operator.rules.effect
        is_position = self.kind == "i" and (self.index or call.operator.base not in _VALUES_FIRST)
        return Recipe(inputs, run, None if effect is Effect.PICKS and not is_position else effect)

    def is_worth_replaying(self, call: Call) -> bool:
        read = max((view.geometry.numel for view in call.views), default=0)
        made, likely = self.geometry.numel, self.bounds and self.bounds.likely
        if likely is not None and read > _MAX_TESTED:
            return False
        if read <= _MAX_SCORED and made <= _MAX_REPLAYED:
            return True
        largest = max(call.views, key=lambda view: view.geometry.numel, default=None)
        if largest is None or largest.node.value is not None or largest.node.has_set_sum:
            return max(read, made) <= _MAX_REPLAYED
        if made == 1 and self.kind == "f":
            return False
        reduced = _MAX_PICKED_FROM if call.operator.rules.effect is Effect.PICKS else _MAX_REDUCED
        return max(read, made) <= (reduced if 64 * made <= read else _MAX_REPLAYED)

    @property
    def has_set_sum(self) -> bool:
        """Whether its total is more than a score: that of a mask, of counts or of probabilities."""
        if self.kind != "f" or self.call is None:
            return self.kind != "f"
        is_cast = self.call.operator.base is aten._to_copy and self.call.views[0].node.kind != "f"
        return is_cast or self.call.operator.rules.kind is Kind.SOFTMAX

    def _replay(
        self, call: Call, views: list[View], values: dict[TensorNode, torch.Tensor]
    ) -> torch.Tensor:
        written = [views[position].node for position in call.written]
        for node in written:
            whole = values[node]
            values[node] = _on_storage(whole.untyped_storage().clone(), node.geometry, 0)
        reals = iter([read(view, values[view.node]) for view in views])
        args, kwargs = map_tensors(lambda _: next(reals), (call.args, call.kwargs), View)
        result = _run(call, args, kwargs)
        if self.index < len(written):
            return values[written[self.index]]
        return laid_out(list(tensors_in(result))[self.index - len(written)], self.geometry)

    def source(self) -> Source:
        bounds, call = self.bounds, self.call
        if self.kind == "f":
            is_score = call is not None and self.geometry.numel == 1
            sign = self.sign() or is_score
            return Source(sign=int(sign), is_replicated=self.is_weight)
        if bounds is not None and bounds.likely is not None:
            return Source((bounds.likely, bounds.likely))
        axis = None
        if call is not None and call.operator.base in (aten.topk, aten.sort) and self.index:
            axis = call.operator.bind(call.args, call.kwargs)["dim"] if self.shape else None
        return Source(bounds and bounds[:2], distinct_along=axis if bounds else None)

    def sign(self) -> int:
        if self.call is None:
            return 0
        selects = self.call.operator.base in (aten.gather, aten.index, aten._to_copy)
        return self.call.views[0].node.sign() if selects else self.call.operator.rules.sign

    def make_source(self) -> None:
        self.call = None

    def from_numpy(self, data: Data) -> torch.Tensor:
        whole = laid_out(torch.from_numpy(np.array(data, copy=None, order="C")), self.geometry)
        for (geometry, offset), part in (self.parts or {}).items():
            if part.value is not None:
                _on_storage(whole.untyped_storage(), geometry, offset).copy_(part.value)
        return whole

    def to_numpy(self, value: torch.Tensor) -> Data:
        is_narrow = self.kind == "f" and value.element_size() < 4
        return (value.float() if is_narrow else value).numpy()

    def without_nan(self, value: torch.Tensor) -> torch.Tensor:
        if value.element_size() < 2 or value.equal(value):
            return value
        return laid_out(value.masked_fill(value.isnan(), 0.5), self.geometry)


def narrowed(view: View) -> View:
    """The same elements, as all of a node of their own if the rest need not be looked at."""
    node, geometry = view.node, layout_without_repeats(view.geometry)
    if node.is_exact:
        part = TensorNode(geometry)
        part.is_exact = True
        part.value = _on_storage(node.value.untyped_storage(), geometry, view.offset)
        return View(part, view.geometry, view.offset)
    is_small_part = _MIN_SPLIT <= node.geometry.numel >= 4 * geometry.numel
    if not is_small_part or node.value is not None or not _is_source(node):
        return view
    node.parts = node.parts or {}
    if (geometry, view.offset) not in node.parts:
        part = TensorNode(contiguous(geometry.shape, geometry.dtype, CPU))
        part.bounds, part.is_weight = node.bounds, node.is_weight
        if node.source().sign:
            part = SetSource(part.geometry, node.source())
        node.parts[geometry, view.offset] = part
    part = node.parts[geometry, view.offset]
    pairs = zip(view.geometry.strides, part.geometry.strides, strict=True)
    strides = tuple(own if given else 0 for given, own in pairs)
    return View(part, Layout(view.geometry.shape, strides, geometry.dtype, CPU), 0)


def _is_source(node: TensorNode) -> bool:
    if type(node) is not TensorNode:
        return False
    return node.call is None or not node.is_worth_replaying(node.call)


class SetSource(TensorNode):
    """A source of which more is known than its record says."""

    __slots__ = ("_source",)

    def __init__(self, geometry: Layout, source: Source) -> None:
        super().__init__(geometry)
        self._source = source

    def source(self) -> Source:
        return self._source


def read(view: View, whole: torch.Tensor) -> torch.Tensor:
    return _on_storage(whole.untyped_storage(), view.geometry, view.offset)


def laid_out(value: torch.Tensor, geometry: Layout) -> torch.Tensor:
    """A real tensor with exactly this geometry, at the start of its storage."""
    fits = value.dtype == geometry.dtype and value.stride() == geometry.strides
    if fits and not value.storage_offset() and not value.is_conj() and not value.is_neg():
        return value
    flat = factories.zeros(
        geometry.nbytes // geometry.dtype.itemsize, dtype=geometry.dtype, device=CPU
    )
    return flat.as_strided(geometry.shape, geometry.strides).copy_(value)


def _on_storage(storage: torch.UntypedStorage, geometry: Layout, offset: int) -> torch.Tensor:
    real = factories.empty(0, dtype=geometry.dtype, device=CPU)
    return real.set_(storage, offset, geometry.shape, geometry.strides)


def _run(call: Call, args: Args, kwargs: Kwargs) -> object:
    operator = call.operator
    if operator.ignores_values:
        args = (_template(args[0]), *args[1:])
    if operator.takes_device:
        kwargs = {**kwargs, "device": CPU}
    if not operator.is_random:
        result = operator.op(*args, **kwargs)
        return result.zero_() if operator.leaves_uninitialised else result
    if call.seed is None:
        call.seed = current.run.session.extension(Draws).seed_for(str(operator))
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(call.seed)
    try:
        return operator.op(*args, **{k: v for k, v in kwargs.items() if k != "generator"})
    finally:
        torch.set_rng_state(state)


def _template(geometry: Layout) -> torch.Tensor:
    return torch.empty_strided(geometry.shape, geometry.strides, dtype=geometry.dtype, device=META)


def view_of_contents(tensor: torch.Tensor) -> View:
    geometry, block, offset = state_of(tensor)
    return View(block.node or _first_node(tensor, geometry, block), geometry, offset)


def _first_node(tensor: torch.Tensor, geometry: Layout, block: Block) -> TensorNode:
    whole = block.geometry or geometry
    if whole.nbytes != block.nbytes or not whole.is_dense:
        whole = contiguous((block.nbytes // geometry.dtype.itemsize,), geometry.dtype, CPU)
    node = block.node = TensorNode(whole)
    node.bounds = block.bounds
    is_state = block.allocation is not None and block.allocation.role != "activations"
    node.is_weight = block.is_weight or is_state
    if block.starts_positive and not block.known:
        node = block.node = SetSource(whole, Source(sign=1, is_replicated=True))
        node.is_weight = True
    if block.known:
        storage = block.values if isinstance(tensor, AbstractTensor) else tensor.untyped_storage()
        assert storage is not None
        node.is_exact, node.value = True, _on_storage(storage, whole, 0)
    return node


def before_real_write(block: Block) -> None:
    """Records that have read exact values keep those, and not what is written over them."""
    node, block.node = block.node, None
    if node is not None and node.is_exact:
        node.value = _on_storage(node.value.untyped_storage().clone(), node.geometry, 0)


def note_call(
    operator: Operator, args: Args, kwargs: Kwargs, written: tuple[int, ...]
) -> Call | None:
    """The call as a record, to be made before it runs. None if its results are to be sources."""
    views: list[View] = []
    if operator.ignores_values:
        return Call(operator, (state_of(args[0])[0], *args[1:]), kwargs, views, (), 0)
    recorded = _with_views(args, views)
    if kwargs:
        kwargs = dict(zip(kwargs, _with_views(kwargs.values(), views), strict=True))
    depth = 0
    for view in views:
        if (earlier := view.node.call) is not None and earlier.depth > depth:
            depth = earlier.depth
    if operator.base in _PRODUCTS and any(map(_is_weight, views)):
        return None
    return Call(operator, recorded, kwargs, views, written, depth + 1)


def _with_views(values: Any, views: list[View]) -> list[Any]:
    recorded = []
    for value in values:
        if isinstance(value, torch.Tensor):
            value = view_of_contents(value)
            views.append(value)
        elif type(value) is list or type(value) is tuple:
            value = _with_views(value, views)
        recorded.append(value)
    return recorded


def _is_weight(view: View) -> bool:
    """Or a cast or a normalised form of one."""
    return any(node.is_weight for node in _back_to(view.node, depth=3))


def _back_to(node: TensorNode, depth: int) -> Iterator[TensorNode]:
    yield node
    if depth and node.call is not None and node.call.views:
        yield from _back_to(node.call.views[0].node, depth - 1)


def note_results(call: Call, tensors: list[torch.Tensor], result: object) -> None:
    """Give the blocks that a call has written or made their new nodes."""
    if type(result) is AbstractTensor and not call.written:  # most calls
        geometry, block, _ = result.abstract_state
        if not block.known and not call.operator.is_view:
            _attach(block, TensorNode(geometry, call))
        return
    for index, position in enumerate(call.written):
        node = TensorNode(call.views[position].node.geometry, call, index)
        _attach(state_of(tensors[position])[1], node)
    for index, tensor in enumerate(tensors_in(result), len(call.written)):
        if isinstance(tensor, AbstractTensor) and not any(tensor is given for given in tensors):
            geometry, block, _ = tensor.abstract_state
            if not block.known and block.node is None:
                _attach(block, TensorNode(geometry, call, index))


def _attach(block: Block, node: TensorNode) -> None:
    assert node.call is not None
    if block.is_weight:
        if node.call.operator.base in (aten.fill, aten.zero, aten.uniform, aten.normal):
            value = node.call.args[-1] if node.call.operator.base is aten.fill else 0
            block.starts_positive = isinstance(value, (int, float)) and value > 0
        return
    block.node, node.bounds = node, block.bounds
    if node.call.depth >= MAX_DEPTH:
        is_buffer = node.call.operator.base in _STORING
        if node.geometry.numel > _MAX_SCORED or (node.kind == "f" and not is_buffer):
            is_sum = node.geometry.numel == 1  # of scores, most likely
            block.node = SetSource(node.geometry, Source(sign=1)) if is_sum else None
        else:  # counters, tokens and a rollout's stored actions have to stay consistent
            with private.plain_torch():
                current.run.session.extension(Draws).answer(node, None)
