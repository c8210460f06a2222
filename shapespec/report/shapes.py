"""A report's `shapes` as comments on the lines of the source."""

from __future__ import annotations

import linecache
from collections.abc import Iterator
from typing import Any


def comments_by_file(shapes: list[dict[str, Any]]) -> dict[str, dict[int, str]]:
    lines: dict[str, dict[int, list[dict[str, Any]]]] = {}
    for each in shapes:
        lines.setdefault(each["file"], {}).setdefault(each["line"], []).append(each)
    return {
        file: {number: _comment(found) for number, found in by_line.items()}
        for file, by_line in lines.items()
    }


def annotated(file: str, comments: dict[int, str]) -> Iterator[str]:
    for number, text in enumerate(linecache.getlines(file), 1):
        comment = f"  # {comments[number]}" if number in comments else ""
        yield f"{number:4} {text.rstrip()}{comment}"


def _comment(found: list[dict[str, Any]]) -> str:
    def text(each: dict[str, Any]) -> str:
        varying = ", ".join(f"{name} is {sizes}" for name, sizes in each["varying"].items())
        return str(each["spec"]) + f" ({varying})" * bool(varying)

    if len(found) == 1 and found[0]["name"].isidentifier():
        return text(found[0])
    return "; ".join(f"{each['name']}: {text(each)}" for each in found)
