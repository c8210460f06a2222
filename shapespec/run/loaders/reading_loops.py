"""What the source of the user's loops says about the batches that they read."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from shapespec.integrations import catalog
from shapespec.run.job import frames, loops
from shapespec.run.job.loops import Loop, called, dotted, loops_around, value_of


class ReadingLoop(NamedTuple):
    """A loop of the user's that reads batches, in its header or by calling `next`."""

    code: CodeType
    loop: Loop
    by_next: bool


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
    if not isinstance(loop, ast.For) or not dotted(loops.iterated(loop)):
        return False
    return not any(isinstance(step, (ast.Break, ast.Return)) for step in loops.statements_in(loop))


def batch_limit() -> int | None:
    """How many batches the loop that is asking for one takes at most, if its source tells."""
    site, frame = reading_site(), frames.asking_frame()
    if site is None or frame is None:
        return None
    loop, known = site.loop, frames.variables(frame)
    bounds = [bound for step in loop.body for bound in _break_bounds(step, loops.counters(loop))]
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
    source = loops.iterated(loop) if isinstance(loop, ast.For) else None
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
    module = loops.parse_file(file)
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
