"""Backward passes and optimizer steps."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shapespec.core.trees import leaves_with_paths, map_with_paths
from shapespec.run.kernel.events import Role, StepEnd
from shapespec.run.kernel.patches import Patches
from shapespec.run.torch import private
from shapespec.run.torch.engine import factories
from shapespec.run.torch.engine.layouts import CPU
from shapespec.run.torch.engine.parameters import abstract_stand_in
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.engine.tensor import (
    AbstractParameter,
    AbstractTensor,
    block_of,
    device_of,
    is_known,
    is_plain,
    map_tensors,
    tensors_in,
)
from shapespec.run.torch.replay.backward import Passes
from shapespec.run.torch.training.manual_updates import ManualUpdates


class AfterBackward(list[Callable[[], None]]):
    """What to call once, when the backward pass that is going on has ended."""


@cache
def start_autograd_without_threads() -> None:
    """Its first backward pass starts a thread for each GPU, and after that a fork can't use it.

    `FakeTensorMode` makes it see a GPU where there is none, so be there before that.
    """
    if not torch.cuda.is_available():
        with suppress(RuntimeError), torch.inference_mode(False), torch.enable_grad():
            factories.zeros((), requires_grad=True, device="cpu").backward()


def install_training(patches: Patches) -> None:
    steps = _StepHooks()
    patches.callback(register_optimizer_step_pre_hook(steps.before).remove)
    patches.callback(register_optimizer_step_post_hook(steps.after).remove)
    patches.wrap(torch.optim.Optimizer, "__init__", _new_optimizer)
    private.wrap_backward(patches, _backward)
    private.allow_foreach(patches, [AbstractTensor, AbstractParameter], _group_by_device_and_dtype)
    private.skip_rejection_sampling(patches, is_known)
    patches.replace(torch.nn.DataParallel, "forward", _data_parallel)


class _StepHooks:
    """Tells the budget of each call of an optimizer's `step`."""

    def __init__(self) -> None:
        self._met: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._outermost: tuple[weakref.ref[torch.optim.Optimizer], int] | None = None
        self._traced = 0

    def before(self, optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
        budget = current.run.session.budget
        if optimizer not in self._met:
            self._met.add(optimizer)
            budget.has_optimizer = True
            _borrow_state(optimizer)
        call = weakref.ref(optimizer), budget.backwards
        if self._outermost != call:  # or a subclass calls `super().step()`
            self._outermost = call
            budget.begin_step(optimizer)
        current.run.is_stepping, self._traced = True, current.run.traced

    def after(self, optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
        self._outermost, current.run.is_stepping = None, False
        if self._traced != current.run.traced:  # a replayed update makes no state
            _assign_role(tensors_in(optimizer.state), "optimizer_state")
        current.run.session.events.emit(StepEnd(optimizer))


def _new_optimizer(original: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    current.run.session.budget.note_optimizer()
    original(*args, **kwargs)


def _borrow_state(optimizer: torch.optim.Optimizer) -> None:
    """Step on a copy of the state, so that an optimizer from before the run is left as it was."""
    original = optimizer.state
    copied = {key: map_tensors(abstract_stand_in, entry) for key, entry in original.items()}
    optimizer.state = defaultdict(dict, copied)
    is_real = all(map(is_plain, tensors_in(list(original.values()))))
    restored = original if is_real else defaultdict(dict)
    # A scheduler changes these. Holding the parameters too would keep them alive.
    settings = [{**group, "params": None} for group in optimizer.param_groups]
    current.run.late_patches.callback(_restore_state, weakref.ref(optimizer), restored, settings)


def _restore_state(
    reference: weakref.ref[torch.optim.Optimizer], state: Any, settings: Any
) -> None:
    if (optimizer := reference()) is not None:
        optimizer.state = state
        for group, saved in zip(optimizer.param_groups, settings, strict=False):
            group.update(saved, params=group["params"])


def _backward(original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    run = partial(_run_backward, original, outputs, *args, **kwargs)
    if thread.backward_device is not None:
        return run()
    budget, around = current.run.session.budget, current.run.around_backward
    if (tape := current.run.tape) is not None:
        tape.end_pass(tensors_in(outputs))
    budget.begin_backward()
    current.run.extension(ManualUpdates).note_backward(tensors_in(outputs))
    ops = budget.ops
    if current.run.around_engine is not None:
        run = partial(current.run.around_engine, run, outputs, args)
    result = around(outputs, run) if around else run()
    budget.backward_ops += budget.ops - ops
    return result


def _run_backward(original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    outer, traced = (thread.call, thread.backward_device, thread.entered), current.run.traced
    with private.DisableTorchFunction():
        thread.backward_device = next(map(device_of, tensors_in(outputs)), CPU)
    thread.call = thread.entered = None
    try:
        if outer[1] is not None:
            return original(outputs, *args, **kwargs)
        return current.run.extension(Passes).run(original, outputs, *args, **kwargs)
    finally:
        thread.call, thread.backward_device, thread.entered = outer
        if thread.backward_device is None:
            pending = current.run.extension(AfterBackward)
            while pending:
                pending.pop(0)()
            with private.DisableTorchFunction():
                trained = current.run.trainables.values() if traced != current.run.traced else ()
                leaves = [x for x in trained if x.is_leaf]
                _assign_role(tensors_in([leaf.grad for leaf in leaves]), "gradients")


def _assign_role(tensors: Iterable[torch.Tensor], role: Role) -> None:
    with private.DisableTorchFunction():
        for tensor in tensors:
            if not isinstance(tensor, AbstractTensor) and not is_plain(tensor):
                _assign_role(private.inner_tensors(tensor), role)
            elif (block := block_of(tensor)) is not None:
                block.assign_role(role)


def _group_by_device_and_dtype(lists: list[list[Any]], with_indices: bool = False) -> object:
    groups: dict[Any, tuple[list[list[Any]], list[int]]] = {}
    with private.DisableTorchFunction():
        for index, first in enumerate(lists[0]):
            key = device_of(first), first.dtype
            if key not in groups:
                groups[key] = [[] for _ in lists], []
            columns, indices = groups[key]
            for column, source in zip(columns, lists, strict=True):
                if source:
                    column.append(source[index])
            if with_indices:
                indices.append(index)
    return groups


def _data_parallel(self: Any, *inputs: Any, **kwargs: Any) -> Any:
    """Split the batch and join the results as torch does, with every share on the first GPU."""
    if not self.device_ids:
        return self.module(*inputs, **kwargs)
    count, arguments = len(self.device_ids), (inputs, kwargs)
    arguments = map_tensors(lambda x: x.to(self.device_ids[0]), arguments)
    first = next(tensors_in(arguments), None)
    if count == 1 or first is None:
        return self.module(*arguments[0], **arguments[1])
    current.run.session.assume(f"the memory of DataParallel's {count} GPUs was counted on one")
    results = []
    for share in range(len(first.chunk(count, self.dim))):
        args, named = map_tensors(lambda x, n=share: x.chunk(count, self.dim)[n], arguments)  # type: ignore[misc]
        results.append(self.module(*args, **named))
    columns = zip(*([leaf for _, leaf in leaves_with_paths(each)] for each in results), strict=True)

    def joined(path: object, leaf: Any) -> Any:
        parts = next(columns)
        is_tensor = isinstance(leaf, torch.Tensor)
        return torch.cat(torch.atleast_1d(list(parts)), self.dim) if is_tensor else leaf

    return map_with_paths(joined, results[0])
