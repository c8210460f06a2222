"""One forked process a rank, as many at a time as there are cores to keep busy."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from shapespec.run.isolation import journal, linux
from shapespec.run.kernel import processes
from shapespec.run.kernel.mailbox import ENDED, MAX_TOGETHER, Mailbox, first_to_give_up
from shapespec.run.ranks.outcomes import lost_outcome

_MAX_SLEEPERS = 1024  # ranks that poll for each other's files can only end if all are started
_POLL_SECONDS = 0.02
_SPIN_SECONDS = 3.0


@dataclass
class _Rank:
    number: int
    pid: int
    mailbox: Mailbox
    ops: int = 0
    moved: float = field(default_factory=time.monotonic)
    is_idle: bool = False

    def look(self, scratch: str) -> None:
        for status in journal.read(scratch, f"status-{self.pid}"):
            self.is_idle = status.is_idle
            if status.ops != self.ops:
                self.ops, self.moved = status.ops, time.monotonic()

    def may_wait_for_another(self) -> bool:
        """It sleeps, or spins without getting anywhere."""
        return self.is_idle or time.monotonic() - self.moved > _SPIN_SECONDS


def run_ranks(
    run: Callable[[int], object], ranks: Sequence[int], scratch: str, folder: str
) -> None:
    """`run(rank)` is to post the rank's outcome in `folder`. One that dies gets one from us."""
    waiting, running = list(ranks), list[_Rank]()

    def start(rank: int, parent: int) -> None:
        linux.die_with_parent(parent)
        run(rank)

    while waiting or running:
        blocked = {rank.number: note for rank in running if (note := rank.mailbox.awaited())}
        if waiting and _has_room(
            [r for r in running if r.number not in blocked], len(running), scratch
        ):
            number = waiting.pop(0)
            pid = processes.fork(partial(start, number, os.getpid()))
            running.append(_Rank(number, pid, Mailbox(folder, ranks, number)))
            continue
        # A second look, as a rank may have posted and then blocked during the first.
        if all(rank.mailbox.awaited() == blocked.get(rank.number, ()) for rank in running):
            for number in first_to_give_up(blocked):
                Mailbox(folder, ranks, number).give_up_on(*blocked[number])
        time.sleep(_POLL_SECONDS)
        for rank in list(running):
            pid, status = os.waitpid(rank.pid, os.WNOHANG)
            if pid:
                running.remove(rank)
                _see_off(rank, os.waitstatus_to_exitcode(status), scratch, folder)
        if journal.read(scratch, "error"):
            return


def _has_room(unblocked: list[_Rank], count: int, scratch: str) -> bool:
    for rank in unblocked:
        rank.look(scratch)
    if count >= MAX_TOGETHER:
        return count < _MAX_SLEEPERS and bool(unblocked) and all(r.is_idle for r in unblocked)
    busy = sum(not rank.may_wait_for_another() for rank in unblocked)
    return busy < _cores()


def _see_off(rank: _Rank, status: int, scratch: str, folder: str) -> None:
    if not os.path.exists(os.path.join(folder, name := f"rank-{rank.number}")):
        journal.Journal(scratch).add("lost", rank.number)
        journal.post(
            folder, name, lost_outcome(scratch, rank.pid, rank.number, status, "the process")
        )
    rank.mailbox.post(ENDED)


def _cores() -> int:
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return len(usable) or os.cpu_count() or 1
