"""Replaying Adam's update, which is torch's own code and a third of a step's operations.

An update that has run on tensors of the same layouts can do nothing new. From then on we only
apply its effects: the step counts rise, the weights and moments are written, and its temporaries
are taken and freed. Hooks, closures and a subclass's own Python all still run.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from shapespec.run.isolation.patches import Patches
from shapespec.run.torch import private
from shapespec.run.torch.private import aten
from shapespec.run.torch.replay.costs import Costs
from shapespec.run.torch.runtime import current, thread
from shapespec.run.torch.tensor import AbstractTensor, is_known, values_of

_MAX_KINDS = 256

Tensors = Sequence[Any]


class _Updates(dict[Hashable, Costs]):
    pass


def install_adam(patches: Patches) -> None:
    patches.wrap(sys.modules["torch.optim.adam"], "adam", _adam)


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


def _key_of(lists: Sequence[Tensors], options: dict[str, object]) -> Hashable | None:
    """None unless it is a plain update of unknown tensors on one device."""
    if len(lists) != 6 or not lists[0] or torch.is_grad_enabled() or private.has_other_modes():
        return None
    if not all(value is None or type(value) in (bool, int, float) for value in options.values()):
        return None
    tensors = [tensor for each in lists[:-1] for tensor in each]
    if not all(isinstance(x, AbstractTensor) and not x.abstract_state[1].known for x in tensors):
        return None
    layouts = tuple([tensor.abstract_state[0] for tensor in tensors])
    with private.DisableTorchFunction():
        counts = tuple([(step.device, step.dtype, is_known(step)) for step in lists[-1]])
    if len({layout.device for layout in layouts}) > 1 or not all(known for *_, known in counts):
        return None
    return layouts, counts, *(item for item in options.items() if item[0] != "lr")


def _apply(weights: Tensors, gradients: Tensors, *state: Tensors, is_fused: bool) -> None:
    written = [tensor for each in (weights, *state[:-1]) for tensor in each]
    for tensor in written:
        tensor.abstract_state[1].write_unknown(aten.addcdiv)
    with private.plain_torch():
        if not is_fused:
            torch.autograd.graph.increment_version(written)
        for step in state[-1]:
            values_of(step).add_(1)
