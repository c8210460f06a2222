"""Leaving out the turns of an inner loop that only repeat each other, as evaluation passes do.

A `for` over a `range` goes straight on to its last turn after two turns that were alike and left
no trace: the same operations and no collective, no more memory, no change to a counter, a list or
a shape anywhere in the job or its modules, and nothing taken from an iterator or a file. The
loop's variable may only be tested or pick the place for a result, and the turn at which such a test
changes sides is run. Short runs and light turns are never worth it.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shapespec.report.locations import Location, is_user_file
from shapespec.run.job import loops
from shapespec.run.job.following import Following
from shapespec.run.job.probes import LoopNode
from shapespec.run.job.rewriting import Function
from shapespec.run.kernel.events import Allocation, Fetch, Release, Turn
from shapespec.run.kernel.session import Session
from shapespec.run.skipping import iterators
from shapespec.run.skipping.conditions import Conditions
from shapespec.run.skipping.progress import Loop
from shapespec.run.skipping.state import Path, Slot

MIN_RUN_OPS = 20_000
_MIN_TURN_OPS, _MIN_TURNS = 200, 8
_MAX_TURNS = 1 << 20
_TAKES_ITEMS = {
    "next",
    "__next__",
    "read",
    "readline",
    "readinto",
    "fromfile",
    "recv",
    "get_nowait",
}
_RANGE_ITERATOR = type(iter(range(0)))


class _Mark(NamedTuple):
    """The run as it was between two turns."""

    ops: int  # outside backward passes, whose count a replay changes
    work: int
    others: tuple[int, ...]
    numbers: dict[Path, int]


class Repeats:
    def __init__(
        self,
        session: Session,
        following: Following,
        conditions: Conditions,
        slots: Callable[[Loop], dict[Path, Slot]],
    ) -> None:
        self.has_skipped = False
        self.left_out: dict[LoopNode, int] = {}  # turns of comprehensions, until they get items
        self._session, self._following, self._conditions = session, following, conditions
        self._slots = slots
        self._bytes = self._fetches = 0
        self._is_listening = False
        self._failures: dict[object, int] = {}
        self._known_costs: dict[object, int] = {}  # of a turn; one like it is enough the next time
        self._streams: dict[ast.For, bool] = {}

    def between_turns(self, loop: Loop) -> None:
        """It sets `loop.marks` to None when the loop needs no more looks."""
        marks, loop.marks = loop.marks or [], None
        if type(loop.iterator) is not _RANGE_ITERATOR or self._failures.get(loop.key, 0) > 2:
            return
        if operator.length_hint(loop.iterator) < _MIN_TURNS or not is_user_file(
            loop.key[0].co_filename
        ):
            return
        ops = self._session.budget.ops
        if loop.turn and ops - loop.first_op < _MIN_TURN_OPS * loop.turn:
            return
        if loop.turn:
            marks.append(self._mark(loop))
            self._session.events.emit(Turn(loop.key))
        costs = {later.ops - earlier.ops for earlier, later in pairwise(marks)}
        if len(marks) < 3 and costs != {self._known_costs.get(loop.key)}:
            loop.marks = marks
            return
        is_alike = len(costs) == 1 and all(mark[2:] == marks[0][2:] for mark in marks)
        if not is_alike or (turns := self._turns_to_skip(loop)) is None:
            self._failures[loop.key] = self._failures.get(loop.key, 0) + 1
            return
        self._failures.pop(loop.key, None)
        self._known_costs[loop.key], self.left_out[loop.source] = costs.pop(), turns
        self._session.budget.leave_out(turns * (marks[-1].work - marks[-2].work))
        iterators.seek(loop.iterator, turns)
        self._session.events.emit(Turn(loop.key, turns))
        loop.marks, self.has_skipped = [], True
        text = "the turns of this loop were all alike, so only its first ones and its last were run"
        self._session.assume(text, Location(loop.key[0].co_filename, loop.key[1]))

    def _mark(self, loop: Loop) -> _Mark:
        session = self._session
        if not self._is_listening:
            self._is_listening = True
            session.events.on(Allocation, lambda new: self._count(new.nbytes))
            session.events.on(Release, lambda old: self._count(-old.allocation.nbytes))
            session.events.on(Fetch, self._note_fetch)
        own = getattr(getattr(_source_of(loop), "target", None), "id", None)
        numbers = {
            path: slot.number
            for path, slot in self._slots(loop).items()
            if not isinstance(slot.number, float) and path[1:] != (own,)
        }
        budget = session.budget
        others = self._bytes, self._fetches, len(session.collectives), budget.position
        return _Mark(budget.ops - budget.backward_ops, budget.work, others, numbers)

    def _count(self, nbytes: int) -> None:
        self._bytes += nbytes

    def _note_fetch(self, _: Fetch) -> None:
        self._fetches += 1

    def _turns_to_skip(self, loop: Loop) -> int | None:
        source = _source_of(loop)
        if source is None or not isinstance(source.target, ast.Name):
            return None
        if source not in self._streams:
            self._streams[source] = self._takes_items(source)
        if self._streams[source]:
            return None
        variable, rest = source.target.id, iterators.rest_of_range(loop.iterator)[:_MAX_TURNS]
        values = np.arange(rest.start - rest.step, rest.stop, rest.step, dtype=float)
        idle = self._following.not_run(loop.key[0].co_filename)  # and no turn would run them
        parts = [node for statement in source.body for node in ast.walk(statement)]
        parts = [node for node in parts if getattr(node, "lineno", 0) not in idle]
        reads = {node for node in parts if isinstance(node, ast.Name) and node.id == variable}
        stores = (n for n in parts if isinstance(n, ast.Subscript) and type(n.ctx) is ast.Store)
        lines = {(n.lineno, n.col_offset) for n in reads - {store.slice for store in stores}}
        turns, tested = len(rest) - 1, set[tuple[int, int]]()
        for test in self._conditions.tests.values():
            formula = test.formula
            places = [(n.lineno, n.col_offset) for n in formula.operands]
            is_own = [
                place in lines and isinstance(n, ast.Name)
                for place, n in zip(places, formula.operands, strict=True)
            ]
            if formula.file == loop.key[0].co_filename and any(is_own):
                outcomes = test.outcomes_with(values, is_own)
                changes = np.flatnonzero(outcomes != outcomes[0])
                turns = min(turns, int(changes[0]) - 1) if changes.size else turns
                tested |= {place for place, own in zip(places, is_own, strict=True) if own}
        is_shared = variable in loop.key[0].co_cellvars or variable in loop.key[0].co_names
        if lines - tested or (is_shared and self._is_read_elsewhere(variable, source)):
            return None
        return turns

    def _takes_items(self, source: ast.For) -> bool:
        """Whether the loop may read a stream, itself or through the functions that it names."""
        trees = (loops.parse_file(probes.file) for probes in self._following.extents)
        functions = [n for tree in trees for n in ast.walk(tree) if isinstance(n, Function)]
        called: set[str | None] = {"__call__", "forward"}
        pending: list[ast.AST] = [source]
        while pending:
            called.update(map(loops.called, ast.walk(pending.pop())))
            pending += (each for each in functions if each.name in called)
            functions = [each for each in functions if each.name not in called]
        return not called.isdisjoint(_TAKES_ITEMS)

    def _is_read_elsewhere(self, variable: str, source: ast.For) -> bool:
        own = range(source.lineno, (source.end_lineno or 0) + 1)
        reads = (read for probes in self._following.extents for read in probes.reads)
        return any(name == variable and line not in own for name, line in reads)


def _source_of(loop: Loop) -> ast.For | None:
    return _as_statement(loop.source)


@lru_cache(maxsize=256)
def _as_statement(node: LoopNode) -> ast.For | None:
    if isinstance(node, ast.For | ast.While):
        return node if isinstance(node, ast.For) else None
    (part,) = node.generators
    return ast.copy_location(ast.For(part.target, part.iter, [ast.Expr(node.elt)], []), node)
