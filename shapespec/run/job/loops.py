"""What the source of the user's loops says about the batches that they read."""

from __future__ import annotations

import ast
import linecache
import math
import operator
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from shapespec.integrations import catalog
from shapespec.run.job import frames

Loop = ast.For | ast.While
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Module)
_PASS_THROUGH = {"enumerate", "iter", *catalog.PROGRESS_BARS}
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


class ReadingLoop(NamedTuple):
    """A loop of the user's that reads batches, in its header or by calling `next`."""

    code: CodeType
    loop: Loop
    by_next: bool


def statements_around(file: str, line: int) -> tuple[ast.AST, ...]:
    """The function or module that holds a line, then each statement down to the line's own."""
    return _path_to(parse_file(file), line)


def loops_around(file: str, line: int) -> list[Loop]:
    """Innermost first."""
    path = statements_around(file, line)
    return [node for node in reversed(path) if isinstance(node, (ast.For, ast.While))]


def statements_in(node: ast.AST) -> Iterator[ast.stmt]:
    """In the order of the source, without those of nested functions."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, (*_SCOPES, ast.expr)):
            yield from statements_in(child)


def dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def names_in(*nodes: ast.AST | None) -> set[str]:
    return {name for node in nodes if node for part in ast.walk(node) if (name := dotted(part))}


def called(node: ast.AST) -> str | None:
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "attr", getattr(node.func, "id", None))


def iterated(loop: ast.For) -> ast.expr:
    """What a loop runs over, inside any `enumerate` or progress bar."""
    source = loop.iter
    while isinstance(source, ast.Call) and called(source) in _PASS_THROUGH and source.args:
        source = source.args[0]
    return source


def counters(loop: Loop) -> set[str]:
    """The variables that go up by one with each turn of a loop."""
    found = {
        dotted(step.target)
        for step in loop.body
        if isinstance(step, ast.AugAssign) and getattr(step.value, "value", None) == 1
    }
    if isinstance(loop, ast.For):
        makers = set(map(called, ast.walk(loop.iter)))
        if makers & {"enumerate", "range", "count", *catalog.COUNTING_BARS}:
            found.add(dotted(getattr(loop.target, "elts", [loop.target])[0]))
    return {name for name in found if name}


def value_of(node: ast.AST, known: dict[str, Any]) -> Any:
    """A name, an attribute, a `len` or simple arithmetic on them; None for all else."""
    try:
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return known.get(node.id)
            case ast.Attribute():
                owner = value_of(node.value, known)
                stored = getattr(owner, "__dict__", {})  # a property could do anything
                return stored.get(node.attr, vars(type(owner)).get(node.attr))
            case ast.Call(func=ast.Name(id="len"), args=[sized]):
                return len(value_of(sized, known))
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                sides = [value_of(side, known) for side in (node.left, node.right)]
                if all(type(side) is int for side in sides):
                    return _ARITHMETIC[type(node.op)](*sides)
    except Exception:  # the user's `__len__`
        return None
    return None


def reading_site() -> ReadingLoop | None:
    """The user's loop that gets a batch with each turn, if one is asking for a batch now."""
    frame = frames.asking_frame()
    around = loops_around(frame.f_code.co_filename, frame.f_lineno) if frame else []
    if frame is None or not around:
        return None
    last_header_line = max(around[0].lineno, around[0].body[0].lineno - 1)
    in_header = frames.is_in_for(frame) and frame.f_lineno <= last_header_line
    if frames.is_calling_next(frame):
        return ReadingLoop(frame.f_code, around[0], by_next=True)
    return ReadingLoop(frame.f_code, around[0], by_next=False) if in_header else None


def runs_through(loop: Loop) -> bool:
    """Whether a loop reads all of a variable, with no way out before."""
    if not isinstance(loop, ast.For) or not dotted(iterated(loop)):
        return False
    return not any(isinstance(step, (ast.Break, ast.Return)) for step in statements_in(loop))


def batch_limit() -> int | None:
    """How many batches the loop that is asking for one takes at most, if its source tells."""
    site, frame = reading_site(), frames.asking_frame()
    if site is None or frame is None:
        return None
    loop, known = site.loop, frames.variables(frame)
    bounds = [bound for step in loop.body for bound in _break_bounds(step, counters(loop))]
    if isinstance(loop, ast.For) and not site.by_next:
        calls = [node for node in ast.walk(loop.iter) if isinstance(node, ast.Call)]
        bounds += [call.args[1] for call in calls if called(call) == "islice" and call.args[1:]]
        bounds += [call.args[0] for call in calls if _is_range(call)]
        limits = [value_of(bound, known) for bound in bounds]
    else:
        around = loops_around(frame.f_code.co_filename, frame.f_lineno)
        turns = [_turns(outer, known) for outer in around]
        limits = [value_of(bound, known) for bound in bounds if len(around) == 1]
        limits += [math.prod(turns)] if all(type(n) is int for n in turns) else []
    return min((limit for limit in limits if type(limit) is int and limit > 0), default=None)


