"""The memory of a step as a stacked chart. `page.js` reads out the moment under the pointer."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from shapespec.report.html.markup import Markup, tag
from shapespec.report.locations import Location
from shapespec.report.text import format_bytes, source_line

_ROLES = ("parameters", "optimizer_state", "gradients", "activations")
_HEIGHT = 1000

Moment = dict[str, Any]


def chart(memory: dict[str, Any]) -> Markup:
    timeline: list[Moment] = memory["timeline"]
    top = max(moment["bytes"] for moment in timeline)
    peak = next(n for n, moment in enumerate(timeline) if moment["bytes"] == top)
    phases = groupby(timeline, lambda moment: moment.get("phase", ""))
    columns = [_phase(name, list(moments), top or 1) for name, moments in phases]
    captions = [
        _caption(moment, memory if n == peak else None) for n, moment in enumerate(timeline)
    ]
    trains = any(moment.get("phase") in ("backward", "step") for moment in timeline)
    title = "one training step" if trains else "around the peak"
    slider = {"aria_valuemin": 0, "aria_valuemax": len(timeline) - 1, "aria_valuenow": peak}
    label = "Memory over one step. The arrow keys move through it."
    return tag(
        "figure",
        tag("div", tag("span", format_bytes(top)), tag("span", f"{title} →"), class_="axis"),
        tag("div", columns, id="chart", tabindex=0, role="slider", aria_label=label, **slider),
        tag("figcaption", captions),
    )


def _phase(name: str, moments: Sequence[Moment], top: int) -> Markup:
    """Each has a picture of its own, so that a short one can be as wide as its name."""
    areas = [_area(moments, _ROLES[:count], top) for count in range(len(_ROLES), 0, -1)]
    cursor = tag("line", x1=-1, x2=-1, y1=0, y2=_HEIGHT)
    box = f"0 0 {len(moments)} {_HEIGHT}"
    picture = tag("svg", areas, cursor, viewBox=box, preserveAspectRatio="none", aria_hidden="true")
    return tag("div", picture, tag("span", name), class_="phase", style=f"flex-grow:{len(moments)}")


def _area(moments: Sequence[Moment], roles: Sequence[str], top: int) -> Markup:
    heights = [sum(moment[role] for role in roles) * _HEIGHT // top for moment in moments]
    outline = "".join(f"V{_HEIGHT - height:d}h1" for height in heights)
    return tag("path", d=Markup(f"M0 {_HEIGHT}{outline}V{_HEIGHT}z"), class_=roles[-1])


def _caption(moment: Moment, peak: dict[str, Any] | None) -> Markup:
    """The peak has the line that the rest of the report gives for it."""
    where = Location((peak or moment)["file"], (peak or moment)["line"])
    what = ", the peak" * bool(peak)
    if where.file:
        what += (
            f", for the gradient of {where}"
            if moment["is_backward"] and not peak
            else f", at {where}"
        )
    roles = (
        tag("span", f"{role.replace('_', ' ')} {format_bytes(moment[role])}", class_=f"key {role}")
        for role in _ROLES
    )
    return tag(
        "div",
        tag("p", roles),
        tag("p", tag("b", format_bytes(moment["bytes"])), what, " ", tag("i", moment["module"])),
        tag("code", source_line(where.file or "", where.line or 0).strip()),
        hidden=None if peak else "",
    )
