"""Weights that get gradients and that no optimizer updates.

Leaving weights out of the optimizer is also a way to freeze them, so this warns only where that
is unlikely: the optimizer's own weights get no gradient, or it holds some that were replaced, or a
lesser part of the very model that it trains was left at its random start, or a part of
that model was unfrozen or added in the middle of training.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence

from shapespec.report.findings import Finding
from shapespec.run.job import reachable
from shapespec.run.kernel.events import Conclude
from shapespec.run.kernel.learning import Gradient, Update, Weight, name_weights
from shapespec.run.kernel.session import Session

_JUDGED_AT = 2  # an optimizer's step by which the distances are known
_HELP = (
    "build the optimizer last, from all of the model's weights; freeze with requires_grad_(False)"
)


def listen(session: Session) -> None:
    counts: Counter[Hashable] = Counter()
    found: dict[Hashable, tuple[Finding, list[Weight]]] = {}

    def updated(update: Update) -> None:
        counts[update.optimizer] += 1
        verdict = _judge(update) if counts[update.optimizer] == _JUDGED_AT else None
        if update.unheld and update.optimizer not in found:
            verdict = verdict or _judge_late(update)
        if verdict:
            found[update.optimizer] = verdict
        for key, (_, weights) in list(found.items()):
            if any(weight.is_held or weight.has_changed for weight in weights):
                del found[key]

    def report() -> None:
        for finding, _ in list(found.values())[:1]:
            session.add_finding(finding)

    session.events.on(Update, updated)
    session.events.at(Conclude, report)


def _judge(update: Update) -> tuple[Finding, list[Weight]] | None:
    left = [weight for weight in update.unheld if weight.model and not weight.has_changed]
    if not left or reachable.calls_ahead({"add_param_group"}):
        return None
    used = [w for w, gradient in update.gradients.items() if gradient is not Gradient.NONE]
    idle = [w for w, gradient in update.gradients.items() if gradient is Gradient.NONE]
    models = {weight.model for weight in used}
    beside = [weight for weight in left if weight.model in models]
    replaced = [w for w in idle if w.model is None]
    if not used and (not any(w.model or w.has_changed for w in idle)):
        cause, weights = "it holds other weights, as when the model is copied or built anew", left
    elif beside and replaced and not any(w.is_in_a_module for w in replaced):
        cause, weights = "they were replaced after it was built", _newest(beside, replaced)
    else:
        cause, weights = "they were not passed to it", _forgotten(beside, used)
    return _verdict(update, weights, cause, _HELP) if weights else None


def _judge_late(update: Update) -> tuple[Finding, list[Weight]] | None:
    used = [w for w, gradient in update.gradients.items() if gradient is not Gradient.NONE]
    start = min((weight.since for weight in used), default=math.inf)
    late = [weight for weight in update.unheld if weight.since >= start + _JUDGED_AT]
    models = {weight.model for weight in used if late} - {None}
    if not (late := [w for w in late if w.model in models and not w.has_changed]):
        return None
    cause = f"they became trainable at step {late[0].since + 1:,}"
    return _verdict(update, late, cause, "pass them to the optimizer's add_param_group")


def _verdict(
    update: Update, weights: list[Weight], cause: str, help: str
) -> tuple[Finding, list[Weight]]:
    message = (
        f"{name_weights(weights)} get gradients that no optimizer applies, so they never learn"
    )
    notes = (f"the optimizer of this line lacks them: {cause}",)
    return Finding("warning", "untrained-weights", message, *update.built_at, notes, help), weights


def _newest(left: list[Weight], replaced: list[Weight]) -> list[Weight]:
    """A frozen backbone may be left out as well."""
    return sorted(left, key=lambda weight: weight.distance or 0)[: len(replaced)]


def _forgotten(left: list[Weight], used: Sequence[Weight]) -> list[Weight]:
    left = [w for w in left if not w.is_in_evaluation_mode]
    peers = [w for w in used if w.model in {each.model for each in left}]
    is_twin = sorted(w.shape for w in left) == sorted(w.shape for w in peers) and len(left) > 2
    if not left or is_twin or any(weight.was_loaded for weight in left):
        return []
    nearest = [min((w.distance or 0 for w in group), default=0) for group in (left, peers)]
    is_head = nearest[0] < nearest[1] and len(left) <= 2 * len(peers)
    return left if len(left) < len(peers) or is_head else []
