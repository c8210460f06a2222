"""What hangs on a truth value: an error, an early exit, a new best score."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

from shapespec.run.source.syntax import bindings, called_name, parse, path_to_value, variable_name


@dataclass(frozen=True)
class Branch:
    """The truth value that has each effect, or None where neither has."""

    raises: bool | None = None
    skips_ahead: bool | None = None  # return, continue, break
    ends_loop: bool | None = None
    lines: range = range(0)
    keeps_best: bool | None = None  # as `if loss < best: best = loss`, which holds at least once


@lru_cache(maxsize=1024)
def branch_at(code: CodeType, offset: int) -> Branch:
    """What hangs on the truth value that the instruction at `offset` asks for."""
    path = path_to_value(code, offset)
    value = True
    for child, parent in zip(reversed(path), reversed(path[:-1]), strict=False):
        if isinstance(parent, (ast.If, ast.While, ast.Assert)) and parent.test is child:
            return _effects(parent, value)
        if isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not):
            value = not value
        elif not isinstance(parent, ast.BoolOp) and called_name(parent) != "bool":
            break
    return Branch() if path else _rewritten_assert(code, offset)


def _rewritten_assert(code: CodeType, offset: int) -> Branch:
    """pytest rewrites asserts, which leaves their instructions only the right line."""
    line = next((n for start, end, n in code.co_lines() if start <= offset < end), None) or 0
    for node in ast.walk(parse(code.co_filename)):
        if isinstance(node, ast.Assert) and node.lineno <= line <= (node.end_lineno or 0):
            return _effects(node, not isinstance(node.test, ast.UnaryOp))
    return Branch()


def _effects(statement: ast.If | ast.While | ast.Assert, enters: bool) -> Branch:
    lines = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
    if isinstance(statement, ast.Assert):
        return Branch(raises=not enters, lines=lines)
    if isinstance(statement, ast.While):
        return Branch(ends_loop=not enters)

    def leads_to(*kinds: type) -> bool | None:
        body, other = (any(_is(s, kinds) for s in b) for b in (statement.body, statement.orelse))
        return None if body == other else enters == body

    skips = leads_to(ast.Return, ast.Continue, ast.Break)
    compared = {variable_name(node) for node in ast.walk(statement.test)} - {"?"}
    assigned = {name for node in statement.body for name, _ in bindings(node)}
    is_order = any(
        isinstance(node, (ast.Lt, ast.Gt, ast.LtE, ast.GtE)) for node in ast.walk(statement.test)
    )
    keeps_best = is_order and (compared & assigned or any("best" in name for name in compared))
    return Branch(
        leads_to(ast.Raise),
        skips,
        leads_to(ast.Break),
        lines,
        enters if keeps_best and skips is None else None,
    )


def _is(statement: ast.stmt, kinds: tuple[type, ...]) -> bool:
    if isinstance(statement, ast.Expr) and called_name(statement.value) in (
        "exit",
        "quit",
        "_exit",
    ):
        return ast.Raise in kinds
    return isinstance(statement, kinds)