def _is_range(node: ast.AST) -> bool:
    return (
        isinstance(node, ast.Call)
        and called(node) in ("range", *catalog.COUNTING_BARS)
        and len(node.args) == 1
    )


def _turns(loop: Loop, known: dict[str, Any]) -> object:
    source = iterated(loop) if isinstance(loop, ast.For) else None
    if isinstance(source, ast.Call) and _is_range(source):
        return value_of(source.args[0], known)
    return None


def _break_bounds(step: ast.stmt, counting: set[str]) -> Iterator[ast.expr]:
    """The `n` of each `if i >= n: break`."""
    if not isinstance(step, ast.If) or not isinstance(step.body[-1], (ast.Break, ast.Return)):
        return
    for test in step.test.values if isinstance(step.test, ast.BoolOp) else [step.test]:
        match test:
            case ast.Compare(
                left=ast.BinOp(left=count, op=ast.Add(), right=ast.Constant(value=1)) | count,
                ops=[ast.Eq() | ast.Gt() | ast.GtE()],
                comparators=[bound],
            ) if dotted(count) in counting:
                yield bound


def is_turned_back(file: str, line: int, key: object) -> bool:
    """Whether the user's code transposes a list field of its batches back."""
    module = parse_file(file)
    parts: list[ast.AST] = [*loops_around(file, line)[:1]]
    if isinstance(key, str):
        simple = (n for n in ast.walk(module) if isinstance(n, ast.stmt) and not hasattr(n, "body"))
        parts = [node for node in simple if _mentions(node, key)]
    functions = {n.name: n for n in ast.walk(module) if isinstance(n, ast.FunctionDef)}
    for part in parts:  # grows, by the functions that they call
        for call in (node for node in ast.walk(part) if isinstance(node, ast.Call)):
            if _transposes(call, part):
                return True
            parts += filter(None, [functions.pop(called(call) or "", None)])
    return False


def _mentions(statement: ast.stmt, key: str) -> bool:
    return any(isinstance(node, ast.Constant) and node.value == key for node in ast.walk(statement))


def _transposes(call: ast.Call, around: ast.AST) -> bool:
    """`zip(*columns)`, or a stack along the second axis or one that is then transposed."""
    if called(call) == "zip":
        return any(isinstance(argument, ast.Starred) for argument in call.args)
    if not (called(call) or "").endswith("stack"):
        return False
    axes = [ast.unparse(axis) for axis in (*call.args[1:], *(k.value for k in call.keywords))]
    after = [
        n.attr for n in ast.walk(around) if isinstance(n, ast.Attribute) and call in ast.walk(n)
    ]
    return not {"1", "-1", "T", "mT", "t", "transpose", "permute"}.isdisjoint([*axes, *after])


def parse_file(file: str) -> ast.Module:
    return _parse("".join(linecache.getlines(file)))


@lru_cache(maxsize=256)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


@lru_cache(maxsize=512)
def _path_to(module: ast.Module, line: int) -> tuple[ast.AST, ...]:
    path: list[ast.AST] = [module]
    while True:
        inside = (s for s in statements_in(path[-1]) if s.lineno <= line <= (s.end_lineno or 0))
        step = next(inside, None)
        if step is None:
            return tuple(path)
        path = [step] if isinstance(step, _SCOPES) else [*path, step]


def read_on(frame: FrameType, line: int) -> list[ast.AST]:
    """The expressions of a line's statement and, for a `raise` or an exit, of its condition."""
    *outer, statement = statements_around(frame.f_code.co_filename, line)
    parts: list[ast.AST] = [*_expressions(statement)]
    exits = isinstance(statement, ast.Expr) and called(statement.value) == "exit"
    if exits or isinstance(statement, ast.Raise):
        parts += [node.test for node in outer[-1:] if isinstance(node, ast.If)]
    return parts


def _expressions(statement: ast.AST) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(statement):
        if isinstance(child, ast.withitem):
            yield child.context_expr
        elif isinstance(child, ast.expr):
            yield child
