"""A scheduler that is never stepped, and a learning rate that stays at zero."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from shapespec import integrations
from shapespec.report.locations import Location, location_of, user_location
from shapespec.run.job import frames, reachable
from shapespec.run.kernel.events import Conclude
from shapespec.run.kernel.learning import Rate, Schedule, Update
from shapespec.run.kernel.session import Session

_JUDGED_AT, _MIN_ZERO_STEPS = 3, 5


@dataclass
class _History:
    built_at: Location
    rates: Sequence[float | None]
    updates: int = 0
    has_varied: bool = False
    schedules: Sequence[Schedule] = ()
    may_step_later: bool = True


def listen(session: Session) -> None:
    histories: dict[Hashable, _History] = {}
    stepping: set[Location] = set()  # the lines that lead to an optimizer's step
    scales: dict[bool, Location] = {}  # of functional optimizers, by whether they are zero

    def updated(update: Update) -> None:
        history = histories.setdefault(update.optimizer, _History(update.built_at, update.rates))
        history.updates += 1
        history.has_varied |= update.rates != history.rates
        history.schedules = update.schedules
        if history.updates <= _JUDGED_AT:
            stepping.update(map(location_of, frames.user_frames()))
        if history.updates == _JUDGED_AT and _is_idle(history):
            is_dropped = all(schedule.is_dropped for schedule in update.schedules)
            history.may_step_later = not is_dropped and _may_step_later(stepping)

    def report() -> None:
        all_zero = all(not h.has_varied and set(h.rates) == {0} for h in histories.values())
        for history in histories.values():
            if _is_idle(history) and not history.may_step_later:
                _report_idle(session, history)
            elif all_zero and history.updates >= _MIN_ZERO_STEPS and not _is_idle(history):
                _report_zero(session, history)
                return

    def scaled(rate: Rate) -> None:
        scales.setdefault(rate.is_zero, user_location())

    def report_scales() -> None:
        if list(scales) == [True] and session.budget.steps >= _MIN_ZERO_STEPS:
            _report_zero(session, _History(scales[True], (), session.budget.steps))

    session.events.on(Update, updated)
    session.events.on(Rate, scaled)
    session.events.at(Conclude, report_scales)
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


def _report_zero(session: Session, history: _History) -> None:
    session.add(
        "warning",
        "zero-learning-rate",
        f"the learning rate is 0 in all {history.updates} traced steps, so no weight moves",
        help="check the rate and its schedule, as for an integer division or a length of 0",
        location=history.schedules[-1].built_at if history.schedules else history.built_at,
    )
