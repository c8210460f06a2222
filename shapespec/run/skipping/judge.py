"""Whether an error may come from what the run has left out: steps, batches or turns of a loop.

It may if the failing code reads something that the traced turns were changing, and that the skip
did not make up for. `Doubts` has those places, and `Flow` finds what was computed from them.

- A *wrong* place, after a jump, explains any branch that it decides and most errors that read it.
- A *short* one, after a shortened pass, has too few items or too low a count.
- A *rough* one has other floats or elements, and so only explains a check of its value.

Nothing explains an error that no number could cause, such as a tensor on another device.
"""

from __future__ import annotations

import ast
import glob
import inspect
import itertools
import os
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from shapespec.core.objects import own_attributes
from shapespec.report.locations import is_user_file
from shapespec.run.job import frames, loops
from shapespec.run.job.attribution import is_raise
from shapespec.run.job.following import Following
from shapespec.run.job.formulas import Formula
from shapespec.run.job.hidden_tests import hidden_test
from shapespec.run.loaders.passes import Pass
from shapespec.run.loaders.records import Cut
from shapespec.run.skipping.doubts import Doubts
from shapespec.run.skipping.flow import Flow, Place, Statement, members, places_of

_OF_NUMBERS = (None, "exception", "shape-mismatch", "index-range", "contract")  # codes
_OF_VALUES = AssertionError, ArithmeticError, SystemExit, NameError
_OF_CODE = TypeError, AttributeError, ImportError, NotImplementedError
_CONVERSIONS = {"int", "float", "round"}
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_DIGITS = re.compile(r"\d+")


class _Level(NamedTuple):
    """One of the job's frames in the traceback."""

    frame: FrameType
    statement: Statement
    parts: list[ast.AST]  # the expression that raised
    is_in_comprehension: bool


