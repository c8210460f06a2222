"""Replaying a backward pass whose graph is that of an earlier one.

Autograd still walks the graph, but from an undefined gradient, for which its nodes run no operator.
They do unpack and free what they have saved, so a second pass, or a write over a saved tensor,
fails as it would. The leaves then get gradients like those of the traced pass.

A pass is always traced if any Python could run in it, or if it would set a new peak of memory.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch

from shapespec.run.kernel.events import Site
from shapespec.run.kernel.patches import Patches
from shapespec.run.torch import private
from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.layouts import Layout
from shapespec.run.torch.engine.operators import Args, Kwargs, Operator, rule
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import AbstractTensor, wrap
from shapespec.run.torch.private import aten
from shapespec.run.torch.replay.costs import Costs

_MAX_KINDS = 256
_FIRST_KINDS = 4  # after these, a graph is only looked at once its operators have come twice
_FIRST_PASSES = 16  # of the first two steps are traced, since the report's chart is mostly of those
_FAULTS = "modified by an inplace operation", "backward through the graph a second time"


@rule(
    "run",
    aten._scaled_dot_product_flash_attention_backward,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
    aten._scaled_dot_product_efficient_attention_backward,
)
def _attention(
    run: Callable[..., object], operator: Operator, args: Args, kwargs: Kwargs
) -> object:
    """Here the kernel, and not the node, looks for an undefined gradient."""
    return (None,) * operator.result_count if args[0] is None else run(operator, args, kwargs)


class GradientListener(partial[None]):
    """A hook for `register_post_accumulate_grad_hook` that runs no operator."""

    def __call__(self, /, *args: object, **kwargs: object) -> None:
        # Some releases call a hook for an undefined gradient too, and some don't.
        if not current.run.extension(_Walk).is_on:
            super().__call__(*args, **kwargs)


class _Walk:
    is_on = False


class _Gradient(NamedTuple):
    geometry: Layout
    site: Site


class _Pass(NamedTuple):
    costs: Costs
    gradients: list[_Gradient | None]  # of each leaf, if the pass has reached it


class Passes:
    def __init__(self) -> None:
        self.has_hooks = False
        self._first_node = private.next_node_number()
        self._traces: set[int] = set()
        self._known: dict[int, _Pass | None] = {}  # None: it can't be replayed

    def install(self, patches: Patches) -> None:
        private.on_gradient_hook(patches, lambda: setattr(self, "has_hooks", True))

    def run(self, engine: Callable[..., object], outputs: Any, *args: Any, **kwargs: Any) -> object:
        try:
            with private.DisableTorchFunction():
                graph = self._graph_of(outputs, args, kwargs)
            if graph is None:
                return engine(outputs, *args, **kwargs)
            self._trace_or_replay(*graph, outputs[0], lambda x: engine((x,), *args, **kwargs))
            return ()
        finally:
            current.run.trace, self._first_node = 0, private.next_node_number()

    def _trace_or_replay(
        self,
        key: int,
        leaves: list[AbstractTensor],
        loss: AbstractTensor,
        engine: Callable[[torch.Tensor], object],
    ) -> None:
        known, budget = self._known.get(key), current.run.session.budget
        is_charted = budget.position < 2 and budget.backwards <= _FIRST_PASSES
        if key not in self._known:
            marks, costs = _marks(leaves), Costs.of(partial(engine, loss))
            gradients = _gradients_made(leaves, marks)
            self._known[key] = None if gradients is None else _Pass(costs, gradients)
        elif known is None or is_charted or known.costs.would_peak:
            engine(loss)
        elif not _replay(known, leaves, loss, engine):
            self._known[key] = None

    def _graph_of(
        self, outputs: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[int, list[AbstractTensor]] | None:
        """A hash of all that decides what the pass does, and its leaves, if it is a plain one."""
        run = current.run
        is_new = run.trace not in self._traces
        if len(self._traces) >= _MAX_KINDS or len(self._known) >= _MAX_KINDS:
            self._traces.clear()
            self._known.clear()
        self._traces.add(run.trace)
        if self.has_hooks or run.followers or (is_new and len(self._traces) > _FIRST_KINDS):
            return None
        if not private.is_plain_backward(args, kwargs) or len(outputs) != 1:
            return None
        loss, seed = outputs[0], args[0][0]
        if not isinstance(loss, AbstractTensor) or loss.grad_fn is None or not _is_unknown(seed):
            return None
        facts: list[Hashable] = [run.trace, loss.output_nr, seed.abstract_state[0], args[1]]
        leaves = private.describe_graph(loss.grad_fn, self._first_node, facts)
        if not leaves:
            return None
        for leaf in leaves:
            gradient = leaf.grad
            if not isinstance(leaf, AbstractTensor) or not (
                gradient is None or _is_unknown(gradient)
            ):
                return None
            if not all(type(hook) is GradientListener for hook in private.hooks_of(leaf)):
                return None
            facts += leaf.abstract_state[0], leaf.requires_grad
            facts.append(None if gradient is None else gradient.abstract_state[0])
        return hash(tuple(facts)), leaves


def _is_unknown(tensor: object) -> bool:
    return type(tensor) is AbstractTensor and not tensor.abstract_state[1].known


def _gradients_of(leaves: list[AbstractTensor]) -> list[Any]:
    with private.DisableTorchFunction():
        return [leaf.grad for leaf in leaves]


def _marks(leaves: list[AbstractTensor]) -> list[tuple[int, int] | None]:
    blocks = (None if x is None else x.abstract_state[1] for x in _gradients_of(leaves))
    return [block and (block.address, block.writes) for block in blocks]


def _gradients_made(
    leaves: list[AbstractTensor], marks: list[tuple[int, int] | None]
) -> list[_Gradient | None] | None:
    """None unless each was left alone, added to in place, or made in a block of its own."""
    gradients, addresses = _gradients_of(leaves), set[int]()
    if not all(gradient is None or _is_unknown(gradient) for gradient in gradients):
        return None
    made: list[_Gradient | None] = []
    for gradient, before, after in zip(gradients, marks, _marks(leaves), strict=True):
        if before == after:
            made.append(None)
            continue
        geometry, block, _ = gradient.abstract_state
        is_own = geometry.nbytes == block.nbytes and block.address not in addresses
        if block.allocation is None or not (before[0] == block.address if before else is_own):
            return None
        addresses.add(block.address)
        made.append(_Gradient(geometry, block.allocation.site))
    return made


def _replay(
    known: _Pass,
    leaves: list[AbstractTensor],
    loss: AbstractTensor,
    engine: Callable[[torch.Tensor], object],
) -> bool:
    """False if the graph turns out to have a node that can't do without a gradient."""
    run, is_whole = current.run, True
    marks, ops, meter, run.meter = _marks(leaves), run.session.budget.ops, run.meter, None
    walk = run.extension(_Walk)
    try:
        walk.is_on = True
        engine(private.with_undefined_gradient(loss))
    except RuntimeError as error:
        if any(fault in str(error) for fault in _FAULTS):
            raise
        is_whole = False
    finally:
        run.meter, walk.is_on = meter, False
    known.costs.repeat(ops_done=run.session.budget.ops - ops)
    # A few nodes put zeros in the place of no gradient, and those have reached their leaves.
    rows = zip(leaves, known.gradients, marks, _marks(leaves), strict=True)
    with private.DisableTorchFunction():
        for leaf, made, before, after in rows:
            if made is not None and before == after:
                _give_gradient(leaf, made, loss.abstract_state[1])
            for hook in private.hooks_of(leaf) if made else ():
                hook(leaf)
    return is_whole


def _give_gradient(leaf: AbstractTensor, made: _Gradient, loss: Block) -> None:
    gradient: Any = leaf.grad
    if gradient is None:
        block = Block(made.geometry.nbytes, made.geometry.device, site=made.site)
        block.geometry, block.origin = made.geometry, loss.origin
        block.assign_role("gradients")
        leaf.grad = wrap(made.geometry, block)
    else:
        gradient.abstract_state[1].write_unknown(aten.add)
        torch.autograd.graph.increment_version(gradient)
