"""What a call of a module does to tensors, noted once and then done again without its Python.

One autograd node stands for the whole call. It holds the memory that the call's graph held, saves
the inputs, weights and results that this graph saved, and gives a gradient to each that it reached.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch

from shapespec.core.objects import own_attributes
from shapespec.run.kernel.events import Bounds, Replay, Site
from shapespec.run.torch import private
from shapespec.run.torch.cuda.autocast import WeightCasts
from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.layouts import Layout, contiguous
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import (
    AbstractTensor,
    block_of,
    bounds_of,
    ensure_block,
    map_tensors,
    state_of,
    tensors_in,
    unknown,
    wrap,
)
from shapespec.run.torch.replay.costs import Costs
from shapespec.run.torch.replay.guards import NotReplayable
from shapespec.run.torch.replay.watching import Watcher
from shapespec.run.torch.values import recording
from shapespec.run.torch.values.records import Call, TensorNode, View

Tensors = Sequence[torch.Tensor]

_OPS_PER_EFFORT = 50  # a replay costs about as much as one operator for so many of its own
_serials = count()


class _Result(NamedTuple):
    geometry: Layout
    offset: int
    whole: Layout | None  # of its block
    nbytes: int
    site: Site
    bounds: Bounds | None
    record: TensorNode | None
    is_trained: bool


class Effects:
    """Its *operands* are the call's inputs, and then the tensors of the module's state."""

    def __init__(self, module: object, watcher: Watcher, inputs: Tensors, state: Tensors) -> None:
        self.module_id = id(module)
        self._watcher: Watcher | None = watcher
        self._serial, self._first_node = next(_serials), private.next_node_number()
        self._before = [_version_of(tensor) for tensor in (*inputs, *state)]

    def finish(self, result: object, costs: Costs, inputs: Tensors, state: Tensors) -> None:
        """Note what the traced call has done."""
        watcher, self._watcher, operands = self._watcher, None, [*inputs, *state]
        assert watcher is not None
        leaves, self._build = private.taken_apart(result)
        if own_attributes(self._build(leaves)).keys() != own_attributes(result).keys():
            raise NotReplayable
        self.costs, tensors = costs, list(tensors_in(leaves))
        self._ranges = [(i, watcher.ranges.get(ensure_block(x))) for i, x in enumerate(inputs)]
        self._note_writes(watcher, operands, len(inputs))
        self._form = map_tensors(lambda _: _HOLE, leaves)
        blocks = [ensure_block(x) for x in tensors]
        if len(set(blocks)) < len(blocks) or any(b in watcher.derived for b in blocks):
            raise NotReplayable
        self._note_results(watcher, tensors, inputs)
        self._note_graph(watcher, tensors, operands)

    def _note_results(self, watcher: Watcher, tensors: Tensors, inputs: Tensors) -> None:
        nodes = [ensure_block(x).node for x in inputs]
        stand_ins = {node: TensorNode(node.geometry) for node in nodes if node}
        copies: dict[Any, Any] = {node: (twin, 0) for node, twin in stand_ins.items()}
        self.results: list[_Result] = []
        for tensor in tensors:
            geometry, block, offset = state_of(tensor)
            is_new = type(tensor) is AbstractTensor and block.allocation in watcher.allocations
            if not is_new or block.known or block.pending or block.allocation is None:
                raise NotReplayable
            record = block.node and _copy(block.node, copies)[0]
            facts = block.geometry, block.nbytes, block.allocation.site, block.bounds, record
            self.results.append(_Result(geometry, offset, *facts, tensor.requires_grad))
        # Draws must agree with the inputs of each call, and not with those of this one.
        if any(block.node in copies for block in watcher.derived - watcher.inputs):
            raise NotReplayable
        calls = [twin for twin in copies.values() if isinstance(twin, Call)]
        for call in calls:
            call.args, call.kwargs = map_tensors(_blank, (call.args, call.kwargs), View)
        read = {view.node for call in calls for view in call.views}
        self._inputs = {
            place: (stand_ins[node], state_of(inputs[place])[2])
            for place, node in enumerate(nodes)
            if node and stand_ins[node] in read
        }

    def _note_graph(self, watcher: Watcher, tensors: Tensors, operands: Tensors) -> None:
        """Results with graphs of their own could be dropped one by one, and their memory too."""
        graphs = set()
        for tensor in (x for x in tensors if x.requires_grad):
            found = private.graph_behind(tensor, operands, self._first_node)
            if found is None or not found[0]:
                raise NotReplayable
            graphs.add((frozenset(found[0]), frozenset(map(block_of, found[1])) - {None}))
        trained, saved = graphs.pop() if graphs else ((), frozenset())
        everything = [block_of(x) for x in (*operands, *tensors)]
        self.trained = sorted(trained)
        self.gradients = [_gradient_layout(operands[place]) for place in self.trained]
        self.saved = [place for place, block in enumerate(everything) if block in saved]
        own = (block.allocation for block in saved.difference(everything) if block)
        held = [each for each in own if each and each in watcher.allocations]
        device = self.results[0].geometry.device
        if graphs or any(each.device not in (str(device), "cpu") for each in held):
            raise NotReplayable
        nbytes = sum(each.nbytes for each in held if each.device == str(device))
        self.held = contiguous((nbytes,), torch.uint8, device)
        casts = (ensure_block(x).allocation for _, x in current.run.extension(WeightCasts).values())
        self.without_casts = nbytes - sum(each.nbytes for each in set(held).intersection(casts))

    def _note_writes(self, watcher: Watcher, operands: Tensors, inputs: int) -> None:
        self._written: list[tuple[int, bool]] = []  # and whether autograd counted that
        self.counters: dict[int, Any] = {}  # exact ones, with the operator that changes each
        versions, self._before = self._before, []  # which would keep the inputs' memory
        for place, (tensor, before) in enumerate(zip(operands, versions, strict=True)):
            if (after := _version_of(tensor)) == before:
                continue
            uses = watcher.uses.get(block := ensure_block(tensor), [None])
            if place < inputs or after[0] is not before[0]:
                raise NotReplayable
            if not block.known:
                self._written.append((place, after[2] != before[2]))
            elif len(uses) == 1 and uses[0] is not None:
                self.counters[place] = uses[0]
            else:
                raise NotReplayable

    def admits(self, inputs: Tensors) -> bool:
        """Whether these indices are in range, and the call would set no new peak of memory."""
        for place, allowed in self._ranges:
            bounds = None if allowed is None else bounds_of(inputs[place])
            if bounds and allowed is not None and not all(end in allowed for end in bounds[:2]):
                return False
        return not self.costs.would_peak

    def repeat(self, inputs: Tensors, state: Tensors) -> object:
        run, operands = current.run, [*inputs, *state]
        self.costs.repeat(len(self.counters), effort=2 + self.costs.ops // _OPS_PER_EFFORT)
        for place, is_counted in self._written:
            ensure_block(operands[place]).write_unknown(None)
            if is_counted:
                torch.autograd.graph.increment_version(operands[place])
        for place, (op, args, kwargs) in self.counters.items():
            op(operands[place], *args, **kwargs)
        if self.trained:
            run.session.events.emit(Replay(hides_work=True))
            run.trace = hash((run.trace, self._serial))
            given = [operands[place] for place in self.trained]
            made = _ReplayedCall.apply(self, operands, *given)  # type: ignore[no-untyped-call]
        else:
            made = self.make(operands)
        results = iter(made)
        return self._build(map_tensors(lambda _: next(results), self._form, _Hole))

    def make(self, operands: Tensors) -> tuple[AbstractTensor, ...]:
        copies: dict[Any, Any] = {}
        made, origin, run = [], None, current.run
        for place, (stand_in, offset) in self._inputs.items():
            view = recording.view_of_contents(operands[place])
            copies[stand_in] = view.node, view.offset - offset
        for place, _ in self._ranges:
            source = ensure_block(operands[place])
            origin = origin or source.origin
            if source.known and run.session.world_size > 1:
                run.inputs.append(recording.view_of_contents(operands[place]))
        for each in self.results:
            block = Block(each.nbytes, each.geometry.device, site=each.site)
            block.geometry, block.bounds, block.origin = each.whole, each.bounds, origin
            if each.record is not None:
                block.node = _copy(each.record, copies)[0]
                if block.node.call is not None:
                    recording.attach(block, block.node)
            made.append(wrap(each.geometry, block, each.offset))
        return tuple(made)


class _Hole:
    """The place of a tensor in a call's result."""


