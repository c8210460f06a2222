"""The places that may be off after a skip: those in `Doubts`, and all that flows from them.

- A *wrong* place, after a jump, explains any branch that it decides and most errors that read it.
- A *short* one, after a shortened pass, has too few items or too low a count.
- A *rough* one has other floats or elements, and so only explains a check of its value.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType
from typing import Any

from shapespec.core.objects import own_attributes
from shapespec.run.job import frames, loops
from shapespec.run.job.following import Following
from shapespec.run.job.formulas import Formula
from shapespec.run.job.hidden_tests import hidden_test
from shapespec.run.loaders.records import Cut
from shapespec.run.skipping.doubts import Doubts
from shapespec.run.skipping.flow import Flow, Place, Statement, places_of

_CONVERSIONS = {"int", "float", "round"}


class Suspects:
    def __init__(self, flow: Flow, doubts: Doubts, cuts: list[Cut], following: Following) -> None:
        self._flow, self._doubts, self._cuts = flow, doubts, cuts
        self._idle = {file: following.not_run(file) for file in {s.file for s in flow.statements}}
        self._carried = flow.carried()
        self.lacking = self._statements_at(doubts.short_lines)  # the items of skipped steps

    def is_idle(self, statement: Statement) -> bool:
        """Whether it has never run."""
        return statement.node.lineno in self._idle[statement.file]

    def wrong(self) -> set[Place]:
        doubts, statements = self._doubts, self._flow.statements
        moved, own = places_of(doubts.exact), {each.function for each in statements}
        wrong = places_of(doubts.wrong) | (places_of(doubts.erratic) & self._carried)
        wrong = wrong.union(self.operands(doubts.left_behind), *(s.targets for s in self.lacking))
        deciding = (each for each in statements if not isinstance(each.node, ast.Expr))
        seen = {"len", *own} - {s.function for s in deciding if _unseen(s.parts, {"len", *own})}
        for each in statements if moved else ():
            if each.sets & moved & each.scope.reads(_unseen(each.parts, own)):
                wrong |= each.sets & moved
            # It grows under a test without a probe, as `str(step).endswith("000")`.
            if each.changes and moved & each.scope.reads(_unseen(each.guards, seen)):
                wrong |= each.changes - places_of(doubts.rough) - moved
        return self._flow.spread(wrong, sizes=True)

    def short(self, running: list[tuple[FrameType, Statement]]) -> set[Place]:
        short = set[Place]()
        for cut in self._cuts:
            if found := self._doubts.shortfalls.get(cut.stack):
                short |= places_of(found.grown) | (places_of(found.changed) & self._carried)
            for each in self.readers_of(cut):
                short |= each.targets
            for each in self.body_of(cut):
                short |= each.adds_to & self._carried - self._floats(each)
                if cut.site and each.node is cut.site.loop:
                    counters = loops.counters(cut.site.loop)
                    short |= {place for place in each.sets if place[1] in counters}
            for frame, statement in running:
                for name, value in frames.variables(frame).items():
                    if _holds_a_cut(value, cut):
                        short |= statement.scope.places(ast.Name(name))
        return self._flow.spread(short, sizes=True, by_guards=self._is_idle_or_adds)

    def rough(self) -> set[Place]:
        doubts, rough = self._doubts, places_of(self._doubts.rough)
        rough |= self._carried - places_of(doubts.exact) if doubts.has_jumped else set()
        for cut in self._cuts:
            rough = rough.union(*(each.adds_to for each in self.body_of(cut)))
        for each in self._flow.statements:
            if any(_holds(each, guard, doubts.unforeseen) for guard in each.guards):
                rough |= each.sets | each.changes
        return self._flow.spread(rough, sizes=False)

    def _floats(self, statement: Statement) -> set[Place]:
        """The sums of scores among its targets, which fewer batches only make rough."""
        target = getattr(statement.node, "target", statement.node)
        value = loops.value_of(target, statement.scope.values)
        is_score = isinstance(value, float) or getattr(value, "shape", None) == ()
        return statement.sets if is_score else set()

    def _is_idle_or_adds(self, statement: Statement) -> bool:
        """With a lower count a statement runs less often, but what it sets anew is right."""
        return self.is_idle(statement) or bool(statement.adds_to)

    def readers_of(self, cut: Cut) -> list[Statement]:
        """The statement that takes a pass's batches, unless it is a loop over them."""
        lines = ((code.co_filename, n) for code, n in cut.stack if not frames.is_generator(code))
        return [] if cut.site else self._statements_at(itertools.islice(lines, 1))

    def body_of(self, cut: Cut) -> list[Statement]:
        loop = cut.site and cut.site.loop
        return [each for each in self._flow.statements if loop in (each.node, *each.around)]

    def _statements_at(self, lines: Iterable[tuple[str | None, int | None]]) -> list[Statement]:
        return [s for line in lines for s in self._flow.statements if s.has_line(*line)]

    def operands(self, formulas: set[Formula]) -> set[Place]:
        found = set[Place]()
        for formula, each in itertools.product(formulas, self._flow.statements):
            has_it = any(_holds(each, part, {formula}) for part in each.parts)
            for operand in formula.operands if has_it else ():
                found |= each.scope.places(operand, writes=True)
                found |= each.scope.reads([operand]) if isinstance(operand, ast.Call) else set()
        return found


def _unseen(parts: Iterable[ast.AST], own_functions: set[str]) -> list[ast.AST]:
    """Where a counter may change course without our seeing a test, as in `np.clip(n + 1, 0, 9)`."""
    calls = (node for part in parts for node in ast.walk(part) if isinstance(node, ast.Call))
    foreign = (call for call in calls if loops.called(call) not in own_functions | _CONVERSIONS)
    return [argument for call in foreign if not hidden_test(call) for argument in call.args]


def _holds(each: Statement, part: ast.AST, formulas: set[Formula]) -> bool:
    lines = range(getattr(part, "lineno", 0), getattr(part, "end_lineno", 0) + 1)
    return any(f.file == each.file and f.operands[0].lineno in lines for f in formulas)


def _holds_a_cut(value: Any, cut: Cut, depth: int = 2) -> bool:
    """Whether it, or a field of it, has one row for each sample that a shortened pass gave."""
    with suppress(Exception):  # the job's own `__len__`
        if hasattr(type(value), "shape") or type(value) is list:
            return cut.given > 1 and len(value) == cut.rows != cut.samples
    fields = value if isinstance(value, dict) else own_attributes(value)
    parts = value if isinstance(value, tuple) else fields.values()
    is_record = depth > 0 and len(parts) <= 8 and not callable(value)
    return is_record and any(_holds_a_cut(part, cut, depth - 1) for part in parts)
