"""The collectives of the ranks around the place where they part, for the report of a hang."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from shapespec.report.findings import Finding
from shapespec.run.kernel.rank_lists import name_ranks
from shapespec.run.ranks.outcomes import RankOutcome

_BEFORE, _AFTER = 4, 8
_MAX_COLUMNS = 16


def side_by_side(outcomes: Sequence[RankOutcome], hang: Finding) -> list[dict[str, Any]]:
    """A column for each set of ranks that make the same calls there."""
    first = max(_parting(outcomes, hang) - _BEFORE, 0)
    columns: dict[tuple[tuple[Any, ...], ...], list[int]] = {}
    for outcome in outcomes:
        calls = outcome.collectives[first : first + _BEFORE + _AFTER]
        key = tuple((str(call), *call.location) for call in calls)
        columns.setdefault(key, []).append(outcome.rank)
    return [
        {
            "name": name_ranks(ranks),
            "ranks": ranks,
            "first": first,
            "calls": [dict(zip(("what", "file", "line"), call, strict=True)) for call in calls],
        }
        for calls, ranks in list(columns.items())[:_MAX_COLUMNS]
    ]


def _parting(outcomes: Sequence[RankOutcome], hang: Finding) -> int:
    """The stages of a pipeline differ from the start, so prefer a row with the finding's line."""
    differing = []
    for number, row in enumerate(zip_longest(*(each.collectives for each in outcomes))):
        if len({call and (call.name, call.signature) for call in row}) > 1:
            if any(call and call.location == (hang.file, hang.line) for call in row):
                return number
            differing.append(number)
    return differing[0] if differing else max(len(each.collectives) for each in outcomes) - _AFTER
