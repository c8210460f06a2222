"""The collectives of the ranks up to the place where they part, for the report of a hang."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shapespec.report.findings import Finding
from shapespec.run.kernel.events import Collective
from shapespec.run.kernel.rank_lists import name_ranks
from shapespec.run.ranks.matching import parting_calls
from shapespec.run.ranks.outcomes import RankOutcome

_BEFORE = 4
_KEYS = "what", "file", "line", "step"


def side_by_side(outcomes: Sequence[RankOutcome], hang: Finding) -> list[dict[str, Any]]:
    """A column for each set of ranks that make the same calls there.

    `parts_at` is the place in `calls` of the last one, or their number if the rank makes no more.
    """
    parting = parting_calls(outcomes) or _named_by(hang, outcomes)
    columns: dict[tuple[int, int, tuple[tuple[Any, ...], ...]], list[int]] = {}
    for outcome in (each for each in outcomes if each.rank in parting):
        made, last = outcome.collectives, parting[outcome.rank]
        place = next((n for n, call in enumerate(made) if call is last), len(made))
        first = max(place - _BEFORE, 0)
        calls = tuple((_text(call), *call.location, call.step) for call in made[first : place + 1])
        columns.setdefault((first, place - first, calls), []).append(outcome.rank)
    return [
        {
            "name": name_ranks(ranks),
            "ranks": ranks,
            "first": first,
            "parts_at": parts_at,
            "calls": [dict(zip(_KEYS, call, strict=True)) for call in calls],
        }
        for (first, parts_at, calls), ranks in columns.items()
    ]


def _text(call: Collective) -> str:
    return str(call) if call.peer is None else f"{call} with rank {call.peer}"


def _named_by(hang: Finding, outcomes: Sequence[RankOutcome]) -> dict[int, Collective | None]:
    """For calls that match, and on which NCCL would block all the same. The notes name them."""
    notes, found = "\n".join(hang.notes), dict[int, Collective | None]()
    for outcome in outcomes:
        for call in outcome.collectives:
            if _text(call) in notes and f"{call.location}, after {call.step:,} step" in notes:
                found[outcome.rank] = call
                break
    return found
