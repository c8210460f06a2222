"""The parts of the page about a job's data: the account of samples, and the loaders' batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shapespec.report.html.markup import MAX_ROWS, Content, cut, table, tag
from shapespec.report.text import plural


def samples(accounts: list[dict[str, Any]]) -> Content:
    counts = "samples", "repeated", "skipped"
    rows = [
        (
            tag("code", each["name"]),
            each["use"],
            *("not counted" if each[key] is None else f"{each[key]:,}" for key in counts),
        )
        for each in accounts[:MAX_ROWS]
    ]
    head = "Loader", "Use", "Samples", "Repeated in an epoch", "Skipped in an epoch"
    return [table(head, rows), cut(len(accounts) - len(rows), "loader")] if rows else None


def loaders(found: list[dict[str, Any]]) -> Content:
    return [*map(_loader, found[:MAX_ROWS]), cut(len(found) - MAX_ROWS, "loader")]


def _loader(loader: dict[str, Any]) -> Content:
    fields, ranges = list((loader.get("spec") or {}).items()), loader.get("ranges", {})
    rows = [
        (tag("code", field), tag("code", str(spec)), _between(ranges.get(field)))
        for field, spec in fields[:MAX_ROWS]
    ]
    columns = 3 if any(row[2] for row in rows) else 2
    dims = [(name, _between(ends)) for name, ends in loader.get("dims", {}).items()]
    named = [tag("p", tag("code", name), f" is {ends}.") for name, ends in dims[:MAX_ROWS] if ends]
    length = loader.get("coverage", {}).get("length")
    count = tag("small", f" {plural(length, 'batch', 'batches')}") if length else None
    return [
        tag("h3", loader["name"], count),
        table(("Field", "Spec", "Values")[:columns], [row[:columns] for row in rows]),
        cut(len(fields) - len(rows), "field"),
        named,
        cut(len(dims) - MAX_ROWS, "dim"),
    ]


def _between(ends: Sequence[int | None] | None) -> str | None:
    if not ends or None in ends:
        return None
    return f"{ends[0]:,}" if ends[0] == ends[1] else f"{ends[0]:,} to {ends[1]:,}"
