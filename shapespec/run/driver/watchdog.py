"""Killing a child that would really train, and ending a job that waits for a stopped one."""

from __future__ import annotations

import os
import re
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from shapespec.run.driver.launching.search_path import STARTUP
from shapespec.run.isolation import journal
from shapespec.run.isolation.interrupts import Interrupts
from shapespec.run.kernel import processes

WATCH_SECONDS, IDLE_SECONDS = 0.1, 5.0
_REST = 50
_FRAMEWORK = re.compile(rb"/(libtorch_python|jaxlib/)")


def watch(
    folder: str,
    interrupts: Interrupts,
    ended: threading.Event,
    has_programs: Callable[[], bool],
    children: Callable[[], dict[int, processes.Process]],
) -> None:
    """The body of a thread. `has_programs` is a quick test for children that are no forks."""
    idle, used = Idleness(), 0.0
    news, kinds = journal.Journal(folder), set[str]()
    # Where a look at all processes takes long, it is taken less often.
    while not ended.wait(max(WATCH_SECONDS, _REST * (time.thread_time() - used))):
        used = time.thread_time()
        with suppress(OSError):
            kinds.update(entry[0] for entry in news.news())
            if not has_programs() and kinds.isdisjoint(("gone", "unguarded")):
                continue
            alive = children()
            known = {pid for pid, _ in journal.entries_of(folder, "child")}
            for pid in filter(_has_escaped, alive.keys() - known):
                command = os.fsdecode(processes.proc_file(pid, "cmdline")).replace("\0", " ")
                reason = "it did not inherit the job's environment"
                news.add("unfollowed", command.strip(), reason, None, None)
                processes.send(pid, signal.SIGKILL)
            if "gone" not in kinds:
                continue
            of_other_threads = time.process_time() - time.thread_time()
            alive[0] = processes.Process(0, int(of_other_threads * 100))
            if idle.seconds(alive) > IDLE_SECONDS:
                interrupts.stop("stopped while it waited for a child that had ended")
                return


class Idleness:
    """For how long some processes have used next to no CPU time."""

    _TICKS = 10  # heartbeats and watchers use a few

    def __init__(self) -> None:
        self._since, self._ticks = time.monotonic(), dict[int, int]()

    def seconds(self, alive: Mapping[int, processes.Process]) -> float:
        ticks = {pid: process.ticks for pid, process in alive.items()}
        allowed = self._TICKS * (1 + time.monotonic() - self._since) / 2
        if ticks.keys() != self._ticks.keys() or any(
            ticks[p] - self._ticks[p] > allowed for p in ticks
        ):
            self._since, self._ticks = time.monotonic(), ticks
        return time.monotonic() - self._since


def _has_escaped(pid: int) -> bool:
    """Whether it has loaded torch or JAX outside the dry run."""
    environment = processes.proc_file(pid, "environ")
    is_ours = os.fsencode(STARTUP) in environment and b"child.py" in processes.proc_file(
        pid, "cmdline"
    )
    if is_ours or processes.proc_file(pid, "cmdline") == processes.proc_file(
        os.getpid(), "cmdline"
    ):
        return False  # the second is a fork of ours that has not become its program yet
    return bool(_FRAMEWORK.search(processes.proc_file(pid, "maps")))