class Judge:
    def __init__(
        self, error: BaseException, doubts: Doubts, cuts: Iterable[Cut], following: Following
    ) -> None:
        self._error, self._doubts, self._cuts = error, doubts, list(cuts)
        steps = [s for s in _steps(error) if is_user_file(s.tb_frame.f_code.co_filename)]
        files = {each.file for each in following.extents}
        files |= {step.tb_frame.f_code.co_filename for step in steps}
        self._flow = Flow(sorted(files), [step.tb_frame for step in steps])
        self._idle = {file: following.not_run(file) for file in files}
        self._levels = list(self._levels_of(steps))
        self._carried = self._flow.carried()
        self._lacking = self._statements_at(doubts.short_lines)

    def reason(self, code: str | None) -> str | None:
        """Why a real run may not fail here, or None. `code` is that of the error's finding."""
        if not self._levels:
            return None
        wrong, short = self._wrong(), self._short()
        ending = self._flow.spread(self._operands(self._doubts.closing_in), sizes=True) | wrong
        for _, statement, *_ in self._levels:
            if places := statement.scope.reads(statement.guards) & wrong:
                return f"whether it runs depends on {_shown(places)}"
            if places := statement.scope.reads(self._exits_before(statement)) & ending:
                return f"the loop may end before, depending on {_shown(places)}"
        if code not in _OF_NUMBERS:
            return None
        if isinstance(self._error, OSError) and self._may_be_unwritten(short):
            return "a skipped step may have written that file"
        if self._levels[-1].statement in self._lacking and not isinstance(self._error, _OF_CODE):
            return "it lacks the items of the skipped steps"
        if places := self._read(wrong, sizes=True):
            return f"it depends on {_shown(places)}"
        is_read = any(s.tb_frame.f_code is Pass.next_batch.__code__ for s in _steps(self._error))
        may_be_cut = self._cuts and not is_read and not isinstance(self._error, OSError)
        if may_be_cut and (self._read(short, sizes=True) or self._goes_by_count(short)):
            return _cut_short(self._cuts[-1])
        if self._is_about_values() and (places := self._read(self._rough(), sizes=False)):
            return f"it depends on {_shown(places)}"
        return None

    # The places in doubt.

    def _wrong(self) -> set[Place]:
        doubts, statements = self._doubts, self._flow.statements
        moved, own = places_of(doubts.exact), {each.function for each in statements}
        wrong = places_of(doubts.wrong) | (places_of(doubts.erratic) & self._carried)
        wrong = wrong.union(self._operands(doubts.left_behind), *(s.targets for s in self._lacking))
        deciding = (each for each in statements if not isinstance(each.node, ast.Expr))
        seen = {"len", *own} - {s.function for s in deciding if _unseen(s.parts, {"len", *own})}
        for each in statements if moved else ():
            if each.sets & moved & each.scope.reads(_unseen(each.parts, own)):
                wrong |= each.sets & moved
            # It grows under a test without a probe, as `str(step).endswith("000")`.
            if each.changes and moved & each.scope.reads(_unseen(each.guards, seen)):
                wrong |= each.changes - places_of(doubts.rough) - moved
        return self._flow.spread(wrong, sizes=True)

    def _short(self) -> set[Place]:
        short = set[Place]()
        for cut in self._cuts:
            if found := self._doubts.shortfalls.get(cut.stack):
                short |= places_of(found.grown) | (places_of(found.changed) & self._carried)
            for each in self._readers_of(cut):
                short |= each.targets
            for each in self._body_of(cut):
                short |= each.adds_to & self._carried - self._floats(each)
                if cut.site and each.node is cut.site.loop:
                    counters = loops.counters(cut.site.loop)
                    short |= {place for place in each.sets if place[1] in counters}
            for frame, statement, *_ in self._levels:
                for name, value in frames.variables(frame).items():
                    if _holds_a_cut(value, cut):
                        short |= statement.scope.places(ast.Name(name))
        return self._flow.spread(short, sizes=True, by_guards=self._is_idle_or_adds)

    def _rough(self) -> set[Place]:
        doubts, rough = self._doubts, places_of(self._doubts.rough)
        rough |= self._carried - places_of(doubts.exact) if doubts.has_jumped else set()
        for cut in self._cuts:
            rough = rough.union(*(each.adds_to for each in self._body_of(cut)))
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
        return statement.node.lineno in self._idle[statement.file] or bool(statement.adds_to)

    def _readers_of(self, cut: Cut) -> list[Statement]:
        """The statement that takes a pass's batches, unless it is a loop over them."""
        lines = ((code.co_filename, n) for code, n in cut.stack if not frames.is_generator(code))
        return [] if cut.site else self._statements_at(itertools.islice(lines, 1))

    def _body_of(self, cut: Cut) -> list[Statement]:
        loop = cut.site and cut.site.loop
        return [each for each in self._flow.statements if loop in (each.node, *each.around)]

    def _statements_at(self, lines: Iterable[tuple[str | None, int | None]]) -> list[Statement]:
        return [s for line in lines for s in self._flow.statements if s.has_line(*line)]

    def _operands(self, formulas: set[Formula]) -> set[Place]:
        found = set[Place]()
        for formula, each in itertools.product(formulas, self._flow.statements):
            for operand in (
                formula.operands if any(_holds(each, x, {formula}) for x in each.parts) else ()
            ):
                found |= each.scope.places(operand, writes=True)
                found |= each.scope.reads([operand]) if isinstance(operand, ast.Call) else set()
        return found

    # What the failing code has read.

    def _levels_of(self, steps: list[TracebackType]) -> Iterator[_Level]:
        for step, inner in itertools.zip_longest(steps, steps[1:]):
            code = step.tb_frame.f_code
            statement = self._flow.at(code.co_filename, step.tb_lineno)
            if statement is not None and not (
                inner and frames.is_comprehension(inner.tb_frame.f_code)
            ):
                parts = _failing_parts(statement, step)
                if inner and isinstance(call := parts[0], ast.Call):  # which has given no result
                    parts = [*ast.iter_child_nodes(call.func), *call.args, *call.keywords]
                around = (x for x in statement.nodes if isinstance(x, _COMPREHENSIONS))
                inside = [x for x in around if x not in parts and set(parts) & set(ast.walk(x))]
                parts += [each.iter for x in inside for each in x.generators]
                yield _Level(step.tb_frame, statement, parts, bool(inside))

    def _read(self, places: set[Place], *, sizes: bool) -> set[Place]:
        """Those that the innermost statement reads. Doubtful arguments are followed into calls."""
        error = self._error
        for (_, outer, parts, _), inner in itertools.pairwise(self._levels):
            if outer.scope.reads(parts, sizes=sizes) & places:
                nodes = (node for part in parts for node in ast.walk(part))
                clean = (node for node in nodes if not outer.scope.reads([node]) & places)
                known = {id(loops.value_of(node, outer.scope.values)) for node in clean} - {
                    id(None)
                }
                given = inspect.getargvalues(inner.frame)
                names = filter(None, [*given.args, given.varargs, given.keywords])
                unsure = (
                    ast.Name(name) for name in names if id(given.locals.get(name)) not in known
                )
                places = self._flow.spread(
                    places.union(*map(inner.statement.scope.places, unsure)), sizes=sizes
                )
        _, statement, parts, _ = self._levels[-1]
        if isinstance(statement.node, ast.Raise | ast.Assert) or type(error) is SystemExit:
            parts = [*parts, *(x for x in statement.guards if sizes or not _is_periodic(x))]
        if isinstance(error, AttributeError) and not _is_unset(error.obj):
            return members(error.obj, str(error.name), writes=False) & places
        if isinstance(error, _OF_CODE) and not self._reads_unset(places):
            return set()
        return statement.scope.reads(parts, sizes=sizes) & places

    def _reads_unset(self, places: set[Place]) -> bool:
        """Whether one is still the None or the 0 that a skipped turn would have replaced."""
        frame, statement, parts, _ = self._levels[-1]
        known, nodes = frames.variables(frame), (x for part in parts for x in ast.walk(part))
        doubtful = (x for x in nodes if _is_variable(x) and statement.scope.places(x) & places)
        is_missing = isinstance(self._error, AttributeError)
        return any(is_missing or loops.value_of(each, known) is None for each in doubtful)

    def _is_about_values(self) -> bool:
        """A kernel's error is about structure. A `raise` may be about anything."""
        is_check = isinstance(self._levels[-1].statement.node, ast.Raise)
        is_refused = isinstance(self._error, ValueError) and is_raise(self._error)
        return is_check or is_refused or isinstance(self._error, (*_OF_VALUES, *_OF_CODE))

    def _goes_by_count(self, short: set[Place]) -> bool:
        """Whether it reads a whole pass at once, or runs only because the last batch came early."""
        last, latest = self._levels[-1], self._cuts[-1]
        if isinstance(self._error, _OF_CODE):
            return False
        for cut in self._cuts:
            found = self._doubts.shortfalls.get(cut.stack)
            if found and found.is_own and cut.ended and last.statement in self._readers_of(cut):
                return not last.is_in_comprehension
        body = self._body_of(latest) if latest.ended and not latest.is_over else []
        inside = (level.statement for level in self._levels if level.statement in body)
        return any(
            s.scope.reads(x for x in s.guards if not _is_periodic(x)) & short for s in inside
        )

    def _exits_before(self, statement: Statement) -> list[ast.expr]:
        tests = [loop.test for loop in statement.around if isinstance(loop, ast.While)]
        for each in self._flow.statements:
            is_exit = isinstance(each.node, ast.Break | ast.Return)
            is_exit |= loops.called(getattr(each.node, "value", each.node)) == "exit"
            if is_exit and each.around and each.around[-1] in statement.around:
                tests += each.guards
        return tests

    def _may_be_unwritten(self, short: set[Place]) -> bool:
        """Whether the file is one of a series that this run wrote, or a branch was never due."""
        if type(self._error) not in (OSError, FileNotFoundError):
            return False
        for each in self._flow.statements if short else ():
            is_call = isinstance(each.node, ast.With) or loops.called(
                each.parts[0] if each.parts else each.node
            ) not in (None, "print")
            is_idle = each.node.lineno in self._idle[each.file] and each.around
            if is_call and is_idle and each.scope.reads(each.guards) & short:
                return True
        held = (
            frames.locals_of(frame).values()
            for frame, _ in traceback.walk_tb(self._error.__traceback__)
        )
        named = getattr(self._error, "filename", None)
        paths = [named] if named else [x for values in held for x in values]
        is_skipped = self._doubts.skipped_branches or bool(self._cuts)
        return is_skipped and any(_has_new_sibling(x, self._doubts.started) for x in paths)


