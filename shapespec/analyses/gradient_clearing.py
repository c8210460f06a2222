"""Gradients that are never cleared, or that are cleared before a step has used them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from shapespec.report.findings import Finding
from shapespec.report.locations import user_location
from shapespec.run.kernel.events import Conclude
from shapespec.run.kernel.learning import Gradient, Update, Weight, name_weights
from shapespec.run.kernel.session import Session

_MIN_STEPS = 3
_VERDICTS = {
    Gradient.STALE: (
        "stale-gradients",
        "the gradients of {} are never cleared, so each step applies the sum of all earlier ones",
        "call the optimizer's zero_grad() after each step",
    ),
    Gradient.CLEARED: (
        "lost-gradients",
        "the gradients of {} are cleared between backward and this step, so nothing is learnt",
        "call zero_grad() after the step, or before backward",
    ),
    Gradient.PARTIAL: (
        "lost-gradients",
        "the gradients of {} are cleared between the backward passes of one step, so only the last "
        "micro-batch counts",
        "call zero_grad() once for each step",
    ),
}


@dataclass
class _Run:
    """The weights of one optimizer that have been in the same wrong state at every step."""

    updates: int
    states: dict[Weight, Gradient]
    finding: Finding | None = None


def listen(session: Session) -> None:
    runs: dict[Hashable, _Run] = {}

    def updated(update: Update) -> None:
        run = runs.setdefault(update.optimizer, _Run(0, {}))
        if (run.updates > 1 and not run.states) or update.backward_at is None:
            return
        run.updates += 1
        now = {w: g for w, g in update.gradients.items() if g is not Gradient.NONE}
        # Clearing only some is a way to hold a layer still.
        if len(set(now.values())) > 1:
            now = {w: g for w, g in now.items() if g is Gradient.STALE}
        if run.updates == 2:  # a first step finds nothing stale
            run.states = {w: g for w, g in now.items() if g in _VERDICTS}
        elif any(g is not Gradient.PARTIAL for g in run.states.values()) or run.finding is None:
            run.states = {w: g for w, g in run.states.items() if now.get(w, g) is g}
            run.states = run.states if now else {}
        if run.updates == _MIN_STEPS and run.states:
            code, message, help = _VERDICTS[next(iter(run.states.values()))]
            message = message.format(name_weights([*run.states]))
            run.finding = Finding("warning", code, message, *user_location(), (), help)

    def report() -> None:
        for run in runs.values():
            if run.finding is not None and run.states:
                session.add_finding(run.finding)

    session.events.on(Update, updated)
    session.events.at(Conclude, report)
