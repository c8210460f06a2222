"""The learning rate over a job's steps, as a line."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any

from shapespec.report.html.markup import Markup, tag
from shapespec.report.locations import Location
from shapespec.report.text import plural

_SIZE, _MARGIN = 1000, 30
_WIDEST_GAP = 0.02  # of the job; across a wider one the rate is not known


def curve(data: dict[str, Any]) -> Markup | None:
    points: Sequence[Sequence[float]] = data["points"]
    if len(points) < 2:
        return None
    (first, start), (last, end) = points[0], points[-1]
    top = max(rate for _, rate in points)

    def is_unknown(pair: tuple[Sequence[float], ...]) -> bool:
        (before, was), (after, now) = pair
        return was != now and after - before > max(_WIDEST_GAP * (last - first), 1)

    def place(step: float, rate: float) -> str:
        x, y = (step - first) / (last - first or 1), 1 - rate / (top or 1)
        return f"{x * _SIZE:.1f},{y * _SIZE:.1f}"

    lines, has_gaps = [], False
    for unknown, group in groupby(pairwise(points), is_unknown):
        pairs, has_gaps = list(group), has_gaps or unknown
        corners = " ".join(place(*point) for point in (pairs[0][0], *(b for _, b in pairs)))
        lines.append(tag("polyline", points=corners, class_="unknown" if unknown else None))
    text = f"From {start:.3g} at step {first:,} to {end:.3g} at step {last:,}, at most {top:.3g}."
    box = f"0 {-_MARGIN} {_SIZE} {_SIZE + 2 * _MARGIN}"
    return tag(
        "figure",
        tag(
            "div",
            tag("span", f"{top:.3g}"),
            tag("span", f"{plural(int(last), 'step')} →"),
            class_="axis",
        ),
        tag("svg", lines, viewBox=box, preserveAspectRatio="none", aria_hidden="true"),
        tag(
            "figcaption",
            text,
            " A dashed line crosses steps that were skipped." * has_gaps,
            " ",
            tag("span", str(Location(data["file"], data["line"])), class_="where"),
        ),
        class_="curve",
    )
