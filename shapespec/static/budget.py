"""The memory and the time that the check of one function may take."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from shapespec.report.locations import is_user_file
from shapespec.report.text import format_bytes

_BYTES_PER_CORE = 32 << 20  # the stacks of a library's thread pools count, though they stay empty
_ALARM_SECONDS = 0.2
_NO_MEMORY = re.compile("can't allocate memory|RESOURCE_EXHAUSTED|std::bad_alloc")


class OverBudget(BaseException):
    """No `Exception`, so that the checked code does not catch it and go on."""


class Allowance:
    def __init__(self, seconds: float, memory: int) -> None:
        self._seconds, self._memory = seconds, memory
        self._deadline = time.monotonic() + seconds

    @contextlib.contextmanager
    def enforced(self) -> Iterator[None]:
        """Raises `OverBudget` if the block needs more."""
        try:
            with _memory_limit(self._memory), self._alarm():
                yield
        except MemoryError:
            raise OverBudget(f"it needed more than {format_bytes(self._memory)}") from None

    def check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OverBudget(f"it ran for more than {self._seconds:g} s")

    @contextlib.contextmanager
    def _alarm(self) -> Iterator[None]:
        """For a call that waits or loops inside a library, where no line of the user's runs."""
        here = sys._getframe()
        outer = {frame for frame, _ in traceback.walk_stack(here)}

        def ring(_: int, frame: FrameType | None) -> None:
            inner = (each for each, _ in traceback.walk_stack(frame) if each not in outer)
            # Anywhere else we may be in the middle of undoing a patch.
            if any(is_user_file(each.f_code.co_filename) for each in inner):
                self.check_time()

        if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
            yield
            return
        handler = signal.signal(signal.SIGALRM, ring)
        timer = signal.setitimer(signal.ITIMER_REAL, self._seconds, _ALARM_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, *timer)


def raise_if_out_of_memory(error: BaseException) -> None:
    """torch and XLA have errors of their own for it."""
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        raise MemoryError from None


@contextlib.contextmanager
def _memory_limit(more: int) -> Iterator[None]:
    """The kernel refuses an allocation past it, also one in the middle of a C function."""
    if sys.platform != "linux":
        yield
        return
    import resource

    used = int(re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10
    before = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = min(used + more + _BYTES_PER_CORE * (os.cpu_count() or 1), sys.maxsize)
    limit = min([wanted, *(each for each in before if each != resource.RLIM_INFINITY)])
    resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
