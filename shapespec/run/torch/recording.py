"""Keeping each block's record up to date as operators run. `records.py` replays them."""

from __future__ import annotations

from typing import Any

import torch

from shapespec.run.torch import private
from shapespec.run.torch.blocks import Block
from shapespec.run.torch.layouts import CPU, Layout, contiguous
from shapespec.run.torch.operators import Args, Kwargs, Operator, declare
from shapespec.run.torch.private import aten
from shapespec.run.torch.records import MAX_SCORED, Call, SetSource, TensorNode, View, on_storage
from shapespec.run.torch.runtime import current
from shapespec.run.torch.tensor import (
    AbstractTensor,
    state_of,
    tensors_in,
)
from shapespec.run.values.draws import Draws
from shapespec.run.values.graph import Source

MAX_DEPTH = 96
_STORING = aten.copy, aten.index_put, aten._index_put_impl
_PLAIN = {int, float, bool, list, type(None)}  # `isinstance` is slow to say no

# With a weight among its operands, a product could be anything.
declare(aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot, is_product=True)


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
        node.is_exact, node.value = True, on_storage(storage, whole, 0)
    return node


def before_real_write(block: Block) -> None:
    """Records that have read exact values keep those, and not what is written over them."""
    node, block.node = block.node, None
    if node is not None and node.is_exact:
        node.value = on_storage(node.value.untyped_storage().clone(), node.geometry, 0)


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
    if operator.rules.is_product and any(map(_is_weight, views)):
        return None
    depth = 0
    for view in views:
        if (earlier := view.node.call) is not None and earlier.depth > depth:
            depth = earlier.depth
    return Call(operator, recorded, kwargs, views, written, depth + 1)


def _with_views(values: Any, views: list[View]) -> list[Any]:
    recorded = []
    for value in values:
        if type(value) is AbstractTensor and (node := value.abstract_state[1].node) is not None:
            geometry, _, offset = value.abstract_state
            value = View(node, geometry, offset)
            views.append(value)
        elif type(value) not in _PLAIN and isinstance(value, torch.Tensor):
            value = view_of_contents(value)
            views.append(value)
        elif type(value) is list or type(value) is tuple:
            value = _with_views(value, views)
        recorded.append(value)
    return recorded


def _is_weight(view: View) -> bool:
    """Or a cast or a normalised form of one."""
    node = view.node
    for _ in range(3):
        if node.is_weight or node.call is None or not node.call.views:
            break
        node = node.call.views[0].node
    return node.is_weight


def note_results(call: Call, tensors: list[torch.Tensor], result: object) -> None:
    """Give the blocks that a call has written or made their new nodes."""
    if type(result) is AbstractTensor and not call.written:  # most calls
        geometry, block, _ = result.abstract_state
        if not block.known and not call.operator.is_view:
            attach(block, TensorNode(geometry, call))
        return
    for index, position in enumerate(call.written):
        node = TensorNode(call.views[position].node.geometry, call, index)
        attach(state_of(tensors[position])[1], node)
    for index, tensor in enumerate(tensors_in(result), len(call.written)):
        if isinstance(tensor, AbstractTensor) and not any(tensor is given for given in tensors):
            geometry, block, _ = tensor.abstract_state
            if not block.known and block.node is None:
                attach(block, TensorNode(geometry, call, index))


def attach(block: Block, node: TensorNode) -> None:
    assert node.call is not None
    if block.is_weight:
        if node.call.operator.base in (aten.fill, aten.zero, aten.uniform, aten.normal):
            value = node.call.args[-1] if node.call.operator.base is aten.fill else 0
            block.starts_positive = isinstance(value, (int, float)) and value > 0
        return
    block.node, node.bounds = node, block.bounds
    if node.call.depth >= MAX_DEPTH:
        is_buffer = node.call.operator.base in _STORING
        if node.geometry.numel > MAX_SCORED or (node.kind == "f" and not is_buffer):
            is_sum = node.geometry.numel == 1  # of scores, most likely
            block.node = SetSource(node.geometry, Source(sign=1)) if is_sum else None
        else:  # counters, tokens and a rollout's stored actions have to stay consistent
            with private.plain_torch():
                current.run.session.extension(Draws).answer(node, None)
