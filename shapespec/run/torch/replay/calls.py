"""Replaying the calls of a module that repeat each other.

A call is first traced a few times. Then one is watched, to learn which Python it runs, and a
`Guard` is made for the state that this Python can read. If a second one changes none of that
state, later calls with such arguments only get its `Effects`. Where a call can't be
replayed, the calls inside it get their turn.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from shapespec.run.kernel.patches import Patches
from shapespec.run.torch import private
from shapespec.run.torch.cuda.autocast import WeightCasts
from shapespec.run.torch.engine.module_calls import ModuleCalls
from shapespec.run.torch.engine.operators import Args, Kwargs
from shapespec.run.torch.engine.runtime import DeviceMemory, NewWeight, current, thread
from shapespec.run.torch.engine.tensor import AbstractTensor, is_dense, state_of
from shapespec.run.torch.replay.costs import SAME_PEAK, Costs
from shapespec.run.torch.replay.effects import Effects
from shapespec.run.torch.replay.guards import Guard, NotReplayable
from shapespec.run.torch.replay.watching import Watcher

_MIN_OPS = 10  # a lighter call is as quick to trace
_MEASURED_STEPS = 5
_TRACED_FIRST = 4
_TRACED_EVERY = 256  # in case the call reads state that no guard has found
_MAX_KINDS = 64  # of arguments, for one module
_VALUES = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.Size}


@dataclass(slots=True)
class _Kind:
    """The calls of one module with one kind of arguments."""

    wait: int = _TRACED_FIRST  # calls until the next is watched or, once replayed, traced
    failures: int = 0
    guard: Guard | None = None
    effects: Effects | None = None
    facts: list[Hashable] = field(default_factory=list)  # of the state's tensors
    in_use: dict[DeviceMemory, float] = field(default_factory=dict)  # the most, at a traced call

    def start_over(self) -> None:
        self.failures += 1
        self.wait = _TRACED_FIRST << 2 * self.failures
        self.guard = self.effects = None


class Calls:
    def __init__(self) -> None:
        # By id. None is for a module that is not worth it.
        self._modules: dict[int, tuple[object, dict[Hashable, _Kind] | None]] = {}
        self._budget = current.run.session.budget
        self._casts = current.run.extension(WeightCasts).replayed

    def install(self, patches: Patches) -> None:
        current.run.extension(ModuleCalls).run = self.call
        # Guards would keep a model alive that refers to itself.
        current.run.session.events.at(NewWeight, self._modules.clear)
        patches.wrap(gc, "collect", self._collect)
        patches.callback(self._modules.clear)

    def _collect(self, original: Callable[..., int], /, *args: int, **kwargs: int) -> int:
        self._modules.clear()
        return original(*args, **kwargs)

    def call(
        self, forward: Callable[..., object], module: nn.Module, args: Args, kwargs: Kwargs
    ) -> object:
        if self._casts and (free_casts := self._casts.pop(id(module), None)):
            free_casts()  # this call makes them, and autocast would share them with the earlier one
        if (entry := self._modules.get(id(module))) is None:
            forget = partial(self._modules.pop, id(module))
            entry = self._modules[id(module)] = weakref.ref(module, forget), {}
        if (kinds := entry[1]) is None or private.dynamo_callback() or not self._is_allowed():
            return forward(module, *args, **kwargs)
        inputs: list[torch.Tensor] = []
        key: list[Hashable] = [module.training, *private.modes(), thread.streams, thread.cuda_index]
        key += thread.compiled_calls, *kwargs
        with private.DisableTorchFunction():
            has_key = _add_to_key((*args, *kwargs.values()), key, inputs)
            if len(kinds) > _MAX_KINDS:
                kinds.clear()
            kind = kinds.setdefault(tuple(key), _Kind()) if has_key else _Kind()
            kind.wait -= 1
            if (state := self._state_for_replay(kind, inputs)) is not None and kind.effects:
                return kind.effects.repeat(inputs, state)
        for memory in current.run.memories.values():
            kind.in_use[memory] = max(kind.in_use.get(memory, 0), memory.live * SAME_PEAK)
        traced, ops = partial(forward, module, *args, **kwargs), self._budget.ops
        if kind.wait < 0 and kind.effects is None and sys.getprofile() is None:
            return self._watch(kind, traced, module, inputs)
        result = traced()
        if self._budget.ops - ops < _MIN_OPS and id(module) in self._modules:
            self._modules[id(module)] = entry[0], None
        return result

    def _is_allowed(self) -> bool:
        """The first steps are measured, with their backward passes, and some are followed."""
        run = current.run
        is_measured = self._budget.position < _MEASURED_STEPS and torch.is_grad_enabled()
        if is_measured or run.followers or run.is_capturing:
            return False
        is_watched = thread.watcher is not None or thread.backward_device is not None
        return run.reads_values and not is_watched and private.is_unobserved()

    def _state_for_replay(self, kind: _Kind, inputs: list[torch.Tensor]) -> list[Any] | None:
        if kind.effects is None or kind.guard is None:
            return None
        state = [tensor() for tensor in kind.guard.tensors]
        if not kind.guard.holds() or _facts_of(state, kind.effects, len(inputs)) != kind.facts:
            kind.start_over()
            return None
        if kind.wait < 0:
            kind.wait, kind.failures = _TRACED_EVERY, 0
            return None
        # With more in use, the backward pass may set a new peak.
        has_grown = any(memory.live > most for memory, most in kind.in_use.items())
        is_safe = not (has_grown and kind.effects.trained) and kind.effects.admits(inputs)
        return state if is_safe else None

    def _watch(
        self, kind: _Kind, traced: partial[object], module: nn.Module, inputs: list[Any]
    ) -> object:
        guard, results = kind.guard, list[object]()
        state: list[Any] = [tensor() for tensor in guard.tensors] if guard else []
        with private.DisableTorchFunction():
            if guard and not (guard.holds() and all(x is not None and is_dense(x) for x in state)):
                kind.start_over()
                guard = None
            else:
                watcher, arguments = Watcher(inputs, state), _key_of_arguments(traced)
                effects = Effects(module, watcher, inputs, state)
        if kind.wait > 0:
            return traced()
        costs = Costs.of(lambda: results.append(watcher.run(traced)))
        try:
            with private.DisableTorchFunction():
                if watcher.is_spoilt or not _is_data(results[0]):
                    raise NotReplayable
                if _key_of_arguments(traced) != arguments:  # it has added to a list, say
                    raise NotReplayable
                if guard is None:
                    kind.guard = Guard(module, watcher.scopes)
                    return results.pop()
                effects.finish(results[0], costs, inputs, state)
                if not guard.holds() or not guard.covers(watcher.scopes):
                    raise NotReplayable
                kind.effects, kind.wait = effects, _TRACED_EVERY
                kind.facts = _facts_of(state, effects, len(inputs))
        except Exception:  # also where the job's objects can't be looked into
            kind.failures += 2 * watcher.is_spoilt  # its code will likely do the same again
            kind.start_over()
        return results.pop()


def _add_to_key(values: Any, key: list[Any], inputs: list[torch.Tensor]) -> bool:
    """False if there is an object among them that could be anything."""
    for value in values:
        kind = type(value)
        if kind in _VALUES:
            key += kind, value
        elif kind is AbstractTensor or (kind is torch.Tensor and is_dense(value)):
            geometry, block, _ = state_of(value)
            if block.pending is not None or len(vars(value)) > (kind is AbstractTensor):
                return False
            same = next((place for place, x in enumerate(inputs) if x is value), None)
            key += geometry, value.requires_grad, block.known or block.bounds, same
            key.append(value.is_inference())
            inputs.append(value)
        elif kind in (tuple, list, dict):
            key += kind, tuple(value) if kind is dict else len(value)
            if not _add_to_key(value.values() if kind is dict else value, key, inputs):
                return False
        else:
            return False
    return True


def _key_of_arguments(call: partial[object]) -> list[object]:
    key: list[object] = []
    tensors: list[torch.Tensor] = []
    _add_to_key([call.args[1:], call.keywords], key, tensors)
    return [*key, *map(id, tensors)]


def _is_data(result: object) -> bool:
    tensors: list[torch.Tensor] = []
    return _add_to_key(private.taken_apart(result)[0], [], tensors) and bool(tensors)


def _facts_of(state: list[Any], effects: Effects, inputs: int) -> list[Hashable]:
    """Of each tensor all but unknown values, and the exact ones that the replay itself changes."""
    facts: list[Hashable] = []
    for place, tensor in enumerate(state, inputs):
        if tensor is None:
            return []
        geometry, block, _ = state_of(tensor)
        facts += geometry, tensor.requires_grad, block.known or block.bounds
        facts.append(block.node if block.node is not None and block.node.is_set else None)
        if block.known and place not in effects.counters:
            facts += block.address, block.writes, private.version_of(tensor)
    return facts
