"""A report's `coverage` in the user's terms."""

from __future__ import annotations

from typing import Any

from shapespec.report.findings import Report
from shapespec.report.text import plural

PARTS = ("evaluation", "save", "end")
_MAX_SPANS = 12


def what_ran(report: Report) -> str:
    """As in "ran 22 of 939 steps, the evaluation and the end". Empty if no step ran."""
    data = report.details.get("coverage")
    if not data or not data["steps"]:
        return ""
    if report.status != "ok":  # one of the other parts may be what went wrong
        return f"ran {_steps(data) if data['total_steps'] else plural(_count(data), 'step')}"
    parts = [_steps(data), *(f"the {part}" for part in data.get("parts", ()))]
    parts += ["a restart"] * data["restarted"]
    return "ran " + " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def which_steps(data: dict[str, Any]) -> str:
    spans = [f"{a:,}" if a == b else f"{a:,}-{b:,}" for a, b in data["steps"]]
    if len(spans) > _MAX_SPANS:
        spans[_MAX_SPANS - 2 : -1] = ["..."]
    return f"step{'s' * (_count(data) != 1)} {', '.join(spans)}"


def _count(data: dict[str, Any]) -> int:
    return sum(last - first + 1 for first, last in data["steps"])


def _steps(data: dict[str, Any]) -> str:
    count, total = _count(data), data["total_steps"]
    if total is None:
        whole = "an endless loop" if data["is_endless"] else "an unknown number"
        return f"{plural(count, 'step')} of {whole}"
    if count >= total:
        return "its only step" if count == 1 else f"all {count:,} steps"
    return f"{count:,} of {total:,} steps"
