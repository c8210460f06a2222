"""A cast that gives distinct ids, labels or positions the same value."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapespec.report.findings import Finding
from shapespec.report.locations import user_location
from shapespec.run.kernel.events import Kind, Pending
from shapespec.run.kernel.learning import Narrowed
from shapespec.run.kernel.session import Session
from shapespec.run.loaders.account.tally import is_notable

_MIN_MERGED = 8
_MAX_LOOKS = 256
_HELP = "keep them in a wider dtype until they are used; turn autocast off around such a product"


def listen(session: Session) -> None:
    looks = [0]

    def narrowed(cast: Narrowed) -> Pending | None:
        looks[0] += 1
        if looks[0] > _MAX_LOOKS or (finding := _judge(cast)) is None:
            return None
        if cast.is_used:
            session.add_finding(finding)
        return Pending(finding, Kind.TRAINING)

    session.events.on(Narrowed, narrowed)


def _judge(cast: Narrowed) -> Finding | None:
    """Floats that happen to be whole are mostly measurements, which bear some rounding."""
    if cast.before.dtype.kind == "f" and not _counts_up(cast.before):
        return None
    values, first, counts = np.unique(cast.before, return_index=True, return_counts=True)
    _, group, sizes = np.unique(cast.after.flat[first], return_inverse=True, return_counts=True)
    is_merged = sizes[group] > 1
    if len(values) - len(sizes) < _MIN_MERGED:
        return None
    if not is_notable(int(counts[is_merged].sum()), cast.before.size):
        return None
    one, other = values[group == group[is_merged.argmax()]][:2]
    message = (
        f"in {cast.dtype}, {len(values):,} distinct ids or positions become {len(sizes):,}: "
        f"{one:.0f} and {other:.0f} can no longer be told apart"
    )
    where = cast.location or user_location()
    return Finding("warning", "merged-values", message, *where, (), _HELP)


def _counts_up(values: NDArray[Any]) -> bool:
    steps = (np.diff(values, axis=axis) for axis in range(values.ndim))
    return any(max((x == 1).sum(), (x == -1).sum()) > 0.8 * np.count_nonzero(x) for x in steps)
