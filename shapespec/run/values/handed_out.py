"""The drawn values that the job has just read, which a contract on values must not judge."""

from __future__ import annotations

import weakref
from collections import deque
from typing import TypeVar

import numpy as np

from shapespec.contracts import arrays
from shapespec.run.kernel.events import Batch
from shapespec.run.kernel.session import Session

T = TypeVar("T")

_MAX_NUMBERS, _MAX_ARRAYS = 256, 16


class HandedOut:
    """As `session.extension(HandedOut)`."""

    def __init__(self, session: Session) -> None:
        self._numbers = deque[object](maxlen=_MAX_NUMBERS)
        self._arrays = deque[weakref.ref[np.ndarray]](maxlen=_MAX_ARRAYS)
        arrays.drawn_tests.append(self._holds)
        session.patches.callback(arrays.drawn_tests.remove, self._holds)
        session.events.on(Batch, lambda _: self._numbers.clear())

    def note(self, value: T) -> T:
        if isinstance(value, np.ndarray):
            self._arrays.append(weakref.ref(value))
        else:
            self._numbers += value[:_MAX_NUMBERS] if isinstance(value, list) else [value]
        return value

    def _holds(self, value: object) -> bool:
        if isinstance(value, np.ndarray):
            alive = (array for ref in self._arrays if (array := ref()) is not None)
            return any(np.may_share_memory(value, array) for array in alive)
        return any(type(value) is type(each) and value == each for each in self._numbers)
