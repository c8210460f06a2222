"""Whether an error may come from what the run has left out: steps, batches or turns of a loop.

It may if the failing code reads something that the traced turns were changing, and that the skip
did not make up for. `Suspects` has those places. Nothing explains an error that no number could
cause, such as a tensor on another device.
"""

from __future__ import annotations

import ast
import glob
import inspect
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FrameType, TracebackType
from typing import NamedTuple

from shapespec.report.locations import is_user_file
from shapespec.run.job import frames, loops
from shapespec.run.job.attribution import is_raise
from shapespec.run.job.following import Following
from shapespec.run.loaders.passes import Pass
from shapespec.run.loaders.records import Cut
from shapespec.run.skipping.doubts import Doubts
from shapespec.run.skipping.flow import Flow, Place, Statement, members
from shapespec.run.skipping.suspects import Suspects

_OF_NUMBERS = (None, "exception", "shape-mismatch", "index-range", "contract")  # codes
_OF_VALUES = AssertionError, ArithmeticError, SystemExit, NameError
_OF_CODE = TypeError, AttributeError, ImportError, NotImplementedError
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_DIGITS = re.compile(r"\d+")


class _Level(NamedTuple):
    """One of the job's frames in the traceback."""

    frame: FrameType
    statement: Statement
    parts: list[ast.AST]  # the expression that raised
    is_in_comprehension: bool
    call: ast.Call | None  # if the expression is one


class Judge:
    def __init__(
        self, error: BaseException, doubts: Doubts, cuts: Iterable[Cut], following: Following
    ) -> None:
        self._error, self._doubts, self._cuts = error, doubts, list(cuts)
        steps = [s for s in _steps(error) if is_user_file(s.tb_frame.f_code.co_filename)]
        followed = {each.file for each in following.extents}
        files = followed | {step.tb_frame.f_code.co_filename for step in steps}
        self._flow = Flow(sorted(files), [step.tb_frame for step in steps])
        self._flow.leave_out_idle_functions(following.run_since_skips(), followed)
        self._suspects = Suspects(self._flow, doubts, self._cuts, following)
        self._levels = list(self._levels_of(steps))

    def reason(self, code: str | None) -> str | None:
        """Why a real run may not fail here, or None. `code` is that of the error's finding."""
        if not self._levels:
            return None
        wrong, short = self._suspects.wrong(), self._suspects.short([x[:2] for x in self._levels])
        ending = (
            self._flow.spread(self._suspects.operands(self._doubts.closing_in), sizes=True) | wrong
        )
        for _, statement, *_ in self._levels:
            if places := statement.scope.reads(statement.guards) & wrong:
                return f"whether it runs depends on {_shown(places)}"
            if places := statement.scope.reads(self._exits_before(statement)) & ending:
                return f"the loop may end before, depending on {_shown(places)}"
        if code not in _OF_NUMBERS:
            return None
        if isinstance(self._error, OSError) and self._may_be_unwritten(short):
            return "a skipped step may have written that file"
        if self._levels[-1].statement in self._suspects.lacking and not isinstance(
            self._error, _OF_CODE
        ):
            return "it lacks the items of the skipped steps"
        if places := self._read(wrong, sizes=True):
            return f"it depends on {_shown(places)}"
        is_read = any(s.tb_frame.f_code is Pass.next_batch.__code__ for s in _steps(self._error))
        may_be_cut = self._cuts and not is_read and not isinstance(self._error, OSError)
        if may_be_cut and (self._read(short, sizes=True) or self._goes_by_count(short)):
            return _cut_short(self._cuts[-1])
        if self._is_about_values() and (places := self._read(self._suspects.rough(), sizes=False)):
            return f"it depends on {_shown(places)}"
        return None

    def _levels_of(self, steps: list[TracebackType]) -> Iterator[_Level]:
        for step, inner in itertools.zip_longest(steps, steps[1:]):
            code = step.tb_frame.f_code
            statement = self._flow.at(code.co_filename, step.tb_lineno)
            if statement is not None and not (
                inner and frames.is_comprehension(inner.tb_frame.f_code)
            ):
                parts = _failing_parts(statement, step)
                call = parts[0] if isinstance(parts[0], ast.Call) else None
                # A call that is still running has given no result.
                if call and (inner or _is_in_method(call, step)):
                    parts = [*ast.iter_child_nodes(call.func), *call.args, *call.keywords]
                around = (x for x in statement.nodes if isinstance(x, _COMPREHENSIONS))
                inside = [x for x in around if x not in parts and set(parts) & set(ast.walk(x))]
                parts += [each.iter for x in inside for each in x.generators]
                yield _Level(
                    step.tb_frame, statement, parts, bool(inside), None if inside else call
                )

    def _read(self, places: set[Place], *, sizes: bool) -> set[Place]:
        """Those that the innermost statement reads. Doubtful arguments are followed into calls."""
        error = self._error
        for outer, inner in itertools.pairwise(self._levels):
            if outer.statement.scope.reads(outer.parts, sizes=sizes) & places:
                passed = _doubtful_parameters(outer, inner, places)
                places = self._flow.spread(places | passed, sizes=sizes)
        _, statement, parts, *_ = self._levels[-1]
        if isinstance(statement.node, ast.Raise | ast.Assert) or type(error) is SystemExit:
            parts = [*parts, *(x for x in statement.guards if sizes or not _is_periodic(x))]
        if isinstance(error, AttributeError) and not _is_unset(error.obj):
            return members(error.obj, str(error.name), writes=False) & places
        if isinstance(error, _OF_CODE) and not self._reads_unset(places):
            return set()
        return statement.scope.reads(parts, sizes=sizes) & places

    def _reads_unset(self, places: set[Place]) -> bool:
        """Whether one is still the None or the 0 that a skipped turn would have replaced."""
        frame, statement, parts, *_ = self._levels[-1]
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
            if (
                found
                and found.is_own
                and cut.ended
                and last.statement in self._suspects.readers_of(cut)
            ):
                return not last.is_in_comprehension
        body = self._suspects.body_of(latest) if latest.ended and not latest.is_over else []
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
            callee = loops.called(getattr(each.node, "value", each.node))
            may_write = isinstance(each.node, ast.With) or callee not in (None, "print")
            is_never_due = each.around and self._suspects.is_idle(each)
            if may_write and is_never_due and each.scope.reads(each.guards) & short:
                return True
        held = (frames.locals_of(step.tb_frame).values() for step in _steps(self._error))
        named = getattr(self._error, "filename", None)
        paths = [named] if named else [x for values in held for x in values]
        is_skipped = self._doubts.skipped_branches or bool(self._cuts)
        return is_skipped and any(_has_new_sibling(x, self._doubts.started) for x in paths)


