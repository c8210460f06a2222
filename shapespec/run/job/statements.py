"""The assignments of a source file by line, and the values that they leave in a frame."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType

from shapespec.run.job.loops import parse_file

Assignment = ast.Assign | ast.AnnAssign | ast.AugAssign | ast.For
MISSING = object()
_text_of = lru_cache(maxsize=4096)(ast.unparse)


def assignments_in(file: str) -> dict[int, Assignment]:
    """Each line of a statement leads to it. Of a `for`, only its header does."""
    return _by_line(parse_file(file))


@lru_cache(maxsize=256)
def _by_line(tree: ast.AST) -> dict[int, Assignment]:
    found: dict[int, Assignment] = {}
    for node in ast.walk(tree):
        if isinstance(node, Assignment) and getattr(node, "value", node) is not None:
            last = node.iter.end_lineno if isinstance(node, ast.For) else node.end_lineno
            found |= dict.fromkeys(range(node.lineno, (last or node.lineno) + 1), node)
    return found


class Progress:
    """Tells, from the events of one frame's trace function, which assignment has just ended."""

    def __init__(self, frame: FrameType) -> None:
        self._assignments = assignments_in(frame.f_code.co_filename)
        self._open: Assignment | None = None
        # A lambda or a comprehension runs within its statement.
        self._is_nested = frame.f_code.co_name in ("<lambda>", "<genexpr>") or (
            frame.f_code.co_name.endswith("comp>")
        )

    def ended(self, frame: FrameType, event: str) -> Assignment | None:
        if self._is_nested:
            return None
        before = self._open
        self._open = self._assignments.get(frame.f_lineno) if event == "line" else None
        if before is None or before is self._open or event == "exception":
            return None
        if isinstance(before, ast.For):  # it has assigned nothing if it has left the loop
            body = range(before.body[0].lineno, (before.body[-1].end_lineno or 0) + 1)
            return before if event == "line" and frame.f_lineno in body else None
        is_suspended = event == "return" and any(
            isinstance(node, ast.Yield | ast.Await) for node in ast.walk(before)
        )
        return None if is_suspended else before


def assigned(statement: Assignment, frame: FrameType) -> Iterator[tuple[str, object]]:
    """The text and the value of each target that can be read without running the user's code."""
    pending = list(getattr(statement, "targets", None) or [vars(statement)["target"]])
    while pending:
        target = pending.pop(0)
        if isinstance(target, ast.Tuple | ast.List):
            pending[:0] = target.elts
        elif (value := _value_of(target, frame)) is not MISSING:
            yield _text_of(target), value


def _value_of(node: ast.AST, frame: FrameType) -> object:
    if isinstance(node, ast.Starred):
        return _value_of(node.value, frame)
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id, MISSING))
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return MISSING
    holder = _value_of(node.value, frame)
    if isinstance(node, ast.Attribute):
        if holder is MISSING or isinstance(getattr(type(holder), node.attr, None), property):
            return MISSING
        try:
            return getattr(holder, node.attr)
        except Exception:
            return MISSING
    if isinstance(holder, dict) and isinstance(node.slice, ast.Constant):
        return dict.get(holder, node.slice.value, MISSING)
    return MISSING
