"""The code that reads a generator in which the steps are made, as `for loss in fit():` does.

The generator's own loop makes the jumps, and its reader gets no items for the skipped steps.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterable
from types import GeneratorType

from shapespec.report.locations import Location, is_user_file, location_of
from shapespec.run.job import frames
from shapespec.run.job.counted import Numbered
from shapespec.run.kernel.session import Session
from shapespec.run.skipping import iterators
from shapespec.run.skipping.progress import Loop


def is_waiting(loop: Loop) -> bool:
    is_numbered = type(loop.iterator) in (enumerate, Numbered)
    source = iterators.parts_of(loop.iterator)[0] if is_numbered else loop.iterator
    return type(source) is GeneratorType and source.gi_running


def open_count(reader: Loop) -> None:
    """Let a jump move the count of its `enumerate`."""
    if type(reader.iterator) is enumerate:
        reader.iterator = Numbered(reader.iterator)


def counts(loops: Iterable[Loop]) -> list[object]:
    return [loop.iterator.count for loop in loops if type(loop.iterator) is Numbered]


def unfollowed(running: Iterable[Loop]) -> set[Location]:
    """The lines that read such a generator in another way, as with `list`."""
    followed = {loop.frame for loop in running if is_waiting(loop)}
    found, is_reading = set(), False
    for frame in frames.user_frames():
        if is_reading and frame not in followed:
            found.add(location_of(frame))
        is_reading = bool(frame.f_code.co_flags & inspect.CO_GENERATOR)
    return found


def name_unscanned(session: Session, loop: Loop) -> None:
    """Say so where a loop trains on a stream that is no loader of ours."""
    sources = iterators.sources(loop.iterator)
    if loop.is_outer or not is_user_file(loop.file) or not any(map(_is_stream, sources)):
        return
    assert isinstance(loop.source, ast.For)
    session.assume(
        f"`{ast.unparse(loop.source.iter)}` is no loader that can be scanned, so only the batches "
        "of the steps that ran were checked",
        Location(loop.file, loop.source.lineno),
    )


def _is_stream(source: object) -> bool:
    is_counter = iterators.turns_left(source) is not None
    return not is_counter and not (type(source) is GeneratorType and source.gi_running)
