"""The one line tracer, for what the probes don't report: each call, line and return of the user's.

It makes the user's Python several times slower, so a plain dry run has it on for moments only. It
takes the place of any other trace function in its thread, and puts that back.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple, TypeGuard

from shapespec.report.locations import is_user_file

Listener = Callable[[FrameType, str, object], None]  # gets the arguments of a trace function
Begin = Callable[[FrameType], Listener | None]


class _FrameTrace(NamedTuple):
    begin: Begin
    listener: Listener
    before: Any  # the frame's trace function until now

    def __call__(self, frame: FrameType, event: str, value: object) -> Any:
        self.listener(frame, event, value)
        return frame.f_trace  # which is another if the listener has ended the tracing


def trace_user_code(undo: ExitStack[Any], begin: Begin, running: Iterable[FrameType] = ()) -> None:
    """Until `undo` closes, `begin` hears of each call, and may give a listener for its events.

    The `running` frames count as calls that are made now.
    """

    def is_ours(trace: object) -> TypeGuard[_FrameTrace]:
        return isinstance(trace, _FrameTrace) and trace.begin == begin

    def on_call(frame: FrameType, *_: object) -> Any:
        if frame.f_trace is not None and is_ours(frame.f_trace):  # a generator goes on
            return frame.f_trace
        listener = begin(frame) if is_user_file(frame.f_code.co_filename) else None
        return listener and _FrameTrace(begin, listener, frame.f_trace)

    def end(outer: Any) -> None:
        if sys.gettrace() in (on_call, None):  # Python turns it off when a listener raises
            sys.settrace(outer)
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if is_ours(frame.f_trace):
                frame.f_trace = frame.f_trace.before

    for frame in running:
        frame.f_trace = on_call(frame) or frame.f_trace
    undo.callback(end, sys.gettrace())
    sys.settrace(on_call)
