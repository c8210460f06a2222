"""Noticing a generator or other iterator that an epoch loop reads again after its end.

Nothing hears of a `for` that finds its iterator empty. So while the loop's body runs we note the
iterator and the epoch, and at the end look whether the epoch went on while the iterator stayed.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from shapespec.report.locations import Location
from shapespec.run.job import frames, loops
from shapespec.run.loaders import reading_loops

_MAX_WATCHED = 16


@dataclass
class _Sighting:
    iterator: Any
    name: str
    location: Location
    epoch_frame: FrameType
    epoch_name: str
    epoch: int
    recurred: bool = False


class ReuseWatch:
    def __init__(self) -> None:
        self._sightings: dict[Location, _Sighting] = {}

    def look(self) -> None:
        """Call this while the body of a loop over batches may be running."""
        inner: tuple[FrameType, ast.For] | None = None
        for frame in frames.user_frames():
            for node in reversed(loops.statements_around(frame.f_code.co_filename, frame.f_lineno)):
                if isinstance(node, (ast.If, ast.While)):
                    inner = None  # an epoch may skip the loop on purpose
                elif isinstance(node, ast.For):
                    if inner is not None:
                        self._note(*inner, frame, node)
                    inner = (frame, node) if reading_loops.runs_through(node) else None

    def _note(self, frame: FrameType, loop: ast.For, outer: FrameType, epochs: ast.For) -> None:
        counting = loops.counters(epochs) & loops.names_in(epochs.target)
        source = loops.iterated(loop)
        iterator = loops.value_of(source, frames.variables(frame)) if counting else None
        # A class of the user's may start afresh in `__iter__`; then it gets no warning.
        if not isinstance(iterator, Iterator):
            return
        if any(isinstance(step, ast.Continue) for step in _outside(epochs, loop)):
            return
        (name,) = counting
        epoch = frames.variables(outer).get(name)
        where = Location(frame.f_code.co_filename, loop.lineno)
        known = self._sightings.get(where)
        if known is not None:
            known.recurred |= known.epoch != epoch or known.iterator is not iterator
        elif type(epoch) is int and len(self._sightings) < _MAX_WATCHED:
            label = loops.dotted(source) or ""
            self._sightings[where] = _Sighting(iterator, label, where, outer, name, epoch)

    def used_up(self) -> Iterator[tuple[str, Location]]:
        sightings, self._sightings = self._sightings, {}
        for seen in sightings.values():
            now = frames.variables(seen.epoch_frame)
            epoch = now.get(seen.epoch_name)
            held = [*now.values(), *getattr(now.get("self"), "__dict__", {}).values()]
            still_held = any(value is seen.iterator for value in held)
            if not seen.recurred and still_held and type(epoch) is int and epoch > seen.epoch:
                yield f"`{seen.name}`", seen.location


def _outside(outer: ast.For, inner: ast.For) -> set[ast.stmt]:
    return set(loops.statements_in(outer)) - set(loops.statements_in(inner))
