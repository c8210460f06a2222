"""Weights that an optimizer holds, that take part in the loss, and that no gradient reaches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from shapespec.report.findings import Finding
from shapespec.report.locations import Location, user_location
from shapespec.run.job import reachable
from shapespec.run.kernel.events import Conclude
from shapespec.run.kernel.learning import Gradient, Update, Weight, name_weights
from shapespec.run.kernel.session import Session

_JUDGED_AT = 2
_HELP = (
    "keep the result in the graph: no .detach(), .data, .item() or torch.tensor() on its way, and "
    "use_reentrant=False for checkpoints; or freeze the weights with requires_grad_(False)"
)


def listen(session: Session) -> None:
    counts: Counter[Hashable] = Counter()
    found: list[tuple[Finding, list[Weight]]] = []
    has_learnt = False

    def updated(update: Update) -> None:
        nonlocal has_learnt
        counts[update.optimizer] += 1
        gradients = update.gradients
        has_learnt = has_learnt or any(g is not Gradient.NONE for g in gradients.values())
        for entry in list(found):
            reached = (gradients.get(w, Gradient.NONE) is not Gradient.NONE for w in entry[1])
            if any(reached) or any(weight.has_changed for weight in entry[1]):
                found.remove(entry)
        if counts[update.optimizer] != _JUDGED_AT:
            return
        starved = [w for w, g in gradients.items() if g is Gradient.NONE and not w.has_changed]
        cut = [w for w in starved if w.cut_at and not w.is_in_evaluation_mode]
        if cut and (where := cut[0].cut_at) and not reachable.depends_on_progress(where):
            found.append(_finding([w for w in cut if w.cut_at == where], "is cut off here", where))
        elif not has_learnt and len(starved) == len(gradients) and _misses_all(session, update):
            found.append(_finding(starved, "never arrives for this step", user_location()))

    def report() -> None:
        for finding, _ in found[:1]:
            session.add_finding(finding)

    session.events.on(Update, updated)
    session.events.at(Conclude, report)


def _misses_all(session: Session, update: Update) -> bool:
    """The model is run and a backward pass is too, and no weight at all gets a gradient."""
    is_run = any(weight.model for weight in update.gradients)
    return (
        is_run
        and session.budget.backwards >= _JUDGED_AT
        and not any(w.model for w in update.unheld)
    )


def _finding(weights: list[Weight], what: str, where: Location) -> tuple[Finding, list[Weight]]:
    message = f"the gradient of {name_weights(weights)} {what}, so these weights never learn"
    return Finding("warning", "cut-gradient", message, *where, (), _HELP), weights
