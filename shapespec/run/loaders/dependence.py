"""Which of the user's variables depend on how many batches a loop got."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType

from shapespec.run.loaders import frames, loops

_COLLECTING = {"append", "extend", "add", "update", "insert", "setdefault", "add_batch"}


def read_on(frame: FrameType, line: int) -> list[ast.AST]:
    """The expressions of a line's statement and, for a `raise` or an exit, of its condition."""
    *outer, statement = loops.statements_around(frame.f_code.co_filename, line)
    parts: list[ast.AST] = [*_expressions(statement)]
    exits = isinstance(statement, ast.Expr) and loops.called(statement.value) == "exit"
    if exits or isinstance(statement, ast.Raise):
        parts += [node.test for node in outer[-1:] if isinstance(node, ast.If)]
    return parts


def _expressions(statement: ast.AST) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(statement):
        if isinstance(child, ast.withitem):
            yield child.context_expr
        elif isinstance(child, ast.expr):
            yield child


def _assigned(statement: ast.AST) -> set[str]:
    targets = [*getattr(statement, "targets", ()), getattr(statement, "target", None)]
    parts = (part for target in targets if target for part in ast.walk(target))
    stored = (part for part in parts if isinstance(getattr(part, "ctx", None), ast.Store))
    return {name for part in stored if (name := loops.dotted(part))}


def _receivers(statement: ast.AST) -> set[str]:
    """The variables that a statement assigns, but for `b` in `a, b = f(), 0`."""
    names = _assigned(statement)
    match statement:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            for target, value in zip(targets, values, strict=False):
                if not loops.names_in(value):
                    names.discard(loops.dotted(target) or "")
    return names


def _grown(statement: ast.AST) -> set[str]:
    """The variables that a statement adds to."""
    owners: list[ast.expr] = []
    if isinstance(statement, ast.AugAssign):
        owners = [statement.target]
    elif isinstance(statement, ast.Assign):
        owners = [target for target in statement.targets if isinstance(target, ast.Subscript)]
        if again := _assigned(statement) & loops.names_in(statement.value):
            return again
    elif isinstance(statement, ast.Expr) and loops.called(statement.value) in _COLLECTING:
        owners = [getattr(getattr(statement.value, "func", None), "value", statement.value)]
    names = set()
    for owner in owners:
        while isinstance(owner, ast.Subscript):
            owner = owner.value
        names.add(loops.dotted(owner))
    return {name for name in names if name}


def goes_by_count(loop: loops.Loop, frame: FrameType, line: int) -> bool:
    """Whether a line in a loop's body depends on the number of its batch, which we have changed."""
    counting, dependent = loops.counters(loop), set[str]()

    def depends(nodes: list[ast.AST]) -> bool:
        parts = (part for node in nodes for part in ast.walk(node))
        cuts = [p for p in parts if isinstance(p, ast.Slice) or loops.called(p) == "min"]
        return bool(loops.names_in(*cuts) & counting or loops.names_in(*nodes) & dependent)

    for step in loops.statements_in(loop):
        if step.lineno >= line:
            break
        if isinstance(step, ast.If) and loops.names_in(step.test) & counting:
            if not any(isinstance(part, ast.Mod) for part in ast.walk(step.test)):
                inside = list(loops.statements_in(step))
                dependent.update(*map(_assigned, inside))
                skips = any(isinstance(s, (ast.Continue, ast.Break)) for s in inside)
                if skips and "len" in loops.names_in(step.test):
                    return True
        elif isinstance(step, ast.Assign) and depends([step.value]):
            dependent |= _assigned(step)
        elif isinstance(step, ast.Assign) and _is_arithmetic(step.value, counting):
            counting = counting | _assigned(step)
    return depends(read_on(frame, line))


def _is_arithmetic(node: ast.expr, counting: set[str]) -> bool:
    return isinstance(node, (ast.BinOp, ast.Tuple)) and bool(loops.names_in(node) & counting)


@dataclass
class Dependents:
    """The variables that depend on how many turns a loop made; `rare` ones on reaching a turn."""

    loop: loops.Loop | None
    every: set[str] = field(default_factory=set)
    rare: set[str] = field(default_factory=set)
    writes_rarely: bool = False  # a rare turn calls something for its effect, which may be a file

    def __post_init__(self) -> None:
        if self.loop is None:
            return
        steps = list(loops.statements_in(self.loop))
        fresh = _assigned(self.loop).union(*(_assigned(s) for s in self.loop.body if not _grown(s)))
        self.every = loops.counters(self.loop) | (set().union(*map(_grown, steps)) - fresh)
        for step in steps:
            if isinstance(step, ast.If) and loops.names_in(step.test) & self.every:
                for guarded in loops.statements_in(step):
                    self.rare |= (_assigned(guarded) | _grown(guarded)) - fresh
                statements = (
                    part
                    for part in loops.statements_in(step)
                    if isinstance(part, (ast.Expr, ast.With))
                )
                self.writes_rarely |= any(
                    loops.called(getattr(part, "value", part)) != "print" for part in statements
                )
            elif isinstance(step, ast.Assign) and _is_arithmetic(step.value, self.every):
                self.every |= _assigned(step)
        self.every |= self.rare

    def reach(self, frame: FrameType, line: int, stack: frames.Stack) -> tuple[set[str], set[str]]:
        """The dependent variables that a line reads, and the rare ones among them."""
        read = loops.names_in(*read_on(frame, line))
        every = self._follow(self.every, frame.f_code, line, stack)
        return every & read, self.rare_at(frame, line, stack) & read

    def rare_at(self, frame: FrameType, line: int, stack: frames.Stack) -> set[str]:
        return self._follow(self.rare, frame.f_code, line, stack)

    def _follow(self, seeds: set[str], code: CodeType, line: int, stack: frames.Stack) -> set[str]:
        """Carry dependence from the loop through later assignments and returns to a line."""
        names, returned = set(seeds), False
        for level, (caller, at) in enumerate(e for e in stack if not frames.is_generator(e[0])):
            scope, *path = loops.statements_around(caller.co_filename, at)
            start = (self.loop.end_lineno or at) if self.loop and not level else at
            if level:
                names = {name for name in names if "." in name}
                names |= _receivers(path[-1]) | _grown(path[-1]) if returned and path else set()
            returned = False
            for step in loops.statements_in(scope):
                if step.lineno <= start or (caller is code and start < line <= step.lineno):
                    continue
                depends = bool((loops.names_in(*_expressions(step)) - _rebound(step)) & names)
                returned |= depends and isinstance(step, ast.Return)
                names = (names - _assigned(step)) | (_receivers(step) if depends else set())
            if caller is code:
                return names
        return {name for name in seeds if "." in name}


def _rebound(statement: ast.stmt) -> set[str]:
    return _assigned(statement) - _grown(statement)
