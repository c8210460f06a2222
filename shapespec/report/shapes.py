"""A report's `shapes` as comments on the lines of the source."""

from __future__ import annotations

import linecache
from collections.abc import Iterable, Iterator
from typing import Any

from shapespec.report.notebooks import place_of


def comments_by_file(shapes: list[dict[str, Any]]) -> dict[str, dict[int, str]]:
    lines: dict[str, dict[int, list[dict[str, Any]]]] = {}
    for each in shapes:
        lines.setdefault(each["file"], {}).setdefault(each["line"], []).append(each)
    return {
        file: {number: _comment(found) for number, found in by_line.items()}
        for file, by_line in lines.items()
    }


def numbered_lines(file: str, numbers: Iterable[int]) -> Iterator[tuple[int, str, str]]:
    """Each line's number, the number to show and its text. A notebook's cells have headings."""
    for number in numbers:
        text, place = linecache.getline(file, number), place_of(file, number)
        if text and place is None:
            yield number, str(number), text
        elif place is not None and number == place.cell.heading:
            yield number, "", f"# cell {place.cell.number}"
        elif place is not None:
            yield number, str(place.line), place.text


def annotated(file: str, comments: dict[int, str]) -> Iterator[str]:
    for number, label, text in numbered_lines(file, range(1, len(linecache.getlines(file)) + 1)):
        comment = f"  # {comments[number]}" if number in comments else ""
        yield f"{label:>4} {text.rstrip()}{comment}"


def _comment(found: list[dict[str, Any]]) -> str:
    def text(each: dict[str, Any]) -> str:
        varying = ", ".join(f"{name} is {sizes}" for name, sizes in each["varying"].items())
        return str(each["spec"]) + f" ({varying})" * bool(varying)

    if len(found) == 1 and found[0]["name"].isidentifier():
        return text(found[0])
    return "; ".join(f"{each['name']}: {text(each)}" for each in found)
