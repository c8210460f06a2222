"""Reports as text for people."""

from __future__ import annotations

import linecache
from collections.abc import Iterator

from shapespec.report.codes import INCONCLUSIVE
from shapespec.report.findings import Finding, Report
from shapespec.report.locations import Location, display_path
from shapespec.report.notebooks import place_of

StyledLine = tuple[str, str]  # a style name for a terminal, and the text

_STYLES = {
    "ok": "bold green",
    "error": "bold red",
    "failed": "bold red",
    "warning": "bold yellow",
    "inconclusive": "bold magenta",
}
_MAX_LINE = 500
_MAX_ASSUMPTIONS = 12


def printable(text: str) -> str:
    """One line in which control characters are spelt out, so that a terminal obeys none."""
    if len(text) > _MAX_LINE:
        text = text[:_MAX_LINE] + " ..."
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text.expandtabs(4))
    # CI runners obey these markers in a log.
    if text.lstrip().startswith("::"):
        text = text.replace("::", ": :", 1)
    return text.replace("##[", "## [")


def plural(count: int, noun: str, nouns: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def format_flops(count: float) -> str:
    for prefix in ("", "k", "M", "G", "T", "P"):
        if count < 999.5:
            return f"{count:.3g} {prefix}FLOP"
        count /= 1000
    return f"{count:,.1f} EFLOP"


def format_seconds(seconds: float) -> str:
    units = (2 * 86_400, 86_400, "days"), (5400, 3600, "hours"), (90, 60, "minutes"), (1, 1, "s")
    size, unit = next((each[1:] for each in units if seconds >= each[0]), (1e-3, "ms"))
    return (
        f"{seconds / size:,.0f} {unit}" if seconds / size >= 10 else f"{seconds / size:.2g} {unit}"
    )


def source_line(file: str, line: int) -> str:
    """As the user wrote it, also where it is a notebook's magic."""
    return place.text if (place := place_of(file, line)) else linecache.getline(file, line)


def finding_lines(finding: Finding) -> list[StyledLine]:
    label = "inconclusive" if finding.code in INCONCLUSIVE else finding.severity
    first, *rest = finding.message.splitlines() or [""]
    lines = [(_STYLES[label], f"{label}[{finding.code}]: {first}")]
    lines += [("", f"  {line}") for line in rest]
    if finding.file is not None:
        where = Location(finding.file, finding.line) if finding.line else display_path(finding.file)
        lines.append(("blue", f"  --> {where}"))
        if finding.line and (source := source_line(finding.file, finding.line).strip()):
            lines.append(("", f"   |     {source}"))
    lines += [("", f"  {note}") for note in finding.notes]
    if finding.help:
        lines.append(("cyan", f"  help: {finding.help}"))
    return [(style, printable(text)) for style, text in lines]


def report_lines(report: Report) -> Iterator[StyledLine]:
    for finding in report.findings:
        yield from finding_lines(finding)
        yield "", ""
    assumptions = report.assumptions[:_MAX_ASSUMPTIONS]
    if hidden := len(report.assumptions) - len(assumptions):
        assumptions.append(f"and {hidden} more, which --json lists")
    for title, lines in {**report.sections, "assumptions": assumptions}.items():
        if lines:
            yield "bold", printable(f"{title}:")
            yield from (("", printable(f"  {line}")) for line in lines)
            yield "", ""
    summary = f": {report.summary}" if report.summary else ""
    yield _STYLES[report.status], printable(report.status + summary)
