"""The parts of the page that show the user's code: findings, shapes and what never ran."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shapespec.report.codes import INCONCLUSIVE
from shapespec.report.findings import Finding
from shapespec.report.html.markup import MAX_ITEMS, Content, Markup, cut, items, table, tag
from shapespec.report.locations import Location, display_path
from shapespec.report.notebooks import place_of
from shapespec.report.shapes import comments_by_file, numbered_lines
from shapespec.report.text import plural, source_line

_KINDS = "error", "inconclusive", "warning"
_MAX_SOURCE_LINES = 3000
_CONTEXT = 2  # lines around a finding's


def findings(found: Sequence[Finding]) -> Content:
    ordered = sorted(found, key=lambda each: _KINDS.index(_kind(each)))
    left_out = Counter(each.severity for each in ordered[MAX_ITEMS:])
    notes = [cut(count, severity) for severity, count in left_out.items()]
    return [*map(_finding, ordered[:MAX_ITEMS]), *notes]


def _kind(found: Finding) -> str:
    return "inconclusive" if found.code in INCONCLUSIVE else found.severity


def _finding(found: Finding) -> Markup:
    kind = _kind(found)
    first, *rest = found.message.splitlines() or [""]
    source = None
    if found.file and found.line:
        numbers = range(max(found.line - _CONTEXT, 1), found.line + _CONTEXT + 1)
        if place := place_of(found.file, found.line):
            first_line, count = place.cell.heading + 1, len(place.cell.lines)
            numbers = range(max(numbers.start, first_line), min(numbers.stop, first_line + count))
        source = _source(found.file, numbers, marked=found.line)
    return tag(
        "article",
        tag("h3", tag("span", kind, class_=f"badge {kind}"), " ", tag("code", found.code)),
        tag("p", first),
        tag("p", str(Location(found.file, found.line)), class_="where") if found.file else None,
        source,
        items([*rest, *found.notes]),
        tag("p", tag("b", "Help: "), found.help) if found.help else None,
        class_=kind,
    )


def _source(
    file: str, numbers: Sequence[int], marked: int = 0, comments: Mapping[int, str] = {}
) -> Markup | None:
    lines = [
        tag(
            "span",
            tag("span", label, class_="number"),
            tag(
                "span",
                text.rstrip(),
                ["  ", tag("em", f"# {comments[number]}")] if number in comments else None,
            ),
            class_="line marked" if number == marked else "line",
        )
        for number, label, text in numbered_lines(file, numbers)
    ]
    return tag("pre", lines) if lines else None


def shapes(found: list[dict[str, Any]]) -> Iterator[Content]:
    if not found:
        return
    room, left_out, files = _MAX_SOURCE_LINES, 0, []
    for file, comments in comments_by_file(found).items():
        numbers = range(max(min(comments) - _CONTEXT, 1), max(comments) + 1)
        shown, hidden = numbers[:room], len(numbers[room:])
        room, left_out = room - len(shown), left_out + hidden
        rest = cut(hidden, "line", where="the text")
        source = _source(file, shown, comments=comments)
        files.append(tag("details", tag("summary", display_path(file)), source, rest, open=""))
    yield tag("p", "B is the batch axis, and T a token or time axis.", class_="note")
    if left_out:
        total = plural(_MAX_SOURCE_LINES + left_out, "line")
        yield tag("p", f"Only the first {_MAX_SOURCE_LINES:,} of {total} are shown.", class_="cut")
    yield files


def unreached(blocks: list[dict[str, Any]]) -> Markup | None:
    rows = [
        (
            Location(block["file"], block["line"]).up_to(block["end_line"]),
            tag("code", source_line(block["file"], block["line"]).strip()),
        )
        for block in blocks[:MAX_ITEMS]
    ]
    listed = table(("Lines", "Starts with"), rows), cut(len(blocks) - len(rows), "block")
    title = f"{plural(len(blocks), 'block')} never ran"
    title += "; those nearest to the training loop come first" * (len(blocks) > 1)
    return tag("details", tag("summary", title), listed) if rows else None
