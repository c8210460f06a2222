"""Recording the first forward passes that end in each of a job's calls of `backward`."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F

from shapespec.core.trees import leaves_with_paths
from shapespec.report.locations import Location, user_location
from shapespec.run.axes.graph import (
    Builder,
    Op,
    Provenance,
    Samples,
    Vertex,
    VertexOf,
    WantsVertices,
)
from shapespec.run.axes.passes import ForwardPass
from shapespec.run.axes.safety import never_failing
from shapespec.run.kernel.events import Batch, Fetch
from shapespec.run.kernel.session import Session
from shapespec.run.torch import private
from shapespec.run.torch.axes import operators
from shapespec.run.torch.engine.emitting import TensorOperand
from shapespec.run.torch.engine.module_calls import user_line
from shapespec.run.torch.engine.operators import Args, Kwargs, Operator, describe
from shapespec.run.torch.engine.runtime import NewWeight, current, thread, unrecorded
from shapespec.run.torch.engine.tensor import (
    AbstractTensor,
    block_of,
    is_dense,
    is_known,
    tensors_in,
)
from shapespec.run.torch.private import aten
from shapespec.run.torch.rules.recurrent import RECURRENT

_PASSES = 2  # for each line that calls `backward`
_MAX_PASSES = 16
_MAX_OPERATORS = 100_000  # of one pass
_MAX_WITHOUT_GRADIENTS = 2_000  # in a row; more are an evaluation
_MAX_VALUES, _MAX_IDS, _MAX_BYTES = 1 << 23, 1 << 17, 1 << 27
_MAX_VIEWS = 8  # of one block, that outlast a write
_MASKING = frozenset({aten.mul, aten.masked_fill, aten.tril, aten.triu})
_CLEARING = frozenset({aten.fill, aten.zero, aten.copy})

# Functions that the engine runs as one kernel: the rule, and the names of the arguments.
_FUSED: dict[object, tuple[operators.Rule, str]] = {
    F.scaled_dot_product_attention: (
        operators.attention,
        "query key value attn_mask dropout_p is_causal",
    ),
    torch.rms_norm: (operators.layer_norm, "input normalized_shape"),
    **dict.fromkeys(
        RECURRENT,
        (
            operators.recurrence,
            "input hx params has_biases num_layers dropout train bidirectional batch_first",
        ),
    ),
}


@dataclass(slots=True)
class _Memory:
    """The nodes of the tensors that share one block."""

    writes: int
    views: dict[object, Vertex] = field(default_factory=dict)  # by their geometry
    base: Vertex | None = None  # of which the others are views


def install_recording(session: Session) -> None:
    if session.events.wants(ForwardPass):
        current.run.tape = session.extension(Tape)


class Tape:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._memories: WeakKeyDictionary[object, _Memory] = WeakKeyDictionary()
        self._masked: WeakKeyDictionary[object, bool] = WeakKeyDictionary()  # weights
        self._constants: WeakKeyDictionary[object, bool] = WeakKeyDictionary()  # of earlier passes
        self._stacked: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # by a loader
        self._passes = Counter[Location]()
        self._total = self._operators = self._without_gradients = self._bytes = 0
        self._is_loading = False
        self._is_extra = False  # on for one batch, to name its axes
        self.is_on = True
        session.events.on(Fetch, self._begin_loading)
        session.events.answer(VertexOf, self._answer)
        session.events.on(Batch, self._note_batch)
        session.events.at(NewWeight, self._start_over)
        session.patches.callback(self._memories.clear)

    def run_operator(self, op: Any, args: Args, kwargs: Kwargs, run: Callable[[], Any]) -> Any:
        operator = describe(op)
        if thread.backward_device is not None or operator.is_composite or operator.is_multi_tensor:
            return run()
        if self._is_loading and not any(isinstance(x, AbstractTensor) for x in tensors_in(args)):
            result = run()
            if operator.base is aten.stack and not operator.bind(args, kwargs)["dim"]:
                with never_failing(), private.DisableTorchFunction():
                    self._stacked[_holder(result)] = len(result)
            return result
        self._is_loading = False
        name = operator.name.removesuffix("_")
        rule = operator.rules.axes or (operators.any_pointwise if operator.is_pointwise else None)
        return self._record(name, rule, operator.bind(args, kwargs), run, operator)

    def run_function(self, func: Any, args: Args, kwargs: Kwargs, run: Callable[[], Any]) -> Any:
        if func not in _FUSED or thread.backward_device is not None:
            return run()
        rule, names = _FUSED[func]
        arguments = dict(zip(names.split(), args, strict=False)) | kwargs
        return self._record(func.__name__, rule, arguments, run, None)

    def end_pass(self, losses: Iterable[torch.Tensor]) -> None:
        if self._total >= _MAX_PASSES:
            return
        self._is_extra = False
        line = user_location()
        if self.is_on and self._passes[line] < _PASSES:
            self._total += 1
            with never_failing(), private.DisableTorchFunction():
                ends = [self.node_of(loss) for loss in losses if is_dense(loss)]
                self._session.events.emit(ForwardPass(ends))
        self._passes[line] += self.is_on
        is_due = any(count < _PASSES for count in self._passes.values())
        is_rare = sum(self._passes.values()) > _MAX_PASSES  # a line that was not reached again
        self.is_on = self._total < _MAX_PASSES and is_due and not is_rare
        self._operators = self._bytes = 0
        for holder, memory in list(self._memories.items()):
            if memory.base is not None and not (memory.base.has_data or memory.base.has_weights):
                self._constants[holder] = True
        self._memories.clear()

    def _start_over(self) -> None:
        if self._passes and self._total < _MAX_PASSES:
            self._passes.clear()
            self.is_on = True
        self._operators = 0

    def _begin_loading(self, event: Fetch) -> None:
        self._is_loading = True
        if self._is_extra:
            self.is_on = self._is_extra = False
        elif event.is_first and not self.is_on and any(self._session.events.ask(WantsVertices())):
            self.is_on = self._is_extra = True
            self._without_gradients = self._operators = 0

    def _answer(self, query: VertexOf) -> Vertex | None:
        if not self.is_on or not isinstance(query.array, torch.Tensor):
            return None
        with private.DisableTorchFunction():
            return self.node_of(query.array) if is_dense(query.array) else None

    def _note_batch(self, event: Batch) -> None:
        self._is_loading, source = False, event.source
        if not self.is_on or source is None:
            return
        samples = Samples(event.origin, source.shuffles)
        with never_failing(), private.DisableTorchFunction():
            for _, leaf in leaves_with_paths(event.batch):
                if isinstance(leaf, torch.Tensor) and is_dense(leaf) and leaf.dim():
                    counted = len(source.indices or ())
                    has_samples = len(leaf) == counted and counted not in leaf.shape[1:2]
                    has_samples |= self._stacked.get(_holder(leaf)) == len(leaf) == counted
                    node = _builder("batch").node(
                        Op.INPUT, leaf.shape, detail=samples if has_samples else None
                    )
                    self._memory_of(leaf).views[_geometry(leaf)] = node

    def _record(
        self,
        name: str,
        rule: operators.Rule | None,
        arguments: Kwargs,
        run: Callable[[], Any],
        operator: Operator | None,
    ) -> Any:
        self._without_gradients = 0 if torch.is_grad_enabled() else self._without_gradients + 1
        tensors, nodes = list(tensors_in(arguments)), None
        with never_failing(), private.DisableTorchFunction():
            is_plain = all(map(is_dense, tensors))
            if is_plain and operator and operator.written:
                is_plain = not self._writes_weight(operator.base, tensors)
            if is_plain and self._without_gradients < _MAX_WITHOUT_GRADIENTS:
                self._operators += 1
                if self._operators < _MAX_OPERATORS:
                    nodes = self._operands(tensors, is_view=bool(operator and operator.is_view))
        if operator is None:
            with unrecorded():
                result = run()
        else:
            result = run()
        if nodes is not None and result is not NotImplemented:
            with never_failing(), private.DisableTorchFunction():
                self._note_results(_builder(name), rule, arguments, nodes, result, operator)
        return result

    def _writes_weight(self, base: object, tensors: list[torch.Tensor]) -> bool:
        block = block_of(tensors[0])
        if block is None or not block.is_weight:
            return False
        is_mask = base in _MASKING and (len(tensors) > 1 or base is not aten.mul)
        is_part = tensors[0].dim() > 1 and tensors[0].nbytes < block.nbytes  # not a row for padding
        if is_mask or (base in _CLEARING and is_part):
            self._masked[block] = True
        return True

    def _operands(self, tensors: list[torch.Tensor], *, is_view: bool) -> dict[int, Vertex]:
        """Exact values are kept where they meet unknown ones, and so are ids."""
        nodes = {id(x): self.node_of(x) for x in tensors}
        exact = [] if is_view else [x for x in tensors if is_known(x)]
        for x in exact:
            is_edge, node = len(exact) < len(tensors), nodes[id(x)]
            is_wanted = is_edge or not (x.is_floating_point() or x.dtype == torch.bool)
            if is_wanted and node.known is None and not x.is_complex():
                limit = _MAX_VALUES if is_edge else _MAX_IDS
                if self._bytes > _MAX_BYTES:  # the labels come last
                    limit = _MAX_IDS if is_edge and not x.is_floating_point() else 1
                node.known = values = TensorOperand(x).values(repeats=False, limit=limit)
                self._bytes += 0 if values is None else values.nbytes
        return nodes

    def _note_results(
        self,
        b: Builder,
        rule: operators.Rule | None,
        arguments: Kwargs,
        nodes: dict[int, Vertex],
        result: object,
        operator: Operator | None,
    ) -> None:
        results, made = list(tensors_in(result)), None
        if not results or not all(map(is_dense, results)):
            return
        if rule is not None and results[0].numel():
            with never_failing():
                given = {key: _with_nodes(x, nodes) for key, x in arguments.items() if key != "out"}
                made = rule(b, given, tuple(results[0].shape))
        found = [made] if isinstance(made, Vertex) else list(made or ())
        for tensor, node in zip(results, [*found, *[None] * len(results)], strict=False):
            if node is None or node.shape != tensor.shape:
                op, inputs = Op.UNKNOWN, list(nodes.values())
                if operator and (operator.ignores_values or not inputs):
                    op, inputs = Op.INPUT if operator.is_random else Op.CONSTANT, []
                elif operator and operator.is_random and operator.written:
                    op, inputs = Op.INPUT, []
                node = b.node(op, tensor.shape, *inputs)
            is_written = operator is not None and bool(operator.written)
            if is_written and operator and not operator.reshapes_in_place and id(tensor) in nodes:
                self._write(b, tensor, nodes[id(tensor)], node)
            else:
                memory = self._memory_of(tensor)
                memory.views[_geometry(tensor)] = node
                memory.base = memory.base or node

    def _write(self, b: Builder, tensor: torch.Tensor, old: Vertex, new: Vertex) -> None:
        """Go back through the views that led to the tensor, and put the new values in each."""
        memory, block = self._memories[_holder(tensor)], block_of(tensor)
        memory.writes = 0 if block is None else block.writes
        while old is not memory.base and old.inputs:
            old, new = old.inputs[0], _undone(b, old, new)
        later, views = {old: new}, list(memory.views.items())
        redone = ((key, _redone(node, later)) for key, node in views[:1] + views[-_MAX_VIEWS:])
        memory.views = {key: node for key, node in redone if node is not None}
        memory.base = new

    def _memory_of(self, tensor: torch.Tensor) -> _Memory:
        holder, block = _holder(tensor), block_of(tensor)
        writes = 0 if block is None else block.writes
        memory = self._memories.get(holder)
        if memory is None or memory.writes != writes:  # a kernel has written to it, unseen
            memory = self._memories[holder] = _Memory(writes)
        return memory

    def node_of(self, tensor: torch.Tensor) -> Vertex:
        """It expects torch functions to be off."""
        block = block_of(tensor)
        if block is not None and block.is_weight:
            return Vertex(Op.WEIGHT, tuple(tensor.shape), (), block in self._masked, _LEAF)
        memory, key = self._memory_of(tensor), _geometry(tensor)
        if (node := memory.views.get(key)) is None:
            op = Op.INPUT if is_known(tensor) else Op.UNKNOWN  # such as a kernel's result
            is_data = _holder(tensor) not in self._constants
            op = op if is_data else Op.CONSTANT
            node = memory.views[key] = Vertex(op, tuple(tensor.shape), (), None, _LEAF)
            node.has_data, node.has_weights = is_data, tensor.requires_grad
        memory.base = memory.base or node
        return node


_LEAF = Provenance("input", Location)


def _builder(name: str) -> Builder:
    return Builder(Provenance(name, partial(Location, *user_line(sys._getframe(2), thread.module))))


def _holder(tensor: torch.Tensor) -> object:
    is_ours = isinstance(tensor, AbstractTensor)
    return block_of(tensor) if is_ours else tensor.untyped_storage()


def _geometry(tensor: torch.Tensor) -> object:
    if isinstance(tensor, AbstractTensor):
        layout, _, offset = tensor.abstract_state
        return layout.shape, layout.strides, offset
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _with_nodes(value: object, nodes: dict[int, Vertex]) -> object:
    if isinstance(value, list | tuple):
        return [_with_nodes(item, nodes) for item in value]
    return nodes[id(value)] if isinstance(value, torch.Tensor) else value


def _undone(b: Builder, view: Vertex, new: Vertex) -> Vertex:
    """What a view was taken of, once the view holds new values."""
    whole = view.inputs[0]
    if view.op is Op.RESHAPE:
        return b.reshape(new, whole.shape)
    if view.op is Op.PERMUTE:
        return b.permute(new, [view.detail.index(axis) for axis in range(len(whole.shape))])
    if view.op is Op.SLICE:
        return b.node(Op.PUT, whole.shape, whole, new, detail=view.detail)
    return new if view.op is Op.KEEP else b.node(Op.UNKNOWN, whole.shape, whole, new)


def _redone(view: Vertex, later: dict[Vertex, Vertex]) -> Vertex | None:
    """The same view of the new values."""
    if view not in later:
        is_view = view.op in (Op.RESHAPE, Op.PERMUTE, Op.SLICE, Op.BROADCAST, Op.KEEP)
        if not is_view or (whole := _redone(view.inputs[0], later)) is None:
            return None
        later[view] = Vertex(view.op, view.shape, (whole,), view.detail, view.source)
    return later[view]
