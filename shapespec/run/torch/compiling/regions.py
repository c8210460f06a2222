"""The calls of compiled graphs: their memory and work, and what their backward passes refuse.

The engine runs a region's operators one by one, as always. Their temporaries and their traffic
are not counted; the graph's `GraphCost` is counted in their place.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from shapespec.core.trees import leaves_with_paths
from shapespec.run.kernel.events import Kernel, Site, Work
from shapespec.run.kernel.session import Diagnosis, diagnosed
from shapespec.run.torch import private
from shapespec.run.torch.compiling.fusion import GraphCost, HalfCost, Share
from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.engine.tensor import AbstractTensor, tensors_in

_ACCUMULATING = 1 << 63  # the nodes of leaves have numbers above this


@dataclass(eq=False)
class CompiledBackward:
    """What AOTAutograd has decided about the backward half of a graph."""

    saves: bool
    saves_trained: bool  # an input that requires a gradient
    donates: bool  # it may write over what was saved
    saved_inputs: tuple[int, ...]  # by position; eager may have saved something else
    has_run: bool = False


@dataclass(eq=False)
class _Region:
    device: torch.device
    footprint: GraphCost | None
    backward: CompiledBackward | None
    module: str
    nodes: range = range(0)
    is_spent: bool = False
    versions: list[tuple[weakref.ref[torch.Tensor], int]] = field(default_factory=list)
    hidden: weakref.WeakSet[Block] = field(default_factory=weakref.WeakSet)
    saved: list[Block] = field(default_factory=list)

    def take(self, shares: Counter[Share], *, is_backward: bool = False) -> list[Block]:
        return [
            Block(nbytes, self.device, site=Site(self.module, *line, is_backward, may_fuse))
            for (line, may_fuse, _), nbytes in shares.items()
        ]

    def count(self, cost: HalfCost, *, is_backward: bool) -> None:
        shares = Counter({s: n for s, n in cost.at_peak.items() if not (self.saved and s.is_saved)})
        self.take(shares, is_backward=is_backward)
        if current.run.meter is not None and cost.launches:
            work = Work(str(self.device), Kernel.MEMORY_BOUND, cost.nbytes, launches=cost.launches)
            current.run.session.events.emit(work)

    def reveal(self, blocks: Iterable[Block]) -> None:
        for block in [each for each in blocks if each in self.hidden]:
            block.count_in_full()
        self.hidden.clear()


class Regions:
    def __init__(self) -> None:
        self._by_result = weakref.WeakValueDictionary[int, _Region]()  # by autograd's numbers
        self._forward: _Region | None = None
        self._due: list[_Region] = []  # those that the running backward pass reaches
        self._backward: _Region | None = None
        self._first_node = 0  # of those that the backward pass has made in that region
        self._second_order: list[range] = []
        self._keeps_graph = self._creates_graph = self._is_counting = False
        current.run.is_fused = self._is_fused
        current.run.around_engine = self._around_engine

    def run(
        self,
        call: Callable[[], object],
        device: torch.device,
        footprint: GraphCost | None,
        backward: CompiledBackward | None,
        saved_inputs: list[Any],
    ) -> object:
        region = _Region(device, footprint, backward, thread.module.name if thread.module else "")
        first, outer, self._forward = private.next_node_number(), self._forward, region
        try:
            result = call()
        finally:
            self._forward = outer
        region.nodes = range(first, private.next_node_number())
        with private.DisableTorchFunction(), self._counting():
            tensors = [x for _, x in leaves_with_paths(result) if isinstance(x, torch.Tensor)]
            nodes: list[Any] = [x.grad_fn for x in tensors if x.grad_fn is not None]
            nodes = [node for node in nodes if private.number_of(node) in region.nodes]
            for node in nodes:
                node.metadata[Regions] = self._by_result[private.number_of(node)] = region
            keeps = bool(nodes) and not private.has_saved_tensor_hooks()  # as checkpointing has
            saved = tensors_in(saved_inputs) if keeps else ()
            region.versions = [(weakref.ref(x), private.version_of(x)) for x in saved]
            if footprint is not None:
                region.count(footprint.forward, is_backward=False)
                results = (x.abstract_state[1] for x in tensors if isinstance(x, AbstractTensor))
                region.reveal(set(results) if nodes else region.hidden)
                if keeps:
                    region.saved = region.take(footprint.saved)
        return result

    @contextmanager
    def _counting(self) -> Iterator[None]:
        self._is_counting = True
        try:
            yield
        finally:
            self._is_counting = False

    def _is_fused(self, block: Block | None) -> bool:
        """Whether a footprint stands for the running operator, and so for a block that it makes."""
        if self._is_counting:
            return False
        if self._forward is None and (self._due or self._backward):
            self._follow_backward()
        region = self._forward or self._backward
        if region is None or region.footprint is None:
            return False
        if block is not None:
            region.hidden.add(block)
        return True

    def _follow_backward(self) -> None:
        number, region = private.running_node_number(), self._backward
        if number is not None and region and (number in region.nodes or number > _ACCUMULATING):
            return
        self._leave_backward()
        region = next((x for x in self._due if number is not None and number in x.nodes), None)
        self._backward, self._first_node = region, private.next_node_number()
        if region and region.footprint and region.footprint.backward:
            self._due.remove(region)
            if not self._keeps_graph:
                region.saved.clear()
            with self._counting():
                region.count(region.footprint.backward, is_backward=True)

    def _leave_backward(self) -> None:
        region, self._backward = self._backward, None
        if region is not None:
            region.reveal(region.hidden)
            made = range(self._first_node, private.next_node_number())
            if made and self._creates_graph and region.backward and region.backward.saves_trained:
                self._second_order.append(made)

    def _around_engine(self, run: Callable[[], object], outputs: Any, options: Any) -> object:
        if not self._by_result and not self._second_order:
            return run()
        self._keeps_graph, self._creates_graph, inputs = options[1:4]
        with private.DisableTorchFunction():
            numbers = private.numbers_between(outputs, inputs)
        if any(number in made for made in self._second_order for number in numbers):
            raise _refusal(
                "torch.compile with aot_autograd does not currently support double backward",
                "call the uncompiled model where its gradient is differentiated again",
            )
        regions = list(dict.fromkeys(filter(None, map(self._by_result.get, numbers))))
        for region in regions:
            self._check(region)
        self._due = regions.copy()
        try:
            return run()
        finally:
            self._due = []
            self._leave_backward()
            for region in () if self._keeps_graph else regions:
                region.is_spent = True
                region.saved.clear()

    def _check(self, region: _Region) -> None:
        if (backward := region.backward) is None:
            return
        if region.is_spent and backward.saves:
            raise _refusal(
                "Trying to backward through the graph a second time: a compiled function has one "
                "backward pass for all its results, and that has freed what was saved",
                "add the losses and call backward once, or pass retain_graph=True the first time",
            )
        for reference, version in region.versions:
            if (tensor := reference()) is not None and private.version_of(tensor) != version:
                raise _refusal(
                    "one of the variables needed for gradient computation has been modified by an "
                    "inplace operation: the compiled function has saved one of its inputs",
                    "pass it a clone, or write to that input after the backward pass",
                )
        if not backward.has_run:  # it is compiled for the pass that first needs it
            backward.has_run, backward.donates = True, backward.donates and not self._keeps_graph
        if backward.donates and self._keeps_graph and private.donates_buffers():
            raise _refusal(
                "This backward function was compiled with non-empty donated buffers which "
                "requires create_graph=False and retain_graph=False",
                "set torch._functorch.config.donated_buffer = False",
            )


def _refusal(message: str, help: str) -> RuntimeError:
    return diagnosed(RuntimeError(message), Diagnosis("compile-error", help=help))
