"""Room for a job's Python frames.

CPython keeps frames in chunks of 16 KiB, and maps or unmaps one each time a call crosses the end of
the last. If that happens inside each operator, a run takes up to twice as long. A frame that needs
a little over a power of two gets a chunk of twice its size, and the calls below it use the rest.
"""

from __future__ import annotations

from collections.abc import Callable

_WORDS = 1 << 15


def call_with_room(function: Callable[[], object]) -> None:
    function()


call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=_WORDS)
