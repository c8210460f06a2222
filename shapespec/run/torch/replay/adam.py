"""Replaying Adam's update, which is torch's own code and a third of a step's operations.

An update that has run on tensors of the same layouts can do nothing new. From then on we only
apply its effects: the step counts rise, the weights and moments are written, and its temporaries
are taken and freed. Hooks, closures and a subclass's own Python all still run.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from shapespec.run.kernel.patches import Patches
from shapespec.run.torch import private
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.engine.tensor import AbstractParameter, AbstractTensor, is_known, values_of
from shapespec.run.torch.private import aten
from shapespec.run.torch.replay.costs import Costs

_MAX_KINDS = 256

Tensors = Sequence[Any]


class _Updates(dict[Hashable, Costs]):
    pass


def install_adam(patches: Patches) -> None:
    patches.wrap(sys.modules["torch.optim.adam"], "adam", _adam)
    private.wrap_adam_s_lists(patches, _gather)
    patches.wrap(torch.optim.Optimizer, "zero_grad", _zero_grad)


def _gather(original: Callable[..., object], optimizer: Any, group: Any, *lists: Tensors) -> object:
    """Once the state is there, this only reads attributes, which no mode has to see."""
    with private.DisableTorchFunction():
        states = (optimizer.state.get(x) for x in group["params"] if x.grad is not None)
        if all(states) and set(map(type, group["params"])) == {AbstractParameter}:
            return original(optimizer, group, *lists)
    return original(optimizer, group, *lists)


def _zero_grad(original: Callable[..., None], optimizer: Any, set_to_none: bool = True) -> None:
    kinds = {type(weight) for group in optimizer.param_groups for weight in group["params"]}
    is_plain = set_to_none and kinds == {AbstractParameter}
    with private.DisableTorchFunction() if is_plain else nullcontext():
        original(optimizer, set_to_none)


def _adam(original: Callable[..., None], /, *lists: Tensors, **options: object) -> None:
    run, key = current.run, _key_of(lists, options)
    if key is None or run.followers or thread.backward_device is not None:
        return original(*lists, **options)
    updates = run.extension(_Updates)
    if len(updates) > _MAX_KINDS:
        updates.clear()
    if (costs := updates.get(key)) is None or costs.would_peak:
        updates[key] = Costs.of(partial(original, *lists, **options))
        return None
    costs.repeat()
    for memory, extra in costs.extra_bytes.items():  # for the chart of the step
        if room := min(extra, memory.peak - memory.live):
            memory.free(memory.allocate(room))
    return _apply(*lists, is_fused=bool(options.get("fused")))


def _key_of(lists: Sequence[Tensors], options: dict[str, object]) -> tuple[Any, ...] | None:
    """None unless it is a plain update of unknown tensors on one device."""
    if len(lists) != 6 or not lists[0] or torch.is_grad_enabled() or private.has_other_modes():
        return None
    if not all(value is None or type(value) in (bool, int, float) for value in options.values()):
        return None
    tensors = [tensor for each in lists[:-1] for tensor in each]
    if not all(issubclass(kind, AbstractTensor) for kind in set(map(type, tensors))):
        return None
    layouts, blocks, _ = zip(*[tensor.abstract_state for tensor in tensors], strict=True)
    with private.DisableTorchFunction():
        counts = frozenset([(step.device, step.dtype, is_known(step)) for step in lists[-1]])
    if any(map(attrgetter("known"), blocks)) or not all(known for *_, known in counts):
        return None
    if len({layout.device for layout in set(layouts)}) > 1:
        return None
    return layouts, counts, *(item for item in options.items() if item[0] != "lr")


def _apply(weights: Tensors, gradients: Tensors, *state: Tensors, is_fused: bool) -> None:
    written, operator = [tensor for each in (weights, *state[:-1]) for tensor in each], aten.addcdiv
    for tensor in written:
        tensor.abstract_state[1].write_unknown(operator)
    with private.plain_torch():
        if not is_fused:
            torch.autograd.graph.increment_version(written)
        private.add_one(list(map(values_of, state[-1])))