_HOLE = _Hole()


class _ReplayedCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, effects: Effects, operands: Tensors, *_: torch.Tensor) -> Any:
        made, held = effects.make(operands), effects.held
        ctx.effects, everything = effects, [*operands, *made]
        block = Block(held.nbytes, held.device, site=effects.results[0].site)
        if effects.without_casts < held.nbytes:
            shrink = partial(_shrink, weakref.ref(block), effects.without_casts)
            current.run.extension(WeightCasts).replayed[effects.module_id] = shrink
        ctx.save_for_backward(wrap(held, block), *[everything[place] for place in effects.saved])
        ctx.set_materialize_grads(False)
        pairs = zip(made, effects.results, strict=True)
        ctx.mark_non_differentiable(*(tensor for tensor, each in pairs if not each.is_trained))
        return made

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> Any:
        effects: Effects = ctx.effects
        saved = ctx.saved_tensors  # which raises after an in-place change or a second pass
        causes = [x for x in (*saved, *given) if x is not None] if torch.is_grad_enabled() else []
        del saved
        ctx.maybe_clear_saved_tensors()  # the real graph frees them before all gradients are made
        if all(x is None for x in given):
            return (None,) * (2 + len(effects.trained))
        current.run.traced += 1
        with private.DisableTorchFunction():
            return None, None, *(depending_on(causes, each) for each in effects.gradients)


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Layout, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.inputs = [contiguous(tuple(x.shape), x.dtype, x.device) for x in inputs]
        return unknown(result)

    @staticmethod
    def backward(ctx: Any, *_: object) -> Any:
        return None, *map(unknown, ctx.inputs)


