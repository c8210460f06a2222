"""How each unknown tensor was made, so that `values` can draw it. A record holds no tensor.

A node is one version of a block's contents: writing in place gives the block a new node, and the
old one lives on in the records that read it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from shapespec.run.kernel.events import Bounds, Kind
from shapespec.run.torch.engine import factories
from shapespec.run.torch.engine.layouts import CPU, META, Layout, contiguous, is_integral
from shapespec.run.torch.engine.operators import Args, Kwargs, Operator, declare
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import (
    layout_without_repeats,
    map_tensors,
    tensors_in,
)
from shapespec.run.torch.private import aten
from shapespec.run.values.draws import Draws
from shapespec.run.values.graph import Data, Effect, Node, Recipe, Source
from shapespec.run.values.stand_ins import Look

# An operation on more elements is not replayed: its result is drawn afresh, within its range.
_MAX_REPLAYED = 1 << 24
_MAX_PICKED_FROM = 1 << 22  # as by an argmax over a vocabulary
_MAX_REDUCED = 1 << 18  # floats that are boiled down to few
MAX_SCORED = 1 << 16  # ... or to one float, which most jobs only log
_MAX_TESTED = 1 << 12  # for NaN
_MIN_SPLIT = 1 << 18  # from this size on, a small view of a source is drawn by itself

_VALUES_FIRST = aten.max, aten.min, aten.topk, aten.sort  # and then their positions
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
    compares_twins: bool = False  # it measures how far two equal results are apart


class Lineage(NamedTuple):
    """What a node was computed from, for `twins`."""

    key: int  # equal for the same operations on the same operands, in any precision
    data: int  # the key of the input that it started from
    precision: int = 0  # a hash of the dtypes on its way


class TensorNode(Node):
    """Its value is a real tensor of `geometry`, whose storage is that of the whole block."""

    __slots__ = (
        "__weakref__",
        "bounds",
        "call",
        "geometry",
        "index",
        "is_exact",
        "is_set",
        "is_weight",
        "lineage",
        "look",
        "parts",
        "value",
    )

    def __init__(self, geometry: Layout, call: Call | None = None, index: int = 0) -> None:
        self.geometry, self.call = geometry, call
        self.index = index  # among the tensors that the call writes, and then those that it returns
        self.value: Any = None
        self.bounds: Bounds | None = None
        self.is_exact = self.is_weight = False
        self.is_set = False  # of a weight: whether the job has given it all its values
        self.lineage: Lineage | None = None
        self.look: Look | None = None  # of its stand-ins
        self.parts: dict[tuple[Layout, int], TensorNode] | None = None

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.geometry.shape

    @property
    def kind(self) -> Literal["f", "i", "b"]:  # type: ignore[override]
        dtype = self.geometry.dtype
        return "b" if dtype == torch.bool else "i" if is_integral(dtype) else "f"

    def blank(self) -> TensorNode:
        """One of the same kind, without its call or anything drawn."""
        twin = TensorNode(self.geometry, None, self.index)
        twin.bounds = self.bounds
        return twin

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
        effect = None if effect is Effect.PICKS and not is_position else effect
        changed = sum(views[position].geometry.numel for position in call.written)
        is_patch = self.kind == "f" and 0 < 2 * changed <= self.geometry.numel >= _MIN_SPLIT
        return Recipe(inputs, run, effect, is_patch)

    def is_worth_replaying(self, call: Call) -> bool:
        read = max((view.geometry.numel for view in call.views), default=0)
        made, likely = self.geometry.numel, self.bounds and self.bounds.likely
        if likely is not None and read > _MAX_TESTED:
            return False
        if read <= (_MAX_REPLAYED if call.compares_twins else MAX_SCORED) and made <= _MAX_REPLAYED:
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
            values[node] = on_storage(whole.untyped_storage().clone(), node.geometry, 0)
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
                on_storage(whole.untyped_storage(), geometry, offset).copy_(part.value)
        return whole

    def to_numpy(self, value: torch.Tensor) -> Data:
        is_narrow = self.kind == "f" and value.element_size() < 4
        return (value.float() if is_narrow else value).numpy()

    def without_nan(self, value: torch.Tensor) -> torch.Tensor:
        if value.element_size() < 2 or value.equal(value):
            return value
        return laid_out(value.masked_fill(value.isnan(), 0.5), self.geometry)


def copied_view(node: TensorNode) -> View | None:
    """The whole node of which this one is a copy, perhaps in another precision."""
    call = node.call
    if call is None or call.operator.base not in (aten._to_copy, aten.clone, aten.copy):
        return None
    source, own = call.views[-1], node.geometry
    is_whole = source.node.geometry.numel == call.views[0].geometry.numel == own.numel
    is_alike = source.geometry.strides == (call.views[0].geometry if call.written else own).strides
    fits = is_whole and is_alike and source.geometry.numel == own.numel
    return source if fits and source.node.kind == node.kind == "f" else None


def narrowed(view: View) -> View:
    """The same elements, as all of a node of their own if the rest need not be looked at."""
    node, geometry = view.node, layout_without_repeats(view.geometry)
    if node.is_exact:
        part = TensorNode(geometry)
        part.is_exact = True
        part.value = on_storage(node.value.untyped_storage(), geometry, view.offset)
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

    def blank(self) -> TensorNode:
        return SetSource(self.geometry, self._source)


def read(view: View, whole: torch.Tensor) -> torch.Tensor:
    return on_storage(whole.untyped_storage(), view.geometry, view.offset)


def laid_out(value: torch.Tensor, geometry: Layout) -> torch.Tensor:
    """A real tensor with exactly this geometry, at the start of its storage."""
    fits = value.dtype == geometry.dtype and value.stride() == geometry.strides
    if fits and not value.storage_offset() and not value.is_conj() and not value.is_neg():
        return value
    flat = factories.zeros(
        geometry.nbytes // geometry.dtype.itemsize, dtype=geometry.dtype, device=CPU
    )
    return flat.as_strided(geometry.shape, geometry.strides).copy_(value)


def on_storage(storage: torch.UntypedStorage, geometry: Layout, offset: int) -> torch.Tensor:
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
