"""The page as a whole, and the order of its sections."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator
from html import escape
from importlib.resources import files

from shapespec.report.findings import Report
from shapespec.report.headlines import why_chosen
from shapespec.report.html import data, source, usage
from shapespec.report.html.compiling import compilations
from shapespec.report.html.curve import curve
from shapespec.report.html.hang import collectives
from shapespec.report.html.header import header
from shapespec.report.html.markup import Content, Markup, items, joined, tag
from shapespec.report.locations import display_path

# Sections of the text whose data the page shows in its own way.
_TOLD_ELSEWHERE = ("data", "loaders", "not reached", "files", "runs")


def page(report: Report) -> str:
    style, script = (files(__package__).joinpath(f"page.{x}").read_text() for x in ("css", "js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    sections = [(title, x) for title, parts in _sections(report) if (x := joined(parts))]
    links = (tag("a", title, href=f"#s{n}") for n, (title, _) in enumerate(sections))
    top = tag("header", header(report), tag("nav", links, aria_label="Sections"))
    body = (
        tag("section", tag("h2", title), parts, id=f"s{n}")
        for n, (title, parts) in enumerate(sections)
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>shapespec: {report.status}</title><style>{style}</style></head>"
        f"<body>{top}{tag('main', body)}<script>{script}</script></body></html>\n"
    )


def framed(report: Report) -> str:
    """The page in a frame, so that its styles and its script can't reach what is around it."""
    height = min(18 + 16 * len(report.findings) + 4 * len(report.sections), 40)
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


def _sections(report: Report) -> Iterator[tuple[str, Content]]:
    """What the command was asked for comes first."""
    details, shapes = report.details, report.details.get("shapes", [])
    elsewhere = {*_TOLD_ELSEWHERE, *(display_path(each["file"]) for each in shapes)}
    texts = {title: lines for title, lines in report.sections.items() if title not in elsewhere}
    memory = details.get("memory", {})
    yield "Findings", source.findings(report.findings)
    yield "Collectives", collectives(details.get("ranks", {}).get("collectives"))
    yield "Runs", usage.trials(details)
    yield "Shapes", source.shapes(shapes)
    yield "Memory", usage.memory(memory, texts.pop("memory", []))
    yield "Modules", usage.modules(memory, details.get("cost", {}))
    yield "Cost", items(texts.pop("cost", []))
    yield "Compile", compilations(details.get("compile", {}), texts.pop("compile", []))
    yield "Learning rate", map(curve, details.get("learning_rate", []))
    yield "Samples", data.samples(details.get("data", []))
    yield "Loaders", data.loaders(details.get("loaders", []))
    yield "Ranks", items([*why_chosen(report), *texts.pop("ranks", [])])
    for title, lines in texts.items():
        yield title[:1].upper() + title[1:] if "." not in title else title, items(lines)
    yield "Not reached", source.unreached(details.get("unreached", []))
    yield "Assumptions", items(report.assumptions)
    new_files = details.get("files")  # `inspect` has their number there
    for fate, paths in new_files.items() if isinstance(new_files, dict) else ():
        yield f"{fate.capitalize()} files", items([*map(display_path, paths)])
