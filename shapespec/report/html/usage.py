"""The parts of the page that say where the memory and the work go, and what `fit` has tried."""

from __future__ import annotations

from typing import Any

from shapespec.report.html.chart import chart
from shapespec.report.html.markup import MAX_ROWS, Content, cut, items, table, tag
from shapespec.report.locations import Location
from shapespec.report.modules import folded
from shapespec.report.text import format_apart, format_bytes, format_flops, source_line

_MAX_LINES = 10
_SHOWN_OTHERWISE = ("peak ", "parameters ", "one step", "by ")


def memory(data: dict[str, Any], lines: list[str]) -> Content:
    if not data:
        return None
    picture = chart(data) if data.get("timeline") else None
    return [picture, items([x for x in lines if not x.startswith(_SHOWN_OTHERWISE)]), _lines(data)]


def _share(text: str, part: float, whole: float) -> Content:
    bar = tag("span", class_="bar", style=f"width:{part / whole:.1%}")
    track = tag("span", bar, class_="track")
    return tag("span", track, f"{text}, {part / whole:.0%}", class_="share") if part else None


def _lines(data: dict[str, Any]) -> Content:
    lines = [each for each in data.get("lines", []) if each["bytes"]]
    rows = [
        (
            str(Location(each["file"], each["line"])) if each["file"] else "outside your code",
            _share(format_bytes(each["bytes"]), each["bytes"], data["peak_bytes"]),
            tag("code", source_line(each["file"] or "", each["line"] or 0).strip()),
        )
        for each in lines[:_MAX_LINES]
    ]
    title = tag("h3", "The lines that made what is alive at the peak")
    listed = table(("Line", "Memory", "Source"), rows), cut(len(lines) - len(rows), "line")
    return [title, listed] if rows else None


def modules(memory: dict[str, Any], cost: dict[str, Any]) -> Content:
    sizes = folded((each["name"], each["bytes"]) for each in memory.get("modules", []))
    flops = folded((each["name"], each["flops"]) for each in cost.get("modules", []))
    peak, work = sizes.total() or 1, flops.total() or 1
    names = sorted({*sizes, *flops}, key=lambda name: (-sizes[name], -flops[name], name))
    rows = [
        (
            tag("code", name) if name else "outside any module",
            _share(format_bytes(sizes[name]), sizes[name], peak),
            _share(format_flops(flops[name]), flops[name], work),
        )
        for name in names[:MAX_ROWS]
    ]
    order = "Sorted by memory at the peak, largest first, then by FLOPs."
    order += " A * adds up the layers of a stack." * any("*" in name for name in names)
    listed = table(("Module", "Memory at the peak", "FLOPs"), rows)
    rest = cut(len(names) - len(rows), "module")
    return [tag("p", order, class_="note"), listed, rest] if any(names) else None


def trials(details: dict[str, Any]) -> Content:
    """Each figure is counted as the limit is: with the reserve on a card, else without."""
    if "limit_bytes" not in details:
        return None
    limit, ordered = details["limit_bytes"], sorted(details["trials"], key=lambda x: x["number"])
    rows = [
        (
            tag("code", details["argument"].replace("{}", str(each["number"]))),
            each["outcome"] + ", and not for memory" * (each["outcome"] == "fails"),
            " of ".join(format_apart(each["needed_bytes"], limit)) * (each["outcome"] != "fails"),
        )
        for each in ordered
    ]
    marked = [each["number"] == details["largest"] for each in ordered]
    needs = "Needs, with the reserve" if details["counts_reserve"] else "Peak"
    return table(("Argument", "Outcome", needs), rows, marked)
