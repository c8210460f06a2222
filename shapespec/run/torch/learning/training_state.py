"""Telling the analyses the state of training at each save, and at each optimizer's first update."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from shapespec.run.kernel.checkpoints import FirstUpdate, OptimizerState, Saved
from shapespec.run.kernel.events import Step, StepEnd
from shapespec.run.kernel.session import Session
from shapespec.run.torch import private
from shapespec.run.torch.engine.mixing import Mixes
from shapespec.run.torch.engine.runtime import Saving, current, thread
from shapespec.run.torch.engine.tensor import is_known, values_of
from shapespec.run.torch.learning.loads import Loads
from shapespec.run.torch.learning.updates import KnownOptimizer, Updates, rate_of, weights_of
from shapespec.run.torch.learning.weights import block_in


class TrainingState:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._updates, self._loads = session.extension(Updates), session.extension(Loads)
        self._loaded: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._begun: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._scaler: Callable[[], Any] = lambda: None  # the one that was built last

    def install(self) -> None:
        patches, events = self._session.patches, self._session.events
        patches.wrap(Optimizer, "load_state_dict", self._load_optimizer)
        patches.wrap(torch.amp.GradScaler, "__init__", self._new_scaler)
        events.at(Saving, self._note_save)
        events.on(Step, lambda event: self._before_step(event.optimizer))
        events.on(StepEnd, lambda event: self._after_step(event.optimizer))

    def _load_optimizer(self, original: Callable[..., None], own: Any, /, *a: Any, **k: Any) -> Any:
        self._loaded.add(own)
        return original(own, *a, **k)

    def _new_scaler(self, original: Callable[..., None], own: Any, /, *a: Any, **k: Any) -> None:
        original(own, *a, **k)
        self._scaler = weakref.ref(own)

    def _note_save(self) -> None:
        with private.DisableTorchFunction():
            begun = [pair for pair in self._updates.optimizers() if pair[0] in self._begun]
            states = [self._state_of(*pair) for pair in begun]
        self._session.events.emit(Saved(states))

    def _is_new(self, optimizer: object) -> bool:
        is_in_a_hook = thread.backward_device is not None  # each weight has its own optimizer then
        return isinstance(optimizer, Optimizer) and not (optimizer in self._begun or is_in_a_hook)

    def _before_step(self, optimizer: Any) -> None:
        if not self._is_new(optimizer):
            return
        with private.DisableTorchFunction():
            stamps = [block.stamp for block in map(block_in, weights_of(optimizer)) if block]
            state = self._state_of(optimizer, self._updates.known(optimizer))
        steps = Counter(stamp and stamp.step for stamp in stamps).most_common(1)
        weights = next((x for x in stamps if x is not None and x.step == steps[0][0]), None)
        facts = optimizer in self._loaded, frozenset(self._loads.numbers)
        self._session.events.emit(FirstUpdate(state, weights, *facts))

    def _after_step(self, optimizer: Any) -> None:
        if not self._is_new(optimizer):
            self._loads.numbers.clear()
        elif self._updates.has_begun(self._updates.known(optimizer)):
            with private.DisableTorchFunction():
                self._begun.add(optimizer)
                for block in filter(None, map(block_in, weights_of(optimizer))):
                    block.stamp = None
                    current.run.extension(Mixes).trained.add(block)

    def _state_of(self, optimizer: Optimizer, known: KnownOptimizer) -> OptimizerState:
        weights = list(weights_of(optimizer))
        entries = [entry for entry in optimizer.state.values() if isinstance(entry, dict)]
        has_moments = any(
            isinstance(x, torch.Tensor) and x.dim() for entry in entries for x in entry.values()
        )
        counts = (_number(entry.get("step")) for entry in entries)
        count = max((int(each) for each in counts if each is not None), default=None)
        first = optimizer.defaults.get("lr")
        shapes = tuple(tuple(x.shape) for x in weights)
        return OptimizerState(
            known,
            (type(optimizer).__name__, first if isinstance(first, float) else None, hash(shapes)),
            has_moments,
            count,
            rate_of(optimizer),
            [(each, each.count) for each in self._updates.schedules_of(known)],
            self._loss_scale(),
            frozenset(block.address for block in map(block_in, weights) if block is not None),
        )

    def _loss_scale(self) -> float | None:
        settings = {} if (scaler := self._scaler()) is None else vars(scaler)
        scale = settings.get("_scale")
        scale = settings.get("_init_scale") if scale is None else scale
        return _number(scale) if settings.get("_enabled") else None


def _number(value: object) -> float | None:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_meta:
        with private.plain_torch():
            return float(values_of(value)) if is_known(value) else None
    return value if isinstance(value, int | float) else None
