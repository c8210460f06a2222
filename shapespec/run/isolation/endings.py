"""What a program does as it ends, done while the dry run still guards its files."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from shapespec.report.locations import Location, is_user_file, user_location
from shapespec.run.isolation.interrupts import Interrupts
from shapespec.run.job.verdict import record_error, record_side_error
from shapespec.run.kernel.events import Step
from shapespec.run.kernel.session import Session

_THREAD_SECONDS = 5.0


class Ending:
    """It also keeps the threads that ran before the job, and those they start, out of the run."""

    def __init__(self, session: Session, interrupts: Interrupts) -> None:
        self._session, self._interrupts, self._process = session, interrupts, os.getpid()
        self._others = set(threading.enumerate())
        self._exit_hooks: list[Callable[[], object]] = []
        self._started_at: WeakKeyDictionary[threading.Thread, Location] = WeakKeyDictionary()
        self._trainers: WeakSet[threading.Thread] = WeakSet()
        self._spare_other_threads()
        session.events.at(Step, lambda: self._trainers.add(threading.current_thread()))
        session.patches.wrap(threading.Thread, "start", self._start)
        session.patches.wrap(atexit, "register", self._register)
        session.patches.wrap(traceback, "print_exception", self._print)
        session.patches.wrap(traceback, "format_exception", self._print)
        session.patches.wrap(os, "_exit", self._exit)
        session.patches.wrap(threading, "excepthook", self._thread_failed)

    def finish(self) -> None:
        """Wait for the code's own threads while they get anywhere, and call its exit hooks."""
        session = self._session
        deadline, ops = time.monotonic() + _THREAD_SECONDS, session.budget.ops
        # After a stop or an error they were never told to end.
        while not (session.stopped or session.raised) and (threads := self._working_threads()):
            threads[0].join(0.05)
            if session.budget.ops != ops:
                deadline, ops = time.monotonic() + _THREAD_SECONDS, session.budget.ops
            if time.monotonic() > deadline:
                session.assume(f"the thread {threads[0].name} had not ended, and was left behind")
                break
        cut_off = session.stopped or session.raised
        while self._exit_hooks and self._interrupts.cutoff is None:
            try:
                self._exit_hooks.pop()()
            except Exception as error:
                if not cut_off:
                    record_error(session, error)

    def _thread_failed(self, _: object, info: threading.ExceptHookArgs) -> None:
        """Only the end of a thread that takes optimizer steps is the end of the job."""
        session, thread = self._session, info.thread or threading.current_thread()
        if thread.daemon and (session.stopped or session.raised):
            return  # it fails because it has outlived the job, as when a worker has gone
        if thread in self._trainers:
            record_error(session, info.exc_value)
        elif info.exc_value is not None:
            record_side_error(session, info.exc_value, self._started_at.get(thread, Location()))

    def _start(self, original: Callable[..., None], thread: threading.Thread) -> None:
        self._started_at[thread] = user_location()
        original(thread)

    def _working_threads(self) -> list[threading.Thread]:
        return [
            thread
            for thread in set(threading.enumerate()) - self._others
            if not thread.daemon and _target_of(thread) != "concurrent.futures.thread"
        ]

    def _spare_other_threads(self) -> None:
        patches, start = self._session.patches, threading.Thread.start
        spared = patches.spared_threads
        spared.update(set(sys._current_frames()) - {threading.get_ident()})

        def start_like_its_parent(thread: threading.Thread) -> None:
            run, is_spared = thread.run, not patches.apply_here()

            def run_marked() -> None:
                # The system reuses the identifiers of threads that have ended.
                (spared.add if is_spared else spared.discard)(threading.get_ident())
                run()

            if is_spared:
                self._others.add(thread)
            thread.run = run_marked  # type: ignore[method-assign]
            start(thread)

        if spared:
            patches.set(threading.Thread, "start", start_like_its_parent)

    def _print(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Logging and `print_exc` end here. If the job then exits, this error is the cause."""
        for error in args[:2]:
            if isinstance(error, Exception):
                self._session.last_printed = error, self._session.budget.ops
        return original(*args, **kwargs)

    def _register(self, original: Any, hook: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_user_file(sys._getframe(2).f_code.co_filename):
            return original(hook, *args, **kwargs)
        self._exit_hooks.append(partial(hook, *args, **kwargs))
        return hook

    def _exit(self, original: Any, status: int) -> None:
        """End the job and not the process, or there would be no report."""
        if os.getpid() != self._process:
            original(status)
        self._exit_hooks.clear()
        if threading.current_thread() not in self._others:  # so it is one that the job started
            if status:
                self._session.add("error", "exception", f"the script exited with {status}")
            self._interrupts.stop("a thread ended the process")
        raise SystemExit(status)


def _target_of(thread: threading.Thread) -> str:
    return str(getattr(vars(thread).get("_target"), "__module__", ""))
