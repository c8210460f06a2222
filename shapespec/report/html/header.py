"""The top of the page: the answer, and the command and the card that it is about."""

from __future__ import annotations

from collections.abc import Iterator

from shapespec.report import headlines
from shapespec.report.findings import Report
from shapespec.report.html.markup import Content, Markup, tag
from shapespec.report.text import format_apart, format_bytes, plural


def header(report: Report) -> Content:
    badge = tag("span", report.status, class_=f"badge {report.status}")
    facts = ([tag("dt", name), tag("dd", text)] for name, text in _facts(report) if text)
    return [tag("h1", badge, " ", _answer(report)), tag("dl", facts)]


def _answer(report: Report) -> Content:
    details = report.details
    if (largest := details.get("largest")) and "argument" in details:
        argument = tag("code", details["argument"].replace("{}", str(largest)))
        return [argument, " is the largest that fits"]
    text = headlines.verdict(report)
    return text[:1].upper() + text[1:]


def _facts(report: Report) -> Iterator[tuple[str, Content]]:
    details = report.details
    is_fit = bool(details.get("largest")) and "argument" in details
    if is_fit:
        yield "Needs", _needs(report)
    yield "Command", tag("code", details["command"]) if "command" in details else None
    if card := details.get("gpu"):
        yield "Card", f"{card['name']}, with {format_bytes(card['memory_bytes'])}"
    elif "gpu" in details:
        yield "Card", ["None was named; ", tag("code", "--gpu"), " names one"]
    yield "Ranks", headlines.ranks_run(report)
    yield "Peak", None if is_fit else headlines.peak(report)
    yield "Time", headlines.step_time(report) if report.status == "ok" else None
    if held := details.get("held_back"):
        yield "Held back", plural(len(held), "request or program", "requests and programs")


def _needs(report: Report) -> Markup:
    details = report.details
    needed = details["limit_bytes"] - details["headroom_bytes"]
    text, limit = format_apart(needed, details["limit_bytes"])
    reserve = format_bytes(needed - report.peak_bytes)
    rest = f" of {limit}, which leaves {format_bytes(details['headroom_bytes'])}. "
    if details["counts_reserve"]:
        rest += f"That is a peak of {format_bytes(report.peak_bytes)} and a reserve of {reserve}."
    else:
        rest += "That is the peak alone, as --max-memory counts no reserve."
    return tag("span", tag("b", text), rest)
