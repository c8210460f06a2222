"""What a program does as it ends, done while the dry run still guards its files."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from shapespec.report.locations import is_user_file
from shapespec.run.session import Session
from shapespec.run.verdict import record_error

_THREAD_SECONDS = 5.0


class Ending:
    def __init__(self, session: Session) -> None:
        self._session, self._process = session, os.getpid()
        self._threads_before = set(threading.enumerate())
        self._exit_hooks: list[Callable[[], object]] = []
        session.patches.wrap(atexit, "register", self._register)
        session.patches.wrap(os, "_exit", self._exit)
        session.patches.set(
            threading, "excepthook", lambda info: record_error(session, info.exc_value)
        )

    def finish(self) -> None:
        """Wait a while for the code's own threads, and call its exit hooks."""
        deadline = time.monotonic() + _THREAD_SECONDS
        cut_off = self._session.stopped or self._session.raised  # so they were never told to end
        for thread in set() if cut_off else set(threading.enumerate()) - self._threads_before:
            is_idle_pool = _target_of(thread) == "concurrent.futures.thread"
            if not thread.daemon and not is_idle_pool:
                thread.join(max(deadline - time.monotonic(), 0))
        while self._exit_hooks:
            try:
                self._exit_hooks.pop()()
            except Exception as error:
                if not cut_off:
                    record_error(self._session, error)

    def _register(self, original: Any, hook: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_user_file(sys._getframe(2).f_code.co_filename):
            return original(hook, *args, **kwargs)
        self._exit_hooks.append(partial(hook, *args, **kwargs))
        return hook

    def _exit(self, original: Any, status: int) -> None:
        if os.getpid() == self._process and threading.current_thread() is threading.main_thread():
            raise SystemExit(status)  # or there would be no report
        original(status)


def _target_of(thread: threading.Thread) -> str:
    return str(getattr(vars(thread).get("_target"), "__module__", ""))
