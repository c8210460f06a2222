"""Keeping each block's record up to date as operators run. `records.py` replays them."""

from __future__ import annotations

from typing import Any

import torch

from shapespec.run.torch import private
from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.layouts import CPU, Layout, contiguous
from shapespec.run.torch.engine.operators import Args, Kwargs, Operator, declare
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import (
    AbstractTensor,
    state_of,
    tensors_in,
)
from shapespec.run.torch.private import aten
from shapespec.run.torch.values.records import (
    MAX_SCORED,
    Call,
    SetSource,
    TensorNode,
    View,
    copied_view,
    laid_out,
    on_storage,
)
from shapespec.run.torch.values.twins import Twins
from shapespec.run.values.draws import Draws
from shapespec.run.values.graph import POSITIVE_WEIGHT, Source

MAX_DEPTH = 96
_NOT_REPLAYED = -1  # as a depth: the call only tells which results are twins
_STORING = aten.copy, aten.index_put, aten._index_put_impl
# After one of these a weight could be anything: they start it, or update it by hand.
_RENEWING = aten.uniform, aten.normal, aten.add, aten.sub, aten.addcdiv, aten.addcmul, aten.lerp
_MAX_ANCESTORS, MAX_LOADED = 12, 1 << 12
_MAX_SET = 1 << 16  # a product with a larger weight is not replayed, whatever is known of it
_WEIGHT_AT = {aten.convolution: 1, aten.embedding: 0}
_PLAIN = {int, float, bool, list, type(None)}  # `isinstance` is slow to say no

declare(aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot, is_product=True)


def view_of_contents(tensor: torch.Tensor) -> View:
    geometry, block, offset = state_of(tensor)
    return View(block.node or _first_node(tensor, geometry, block), geometry, offset)


