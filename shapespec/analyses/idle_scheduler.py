"""A scheduler that is never stepped."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from shapespec import integrations
from shapespec.report.locations import Location, location_of
from shapespec.run.job import frames, reachable
from shapespec.run.kernel.events import Conclude
from shapespec.run.kernel.learning import Schedule, Update
from shapespec.run.kernel.session import Session

_JUDGED_AT = 3


@dataclass
class _History:
    rates: Sequence[float | None]
    updates: int = 0
    has_varied: bool = False
    schedules: Sequence[Schedule] = ()
    may_step_later: bool = True


def listen(session: Session) -> None:
    histories: dict[Hashable, _History] = {}
    stepping: set[Location] = set()  # the lines that lead to an optimizer's step

    def updated(update: Update) -> None:
        history = histories.setdefault(update.optimizer, _History(update.rates))
        history.updates += 1
        history.has_varied |= update.rates != history.rates
        history.schedules = update.schedules
        if history.updates <= _JUDGED_AT:
            stepping.update(map(location_of, frames.user_frames()))
        if history.updates == _JUDGED_AT and _is_idle(history):
            is_dropped = all(schedule.is_dropped for schedule in update.schedules)
            history.may_step_later = not is_dropped and _may_step_later(stepping)

    def report() -> None:
        for history in histories.values():
            if _is_idle(history) and not history.may_step_later:
                _report_idle(session, history)

    session.events.on(Update, updated)
    session.events.at(Conclude, report)


def _is_idle(history: _History) -> bool:
    has_stepped = any(schedule.steps_taken for schedule in history.schedules)
    return bool(history.schedules) and not has_stepped and not history.has_varied


def _may_step_later(stepping: set[Location]) -> bool:
    """As after an epoch, by the job or by the library whose loop this is."""
    running = frames.outside_frames()
    if any(integrations.first_answer("is_training_loop", frame) for frame in running):
        return True
    return bool(reachable.calls_ahead({"step", "step_update"}, stepping))


def _report_idle(session: Session, history: _History) -> None:
    schedule = history.schedules[-1]
    rate = next((f"{rate:g}" for rate in history.rates if rate is not None), "its start")
    session.add(
        "warning",
        "idle-scheduler",
        f"this {schedule.name} is never stepped, so the learning rate stays at {rate}",
        help="call its step() after the optimizer's, or after each epoch",
        location=schedule.built_at,
    )