def depending_on(tensors: Tensors, result: Layout) -> torch.Tensor:
    """A tensor of which we know only that it was computed from these."""
    trained = [x for x in tensors if x.requires_grad and result.dtype.is_floating_point]
    return _Opaque.apply(result, *trained) if trained else unknown(result)  # type: ignore[no-untyped-call]


private.trust_nodes_of(_ReplayedCall)


def _shrink(reference: weakref.ref[Block], nbytes: int) -> None:
    if (block := reference()) is not None:
        block.resize(nbytes)


def _version_of(tensor: torch.Tensor) -> tuple[Block, int, int]:
    block = ensure_block(tensor)
    return block, block.writes, private.version_of(tensor)


def _gradient_layout(tensor: torch.Tensor) -> Layout:
    own = state_of(tensor)[0]
    return own if own.is_dense else contiguous(own.shape, own.dtype, own.device)


def _blank(view: View) -> View:
    """A record reads its `views`. Its arguments only say where those go."""
    return View(TensorNode(view.node.geometry), view.geometry, view.offset)


def _copy(node: TensorNode, copies: dict[Any, Any]) -> tuple[TensorNode, int]:
    """A record like this one with nothing drawn yet, and by how much its views' offsets move."""
    if (found := copies.get(node)) is not None:
        return found  # type: ignore[no-any-return]
    twin = node
    if not node.is_weight and node.value is None:
        twin = node.blank()
        if (call := node.call) is not None and (twin_call := copies.get(call)) is None:
            views, depth = [], 0
            for view in call.views:
                source, shift = _copy(view.node, copies)
                views.append(View(source, view.geometry, view.offset + shift))
                depth = max(depth, source.call.depth if source.call else 0)
            twin_call = Call(call.operator, call.args, call.kwargs, views, call.written, depth + 1)
            copies[call] = twin_call
        twin.call = call and twin_call
    copies[node] = twin, 0
    return twin, 0
