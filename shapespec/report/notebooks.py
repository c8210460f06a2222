"""Reading a Jupyter notebook, and naming its lines.

A run sees a notebook as one file: each code cell is a heading line and then its own lines. Reports
turn a line of that file back into a cell and a line in it. Cells count from 1, text cells included.
"""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from shapespec.core.errors import UsageError

_MAX_BYTES = 256 << 20  # outputs may hold pictures
_SOURCE_KEY = re.compile(r'\s*"source":')
_NOT_RUN = ("skip-execution", "raises-exception")  # tags, as for nbconvert


@dataclass(frozen=True)
class Cell:
    number: int
    heading: int  # its line in the one file
    lines: list[str]


class Place(NamedTuple):
    cell: Cell
    line: int

    def __str__(self) -> str:
        return f"cell {self.cell.number}:{self.line}"

    @property
    def text(self) -> str:
        return self.cell.lines[self.line - 1]


def is_notebook(file: object) -> bool:
    return isinstance(file, str) and file.lower().endswith(".ipynb")


def code_cells(file: str) -> list[Cell]:
    try:
        facts = os.stat(file)
        if facts.st_size > _MAX_BYTES:
            raise UsageError(f"{file} is larger than {_MAX_BYTES >> 20} MiB; clear its outputs")
        return _read(os.path.abspath(file), facts.st_mtime_ns, facts.st_size)
    except OSError as error:
        raise UsageError(f"can't read {file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not a notebook that can be read: {error}") from None


def place_of(file: str | None, line: int | None) -> Place | None:
    """None for a file that is no notebook."""
    if not file or not line or not is_notebook(file):
        return None
    try:
        cell = next((each for each in reversed(code_cells(file)) if each.heading <= line), None)
    except UsageError:  # it has changed since the run
        return None
    return None if cell is None else Place(cell, min(max(line - cell.heading, 1), len(cell.lines)))


def with_cells(data: Any) -> Any:
    """JSON data in which each `line` of a notebook counts from the start of its `cell`."""
    if isinstance(data, list):
        return list(map(with_cells, data))
    if not isinstance(data, dict):
        return data
    new = {key: with_cells(value) for key, value in data.items()}
    if is_notebook(file := data.get("file")):
        for prefix in ("", "end_"):
            if place := place_of(file, data.get(f"{prefix}line")):
                new |= {f"{prefix}cell": place.cell.number, f"{prefix}line": place.line}
    return new


def line_on_disk(file: str, place: Place) -> int | None:
    """Where the JSON holds this line, if it has one line for each, as Jupyter writes it."""
    with open(file, encoding="utf-8", errors="replace") as stream:
        lines = stream.readlines()
    starts = [number for number, text in enumerate(lines, 1) if _SOURCE_KEY.match(text)]
    if len(starts) < place.cell.number:
        return None
    start = starts[place.cell.number - 1]
    return start + place.line * lines[start - 1].rstrip().endswith("[")


@lru_cache(maxsize=4)
def _read(file: str, *version: int) -> list[Cell]:
    with open(file, "rb") as stream:
        notebook = json.load(stream)
    match notebook:
        case {"metadata": {"kernelspec": {"language": str(language)}}} if (
            not language.lower().startswith("python")
        ):
            raise ValueError(f"its kernel runs {language}, and not Python")
        case {"cells": list(cells)}:
            return _code_in(cells)
    raise ValueError("it has no list of cells; save it with Jupyter 4 or later")


def _code_in(cells: list[Any]) -> list[Cell]:
    found, heading = [], 1
    for number, cell in enumerate(cells, 1):
        match cell:
            case {"metadata": {"tags": list(tags)}} if any(tag in tags for tag in _NOT_RUN):
                pass
            case {"cell_type": "code", "source": str(source) | list(source)} if all(
                isinstance(part, str) for part in source
            ):
                found.append(Cell(number, heading, re.split(r"\r\n|\r|\n", "".join(source))))
                heading += 1 + len(found[-1].lines)
            case {"cell_type": "markdown" | "raw"}:
                pass
            case _:
                raise ValueError(f"cell {number} has no type or no source that Jupyter knows")
    return found
