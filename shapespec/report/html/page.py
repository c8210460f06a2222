"""The sections of the page."""

from __future__ import annotations

import base64
import hashlib
import linecache
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from typing import Any

from shapespec.report.codes import INCONCLUSIVE
from shapespec.report.findings import Finding, Report
from shapespec.report.html.chart import chart
from shapespec.report.html.curve import curve
from shapespec.report.html.markup import Content, Markup, scrolling, table, tag
from shapespec.report.locations import Location, display_path
from shapespec.report.modules import folded
from shapespec.report.notebooks import place_of
from shapespec.report.shapes import comments_by_file, numbered_lines
from shapespec.report.text import format_bytes, format_flops

_MAX_ROWS, _MAX_ITEMS, _MAX_SOURCE_LINES = 30, 200, 3000
_CONTEXT = 2  # lines around a finding's

Section = tuple[str, list[Content]]


def page(report: Report) -> str:
    style, script = (files(__package__).joinpath(f"page.{x}").read_text() for x in ("css", "js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    sections = [(title, parts) for title, parts in _sections(report) if any(parts)]
    links = (tag("a", title, href=f"#s{n}") for n, (title, _) in enumerate(sections))
    header = tag(
        "header",
        tag("h1", "shapespec ", tag("span", report.status, class_=f"badge {report.status}")),
        tag("p", report.summary),
        tag("nav", links, aria_label="Sections"),
    )
    body = (
        tag("section", tag("h2", title), parts, id=f"s{n}")
        for n, (title, parts) in enumerate(sections)
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>shapespec: {report.status}</title><style>{style}</style></head>"
        f"<body>{header}{tag('main', body)}<script>{script}</script></body></html>\n"
    )


def framed(report: Report) -> str:
    """The page in a frame, so that its styles and its script can't reach what is around it."""
    height = min(14 + 16 * len(report.findings) + 4 * len(report.sections), 40)
    return tag(
        "iframe",
        title=f"shapespec: {report.status}",
        sandbox="allow-scripts",
        style=f"width:100%;height:{height}rem;border:0;resize:vertical",
        # Without a base, a link to a section would load the notebook's address into the frame.
        srcdoc=Markup(
            escape(page(report).replace("<head>", '<head><base href="about:srcdoc">', 1))
        ),
    )


def _sections(report: Report) -> Iterator[Section]:
    details, texts = report.details, dict(report.sections)
    yield "Findings", [_finding(found) for found in report.findings[:_MAX_ITEMS]]
    yield "Collectives", [_collectives(details.get("ranks", {}).get("collectives"))]
    memory = details.get("memory", {})
    lines = [x for x in texts.pop("memory", []) if not x.startswith(("one step", "by "))]
    picture = chart(memory["timeline"]) if memory.get("timeline") else None
    yield "Memory", [picture, _items(lines), _by_line(memory)]
    yield "Cost", [_items(texts.pop("cost", []))]
    yield "Learning rate", [curve(each) for each in details.get("learning_rate", [])]
    yield "Modules", [_by_module(memory, details.get("cost", {}))]
    texts.pop("loaders", None)
    yield "Loaders", [_loader(loader) for loader in details.get("loaders", [])[:_MAX_ROWS]]
    texts = {title: each for title, each in texts.items() if title not in _TOLD_ELSEWHERE}
    yield "Shapes", list(_shapes(details.get("shapes", [])))
    for title, each in texts.items():
        if title not in map(display_path, comments_by_file(details.get("shapes", []))):
            yield title.capitalize(), [_items(each)]
    yield "Not reached", [_unreached(details.get("unreached", []))]
    yield "Assumptions", [_items(report.assumptions)]
    yield "Discarded files", [_items([*map(display_path, _files(details, "discarded"))])]
    yield "Kept files", [_items([*map(display_path, _files(details, "kept"))])]


_TOLD_ELSEWHERE = ("not reached", "unreached", "files")


def _files(details: dict[str, Any], fate: str) -> list[str]:
    listed = details.get("files")
    return list(listed.get(fate, [])) if isinstance(listed, dict) else []


def _items(lines: Sequence[str]) -> Markup | None:
    more = [f"and {len(lines) - _MAX_ITEMS:,} more"] * (len(lines) > _MAX_ITEMS)
    return tag("ul", (tag("li", line) for line in (*lines[:_MAX_ITEMS], *more))) if lines else None


def _finding(found: Finding) -> Markup:
    kind = "inconclusive" if found.code in INCONCLUSIVE else found.severity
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
        _items([*rest, *found.notes]),
        tag("p", tag("b", "Help: "), found.help) if found.help else None,
        class_=kind,
    )


def _source(
    file: str, numbers: Sequence[int], marked: int = 0, comments: dict[int, str] | None = None
) -> Markup:
    lines = [
        tag(
            "span",
            tag("span", label, class_="number"),
            text.rstrip(),
            tag("em", f"  # {comments[number]}") if comments and number in comments else None,
            class_="line marked" if number == marked else "line",
        )
        for number, label, text in numbered_lines(file, numbers)
    ]
    return scrolling(f"Source of {display_path(file)}", tag("pre", lines))


def _shapes(shapes: list[dict[str, Any]]) -> Iterator[Markup]:
    room = _MAX_SOURCE_LINES
    for file, comments in comments_by_file(shapes).items():
        numbers = range(max(min(comments) - _CONTEXT, 1), max(comments) + 1)[: max(room, 0)]
        room -= len(numbers)
        summary = tag("summary", display_path(file))
        yield tag("details", summary, _source(file, numbers, comments=comments), open="")


def _share(text: str, part: float, whole: float) -> Content:
    bar = tag("span", class_="bar", style=f"width:{part / whole:.1%}")
    return [tag("span", bar, class_="track"), f"{text}, {part / whole:.0%}"] if part else None


def _by_line(memory: dict[str, Any]) -> Markup | None:
    rows = [
        (
            str(Location(each["file"], each["line"])) if each["file"] else "outside your code",
            _share(format_bytes(each["bytes"]), each["bytes"], memory["peak_bytes"]),
            tag("code", linecache.getline(each["file"] or "", each["line"] or 0).strip()),
        )
        for each in memory.get("lines", [])[: _MAX_ROWS // 3]
        if each["bytes"]
    ]
    return table("Memory by line", ("Line", "At the peak", "Source"), rows) if rows else None


def _by_module(memory: dict[str, Any], cost: dict[str, Any]) -> Markup | None:
    sizes = folded((each["name"], each["bytes"]) for each in memory.get("modules", []))
    flops = folded((each["name"], each["flops"]) for each in cost.get("modules", []))
    peak, work = sizes.total() or 1, flops.total() or 1
    names = sorted({*sizes, *flops}, key=lambda x: (-sizes[x] / peak - flops[x] / work, x))
    rows = [
        (
            tag("code", name) if name else "outside any module",
            _share(format_bytes(sizes[name]), sizes[name], peak),
            _share(format_flops(flops[name]), flops[name], work),
        )
        for name in names[:_MAX_ROWS]
    ]
    head = "Module", "Memory at the peak", "FLOPs"
    return table("Modules", head, rows) if any(names) else None


def _loader(loader: dict[str, Any]) -> Content:
    fields = list((loader.get("spec") or {}).items())[:_MAX_ROWS]
    rows = [(tag("code", field), tag("code", str(spec))) for field, spec in fields]
    length = loader.get("coverage", {}).get("length")
    title = tag("h3", loader["name"], tag("small", f" {length:,} batches") if length else None)
    return [title, table(f"Batches of {loader['name']}", ("Field", "Spec"), rows)]


def _collectives(columns: list[dict[str, Any]] | None) -> Markup | None:
    if not columns:
        return None
    rows = []
    for row in range(max(len(column["calls"]) for column in columns)):
        calls = [next(iter(column["calls"][row:]), None) for column in columns]
        differs = len({call and call["what"] for call in calls}) > 1
        cells: list[Content] = [
            [
                tag("mark" if differs else "span", call["what"] if call else "nothing more"),
                call and tag("small", f"{Location(call['file'], call['line'])}"),
            ]
            for call in calls
        ]
        rows.append([str(columns[0]["first"] + row + 1), *cells])
    return table("Collectives of each rank", ("Call", *(each["name"] for each in columns)), rows)


def _unreached(blocks: list[dict[str, Any]]) -> Markup | None:
    rows = [
        (
            Location(block["file"], block["line"]).up_to(block["end_line"]),
            tag("code", linecache.getline(block["file"], block["line"]).strip()),
        )
        for block in blocks[:_MAX_ITEMS]
    ]
    listed = table("Code that never ran", ("Lines", "Starts with"), rows)
    return (
        tag("details", tag("summary", f"Blocks that never ran: {len(blocks):,}"), listed)
        if rows
        else None
    )
