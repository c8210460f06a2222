"""The code that reads a generator in which the steps are made, as `for loss in fit():` does.

The generator's own loop makes the jumps, and its reader gets no items for the skipped steps.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from types import FrameType, GeneratorType

from shapespec.report.locations import is_user_file
from shapespec.run.late import iterators
from shapespec.run.late.counted import Numbered
from shapespec.run.late.progress import Loop


class Readers:
    def __init__(self) -> None:
        self.keys: set[object] = set()  # of the loops that have waited for a step

    def waits(self, loop: Loop) -> bool:
        """Whether a loop is such a reader. Its `enumerate` is made movable."""
        if not _is_waiting(loop):
            return False
        if type(loop.iterator) is enumerate:
            loop.iterator = Numbered(loop.iterator)
        self.keys.add(loop.key)
        return True


def counts(loops: Iterable[Loop]) -> list[object]:
    return [loop.iterator.count for loop in loops if type(loop.iterator) is Numbered]


def unfollowed(jumping: Loop, running: Iterable[Loop]) -> set[tuple[str, int]]:
    """The lines that read such a generator in another way, as with `list`."""
    followed = {loop.frame for loop in running if _is_waiting(loop)}
    found, is_reading = set(), False
    frame: FrameType | None = jumping.frame
    while frame is not None:
        if is_user_file(file := frame.f_code.co_filename):
            if is_reading and frame not in followed:
                found.add((file, frame.f_lineno))
            is_reading = bool(frame.f_code.co_flags & inspect.CO_GENERATOR)
        frame = frame.f_back
    return found


def _is_waiting(loop: Loop) -> bool:
    is_numbered = type(loop.iterator) in (enumerate, Numbered)
    source = iterators.parts_of(loop.iterator)[0] if is_numbered else loop.iterator
    return type(source) is GeneratorType and source.gi_running