def _steps(error: BaseException) -> Iterator[TracebackType]:
    step = error.__traceback__
    while step is not None:
        yield step
        step = step.tb_next


def _failing_parts(statement: Statement, step: TracebackType) -> list[ast.AST]:
    """The expression that raised, as far as its position tells."""
    if isinstance(statement.node, ast.Assert) and step.tb_next is None:
        return [statement.node.test]
    positions = step.tb_frame.f_code.co_positions()
    position = next(itertools.islice(positions, max(step.tb_lasti, 0) // 2, None), None)
    fields = "lineno", "end_lineno", "col_offset", "end_col_offset"
    for node in statement.nodes:
        if tuple(getattr(node, name, None) for name in fields) == position:
            is_division = isinstance(getattr(node, "op", None), ast.Div | ast.FloorDiv)
            if type(getattr(node, "ctx", None)) is ast.Store:  # of a value that does not fit
                break
            return [node.right] if is_division and isinstance(node, ast.BinOp) else [node]
    # The text of an error has no say in whether it is raised.
    return [ast.Pass()] if isinstance(statement.node, ast.Raise) else [*statement.parts, ast.Pass()]


def _unseen(parts: Iterable[ast.AST], own_functions: set[str]) -> list[ast.AST]:
    """Where a counter may change course without our seeing a test, as in `np.clip(n + 1, 0, 9)`."""
    calls = (node for part in parts for node in ast.walk(part) if isinstance(node, ast.Call))
    foreign = (call for call in calls if loops.called(call) not in own_functions | _CONVERSIONS)
    return [argument for call in foreign if not hidden_test(call) for argument in call.args]


def _holds(each: Statement, part: ast.AST, formulas: set[Formula]) -> bool:
    lines = range(getattr(part, "lineno", 0), getattr(part, "end_lineno", 0) + 1)
    return any(f.file == each.file and f.operands[0].lineno in lines for f in formulas)


def _is_periodic(test: ast.AST) -> bool:
    return any(isinstance(part, ast.Mod) for part in ast.walk(test))


def _is_variable(node: ast.AST) -> bool:
    return isinstance(node, ast.Name | ast.Attribute | ast.Subscript)


def _is_unset(value: object) -> bool:
    return value is None or type(value) in (int, float)


def _holds_a_cut(value: Any, cut: Cut, depth: int = 2) -> bool:
    """Whether it, or a field of it, has one row for each sample that a shortened pass gave."""
    with suppress(Exception):  # the job's own `__len__`
        if hasattr(type(value), "shape") or type(value) is list:
            return cut.given > 1 and len(value) == cut.rows != cut.samples
    fields = value if isinstance(value, dict) else own_attributes(value)
    parts = value if isinstance(value, tuple) else fields.values()
    is_record = depth > 0 and len(parts) <= 8 and not callable(value)
    return is_record and any(_holds_a_cut(part, cut, depth - 1) for part in parts)


def _has_new_sibling(path: object, since: float) -> bool:
    """Whether the run has written a path that differs from this one in its numbers alone."""
    if not isinstance(path, str | os.PathLike):
        return False
    with suppress(OSError, ValueError, TypeError):
        folder = missing = os.path.abspath(path)
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        rest = missing[len(folder) :]
        # A number that is padded with zeros has the same width in all of a series.
        numbers = (
            f"\\d{{{len(n)}}}" if n[0] == "0" and n[1:] else r"\d+" for n in _DIGITS.findall(rest)
        )
        words = _DIGITS.split(rest)
        exact = "".join(re.escape(word) + n for word, n in zip(words, [*numbers, ""], strict=True))
        found = glob.iglob(glob.escape(folder) + "*".join(map(glob.escape, words))) if rest else ()
        series = (each for each in found if re.fullmatch(exact, each[len(folder) :]))
        return any(os.stat(each).st_mtime >= since - 1 for each in series)
    return False


def _cut_short(cut: Cut) -> str:
    length = cut.record.length
    extent = "its batches" if length is None else f"its {length:,} batches"
    return f"the loop over {cut.record.name} got only {cut.given:,} of {extent}"


def _shown(places: set[Place]) -> str:
    return f"`{min(name for _, name in places)}`, which the skipped steps would have changed"
