"""Whether an error in late code may come from the steps that were skipped.

A jump leaves some variables other than a real run would have them. One is *wrong* if even its
size or its count may be off, and *rough* if only its floats or its elements are. Both spread
through assignments, returns and branches. A wrong variable puts in doubt any branch that it
decides, and most errors of a statement that reads it. A rough one only does so for a check of its
value. No variable explains a misspelt name or a tensor on another device.
"""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import TracebackType

from shapespec.report.locations import is_user_file
from shapespec.run.attribution import library_s_message
from shapespec.run.late import missing_files
from shapespec.run.late.formulas import Formula
from shapespec.run.late.hidden_tests import hidden_test
from shapespec.run.late.rewriting import Function
from shapespec.run.late.state import Path
from shapespec.run.loaders import loops
from shapespec.run.session import diagnosis_of

Name = tuple[str, str]  # the outermost function, or "" for a global, or "." for an attribute

_MUTATORS = {"append", "appendleft", "extend", "add", "update", "insert", "setdefault", "pop"}
_MUTATORS |= {"popleft", "remove", "put", "write", "add_", "mul_", "add_batch"}
_CONVERSIONS = {"int", "float", "round"}
_SIZES = {"shape", "dtype", "ndim", "device", "size", "len"}
_OF_CODE = (TypeError, AttributeError, ImportError, NotImplementedError)
_OF_VALUES = (AssertionError, ArithmeticError, SystemExit, NameError)
_ABOUT_NO_COUNT = re.compile(r"device|dtype|requires grad|serializable|pickle", re.IGNORECASE)
_ABOUT_STRUCTURE = re.compile(r"shape|size|format|length|fields|one element|too many values")
_WAYS_OUT = ast.Break | ast.Return | ast.Continue


@dataclass
class Doubts:
    """What the jumps have left behind."""

    wrong: set[Path] = field(default_factory=set)
    rough: set[Path] = field(default_factory=set)
    exact: set[Path] = field(default_factory=set)
    erratic: set[Path] = field(default_factory=set)  # wrong, unless each step sets them anew
    unforeseen: set[Formula] = field(default_factory=set)  # may have gone the other way meanwhile
    closing_in: set[Formula] = field(default_factory=set)  # likely did
    left_behind: set[Formula] = field(default_factory=set)  # read a counter that was not moved
    short_lines: set[tuple[str, int]] = field(default_factory=set)  # got too few of their items
    has_jumped: bool = False
    skipped_branches: bool = False  # which may have written files


@dataclass(eq=False)
class _Statement:
    node: ast.stmt
    file: str
    scope: _Scope
    guards: tuple[ast.expr, ...]
    around: tuple[ast.stmt, ...]  # its loops
    function: str
    sets: set[Name] = field(default_factory=set)
    changes: set[Name] = field(default_factory=set)  # in place

    @property
    def parts(self) -> list[ast.AST]:
        children = ast.iter_child_nodes(self.node)
        return [each for each in children if isinstance(each, ast.expr | ast.withitem)]

    @property
    def lines(self) -> Iterator[tuple[str, int]]:
        """Those on which its own expressions begin."""
        nodes = (node for part in self.parts for node in ast.walk(part))
        return ((self.file, node.lineno) for node in nodes if isinstance(node, ast.expr))


