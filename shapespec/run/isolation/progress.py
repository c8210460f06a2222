"""How far each process of a run has got, and which line it is on, as seen from outside it."""

from __future__ import annotations

import faulthandler
import io
import os
import re
import signal
import sys
import time
from _thread import get_ident, start_new_thread
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from shapespec.report.findings import Finding
from shapespec.report.locations import Location, is_user_file
from shapespec.report.text import printable
from shapespec.run.isolation import journal
from shapespec.run.isolation.interrupts import line_of_thread
from shapespec.run.kernel import processes
from shapespec.run.kernel.rank_lists import name_ranks
from shapespec.run.kernel.session import Session

STALL_SECONDS = 20.0
_BEAT_SECONDS = 0.25
_SHOW_SECONDS = 2.0
_ANSWER_SECONDS = 1.0
_IDLE_SHARE = 0.05  # of a core
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_open, _os_open = io.open, os.open  # bound before any patch


@dataclass
class Status:
    pid: int
    rank: int | None  # None for a child that the job started
    steps: int = 0
    ops: int = 0
    is_idle: bool = False
    findings: list[Finding] = field(default_factory=list)  # in case it never gets to report
    assumptions: list[str] = field(default_factory=list)
    position: int = 0
    gaps: list[tuple[int, int]] = field(default_factory=list)
    line: Location = field(default_factory=Location)


class Heartbeat:
    """Posts a process's status, and lets others ask for its stack even while C code runs."""

    def __init__(self, session: Session, folder: str, rank: int | None) -> None:
        self._session, self._folder, self._rank = session, folder, rank
        self._thread = get_ident()
        path = os.path.join(folder, f"stack-{os.getpid()}")
        descriptor = _os_open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.disable()  # or a library's later handler would stay in front of it
        faulthandler.enable(descriptor)
        faulthandler.register(signal.SIGURG, descriptor)  # by default it is ignored
        self.post()
        start_new_thread(self._beat, ())  # unknown to `threading`, so the job never sees it

    def post(self, *, is_idle: bool = False) -> None:
        budget, report = self._session.budget, self._session.report
        found = list(report.findings), list(report.assumptions)
        status = Status(os.getpid(), self._rank, budget.steps, budget.ops, is_idle, *found)
        status.position, status.gaps = budget.position, list(budget.gaps)
        status.line = line_of_thread(self._thread)
        journal.post(self._folder, f"status-{os.getpid()}", status)

    def _beat(self) -> None:
        while True:
            before = time.process_time()
            time.sleep(_BEAT_SECONDS)
            with suppress(Exception):
                self.post(is_idle=time.process_time() - before < _IDLE_SHARE * _BEAT_SECONDS)


def statuses(folder: str) -> list[Status]:
    return journal.read_all(folder, "status-")


def lines_of(folder: str, pids: Iterable[int]) -> dict[int, Location]:
    """The user's line that each of these running processes is on."""
    starts = {pid: len(_stacks(folder, pid)) for pid in pids}
    for pid in starts:
        processes.send(pid, signal.SIGURG)
    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline:
        if all(len(_stacks(folder, pid)) > start for pid, start in starts.items()):
            break
        time.sleep(0.01)
    time.sleep(0.02 * bool(starts))  # a stack is written line by line
    return {pid: _users_line(_stacks(folder, pid)[start:]) for pid, start in starts.items()}


def line_of_crash(folder: str, pid: int) -> Location | None:
    _, marker, dump = _stacks(folder, pid).rpartition("Fatal Python error")
    return _users_line(dump, prefer="Current thread") if marker else None


def whereabouts(folder: str) -> dict[Location, str]:
    """Each line that a process of the run is on, and who is there."""
    live = processes.below([os.getpid()])
    known = sorted(
        (status for status in statuses(folder) if status.pid in live),
        key=lambda status: (status.rank is None, status.rank),
    )
    lines = lines_of(folder, [status.pid for status in known])
    ranks: dict[Location, list[int]] = {}
    for status in known:
        if status.rank is not None:
            ranks.setdefault(lines[status.pid], []).append(status.rank)
    found = {line: name_ranks(members) for line, members in ranks.items()}
    return found | {line: "a child" for line in lines.values() if line.file and line not in found}


def describe(lines: Mapping[Location, str]) -> list[str]:
    return [f"{who} at {line}" for line, who in lines.items()]


class Display:
    """Progress on a terminal, and anywhere a word on a run that has stalled."""

    def __init__(self, folder: str) -> None:
        self._folder, self._is_terminal = folder, os.isatty(2)
        self._started = self._moved = time.monotonic()
        self._next_look = self._started + _SHOW_SECONDS
        self._patience = STALL_SECONDS
        self._state: object = []

    def update(self) -> None:
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + (_SHOW_SECONDS if now - self._started < 10 else 5.0)
        known = statuses(self._folder)
        state = [(status.pid, status.ops) for status in known if status.ops]
        if state != self._state:
            self._state, self._moved, self._patience = state, now, STALL_SECONDS
        if now - self._moved >= self._patience:
            self._patience *= 2
            places = "; ".join(describe(whereabouts(self._folder))) or "still importing"
            _say(f"no step or operation for {now - self._moved:.0f} s: {places}")
        elif self._is_terminal:
            steps = max((status.steps for status in known), default=0)
            phase = "training" if steps else "tracing" if state else "preparing"
            _say(f"{phase}, step {steps}, {now - self._started:.0f} s")


def _say(text: str) -> None:
    with suppress(OSError, ValueError):
        print(printable(f"shapespec: {text}"), file=sys.stderr, flush=True)


def _stacks(folder: str, pid: int) -> str:
    with suppress(OSError), _open(os.path.join(folder, f"stack-{pid}"), "rb") as file:
        return file.read().decode("ascii", "replace")
    return ""


def _users_line(dump: str, prefer: str = "") -> Location:
    """`faulthandler` lists the main thread last, and each thread's innermost frame first."""
    threads = dump.split("\n\n")[::-1]
    for stack in sorted(threads, key=lambda text: not text.lstrip().startswith(prefer)):
        for escaped, line in _FRAME.findall(stack):
            file = _ESCAPE.sub(lambda match: chr(int(match[0][2:], 16)), escaped)
            if is_user_file(file):
                return Location(file, int(line))
    return Location()
