"""The state of one NumPy `eval_shape` call."""

from __future__ import annotations

import traceback
from collections import deque
from contextvars import ContextVar
from types import CodeType

from shapespec.core.dims import Dim
from shapespec.core.errors import InconclusiveError
from shapespec.report.locations import PACKAGE_ROOT, calling_frame
from shapespec.shapes.evaluation import current_evaluation
from shapespec.shapes.numpy.array import AbstractNumber, scalar_of

_WATCHED_ERRORS = 32


class Trace:
    def __init__(self, packages: set[str]) -> None:
        self.packages = packages  # whose code counts as the user's, even if it is installed
        self.evaluation = current_evaluation()
        self.last_reader: CodeType | None = None  # the code last found to be the user's
        self._latest: tuple[InconclusiveError, CodeType, int] | None = None
        self._errors: deque[InconclusiveError] = deque(maxlen=_WATCHED_ERRORS)

    def as_value(self, dim: Dim) -> object:
        return scalar_of(dim, int, AbstractNumber)

    def gave_up(self, error: InconclusiveError) -> None:
        if self.swallowed() is None:
            self._errors.append(error)
        frame = calling_frame()
        self._latest = error, frame.f_code, frame.f_lasti

    def reworded_as(self, failure: BaseException) -> InconclusiveError | None:
        """Compiled code may drop our error and raise one of its own from the same operation."""
        step = failure.__traceback__
        while step is not None and self._latest is not None:
            if (step.tb_frame.f_code, step.tb_lasti) == self._latest[1:] and step.tb_next is None:
                return self._latest[0]
            step = step.tb_next
        return None

    def swallowed(self) -> InconclusiveError | None:
        """An inconclusive error that reached code other than ours, which may have caught it."""
        for error in self._errors:
            for frame, _ in traceback.walk_tb(error.__traceback__):
                if not frame.f_code.co_filename.startswith(PACKAGE_ROOT):
                    return error
        return None


TRACE: ContextVar[Trace | None] = ContextVar("shapespec_numpy_trace", default=None)


def current_trace() -> Trace | None:
    """None also inside a nested `eval_shape` of another backend."""
    trace = TRACE.get()
    return trace if trace is not None and trace.evaluation is current_evaluation() else None
