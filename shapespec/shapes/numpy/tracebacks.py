"""Giving a traceback the functions' own code objects, in place of the rewritten ones."""

from __future__ import annotations

import inspect
import sys
from contextlib import suppress
from types import CellType, CodeType, FrameType, FunctionType, TracebackType

from shapespec.core.code import original_code

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Entered(BaseException):
    """Leaves a function before its first instruction."""


def with_original_code(traceback: TracebackType | None) -> TracebackType | None:
    if not _can_trace():
        return traceback
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        frame, offset = entry.tb_frame, entry.tb_lasti
        code = original_code(frame.f_code)
        if code is not frame.f_code and not code.co_flags & _SUSPENDS:
            position = list(frame.f_code.co_positions())[offset // 2]
            with suppress(ValueError):
                offset = 2 * list(code.co_positions()).index(position)
                frame = _frame_of(code, frame)
        traceback = TracebackType(traceback, frame, offset, entry.tb_lineno or 0)
    return traceback


def _can_trace() -> bool:
    """Not inside a debugger's own callback, where a function would run in place of being left."""
    events: list[str] = []
    tracer = sys.gettrace()
    sys.settrace(lambda _, event, __: events.append(event))
    (lambda: None)()
    sys.settrace(tracer)
    return bool(events)


def _frame_of(code: CodeType, like: FrameType) -> FrameType:
    """A frame of `code` with the variables of another. Python makes a frame only for a call."""
    variables = dict(like.f_locals)
    cells = tuple(CellType() for _ in code.co_freevars)
    function = FunctionType(code, like.f_globals, None, (None,) * code.co_argcount, cells)
    function.__kwdefaults__ = dict.fromkeys(code.co_varnames)
    made = like

    def leave(frame: FrameType, event: str, _: object) -> None:
        nonlocal made
        if frame.f_code is code:
            made = frame
            frame.f_locals.update(variables)
            raise _Entered

    tracer = sys.gettrace()
    sys.settrace(leave)
    try:
        function()
    except _Entered:
        pass
    finally:
        sys.settrace(tracer)
    return made