class _Scope:
    def __init__(self, name: str = "", function: ast.AST | None = None) -> None:
        self.name = name
        nodes = list(ast.walk(function)) if function else []
        self._own = {n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
        self._own |= {n.arg for n in nodes if isinstance(n, ast.arg)}
        self._own -= {name for n in nodes if isinstance(n, ast.Global) for name in n.names}

    def name_of(self, node: ast.AST) -> Name | None:
        match node:
            case ast.Name(id=name):
                return self.name * (name in self._own), name
            case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
                return ".", name
            case ast.Subscript():
                return self.name_of(node.value)
        return None

    def reads(self, nodes: Iterable[ast.AST], *, sizes: bool = True) -> set[Name]:
        found, pending = set[Name](), list(nodes)
        while pending:
            node = pending.pop()
            if sizes or (getattr(node, "attr", None) or loops.called(node)) not in _SIZES:
                pending += ast.iter_child_nodes(node)
                if type(getattr(node, "ctx", None)) is ast.Load and (name := self.name_of(node)):
                    found.add(name)
        return found


class Blame:
    def __init__(self, doubts: Doubts, files: Iterable[str]) -> None:
        self._doubts = doubts
        self._statements = [
            statement
            for file in files
            for statement in _statements(loops.parse_file(file), file, _Scope(), "", (), (), "")
        ]
        carried = self._carried()
        wrong = _names(doubts.wrong) | (_names(doubts.erratic) & carried)
        rough = _names(doubts.rough) | (
            carried - _names(doubts.exact) if doubts.has_jumped else set()
        )
        own_functions, moved = {each.function for each in self._statements}, _names(doubts.exact)
        self._short = [s for s in self._statements if not doubts.short_lines.isdisjoint(s.lines)]
        for each in self._short:
            wrong |= each.sets | each.changes | self._results(each)
        for each in self._statements:
            if counters := each.sets & moved:
                wrong |= counters & each.scope.reads(_unseen_steps(each.parts, own_functions))
            if any(self._holds(each, guard, doubts.unforeseen) for guard in each.guards):
                rough |= each.sets | each.changes
        wrong |= self._filled_unseen(own_functions, moved) - _names(doubts.rough) - moved
        self._wrong = self._spread(wrong | self._operands(doubts.left_behind), sizes=True)
        self._rough = self._spread(rough, sizes=False)
        self._ending = self._spread(self._operands(doubts.closing_in), sizes=True) | self._wrong

    def reason(self, error: BaseException) -> str | None:
        """Why the error does not count, or None if it does."""
        places = [
            (statement, _before_result(_failing_part(statement, step), step))
            for step in _steps(error.__traceback__)
            if (statement := self._statement_at(step)) is not None
        ]
        for statement, _ in places:
            if names := statement.scope.reads(statement.guards) & self._wrong:
                return f"whether it runs depends on {_shown(names)}"
            if names := self._may_have_left(statement):
                return f"the loop may end before, depending on {_shown(names)}"
        text, known = library_s_message(error), diagnosis_of(error)
        is_unset = "NoneType" in text or "has no attribute" in text
        has_skipped = self._doubts.skipped_branches
        if has_skipped and isinstance(error, OSError) and missing_files.may_be_skipped(error):
            return "a skipped step may have written that file"
        if isinstance(error, _OF_CODE) and not is_unset:
            return None
        if _ABOUT_NO_COUNT.search(f"{text} {known.code if known else ''}"):
            return None
        if places and places[-1][0] in self._short:
            return "it lacks the items of the skipped steps"
        is_check = bool(places) and isinstance(places[-1][0].node, ast.Raise)
        by_value = is_check or isinstance(error, _OF_VALUES) or "NoneType" in text
        by_value |= isinstance(error, ValueError) and not _ABOUT_STRUCTURE.search(text)
        for statement, parts in places:
            parts = [*parts, *(statement.guards if is_check or type(error) is SystemExit else ())]
            names = statement.scope.reads(parts) & self._wrong
            if by_value:
                names |= statement.scope.reads(parts, sizes=False) & self._rough
            if isinstance(error, AttributeError) and "NoneType" not in text:
                names = {(".", str(error.name))} & (self._wrong | self._rough)
            if names:
                return f"it depends on {_shown(names)}"
        return None

    def _statement_at(self, step: TracebackType) -> _Statement | None:
        file, line = step.tb_frame.f_code.co_filename, step.tb_lineno
        inside = (s for s in reversed(self._statements) if s.file == file)
        return next((s for s in inside if s.node.lineno <= line <= (s.node.end_lineno or 0)), None)

    def _may_have_left(self, statement: _Statement) -> set[Name]:
        tests = [loop.test for loop in statement.around if isinstance(loop, ast.While)]
        for each in self._statements:
            is_exit = isinstance(each.node, ast.Break | ast.Return)
            is_exit |= loops.called(getattr(each.node, "value", each.node)) == "exit"
            if is_exit and each.around and each.around[-1] in statement.around:
                tests += each.guards
        return statement.scope.reads(tests) & self._ending

    def _carried(self) -> set[Name]:
        """The variables whose value in one step goes into the next."""
        updated, fresh = set[Name](), set[Name]()
        for each in self._statements:
            own = each.sets & each.scope.reads(each.parts)
            own |= each.sets if isinstance(each.node, ast.AugAssign) else set()
            is_sometimes = bool(each.guards) and each.guards[-1].lineno > max(
                (loop.lineno for loop in each.around), default=0
            )
            updated |= own | each.changes | (each.sets if is_sometimes else set())
            is_inner = not any(
                isinstance(part, ast.For | ast.While)
                for loop in each.around[-1:]
                for part in loops.statements_in(loop)
            )
            if isinstance(each.node, ast.For) or (each.around and is_inner and not is_sometimes):
                fresh |= each.sets - own
        return updated - fresh

    def _filled_unseen(self, own_functions: set[str], counters: set[Name]) -> set[Name]:
        """The containers that grow under a test without a probe, as `str(step).endswith("000")`."""
        seen = own_functions | {"len"}
        deciding = (each for each in self._statements if not isinstance(each.node, ast.Expr))
        seen -= {each.function for each in deciding if any(_unseen_steps(each.parts, seen))}
        return {
            name
            for each in self._statements
            if each.changes and counters & each.scope.reads(_unseen_steps(each.guards, seen))
            for name in each.changes
        }

    def _spread(self, names: set[Name], *, sizes: bool) -> set[Name]:
        flows = [
            (each.scope.reads([*each.parts, *each.guards], sizes=sizes), targets)
            for each in (self._statements if names else ())
            if (targets := each.sets | each.changes | self._results(each))
        ]
        while more := {n for reads, targets in flows if reads & names for n in targets} - names:
            names = names | more
        return names

    @staticmethod
    def _results(each: _Statement) -> set[Name]:
        gives = isinstance(each.node, ast.Return) or isinstance(
            getattr(each.node, "value", None), ast.Yield
        )
        return {("", each.function), (".", each.function)} if gives else set()

    @staticmethod
    def _holds(each: _Statement, part: ast.AST, formulas: set[Formula]) -> bool:
        lines = range(getattr(part, "lineno", 0), getattr(part, "end_lineno", 0) + 1)
        return any(f.file == each.file and f.operands[0].lineno in lines for f in formulas)

    def _operands(self, formulas: set[Formula]) -> set[Name]:
        return {
            name
            for formula in formulas
            for each in self._statements
            if any(self._holds(each, part, {formula}) for part in each.parts)
            for operand in formula.operands
            for name in each.scope.reads([operand])
            if name == each.scope.name_of(operand) or isinstance(operand, ast.Call)
        }


def _statements(
    node: ast.AST,
    file: str,
    scope: _Scope,
    prefix: str,
    guards: tuple[ast.expr, ...],
    around: tuple[ast.stmt, ...],
    function: str,
) -> Iterator[_Statement]:
    """In the order of the source. A statement's guards are the tests on which its running hangs."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Function):
            inner = scope if scope.name else _Scope(prefix + child.name, child)
            yield from _statements(child, file, inner, "", (), (), child.name)
        elif isinstance(child, ast.ClassDef):
            yield from _statements(child, file, scope, f"{prefix}{child.name}.", (), (), function)
        elif not isinstance(child, ast.expr):
            if isinstance(child, ast.stmt):
                yield _with_targets(_Statement(child, file, scope, guards, around, function))
            tests = (*guards, child.test) if isinstance(child, ast.If) else guards
            within = (*around, child) if isinstance(child, ast.For | ast.While) else around
            yield from _statements(child, file, scope, prefix, tests, within, function)
            if isinstance(child, ast.If) and isinstance(child.body[-1], _WAYS_OUT):
                guards = tests


def _with_targets(statement: _Statement) -> _Statement:
    name_of = statement.scope.name_of
    nodes = [node for part in statement.parts for node in ast.walk(part)]
    inner = {n for each in nodes if type(each) is ast.comprehension for n in ast.walk(each.target)}
    for node in (each for each in nodes if each not in inner):
        if type(getattr(node, "ctx", None)) is ast.Store and (name := name_of(node)):
            is_element = isinstance(node, ast.Subscript) and name == name_of(node.value)
            (statement.changes if is_element else statement.sets).add(name)
        elif isinstance(node, ast.Call) and loops.called(node) in _MUTATORS:
            statement.changes.update(filter(None, [name_of(getattr(node.func, "value", node))]))
    return statement


def _unseen_steps(parts: Iterable[ast.AST], own_functions: set[str]) -> Iterator[ast.AST]:
    """Where a counter may change course without our seeing a test, as in `np.clip(n + 1, 0, 9)`."""
    for node in (node for part in parts for node in ast.walk(part)):
        if isinstance(node, ast.Call) and loops.called(node) not in own_functions | _CONVERSIONS:
            yield from () if hidden_test(node) else node.args


def _names(paths: set[Path]) -> set[Name]:
    found = set()
    for scope, variable, *rest in paths:
        keys = [key for key in rest if isinstance(key, str)]
        if keys or scope.startswith(":"):
            found.add((".", keys[-1] if keys else variable))
        if not keys:
            found.add(("" if scope.startswith(":") else scope.partition(".<")[0], variable))
    return found


def _steps(step: TracebackType | None) -> Iterator[TracebackType]:
    while step is not None:
        if is_user_file(step.tb_frame.f_code.co_filename):
            yield step
        step = step.tb_next


def _failing_part(statement: _Statement, step: TracebackType) -> list[ast.AST]:
    """The expression that raised, as far as its position tells."""
    positions = step.tb_frame.f_code.co_positions()
    position = next(itertools.islice(positions, max(step.tb_lasti, 0) // 2, None), None)
    if isinstance(statement.node, ast.Assert):
        return [statement.node.test]
    for node in (node for part in statement.parts for node in ast.walk(part)):
        fields = ("lineno", "end_lineno", "col_offset", "end_col_offset")
        if tuple(getattr(node, name, None) for name in fields) == position:
            is_division = isinstance(getattr(node, "op", None), ast.Div | ast.FloorDiv)
            return [node.right] if is_division and isinstance(node, ast.BinOp) else [node]
    return statement.parts


def _before_result(parts: list[ast.AST], step: TracebackType) -> list[ast.AST]:
    """A function that raised has returned nothing, so only what went into it can be the cause."""
    running = {each.tb_frame.f_code.co_name for each in _steps(step.tb_next)}
    match parts:
        case [ast.Call() as call] if loops.called(call) in running:
            return [*ast.iter_child_nodes(call.func), *call.args, *call.keywords]
    return parts


def _shown(names: set[Name]) -> str:
    return f"`{min(name for _, name in names)}`, which the skipped steps would have changed"
