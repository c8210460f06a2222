"""Gradients that are clipped when no step will use them, or while they still hold a loss scale."""

from __future__ import annotations

from collections import Counter

from shapespec.report.locations import Location, user_location
from shapespec.run.kernel.events import Conclude
from shapespec.run.kernel.learning import Clip, Unscale
from shapespec.run.kernel.session import Session

# A larger limit is there to measure the norm, or has the scale in it.
_MAX_LIMIT = 1000.0


def listen(session: Session) -> None:
    late: Counter[Location] = Counter()
    in_time = False

    def clipped(clip: Clip) -> None:
        nonlocal in_time
        if (clip.limit or 0) < _MAX_LIMIT:
            in_time |= clip.is_in_time
            late[user_location()] += not clip.is_in_time

    def unscaled(unscale: Unscale) -> None:
        for where, limit in unscale.clipped.items():
            if (limit or 0) < _MAX_LIMIT:
                session.add(
                    "warning",
                    "misplaced-clip",
                    "gradients are clipped while they hold the loss scale, so unscaling then "
                    "shrinks them to almost nothing",
                    help="call scaler.unscale_(optimizer) before clipping",
                    location=where,
                )

    def report() -> None:
        for where, count in late.most_common(1):
            if count > 1 and not in_time and session.budget.steps:
                session.add(
                    "warning",
                    "misplaced-clip",
                    "gradients are clipped after the step has used them, so no update is limited",
                    help="clip between backward and the optimizer's step",
                    location=where,
                )

    session.events.on(Clip, clipped)
    session.events.on(Unscale, unscaled)
    session.events.at(Conclude, report)
