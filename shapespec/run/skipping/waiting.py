"""Late code may sleep, serve, or wait for ever, where the job's first steps did not."""

from __future__ import annotations

import sys
import threading
import time
from _thread import start_new_thread
from collections.abc import Callable

from shapespec.report.locations import user_frame
from shapespec.run.isolation.interrupts import Interrupts
from shapespec.run.job import frames
from shapespec.run.kernel.session import Session

_MIN_SECONDS, _SECONDS_PER_TRACED = 120.0, 4  # of CPU time
_IDLE_SECONDS, _IDLE_SECONDS_OF_RANK = 10, 120
_LONGEST_SLEEP = 0.1
_SLEEPS = 40  # after these, a sleep is as long as it says, so that the run looks idle


def shorten_sleeps(session: Session) -> None:
    left = iter(range(_SLEEPS))

    def sleep(original: Callable[[float], None], seconds: float) -> None:
        is_jobs = next(frames.outside_frames(), sys) is user_frame()
        is_cut = is_jobs and seconds > _LONGEST_SLEEP and next(left, None) is not None
        original(_LONGEST_SLEEP if is_cut else seconds)

    session.patches.wrap(time, "sleep", sleep)


def limit_time(
    session: Session, interrupts: Interrupts, started: float, is_late: Callable[[], bool]
) -> None:
    """`started` is the CPU time at which the job did."""
    ended, used = threading.Event(), time.process_time()
    session.patches.callback(ended.set)
    allowed = max(_MIN_SECONDS, _SECONDS_PER_TRACED * (used - started))
    patience = _IDLE_SECONDS if session.mailbox is None else _IDLE_SECONDS_OF_RANK

    def watch() -> None:
        idle, before, last, position = 0, time.process_time(), used + allowed, -1
        while not ended.wait(1) and not interrupts.is_over:
            now = time.process_time()
            idle, before = idle + 1 if now - before < 0.02 else 0, now
            if position != session.budget.position:  # the steps have a budget of their own
                last, position = now + allowed, session.budget.position
            if (idle >= patience or now > last) and is_late():
                interrupts.stop("stopped in late code that did not end")
                return

    start_new_thread(watch, ())
