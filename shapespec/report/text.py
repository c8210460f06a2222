"""Numbers and findings as text for people."""

from __future__ import annotations

import linecache
from collections.abc import Iterable

from shapespec.report.codes import INCONCLUSIVE
from shapespec.report.findings import Finding
from shapespec.report.locations import Location, display_path
from shapespec.report.notebooks import place_of

StyledLine = tuple[str, str]  # a style name for a terminal, and the text

STYLES = {
    "ok": "bold green",
    "error": "bold red",
    "failed": "bold red",
    "warning": "bold yellow",
    "inconclusive": "bold magenta",
}
_MAX_LINE = 500
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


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


def format_bytes(count: float, digits: int = 1) -> str:
    power = _power_of(count)
    return f"{count / 1024**power:.{digits if power else 0}f} {_UNITS[power]}"


def format_apart(*sizes: int) -> list[str]:
    """Sizes that are compared, with as many digits as it takes to tell unequal ones apart."""
    units = {size: 1024 ** _power_of(size) for size in sizes}
    for digits in (1, 2, 3):
        if len({round(size / unit, digits) * unit for size, unit in units.items()}) == len(units):
            return [format_bytes(size, digits) for size in sizes]
    return [f"{size:,} B" for size in sizes]


def _power_of(count: float) -> int:
    return sum(count >= 1024**power for power in range(1, len(_UNITS)))


def format_spans(numbers: Iterable[int]) -> str:
    """As in `0, 8-15`."""
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in spans)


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
    lines = [(STYLES[label], f"{label}[{finding.code}]: {first}")]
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
