"""The one record of what a run has left out, and of the state that may be off because of it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any
from weakref import WeakKeyDictionary

from shapespec.report.locations import Location, user_location
from shapespec.run.job import frames
from shapespec.run.job.formulas import Formula
from shapespec.run.job.open_files import Opened
from shapespec.run.loaders.records import Cut
from shapespec.run.skipping.state import Path, Slot

_MAX_PLACES = 64


@dataclass
class Shortfall:
    """Of the loop over a shortened pass."""

    before: dict[Path, float]  # its variables, as the pass began
    is_own: bool  # whether the job asks for the batches, and not a library
    grown: set[Path] = field(default_factory=set)
    changed: set[Path] = field(default_factory=set)  # short, unless each turn sets them anew


@dataclass
class Doubts:
    # The variables that the traced steps were changing, by what a jump has made of them.
    exact: set[Path] = field(default_factory=set)
    rough: set[Path] = field(default_factory=set)  # only its floats or its elements may be off
    wrong: set[Path] = field(default_factory=set)  # even its size or its count may be
    erratic: set[Path] = field(default_factory=set)  # wrong, unless each step sets it anew
    unforeseen: set[Formula] = field(default_factory=set)  # tests that may have changed sides
    closing_in: set[Formula] = field(default_factory=set)  # likely did
    left_behind: set[Formula] = field(default_factory=set)  # read a counter that was not moved
    short_lines: set[Location] = field(default_factory=set)  # got too few of their items
    shortfalls: dict[frames.Stack, Shortfall] = field(default_factory=dict)  # see `Cut.stack`
    has_jumped: bool = False
    skipped_branches: bool = False  # which may have written files
    started: float = field(default_factory=time.time)

    def begin_pass(self, slots: Callable[[], dict[Path, Slot]]) -> None:
        stack = frames.user_stack()
        if stack not in self.shortfalls and len(self.shortfalls) < _MAX_PLACES:
            numbers = {path: slot.number for path, slot in slots().items()}
            self.shortfalls[stack] = Shortfall(numbers, frames.asking_frame() is not None)

    def note_cut(self, cut: Cut, slots: Callable[[], dict[Path, Slot]]) -> None:
        if (found := self.shortfalls.get(cut.stack)) is not None and found.before:
            before, found.before = found.before, {}
            for path, slot in slots().items():
                if before.get(path, slot.number) != slot.number and slot.kind != "token":
                    has_grown = slot.kind in ("list", "size") and slot.number > before[path]
                    if has_grown or not isinstance(slot.number, float):
                        (found.grown if has_grown else found.changed).add(path)


class Logs:
    """The files that the steps write bit by bit. A line that reads one after a jump is short."""

    def __init__(self, doubts: Doubts) -> None:
        self._doubts = doubts
        self._written: WeakKeyDictionary[IO[Any], str] = WeakKeyDictionary()
        self._appended: set[str] = set()
        self._short: set[str] = set()
        self._training: set[Location] = set()  # as `trainer.fit()`, whose logger reads its file

    def note_jump(self) -> None:
        still_open = {path for file, path in list(self._written.items()) if not file.closed}
        self._short |= self._appended | still_open
        self._training |= {Location(code.co_filename, line) for code, line in frames.user_stack()}

    def note_open(self, opened: Opened) -> None:
        file, mode, stream = opened
        if stream is not None and isinstance(file, str | os.PathLike):
            if "a" in mode:
                self._appended.add(os.path.abspath(file))
            elif "r" not in mode:
                self._written[stream] = os.path.abspath(file)
            elif self._short and os.path.abspath(file) in self._short:
                self._doubts.short_lines |= {user_location()} - self._training
