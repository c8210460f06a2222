"""Ending a job from outside: by a signal, which it can't catch, or when its time is up."""

from __future__ import annotations

import ctypes
import signal
import sys
import threading
import time
from _thread import start_new_thread
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from shapespec.report.findings import Finding, Report
from shapespec.report.locations import Location, location_of, user_frame
from shapespec.run.kernel.session import Session, StopRun

ENDING_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
)
_WAKE = getattr(signal, "SIGWINCH", None)  # ignored by default, so one that comes late does no harm
_REPEAT_SECONDS = 0.2
_set_handler = signal.signal  # bound before any patch


@dataclass(frozen=True)
class Cutoff:
    signal: int | None = None
    timeout: float | None = None

    def __str__(self) -> str:
        if self.signal is None:
            return f"timed out after {self.timeout:g} s"
        return f"interrupted by {signal.Signals(self.signal).name}"

    def add_to(self, report: Report, lines: Mapping[Location, str]) -> None:
        """`lines` says who was on which line."""
        code, help = "interrupted", None
        if self.signal is None:
            code, help = "timeout", "allow more time, or see what that line waits for"
        else:
            report.details["signal"] = int(self.signal)
        notes = tuple(f"{who} at {line}" for line, who in lines.items())
        notes = notes or ("no rank was running the script",)
        where = next((line for line in lines if line.file), Location())
        report.findings.append(
            Finding(
                "warning", code, f"the run {'was ' * bool(self.signal)}{self}", *where, notes, help
            )
        )
        traced = report.summary.partition("; ")[2]
        report.summary = f"{self}; {traced}" if traced else str(self)


def describe_status(status: int) -> str:
    """Of a process that ended without a report."""
    if status >= 0:
        return f"exited with {status} before it had finished"
    name = {each.value: each.name for each in signal.Signals}.get(-status, f"signal {-status}")
    return f"ended with {status}, killed by {name}" + ", as when memory runs out" * (
        status == -signal.SIGKILL
    )


class Interrupts:
    """Takes the signals that end a job, whatever handlers the job sets for them.

    A rank passes them to its supervisor through `pass_on`. In the caller's own process the job is
    stopped by `StopRun`, raised in its thread again and again until it has left the job's code.
    """

    def __init__(self, session: Session, pass_on: Callable[[int], None] | None = None) -> None:
        self.cutoff: Cutoff | None = None
        self.line = Location()
        self.on_stop: list[Callable[[], object]] = []
        self.is_armed = False  # whether the job's thread is in code that `StopRun` may leave
        self.is_over = False
        self._session, self._pass_on = session, pass_on
        self._thread = threading.get_ident()
        self._is_main = threading.current_thread() is threading.main_thread()
        self._handlers: dict[int, Any] = {}  # as the job believes them to be
        self._reason: str | None = None
        self._ended = threading.Event()
        session.patches.callback(self._ended.set)
        if self._is_main and _WAKE is not None:
            self._handle(_WAKE, self._on_wake)

    @property
    def is_stopping(self) -> bool:
        return self._reason is not None

    def take_signals(self) -> None:
        for number in ENDING_SIGNALS if self._is_main else ():
            if (
                number in (signal.SIGINT, signal.SIGTERM)
                or signal.getsignal(number) != signal.SIG_IGN
            ):
                self._handle(number, self._on_signal)
                if self._pass_on is not None:  # what we replaced was the leader's
                    is_ctrl_c = number == signal.SIGINT
                    self._handlers[number] = (
                        signal.default_int_handler if is_ctrl_c else signal.SIG_DFL
                    )
        self._session.patches.wrap(signal, "signal", self._set)
        self._session.patches.wrap(
            signal, "getsignal", lambda real, n: self._handlers.get(n, real(n))
        )

    def limit_time(self, seconds: float, started: float) -> None:
        def wait() -> None:
            if not self._ended.wait(
                min(started + seconds - time.monotonic(), threading.TIMEOUT_MAX)
            ):
                self.cut_off(Cutoff(timeout=seconds))

        start_new_thread(wait, ())

    def cut_off(self, cutoff: Cutoff) -> None:
        if self.cutoff is None and not (self.is_over and cutoff.signal is None):
            self.cutoff, self.line = cutoff, line_of_thread(self._thread)
            self.stop(str(cutoff))

    def stop(self, reason: str) -> None:
        """Make the job's thread leave the job. Any thread may ask."""
        self._reason = reason
        self._session.stopped = self._session.stopped or reason
        start_new_thread(self._keep_stopping, ())

    def hand_back(self) -> None:
        """A forked child takes signals as the job has set them, so that it can be terminated."""
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.items():
            _set_handler(number, handler)

    def _handle(self, number: int, handler: Callable[[int, FrameType | None], None]) -> None:
        before = _set_handler(number, handler)
        self._handlers[number] = before = signal.SIG_DFL if before is None else before
        self._session.patches.callback(_set_handler, number, before)

    def _set(self, original: Callable[..., Any], number: int, handler: Any) -> Any:
        if number not in self._handlers or threading.get_ident() != self._thread:
            return original(number, handler)
        before, self._handlers[number] = self._handlers[number], handler
        return before

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._pass_on is not None:
            self._pass_on(number)
            while True:  # stay on this line until the supervisor has seen it
                time.sleep(1)
        self.cut_off(Cutoff(signal=number))
        self._on_wake(number, frame)

    def _on_wake(self, number: int, frame: FrameType | None) -> None:
        if self._reason is not None:
            if self.is_armed:
                self._session.stop(self._reason)
        elif callable(handler := self._handlers.get(number)):
            handler(number, frame)

    def _keep_stopping(self) -> None:
        while not self.is_over:
            if not self.is_armed:
                pass
            elif self._is_main and _WAKE is not None:
                signal.pthread_kill(self._thread, _WAKE)  # which ends a blocking call too
            else:
                thread, error = ctypes.c_ulong(self._thread), ctypes.py_object(StopRun)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)
            for action in self.on_stop:
                action()
            if self._ended.wait(_REPEAT_SECONDS):
                return


def line_of_thread(identifier: int) -> Location:
    frame = sys._current_frames().get(identifier)
    return location_of(frame and user_frame(frame))
