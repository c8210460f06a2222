"""Whether this thread is reading a batch from a loader, and so is not in the job's own step."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()


@contextmanager
def reading(inside: bool = True) -> Iterator[None]:
    """Marks a thread as inside a loader, where any other loader is only a stage of that one."""
    before, _thread.reading = is_reading(), inside
    try:
        yield
    finally:
        _thread.reading = before


def is_reading() -> bool:
    return getattr(_thread, "reading", False)
