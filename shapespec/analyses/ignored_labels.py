"""A loss all of whose labels are ignored, batch after batch."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from shapespec.report.findings import Finding
from shapespec.report.locations import user_location
from shapespec.run.kernel.events import Conclude
from shapespec.run.kernel.learning import Loss
from shapespec.run.kernel.session import Session

_MIN_BATCHES, _MIN_SHARE = 3, 0.8
_MAX_BATCHES = 256
_HELP = "check the length limit and the masking: a cut may leave nothing of the answer"


def listen(session: Session) -> None:
    # Over all losses together, since one task of several may well have no labels in the data.
    counts: Counter[bool] = Counter()
    first: list[Finding] = []

    def computed(loss: Loss) -> None:
        if loss.labels is None or counts.total() >= _MAX_BATCHES:
            counts[False] += 1
            return
        labels = loss.labels.values()
        is_empty = labels is not None and bool(labels.size and (labels == loss.ignored).all())
        counts[is_empty] += 1
        if is_empty and not first:
            message = f"every label is {loss.ignored}, which {loss.name} ignores,"
            notes = loss.labels.describe()
            first.append(Finding("warning", "ignored-labels", message, *user_location(), notes))

    def report() -> None:
        total = min(counts.total(), _MAX_BATCHES)
        if counts[True] >= max(_MIN_BATCHES, _MIN_SHARE * total):
            (found,) = first
            message = f"{found.message} in {counts[True]} of {total} batches, so nothing is learnt"
            session.add_finding(replace(found, message=message, help=_HELP))

    session.events.on(Loss, computed)
    session.events.at(Conclude, report)
