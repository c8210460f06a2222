"""Copies of a weight on the devices of one process, as under `pmap`, that drift apart."""

from __future__ import annotations

from shapespec.report.locations import Location, user_location
from shapespec.run.kernel.events import Conclude
from shapespec.run.kernel.learning import LocalStep
from shapespec.run.kernel.session import Session

_MIN_STEPS = 3
_MESSAGE = (
    "the weights start as copies, and each device updates its own by the gradient of its own "
    "data, so each trains a model of its own"
)
_HELP = "average the gradients with jax.lax.pmean before the update"


def listen(session: Session) -> None:
    drifting: dict[Location, int | None] = {}  # None once the job has brought them together

    def stepped(step: LocalStep) -> None:
        where = user_location()
        if where not in drifting:
            drifting[where] = 1
        elif (count := drifting[where]) is not None:
            drifting[where] = count + 1 if step.continues_copies else None

    def report() -> None:
        for where, count in drifting.items():
            if count is not None and count >= _MIN_STEPS:
                session.add("warning", "replica-drift", _MESSAGE, help=_HELP, location=where)

    session.events.on(LocalStep, stepped)
    session.events.at(Conclude, report)
