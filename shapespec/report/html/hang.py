"""The part of the page that shows where the ranks of a hang part."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

from shapespec.report.html.markup import Content, cut, table, tag
from shapespec.report.locations import Location
from shapespec.report.text import plural

_MAX_COLUMNS, _SIDE_BY_SIDE = 16, 4

Column = dict[str, Any]


def collectives(columns: list[Column] | None) -> Content:
    if not columns:
        return None
    text = "The last calls of the ranks concerned. They part at the marked row."
    ends = [each.get("parts_at", _first_difference(columns)) for each in columns[:_MAX_COLUMNS]]
    shown = list(zip(columns, ends, strict=False))
    tables = [_table(shown[n : n + _SIDE_BY_SIDE]) for n in range(0, len(shown), _SIDE_BY_SIDE)]
    rest = cut(len(columns) - len(shown), "set of ranks", "sets of ranks")
    return [tag("p", text, class_="note"), tables, rest]


def _first_difference(columns: list[Column]) -> int:
    rows = zip_longest(*([call["what"] for call in each["calls"]] for each in columns))
    return next((number for number, row in enumerate(rows) if len(set(row)) > 1), 0)


def _table(columns: list[tuple[Column, int]]) -> Content:
    """Ranks may have made different numbers of calls, so the rows are counted from the last."""
    depth = max(end for _, end in columns)
    rows = [
        [_call(column, end - back, is_last=not back) for column, end in columns]
        for back in range(depth, -1, -1)
    ]
    return table([column["name"] for column, _ in columns], rows, [*[False] * depth, True])


def _call(column: Column, place: int, *, is_last: bool) -> Content:
    if place < 0:
        return None
    if place >= len(column["calls"]):
        return tag("mark", "makes no further call") if is_last else None
    call = column["calls"][place]
    facts = f"call {column['first'] + place + 1:,}, at {Location(call['file'], call['line'])}"
    facts += f", after {plural(call['step'], 'step')}" if "step" in call else ""
    return [tag("mark" if is_last else "span", call["what"]), tag("small", facts)]
