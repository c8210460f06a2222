"""A functional training loop that does not hand its new weights, or its optimizer's state, on."""

from __future__ import annotations

from shapespec.report.locations import Location, user_location
from shapespec.run.kernel.events import Conclude, Step
from shapespec.run.kernel.learning import Carried
from shapespec.run.kernel.session import Session

_MIN_STEPS = 3
_FAULTS = {
    "weights": (
        "every step takes its gradient at the first weights, so the model never learns",
        "apply the updates, and pass the new weights to the next step",
    ),
    "state": (
        "every update starts from the optimizer's first state, so it keeps no moments or count",
        "call init once, and pass the state that update returns to the next step",
    ),
}


def listen(session: Session) -> None:
    carried: dict[str, bool] = {}
    lines: list[Location] = []

    def stepped(step: Step) -> None:
        if step.optimizer is None and session.budget.has_optimizer and len(lines) < _MIN_STEPS:
            lines.append(user_location())
            if session.budget.backwards:
                carried.setdefault("weights", False)

    def handed_on(event: Carried) -> None:
        if event.is_sure or len(lines) < _MIN_STEPS:
            carried[event.what] = carried.get(event.what, False) or event.is_carried

    def report() -> None:
        for what, (message, help) in _FAULTS.items():
            if len(lines) == _MIN_STEPS and carried.get(what) is False:
                session.add("warning", "dropped-update", message, help=help, location=lines[-1])
                return

    session.events.on(Step, stepped)
    session.events.on(Carried, handed_on)
    session.events.at(Conclude, report)
