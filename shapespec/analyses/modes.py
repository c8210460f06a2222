"""Training in evaluation mode."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from shapespec.report.findings import Finding
from shapespec.report.locations import Location, user_location
from shapespec.run.kernel.events import Batch, Conclude, Fetch
from shapespec.run.kernel.learning import (
    Gradient,
    IdleDropout,
    Model,
    ModelCall,
    TrainedLayers,
    Update,
    name_layers,
)
from shapespec.run.kernel.session import Session

_MIN_STEPS = 2


def listen(session: Session) -> None:
    modes = _Modes()
    session.events.on(Batch, modes.batch)
    session.events.on(Fetch, modes.fetch)
    session.events.on(ModelCall, modes.call)
    session.events.on(IdleDropout, modes.dropout)
    session.events.on(Update, modes.update)
    session.events.on(TrainedLayers, modes.traced_step)
    session.events.at(Conclude, lambda: modes.report(session))


@dataclass
class _Calls:
    """Of one model since its latest step."""

    in_training: bool = False
    in_evaluation: tuple[Location, Sequence[str]] | None = None
    without_gradients: bool = False


@dataclass
class _History:
    calls: _Calls = field(default_factory=_Calls)
    has_trained_in_mode: bool = False
    steps_in_evaluation: int = 0  # in a row
    steps_after_rollouts: int = 0
    idle_layers: Sequence[str] | None = None
    has_layers: bool = False
    finding: Finding | None = None


class _Modes:
    def __init__(self) -> None:
        self._models: dict[Model, _History] = {}
        self._has_batch = False
        self._evaluating: _Calls | None = None  # of a running model that has no such layers

    def fetch(self, _: Fetch) -> None:
        self._has_batch = False

    def batch(self, _: Batch) -> None:
        self._has_batch = True

    def call(self, call: ModelCall) -> None:
        history = self._models.setdefault(call.model, _History())
        calls, self._evaluating = history.calls, None
        if call.is_training:
            history.idle_layers = None
            calls.in_training |= call.records_gradients
        elif call.records_gradients:
            if history.idle_layers is None:
                layers = call.layers()
                history.idle_layers = () if layers.training else layers.evaluating
                history.has_layers = bool(layers.training or layers.evaluating)
            self._evaluating = None if history.has_layers else calls
            calls.in_evaluation = user_location(), history.idle_layers
        calls.without_gradients |= not call.records_gradients and not self._has_batch

    def dropout(self, _: IdleDropout) -> None:
        calls, self._evaluating = self._evaluating, None
        if calls is not None and calls.in_evaluation is not None:
            calls.in_evaluation = calls.in_evaluation[0], [f"the dropout at {user_location()}"]

    def update(self, update: Update) -> None:
        stepped = {w.model for w, g in update.gradients.items() if g is not Gradient.NONE}
        for model in filter(None, stepped):
            history = self._models.setdefault(model, _History())
            calls, history.calls = history.calls, _Calls()
            if calls.in_training:
                history.has_trained_in_mode, history.steps_in_evaluation = True, 0
            elif calls.in_evaluation is not None and calls.in_evaluation[1]:
                history.steps_in_evaluation += 1
                history.steps_after_rollouts += calls.without_gradients
                _judge(model, history, *calls.in_evaluation)

    def traced_step(self, step: TrainedLayers) -> None:
        """A step is traced once for each mode, however often it runs."""
        history = self._models.setdefault(step.model, _History())
        if step.layers.training:
            history.has_trained_in_mode = True
        elif step.layers.evaluating and history.has_trained_in_mode:
            history.steps_in_evaluation += 1
            _judge(step.model, history, user_location(), step.layers.evaluating)

    def report(self, session: Session) -> None:
        for history in self._models.values():
            if history.finding is not None and history.steps_in_evaluation:
                session.add_finding(history.finding)
                break


def _judge(model: Model, history: _History, where: Location, layers: Sequence[str]) -> None:
    """A policy is often kept in evaluation mode, so that its rollouts and its updates agree."""
    if history.has_trained_in_mode:
        help = "call train() again after validation"
    elif history.steps_in_evaluation >= _MIN_STEPS and not history.steps_after_rollouts:
        help = "call train() before training; to do without dropout, set its rate to 0"
    else:
        history.finding = None
        return
    message = (
        f"{model.name} is trained in evaluation mode, so its dropout is off and its batch norm "
        "learns no statistics"
    )
    notes = (name_layers(layers),)
    history.finding = Finding("warning", "eval-mode-training", message, *where, notes, help)
