"""Telling the analyses what each step of an optimizer found, and what was done to the gradients."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import (
    CosineAnnealingWarmRestarts,
    ExponentialLR,
    LRScheduler,
    ReduceLROnPlateau,
    SequentialLR,
    StepLR,
)

from shapespec.report.locations import Location, user_location
from shapespec.run.job import frames
from shapespec.run.kernel.events import Step, StepEnd
from shapespec.run.kernel.learning import (
    Clip,
    Gradient,
    Replication,
    Schedule,
    Unscale,
    Update,
    Weight,
)
from shapespec.run.kernel.session import Session
from shapespec.run.torch import private
from shapespec.run.torch.engine.operators import Operator
from shapespec.run.torch.engine.runtime import GradientWrite, current, thread
from shapespec.run.torch.engine.tensor import is_known, tensors_in
from shapespec.run.torch.learning.cuts import Cuts
from shapespec.run.torch.learning.fingerprints import Fingerprints
from shapespec.run.torch.learning.models import Models
from shapespec.run.torch.learning.schedules import formula_of, holds_weights
from shapespec.run.torch.learning.weights import TrackedWeight
from shapespec.run.torch.private import aten
from shapespec.run.torch.training.leaves import leaves_behind

_FINGERPRINTED_STEPS = 4
_CLAMPS = aten.clamp, aten.clamp_min, aten.clamp_max, aten.clip


@dataclass(eq=False)
class KnownOptimizer:
    """One optimizer."""

    built_at: Location
    built_after: int = 0  # backward passes
    given_rate: float | None = None
    schedules: dict[Schedule, tuple[weakref.ref[LRScheduler], int]] = field(default_factory=dict)
    found: dict[Weight, Gradient] = field(default_factory=dict)  # when its step began
    backwards: int = 0  # ... and how many passes there had been
    updates: int = 0


class Updates:
    def __init__(self, session: Session) -> None:
        self._session, self._models = session, Models(session)
        self._fingerprints = session.extension(Fingerprints)
        self._weights: dict[int, TrackedWeight] = {}
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, KnownOptimizer] = (
            weakref.WeakKeyDictionary()
        )
        self._schedules: weakref.WeakKeyDictionary[object, Schedule] = weakref.WeakKeyDictionary()
        self._formulas: list[Schedule] = []  # those whose formula holds weights
        self._clipped: dict[Location, float | None] = {}
        self._backwards_at_step = 0
        self._cuts: Cuts | None = None
        self._starts: dict[TrackedWeight, int | None] = {}
        self._unheld: list[TrackedWeight] = []
        self._is_busy = False  # inside a step or torch's own clipping

    def install(self) -> None:
        session, patches, run = self._session, self._session.patches, current.run
        patches.wrap(Optimizer, "__init__", self._new_optimizer)
        for cls in (LRScheduler, ReduceLROnPlateau, SequentialLR):
            patches.wrap(cls, "__init__", self._new_schedule)
        for kind in (LRScheduler, CosineAnnealingWarmRestarts):
            patches.wrap(kind, "step", self._step_schedule)
        private.wrap_clipping(patches, self._clip_by_norm)
        session.events.on(Step, lambda event: self._before_step(event.optimizer))
        session.events.on(StepEnd, lambda event: self._after_step(event.optimizer))
        session.events.on(GradientWrite, lambda write: self._note_write(*write))
        run.around_backward = self._around_backward

    def _new_optimizer(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        for earlier in self._formulas:  # or the model of an earlier stage would stay in memory
            earlier.formula = None
        self._formulas.clear()
        backwards = self._session.budget.backwards
        self._optimizers[args[0]] = KnownOptimizer(user_location(), backwards, rate_of(args[0]))

    def _new_schedule(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        scheduler = args[0]
        # A wrapper of the optimizer has the same groups.
        for optimizer, known in list(self._optimizers.items()):
            if optimizer.param_groups is scheduler.optimizer.param_groups:
                schedule = Schedule(type(scheduler).__name__, user_location())
                schedule.follows_scores = isinstance(scheduler, ReduceLROnPlateau)
                schedule.multiplies = isinstance(scheduler, (ExponentialLR, StepLR))
                self._schedules[scheduler] = schedule
                known.schedules[schedule] = weakref.ref(scheduler), scheduler.last_epoch

    def _step_schedule(self, original: Callable[..., None], own: Any, /, *a: Any, **k: Any) -> None:
        if any(count is not None for count in (*a, *k.values())) and own in self._schedules:
            self._schedules[own].is_told_its_count = True
        original(own, *a, **k)

    def schedules_of(self, known: KnownOptimizer) -> list[Schedule]:
        for schedule, (reference, start) in known.schedules.items():
            scheduler = reference()
            schedule.is_dropped = scheduler is None
            if scheduler is not None:
                schedule.count = int(scheduler.last_epoch)
                schedule.steps_taken = abs(scheduler.last_epoch - start)
                if schedule.formula is None and known.updates and not schedule.follows_scores:
                    with suppress(Exception):  # a subclass may keep its state in any way
                        schedule.formula = formula_of(scheduler)
                        self._formulas += [schedule] * holds_weights(scheduler)
        return list(known.schedules)

    def has_begun(self, known: KnownOptimizer) -> bool:
        """A first step without a backward pass only makes the state that is then loaded."""
        return self._session.budget.backwards > known.built_after or known.updates > 1

    def optimizers(self) -> list[tuple[Optimizer, KnownOptimizer]]:
        return list(self._optimizers.items())

    def _track(self, tensors: Iterable[torch.Tensor]) -> list[tuple[TrackedWeight, torch.Tensor]]:
        pairs = []
        for tensor in tensors:
            if tensor.requires_grad and tensor.is_leaf:
                weight = self._weights.get(id(tensor))
                if weight is None or weight.tensor() is not tensor:
                    weight = TrackedWeight(tensor, self._models, self._session.budget.position)
                    self._weights[id(tensor)] = weight
                pairs.append((weight, tensor))
        return pairs

    def _all(self) -> list[tuple[TrackedWeight, torch.Tensor]]:
        pairs = self._track(list(current.run.trainables.values()))
        if len(self._weights) > 2 * len(pairs) + 64:
            self._weights = {k: w for k, w in self._weights.items() if w.tensor() is not None}
        return pairs

    def _around_backward(self, outputs: object, run: Callable[[], object]) -> object:
        budget, prints = self._session.budget, self._fingerprints
        if not budget.has_optimizer:
            prints.in_forward = False
            return run()
        with private.DisableTorchFunction():
            pairs, losses = self._all(), list(tensors_in(outputs))
            for weight, tensor in pairs:
                weight.before_backward(tensor)
            if self._cuts is not None:
                self._cuts.note_loss(losses)
            if any(weight.distance is None for weight in self._unheld) and budget.steps < 3:
                self._measure_distances(losses)
            if prints.is_on and not self._starts:
                self._starts = {weight: prints.of(tensor) for weight, tensor in pairs}
        prints.in_forward, self._is_busy, was_busy = False, False, self._is_busy
        try:
            return run()
        finally:
            site = tuple((f.f_code.co_filename, f.f_lineno) for f in frames.user_frames())
            with private.DisableTorchFunction():
                for weight, tensor in pairs:
                    weight.after_backward(tensor, site)
            self._clipped.clear()
            self._is_busy = was_busy

    def _measure_distances(self, losses: list[torch.Tensor]) -> None:
        for leaf, distance in leaves_behind(losses):
            if weight := self._weights.get(id(leaf)):
                weight.distance = distance

    def _before_step(self, optimizer: object) -> None:
        if isinstance(optimizer, Optimizer):
            known = self.known(optimizer)
            if getattr(optimizer, "grad_scale", None) is not None:  # a fused kernel unscales them
                self._unscale()
            known.found, known.backwards = self._find(optimizer), self._session.budget.backwards
            self._is_busy = True

    def known(self, optimizer: Optimizer) -> KnownOptimizer:
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = KnownOptimizer(user_location())
        return self._optimizers[optimizer]

    def _find(self, optimizer: Optimizer) -> dict[Weight, Gradient]:
        with private.DisableTorchFunction():
            pairs = self._track(weights_of(optimizer))
            if self._fingerprints.is_on:
                self._note_replication(pairs)
            return {weight: weight.gradient_for_step(tensor) for weight, tensor in pairs}

    def _note_replication(self, pairs: list[tuple[TrackedWeight, torch.Tensor]]) -> None:
        prints, exempt = self._fingerprints, self._models.ignored_by_ddp()
        for weight, tensor in pairs:
            reduced = None if tensor.grad is None else prints.reduced_over(tensor.grad)
            declared = prints.declared.get(id(tensor))
            start = self._starts.get(weight)
            weight.replication = Replication(start, reduced, declared, id(tensor) in exempt)

    def _after_step(self, optimizer: object) -> None:
        self._is_busy = False
        if not isinstance(optimizer, Optimizer) or not (known := self.known(optimizer)).found:
            return
        session, prints = self._session, self._fingerprints
        if known.backwards != session.budget.backwards:  # a closure has made the gradients
            is_one_pass = session.budget.backwards == known.backwards + 1
            found = self._find(optimizer)
            known.found = found if is_one_pass else dict.fromkeys(found, Gradient.FRESH)
        with private.DisableTorchFunction():
            own = self._track(weights_of(optimizer))
            site: Any = next((w.unused_from for w, _ in own if w.unused_from), None)
            for weight, tensor in own:
                weight.after_step(tensor)
            if thread.backward_device is None:  # or each weight's hook steps its own optimizer
                self._look_at_the_rest(known, own)
            if prints.has_read_reduced:  # each rank draws that for itself, and may branch on it
                prints.forget([tensor for _, tensor in own])
        known.updates += 1
        gradients, known.found = known.found, {}
        rates = [group.get("lr") for group in optimizer.param_groups]
        if known.updates <= 2:
            self._models.forget_places()
        session.events.emit(
            Update(
                known,
                known.built_at,
                [rate if isinstance(rate, (int, float)) else None for rate in rates],
                gradients,
                self._unheld,
                Location(*site[0]) if site else None,
                self.schedules_of(known),
                bool(prints.has_own_batch),
                prints.exchanges_activations,
                prints.inputs,
                self.has_begun(known),
                known.given_rate,
            )
        )
        self._clipped.clear()
        self._backwards_at_step = self._session.budget.backwards
        self._starts = {}
        prints.begin_step()
        if session.budget.steps >= _FINGERPRINTED_STEPS:
            prints.switch_off()
            for weight, _ in own:
                weight.replication = None

    def _look_at_the_rest(
        self, known: KnownOptimizer, own: list[tuple[TrackedWeight, torch.Tensor]]
    ) -> None:
        is_everything = len(own) == len(current.run.trainables) and not self._unheld
        if known.updates > 2 and is_everything and all(weight.is_held for weight, _ in own):
            return
        held = {id(x) for optimizer in list(self._optimizers) for x in weights_of(optimizer)}
        self._unheld = []
        for weight, tensor in self._all():
            weight.is_held = id(tensor) in held
            weight.note_other_step()
            if weight.was_reached and not weight.is_held:
                self._unheld.append(weight)
        if known.updates == 2 and self._cuts is not None:
            current.run.followers.remove(self._cuts)
            self._cuts = None
        starved = [weight for weight, _ in own if not weight.was_reached]
        if starved and not known.updates and self._cuts is None:
            self._cuts = Cuts(starved)
            current.run.followers.append(self._cuts)

    def _clip_by_norm(
        self,
        original: Callable[..., None],
        parameters: Any,
        max_norm: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        given = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        with private.DisableTorchFunction():
            weights = [weight for weight, _ in self._track(given)]
        if weights and self._session.budget.has_optimizer:
            self._clip(max_norm if isinstance(max_norm, (int, float)) else float("inf"), weights)
        self._is_busy, was_busy = True, self._is_busy
        try:
            original(given, max_norm, *args, **kwargs)
        finally:
            self._is_busy = was_busy

    def _note_write(self, operator: Operator, tensors: list[torch.Tensor]) -> None:
        if operator.base is aten._amp_foreach_non_finite_check_and_unscale:
            self._unscale()
        elif not self._is_busy and (
            operator.base in _CLAMPS
            or (operator.base is aten.mul and tensors[-1].numel() == 1 and len(tensors) > 1)
        ):
            is_clamp = operator.base in _CLAMPS
            if (is_clamp or not is_known(tensors[-1])) and user_location() not in self._clipped:
                self._clip(None, self._weights.values())

    def _clip(self, limit: float | None, weights: Iterable[TrackedWeight]) -> None:
        is_in_time = (
            thread.backward_device is not None
            or self._is_busy
            or self._session.budget.backwards > self._backwards_at_step  # FSDP sets them itself
            or any(weight.unused_from is not None for weight in weights)
        )
        self._clipped[user_location()] = limit
        self._session.events.emit(Clip(limit, is_in_time))

    def _unscale(self) -> None:
        if self._clipped:
            self._session.events.emit(Unscale(dict(self._clipped)))


def weights_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def rate_of(optimizer: Optimizer) -> float | None:
    """The highest of its groups."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    return max((rate for rate in rates if isinstance(rate, (int, float))), default=None)