def _first_node(tensor: torch.Tensor, geometry: Layout, block: Block) -> TensorNode:
    whole = block.geometry or geometry
    if whole.nbytes != block.nbytes or not whole.is_dense:
        whole = contiguous((block.nbytes // geometry.dtype.itemsize,), geometry.dtype, CPU)
    node = TensorNode(whole)
    node.bounds = block.bounds
    is_state = block.allocation is not None and block.allocation.role != "activations"
    node.is_weight = block.is_weight or is_state
    if block.start is not None and not block.known:
        node = SetSource(whole, block.start)
        node.is_weight = True
    if block.known:
        storage = block.values if isinstance(tensor, AbstractTensor) else tensor.untyped_storage()
        assert storage is not None
        node.is_exact, node.value = True, on_storage(storage, whole, 0)
    block.node = node
    return node


def keep_initial_values(weight: AbstractTensor) -> None:
    """For a weight that is frozen or copied as it was made, such as a filter or a table."""
    geometry, block, _ = weight.abstract_state
    if (initial := block.initial) is None or initial.is_meta or block.written_by is not None:
        return
    with private.plain_torch():
        if geometry.nbytes != block.nbytes or geometry.shape != initial.shape:
            return
        if geometry.strides != initial.stride():  # a transposed view of it
            return
        node = TensorNode(geometry)
        node.value = laid_out(initial, geometry)
    block.node, block.initial = node, None
    node.is_weight = node.is_set = True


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
    twins = current.run.session.extension(Twins)
    if operator.rules.is_heavy and not twins.is_on and not _has_set_weight(operator, args):
        return None
    if operator.base is aten.copy and isinstance(args[1], AbstractTensor):
        keep_initial_values(args[1])
    if operator.ignores_values:
        return Call(operator, (state_of(args[0])[0], *args[1:]), kwargs, views, (), 0)
    recorded = _with_views(args, views)
    if kwargs:
        kwargs = dict(zip(kwargs, _with_views(kwargs.values(), views), strict=True))
    if operator.rules.is_heavy:
        is_source = not _has_set_weight(operator, args)
    else:
        is_source = operator.rules.is_product and _could_be_anything(*views[-2:])
    if is_source:
        is_wanted = twins.is_on and (not written or operator.rules.updates_statistics)
        return Call(operator, recorded, kwargs, views, (), _NOT_REPLAYED) if is_wanted else None
    depth = 0
    for view in views:
        if (earlier := view.node.call) is not None and earlier.depth > depth:
            depth = earlier.depth
    call = Call(operator, recorded, kwargs, views, written, depth + 1)
    if twins.is_on and views:
        earlier = views[0].node.call
        call.compares_twins = twins.is_difference(call) or bool(earlier and earlier.compares_twins)
    return call


def _has_set_weight(operator: Operator, args: Args) -> bool:
    if (place := _WEIGHT_AT.get(operator.base)) is None:
        return False
    block = state_of(args[place])[1]
    return (block.known or block.node is not None) and _is_set(view_of_contents(args[place]).node)


def _is_set(node: TensorNode) -> bool:
    """Whether it is small, and none of its values has to be drawn."""
    while not node.is_weight and (copied := copied_view(node)) is not None:
        node = copied.node
    return (node.is_set or node.is_exact) and node.geometry.numel <= _MAX_SET


def _follows_from_set_values(node: TensorNode) -> bool:
    if (call := node.call) is None:
        return node.is_exact or node.is_set
    read = list(call.views)
    if call.written and (call.operator.rules.overwrites or "out" in call.kwargs):
        target = read[call.written[0]]
        if target.geometry.is_dense and target.geometry.numel == node.geometry.numel:
            read.remove(target)
    return not call.operator.is_random and all(_is_product_of_set(view.node) for view in read)


def _is_product_of_set(node: TensorNode) -> bool:
    """A set weight may be scaled on its way, as into a moving average."""
    call = node.call
    if call is not None and not node.is_weight and call.operator.base is aten.mul:
        return all(_is_set(view.node) for view in call.views)
    return _is_set(node)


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


def _could_be_anything(left: View, right: View) -> bool:
    """A product with a weight can, unless that is at both its ends: `L @ L.T` is symmetric."""
    first, second = _weight_behind(left.node), _weight_behind(right.node)
    if first is None and second is None:
        return False
    rows, columns = left.geometry.shape[-2:], right.geometry.shape[-2:]
    if rows[0] == columns[-1] and not _ancestors(left.node).isdisjoint(_ancestors(right.node)):
        return False
    is_square = len(columns) == 2 and columns[0] == columns[1]  # as `P` in `A @ P @ A.T`
    return not (is_square and _is_all_of(first, left) and not _is_all_of(second, right))


def _is_all_of(weight: TensorNode | None, view: View) -> bool:
    return weight is not None and weight.geometry.numel == view.geometry.numel


def _weight_behind(node: TensorNode) -> TensorNode | None:
    """The weight of which it is a cast or a normalised form. A softmax of one is no longer free."""
    for _ in range(3):
        if node.is_weight or node.call is None or not node.call.views:
            break
        rules = node.call.operator.rules
        if rules.is_product or (rules.sign and node.geometry.numel <= MAX_SCORED):
            break
        node = node.call.views[0].node
    return node if node.is_weight and not _is_set(node) else None


def _ancestors(node: TensorNode) -> set[TensorNode]:
    """The nearest unknown ones, with itself."""
    found = [node]
    for each in found:
        if each.call is not None and len(found) < _MAX_ANCESTORS:
            found += [view.node for view in each.call.views]
    return {each for each in found if not each.is_exact}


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


def attach_to_weight(block: Block, node: TensorNode) -> None:
    """What the job itself puts into a weight, such as zeros or a limit, holds until an update."""
    call = node.call
    if not block.is_weight:
        return
    node.is_set = node.geometry.numel <= _MAX_SET and _follows_from_set_values(node)
    if call is not None and node.is_set and call.depth >= MAX_DEPTH:
        with private.plain_torch():
            current.run.session.extension(Draws).answer(node, None)
    elif call and not node.is_set and (call.operator.base in _RENEWING or call.depth >= MAX_DEPTH):
        return
    # Loading a model must not keep its file in memory. What follows a draw may be made from that.
    read = [node] if call is None else [view.node for view in call.views]
    is_copy = call is None or call.operator.base in (aten.copy, aten._to_copy)
    is_loaded = is_copy and any(n.is_exact and n.geometry.numel > MAX_LOADED for n in read)
    if not is_loaded or current.run.session.extension(Draws).count:
        block.node, node.is_weight = node, True


def attach(block: Block, node: TensorNode) -> None:
    assert node.call is not None
    if node.call.depth == _NOT_REPLAYED:
        if not node.index and node.kind == "f":
            with private.plain_torch():
                twins = current.run.session.extension(Twins)
                block.node = twins.source_for(node.call, node.geometry)
        return None
    if block.is_weight:
        if node.call.operator.base in (aten.fill, aten.zero, aten.uniform, aten.normal):
            value = node.call.args[-1] if node.call.operator.base is aten.fill else 0
            block.start = POSITIVE_WEIGHT if isinstance(value, (int, float)) and value > 0 else None
        return attach_to_weight(block, node)
    block.node, node.bounds = node, block.bounds
    if (twins := current.run.session.extension(Twins)).is_on:
        with private.plain_torch():
            twins.note(node)
    if node.call.depth >= MAX_DEPTH:
        is_buffer = node.call.operator.base in _STORING
        if node.geometry.numel > MAX_SCORED or (node.kind == "f" and not is_buffer):
            is_sum = node.geometry.numel == 1  # of scores, most likely
            block.node = SetSource(node.geometry, Source(sign=1)) if is_sum else None
        else:  # counters, tokens and a rollout's stored actions have to stay consistent
            with private.plain_torch():
                current.run.session.extension(Draws).answer(node, None)
