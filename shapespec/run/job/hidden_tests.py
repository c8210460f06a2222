"""Expressions that change course at some step without a comparison, such as `step // 1000`."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from shapespec.run.job.loops import last_name

_DIVISIONS = ("divmod", "mod", "fmod", "remainder")
_SEARCHES = ("bisect", "bisect_left", "bisect_right", "searchsorted")


class Hidden(NamedTuple):
    test: ast.expr  # changes its outcome at the same steps
    rebuild: Callable[[Any], ast.expr]  # the expression, from the test with probes in its parts
    is_rounded: bool = False


def hidden_test(node: ast.AST) -> Hidden | None:
    """For `a %= b`, the expression is that in place of `b`."""
    match node:
        case ast.BinOp(left, ast.FloorDiv() as op, right):
            return Hidden(_remainder(left, right), lambda t: ast.BinOp(t.left, op, t.right))
        case ast.BinOp(op=ast.RShift()):
            return Hidden(node, copy.copy, is_rounded=True)
        case ast.AugAssign(target, ast.Mod() | ast.BitAnd() as op, value) if _is_plain(target):
            (before := copy.copy(target)).ctx = ast.Load()
            return Hidden(ast.BinOp(before, op, value), lambda t: _one_of(-1, t.left, t.right))
        case ast.Call(args=args, keywords=[]) if not any(type(a) is ast.Starred for a in args):
            return _in_call(node.func, args)
    return None


def matched_numbers(node: ast.Match) -> Hidden | None:
    """Of a `match` with whole numbers among its cases. The expression is its subject."""
    patterns = (part for case in node.cases for part in ast.walk(case.pattern))
    values = (each.value for each in patterns if isinstance(each, ast.MatchValue))
    numbers = [each for each in values if type(getattr(each, "value", None)) is int]
    test = ast.Compare(node.subject, [ast.In()], [ast.Tuple(numbers, ast.Load())])
    return Hidden(test, lambda t: _one_of(0, t.left, *t.comparators)) if numbers else None


def _in_call(callee: ast.expr, args: list[ast.expr]) -> Hidden | None:
    def call(*given: ast.expr) -> ast.expr:
        return ast.Call(callee, list(given), [])

    match callee, args:
        case _, [left, right] if last_name(callee) in _DIVISIONS:
            return Hidden(_remainder(left, right), lambda t: call(t.left, t.right))
        case ast.Name("min" | "max"), [left, right]:
            test = ast.Compare(left, [ast.Lt()], [right])
            return Hidden(test, lambda t: call(t.left, *t.comparators))
        case ast.Name("int"), [ast.BinOp(op=ast.Div() | ast.Mult()) as number]:
            return Hidden(number, call, is_rounded=True)
        case ast.Attribute(table, "get"), [key, *rest] if _are_plain(key, table, *rest):
            return _look_up(key, table, call(*args))
        case _, [table, key] if last_name(callee) in _SEARCHES and _are_plain(key, table, callee):
            return _look_up(key, table, call(*args))
    return None


def _look_up(key: ast.expr, table: ast.expr, call: ast.expr) -> Hidden | None:
    """The probes read both once more, and nothing asks the table whether it holds the key."""
    if not isinstance(key, ast.Name | ast.Attribute):
        return None

    def rebuild(test: Any) -> ast.expr:
        is_probed = isinstance(test.left, ast.Call)
        return _one_of(-1, test.left, *test.comparators, call) if is_probed else call

    return Hidden(ast.Compare(key, [ast.In()], [table]), rebuild)


def _remainder(left: ast.expr, right: ast.expr) -> ast.expr:
    return ast.BinOp(left, ast.Mod(), right)


def _one_of(index: int, *parts: ast.expr) -> ast.expr:
    return ast.Subscript(ast.Tuple(list(parts), ast.Load()), ast.Constant(index), ast.Load())


def _are_plain(*nodes: ast.expr) -> bool:
    return all(map(_is_plain, nodes))


def _is_plain(node: ast.expr) -> bool:
    """Whether reading it twice does no harm."""
    if isinstance(node, ast.List | ast.Tuple):
        return _are_plain(*node.elts)
    if isinstance(node, ast.Attribute):
        return _is_plain(node.value)
    return isinstance(node, ast.Name | ast.Constant)
