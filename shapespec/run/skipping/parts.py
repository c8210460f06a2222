"""Which parts of a job have run beside its steps: an evaluation, a save and the end."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from shapespec.report.coverage import PARTS
from shapespec.run.isolation.guard import files_of
from shapespec.run.kernel.events import Step
from shapespec.run.kernel.learning import Inference, Model, ModelCall
from shapespec.run.kernel.session import Session
from shapespec.run.loaders.account.uses import Uses


@dataclass
class _Calls:
    """Of one model."""

    trains: bool = False
    changes_mode: bool = False  # to evaluation, after it was trained
    began_idle: bool = False  # without gradients before any step, as a teacher or a policy does
    idle_steps: int = 0  # after which it was called without gradients
    latest: int = 0

    def note_idle(self, position: int) -> None:
        self.began_idle |= not position
        self.idle_steps += position != self.latest
        self.latest = position

    def is_evaluated(self, steps: int) -> bool:
        """What runs without gradients in most steps is a part of the training."""
        return self.changes_mode or (not self.began_idle and 0 < 2 * self.idle_steps <= steps)


class JobParts:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._models: dict[Model | None, _Calls] = defaultdict(_Calls)
        self._early_saves = 0
        session.events.on(ModelCall, self._call)
        session.events.at(Inference, lambda: self._models[None].note_idle(session.budget.position))
        session.events.on(Step, self._step)

    def _call(self, call: ModelCall) -> None:
        if not call.model.has_weights:
            return
        calls = self._models[call.model]
        calls.trains |= call.records_gradients and call.is_training
        calls.changes_mode |= calls.trains and not call.is_training
        if not call.records_gradients:
            calls.note_idle(self._session.budget.position)

    def _step(self, _: Step) -> None:
        if not self._session.budget.position:
            self._early_saves = files_of(self._session).saves

    def so_far(self) -> tuple[str, ...]:
        session = self._session
        steps = session.budget.position - sum(skipped for _, skipped in session.budget.gaps)
        is_scored = any(each.is_scored for each in session.extension(Uses).loaders.values())
        has_run = {
            "evaluation": is_scored or any(x.is_evaluated(steps) for x in self._models.values()),
            "save": files_of(session).saves > self._early_saves,
            "end": not (session.stopped or session.raised),
        }
        return tuple(part for part in PARTS if has_run[part])
