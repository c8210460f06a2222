"""The one parser of the user's files, and look-ups in their statements and loops."""

from __future__ import annotations

import ast
import linecache
import operator
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType
from typing import Any

from shapespec.integrations import catalog

# The trees that are kept. A project is read in cycles, so with one file more none is ever reused.
MAX_FILES = 4096

Loop = ast.For | ast.While
UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Module)
_PASS_THROUGH = {"enumerate", "iter", *catalog.PROGRESS_BARS}
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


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


def last_name(node: object) -> str | None:
    """`c` for both `c` and `a.b.c`."""
    return getattr(node, "attr", getattr(node, "id", None))


def called(node: ast.AST) -> str | None:
    return last_name(node.func) if isinstance(node, ast.Call) else None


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


def parse_file(file: str) -> ast.Module:
    """The same nodes for as long as its text is the same. Empty if it can't be parsed."""
    return _parse("".join(linecache.getlines(file)))


@lru_cache(maxsize=MAX_FILES)
def _parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # the real compilation shows them
            return ast.parse(text)
    except UNREADABLE:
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
