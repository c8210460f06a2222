"""The text of a whole report: findings, then sections, and the verdict as the last line.

A dry run has many sections. Its short text has a line or two for those that qualify the verdict.
"""

from __future__ import annotations

from collections.abc import Iterator

from shapespec.report import headlines
from shapespec.report.findings import Report
from shapespec.report.text import STYLES, StyledLine, finding_lines, plural, printable

Sections = dict[str, list[str]]

_MAX_ASSUMPTIONS = 12
# A dry run's short text sums these up or leaves them out. Other sections are what was asked for.
_DETAILS = (
    *("ranks", "ranks chosen", "memory", "cost", "compile", "data", "loaders", "network", "files"),
    *("held back", "late code", "not reached", "coverage", "runs", "assumptions"),
)


def report_lines(report: Report, *, verbose: bool = False) -> Iterator[StyledLine]:
    for finding in report.findings:
        yield from finding_lines(finding)
        yield "", ""
    is_short = "coverage" in report.details and not verbose
    for title, lines in _sections(report, verbose, is_short).items():
        if lines:
            yield "bold", printable(f"{title}:")
            yield from (("", printable(f"  {line}")) for line in lines)
            yield "", ""
    if is_short:
        yield from (("", printable(f"{label}: {text}")) for label, text in _facts(report) if text)
    verdict = headlines.verdict(report)
    yield STYLES[report.status], printable(report.status + f": {verdict}" * bool(verdict))


def _sections(report: Report, verbose: bool, is_short: bool) -> Sections:
    assumed = report.assumptions
    if not verbose and len(assumed) > _MAX_ASSUMPTIONS:
        hidden = len(assumed) - _MAX_ASSUMPTIONS
        assumed = [*assumed[:_MAX_ASSUMPTIONS], f"and {hidden:,} more, which -v lists"]
    chosen = headlines.why_chosen(report)
    sections = {"ranks chosen": chosen, **report.sections, "assumptions": assumed}
    if not is_short:
        return sections
    wanted = {"memory"} if _lacks_memory(report) else set()
    return {title: x for title, x in sections.items() if title not in _DETAILS or title in wanted}


def _lacks_memory(report: Report) -> bool:
    """Then what takes the memory is needed to act on the finding."""
    return any(found.code == "out-of-memory" for found in report.findings)


def _facts(report: Report) -> Iterator[tuple[str, str | None]]:
    """At most 13 lines."""
    sections, details = report.sections, report.details
    yield "ranks", headlines.ranks_run(report)
    is_told = _lacks_memory(report) or details.get("largest")
    yield "peak", None if is_told else headlines.peak(report)
    yield "time", headlines.step_time(report) if report.status == "ok" else None
    yield "compile", next(iter(sections.get("compile", [])), None)
    files = details.get("files", {})
    fates = [f"{fate} {plural(len(paths), 'new file')}" for fate, paths in files.items() if paths]
    yield "files", ", ".join(fates)
    held, unreached = len(details.get("held_back", [])), len(details.get("unreached", []))
    yield from _first("held back", sections.get("held back", []), 3, held)
    yield from _first("late code", sections.get("late code", []), 2)
    yield from _first("not reached", sections.get("not reached", []), 1, unreached)
    yield from _first("assumed", report.assumptions, 2)


def _first(label: str, lines: list[str], most: int, total: int = 0) -> Iterator[tuple[str, str]]:
    shown = lines[:most]
    more = (total or len(lines)) - len(shown)
    for number, line in enumerate(shown, 1):
        yield label, line + f" (and {more:,} more; see -v)" * (more > 0 and number == len(shown))