def _doubtful_parameters(outer: _Level, inner: _Level, places: set[Place]) -> set[Place]:
    """All but those that are the very objects which the caller holds in places of no doubt."""
    scope, given = outer.statement.scope, inspect.getargvalues(inner.frame)
    nodes = (node for part in outer.parts for node in ast.walk(part))
    clean = [loops.value_of(x, scope.values) for x in nodes if not scope.reads([x]) & places]
    known = {id(value) for value in clean if value is not None}
    names = {*given.args, given.varargs, given.keywords}
    names -= {name for name, sources in _arguments(outer, inner) if not sources & places}
    unsure = (ast.Name(x) for x in names if x and id(given.locals.get(x)) not in known)
    return {place for node in unsure for place in inner.statement.scope.places(node)}


def _arguments(outer: _Level, inner: _Level) -> Iterator[tuple[str, set[Place]]]:
    """What each parameter may have been computed from, if the one calls the other directly."""
    scope, call = outer.statement.scope, outer.call
    callee = call and loops.value_of(call.func, scope.values)
    if call and inspect.isroutine(callee) and getattr(callee, "__code__", 0) is inner.frame.f_code:
        for position, name in enumerate(inspect.getargvalues(inner.frame).args):
            named = (each for each in call.keywords if each.arg in (name, None))
            yield name, scope.reads([call.func, *call.args[: position + 1], *named])


def _steps(error: BaseException) -> Iterator[TracebackType]:
    step = error.__traceback__
    while step is not None:
        yield step
        step = step.tb_next


def _is_in_method(call: ast.Call, step: TracebackType) -> bool:
    callee = step.tb_next and step.tb_next.tb_frame.f_code.co_name
    return isinstance(call.func, ast.Attribute) and call.func.attr == callee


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


def _is_periodic(test: ast.AST) -> bool:
    return any(isinstance(part, ast.Mod) for part in ast.walk(test))


def _is_variable(node: ast.AST) -> bool:
    return isinstance(node, ast.Name | ast.Attribute | ast.Subscript)


def _is_unset(value: object) -> bool:
    return value is None or type(value) in (int, float)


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
