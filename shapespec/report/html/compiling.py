"""The part of the page about `torch.compile`: its graph breaks and recompiles."""

from __future__ import annotations

from collections import Counter
from typing import Any

from shapespec.report.html.markup import MAX_ROWS, Content, cut, table, tag
from shapespec.report.locations import Location
from shapespec.report.text import source_line


def compilations(data: dict[str, Any], lines: list[str]) -> Content:
    """The first of the text's `lines` has the counts."""
    if not data:
        return None
    tables = _table("Graph break", data["breaks"]), _table("Recompile", data["recompiles"])
    return [[tag("p", line) for line in lines[:1]], tables]


def _table(kind: str, entries: list[dict[str, Any]]) -> Content:
    counts = Counter((each["file"], each["line"], each["reason"]) for each in entries)
    rows = [
        (
            [
                str(Location(file, line)),
                tag("small", tag("code", source_line(file or "", line or 0).strip())),
            ],
            reason + f" ({count:,} times)" * (count > 1),
        )
        for (file, line, reason), count in list(counts.items())[:MAX_ROWS]
    ]
    return [table((kind, "Reason"), rows), cut(len(counts) - len(rows), kind.lower())]
