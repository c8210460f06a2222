"""The clock that late code reads, on which each step takes a second."""

from __future__ import annotations

import datetime
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from shapespec.run.kernel.budget import Budget

STEP_SECONDS = 1.0

_TICK = 1e-6  # between two readings, so that no duration is zero
_READINGS = 64  # in one step; after these the job is taken to wait, and real time passes
_SECONDS = (time.time, time.monotonic, time.perf_counter)
_NANOSECONDS = (time.time_ns, time.monotonic_ns, time.perf_counter_ns)
_real = time.perf_counter


class Clock:
    def __init__(self, budget: Budget) -> None:
        self.readings = 0
        self.is_running = False
        self._budget = budget
        self._started = self._latest = self._waited = 0.0
        self._first_step = self._step = self._in_this_step = 0

    def start(self) -> None:
        if not self.is_running:
            self.is_running, self._started = True, _real()
            self._first_step = self._step = self._budget.position
            self._origins = {read: read() for read in (*_SECONDS, *_NANOSECONDS)}

    def reader(self, function: Any) -> Any:
        """What to call in place of a function that has a clock's name."""
        owner = getattr(function, "__self__", None)
        is_date = isinstance(owner, type) and issubclass(owner, datetime.datetime)
        if not is_date and not any(function is each for each in (*_SECONDS, *_NANOSECONDS)):
            return function
        self.readings += 1
        if not self.is_running:
            return function
        if is_date:
            return partial(self._date, function)
        if function in _SECONDS:
            return lambda: self._origins[function] + self._elapsed()
        return lambda: self._origins[function] + int(self._elapsed() * 1e9)

    def _date(self, now: Callable[..., datetime.datetime], *args: Any, **kwargs: Any) -> Any:
        ahead = self._elapsed() - (_real() - self._started)
        return now(*args, **kwargs) + datetime.timedelta(seconds=ahead)

    def _elapsed(self) -> float:
        if self._step != self._budget.position:
            self._step, self._in_this_step = self._budget.position, 0
        self._in_this_step += 1
        before, self._latest = self._latest, _real()
        if self._in_this_step > _READINGS:
            self._waited += self._latest - before
        ticks = min(self._in_this_step, _READINGS) * _TICK
        return (self._step - self._first_step) * STEP_SECONDS + ticks + self._waited
