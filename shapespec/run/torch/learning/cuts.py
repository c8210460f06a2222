"""Following the results of weights that got no gradient, to see whether they go into the loss.

This is on only for a step or two, and only if an optimizer holds such weights. A result is *live*
while autograd records it. It is *cut* once an operation reads it without a gradient, as after
`.detach()`, `.data` or `argmax`. A cut value matters if it then feeds another layer or is a term of
the loss, and not if it is only a target. What is computed under `no_grad` is frozen on purpose.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.utils.checkpoint

from shapespec.report.locations import Location, user_location
from shapespec.run.job.frames import outside_frames
from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.operators import Args, Kwargs, Operator
from shapespec.run.torch.engine.planning import Plan
from shapespec.run.torch.engine.runtime import thread
from shapespec.run.torch.engine.tensor import tensors_in
from shapespec.run.torch.learning.weights import TrackedWeight, block_in
from shapespec.run.torch.private import aten

_LAYERS = aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.embedding
_SUMS = aten.add, aten.sub, aten.stack


class _Trace(NamedTuple):
    weights: frozenset[TrackedWeight]
    cut_at: Location | None = None
    matters: bool = False


class Cuts:
    """Fits `shapespec.run.torch.engine.runtime.Follower`."""

    def __init__(self, starved: Iterable[TrackedWeight]) -> None:
        self._traces: WeakKeyDictionary[Block, set[_Trace]] = WeakKeyDictionary()
        self._detached: WeakKeyDictionary[Block, Location] = WeakKeyDictionary()
        self._of_weights: WeakKeyDictionary[Block, bool] = WeakKeyDictionary()  # as casts are
        for weight in starved:
            if (tensor := weight.tensor()) is not None and (block := block_in(tensor)):
                self._traces.setdefault(block, set()).add(_Trace(frozenset([weight])))

    def note_loss(self, losses: Iterable[torch.Tensor]) -> None:
        for block in filter(None, map(block_in, losses)):
            for trace in self._traces.get(block, ()):
                for weight in trace.weights if trace.matters else ():
                    weight.cut_at = weight.cut_at or trace.cut_at

    def __call__(
        self,
        operator: Operator,
        plan: Plan,
        tensors: list[torch.Tensor],
        args: Args,
        kwargs: Kwargs,
    ) -> Callable[[object], None] | None:
        if thread.backward_device is not None or operator.ignores_values:
            return None
        pairs = [(tensor, block) for tensor in tensors if (block := block_in(tensor))]
        if operator.is_view:
            if operator.base is aten.detach and pairs and pairs[0][1] in self._traces:
                self._detached[pairs[0][1]] = user_location()
            return None
        is_recording = torch.is_grad_enabled()
        if not is_recording and not (any(b in self._traces for _, b in pairs) and _in_checkpoint()):
            return None
        traces = self._read(operator, pairs, is_recording)
        is_cast = operator.base is aten._to_copy and pairs[0][1].is_weight

        def note(result: object) -> None:
            for tensor in tensors_in(result):
                if (block := block_in(tensor)) is not None and not block.is_weight:
                    if traces:
                        is_whole = not tensor.is_floating_point()
                        self._traces[block] = set(map(_cut_here, traces)) if is_whole else traces
                    if is_cast:
                        self._of_weights[block] = True

        return note

    def _read(
        self, operator: Operator, pairs: Sequence[tuple[torch.Tensor, Block]], is_recording: bool
    ) -> set[_Trace]:
        trained = [block for tensor, block in pairs if tensor.requires_grad]
        is_layer = operator.base in _LAYERS and any(
            block.is_weight or block in self._of_weights for block in trained
        )
        merged: dict[tuple[Location | None, bool], frozenset[TrackedWeight]] = {}
        for tensor, block in pairs:
            is_term = operator.base in _SUMS and all(x.numel() == 1 for x, _ in pairs) and trained
            for weights, cut_at, matters in self._traces.get(block, ()):
                if cut_at is None and not (tensor.requires_grad and is_recording):
                    if block.is_weight and is_recording and block not in self._detached:
                        continue  # frozen for now
                    cut_at = self._detached.get(block) or user_location()
                    matters = not is_recording or block.is_weight
                key = cut_at, cut_at is not None and bool(matters or is_layer or is_term)
                merged[key] = merged[key] | weights if key in merged else weights
        return {_Trace(weights, *key) for key, weights in merged.items()}


def _cut_here(trace: _Trace) -> _Trace:
    return trace if trace.cut_at else trace._replace(cut_at=user_location())


def _in_checkpoint() -> bool:
    """Reentrant checkpointing gives no gradients if none of its inputs asks for one."""
    code = torch.utils.checkpoint.CheckpointFunction.forward.__code__
    return any(frame.f_code is code for frame in outside_frames())
