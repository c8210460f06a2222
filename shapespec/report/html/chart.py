"""The memory of a step as a stacked chart. `page.js` reads out the moment under the pointer."""

from __future__ import annotations

import linecache
from collections.abc import Sequence
from typing import Any

from shapespec.report.html.markup import Markup, tag
from shapespec.report.locations import Location
from shapespec.report.text import format_bytes

_ROLES = ("parameters", "optimizer_state", "gradients", "activations")
_HEIGHT = 1000

Moment = dict[str, Any]


def chart(timeline: Sequence[Moment]) -> Markup:
    top = max(moment["bytes"] for moment in timeline)
    peak = next(n for n, moment in enumerate(timeline) if moment["bytes"] == top)
    areas = [_area(timeline, _ROLES[:count], top or 1) for count in range(len(_ROLES), 0, -1)]
    cursor = tag("line", x1=peak + 0.5, x2=peak + 0.5, y1=0, y2=_HEIGHT)
    box = f"0 0 {len(timeline)} {_HEIGHT}"
    picture = tag("svg", areas, cursor, viewBox=box, preserveAspectRatio="none", aria_hidden="true")
    slider = {"aria_valuemin": 0, "aria_valuemax": len(timeline) - 1, "aria_valuenow": peak}
    label = "Memory over one step. The arrow keys move through it."
    return tag(
        "figure",
        tag("div", tag("span", format_bytes(top)), tag("span", "one step →"), class_="axis"),
        tag("div", picture, id="chart", tabindex=0, role="slider", aria_label=label, **slider),
        tag("figcaption", (_caption(moment, n == peak) for n, moment in enumerate(timeline))),
    )


def _area(timeline: Sequence[Moment], roles: Sequence[str], top: int) -> Markup:
    heights = [sum(moment[role] for role in roles) * _HEIGHT // top for moment in timeline]
    outline = "".join(f"V{_HEIGHT - height:d}h1" for height in heights)
    return tag("path", d=Markup(f"M0 {_HEIGHT}{outline}V{_HEIGHT}z"), class_=roles[-1])


def _caption(moment: Moment, is_shown: bool) -> Markup:
    where = Location(moment["file"], moment["line"])
    source = linecache.getline(where.file or "", where.line or 0).strip()
    what = f" at {where}" * bool(where.file) + ", going backward" * moment["is_backward"]
    roles = (
        tag("span", f"{role.replace('_', ' ')} {format_bytes(moment[role])}", class_=f"key {role}")
        for role in _ROLES
    )
    return tag(
        "div",
        tag("p", roles),
        tag("p", tag("b", format_bytes(moment["bytes"])), what, " ", tag("i", moment["module"])),
        tag("code", source),
        hidden=None if is_shown else "",
    )
