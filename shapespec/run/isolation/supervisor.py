"""The process that owns a run's processes, its scratch folder and its report.

    the caller ── supervisor ── leader ── ranks ── the job's own children

The supervisor stays outside the file guard, and in a process group of its own, so that it outlives
a SIGKILL of the caller or of the terminal's group. The leader enters the guard and starts the
ranks. When the leader ends, the time is up, a signal comes or the caller dies, the supervisor kills
every process below it, settles the files and sends the report to the caller.
"""

from __future__ import annotations

import atexit
import os
import pickle
import select
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

from shapespec.core.errors import ShapeSpecError
from shapespec.report.findings import Finding, Report
from shapespec.run.isolation import confinement, guard, journal, linux, progress
from shapespec.run.isolation.interrupts import ENDING_SIGNALS, Cutoff, describe_status
from shapespec.run.isolation.policy import Level, Policy
from shapespec.run.kernel import processes

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Supervision:
    policy: Policy
    levels: Sequence[Level]  # of the guard; the first that the machine offers is used
    lead: Callable[[Policy], object]  # runs the job, and leaves its results in the scratch folder
    gather: Callable[[Policy], Report]  # reads them, however far the job got
    started: float  # by `time.monotonic`
    timeout: float | None = None
    owns_process: bool = False  # whether the caller is our own command


def supervise(run: Supervision) -> Report:
    """Run a job in processes of its own. The report has a `signal` if one ended it."""
    tempfile.gettempdir()  # it looks for one by writing, which a guard may refuse
    received: list[int] = []
    with ExitStack() as stack:
        stack.callback(guard.remove_scratch, run.policy.folder)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
        try:
            results, lifeline = os.pipe(), os.pipe()
            start = partial(
                _Supervisor(run, lifeline[0], results[1], mask).run, results[0], lifeline[1]
            )
            pid = processes.fork(start)
            os.close(results[1])
            os.close(lifeline[0])
            stack.callback(os.waitpid, pid, 0)
            stack.callback(os.close, lifeline[1])

            def pass_on(number: int, _: object) -> None:
                received.append(number)
                processes.send(pid, number)

            if threading.current_thread() is threading.main_thread():
                for number in ENDING_SIGNALS:
                    if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                        before = signal.signal(number, pass_on)
                        stack.callback(signal.signal, number, before or signal.SIG_DFL)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        with os.fdopen(results[0], "rb") as pipe:
            result = pickle.load(pipe) if pipe.peek(1) else _without_supervisor(run)
    if isinstance(result, ShapeSpecError):
        raise result
    assert isinstance(result, Report)
    if received and "signal" not in result.details:
        Cutoff(signal=received[0]).add_to(result, {})
    return result


def _without_supervisor(run: Supervision) -> Report:
    report = Report([Finding("warning", "crashed", "the process that supervises the run died")])
    levels = journal.entries_of(run.policy.folder, "level")
    guard.conclude(
        replace(run.policy, level=levels[-1][0] if levels else "off"), report, was_cut_off=True
    )
    return report


class _Supervisor:
    def __init__(self, run: Supervision, lifeline: int, results: int, mask: set[int]) -> None:
        self._run, self._lifeline, self._results, self._mask = run, lifeline, results, mask
        self._group = os.getpgrp()
        self._received: list[int] = []

    def run(self, *callers_ends: int) -> None:
        for descriptor in callers_ends:
            os.close(descriptor)
        os.setpgid(0, 0)
        linux.adopt_orphans()
        self._handlers = {n: signal.getsignal(n) for n in (*ENDING_SIGNALS, signal.SIGTTOU)}
        for number in ENDING_SIGNALS:
            signal.signal(number, lambda number, _: self._received.append(number))
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # we write to the terminal from behind
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDING_SIGNALS)
        result = self._oversee()
        with suppress(BrokenPipeError), os.fdopen(self._results, "wb") as pipe:
            pickle.dump(result, pipe)

    def _oversee(self) -> Report | ShapeSpecError:
        folder = self._run.policy.folder
        journal.Journal(folder).add("supervisor", os.getpid())
        try:
            for level in self._run.levels:
                policy = replace(self._run.policy, level=level)
                ending = self._watch(self._start_leader(policy))
                if isinstance(ending, Cutoff) or journal.entries_of(folder, "level"):
                    break
            lines = progress.whereabouts(folder) if isinstance(ending, Cutoff) else {}
        finally:
            self._kill_all()
        errors: list[ShapeSpecError] = journal.read(folder, "error")
        report = Report() if errors else self._run.gather(policy)
        if isinstance(ending, Cutoff):
            ending.add_to(report, lines)
        elif ending:
            message = f"the process that starts the ranks {describe_status(ending)}"
            report.findings.append(Finding("warning", "crashed", message))
        was_cut_off = bool(errors or ending or journal.entries_of(folder, "lost"))
        guard.conclude(policy, report, was_cut_off=was_cut_off)
        return errors[0] if errors else report

    def _start_leader(self, policy: Policy) -> int:
        ours, its = socket.socketpair()
        with ours:
            with its:
                leader = processes.fork(partial(self._lead, policy, os.getpid(), its))
            confinement.answer_for(policy, ours)
        return leader

    def _lead(self, policy: Policy, supervisor: int, line: socket.socket) -> None:
        os.close(self._lifeline)
        os.close(self._results)
        with suppress(OSError):
            os.setpgid(0, self._group)  # the job may read from the terminal
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        for number in ENDING_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: processes.send(supervisor, number))
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        if not self._run.owns_process:
            atexit._clear()  # those are for the caller's own exit
        try:
            guard.enter(policy)
        except OSError:
            return
        with line:
            if policy.network == "kernel":
                confinement.confine_this_process(policy, line)
        linux.die_with_parent(supervisor)
        journal.Journal(policy.folder).add("guarded", os.getpid())
        journal.Journal(policy.folder).add("level", policy.level)
        try:
            self._run.lead(policy)
        except ShapeSpecError as error:
            journal.post(policy.folder, "error", error)

    def _watch(self, leader: int) -> Cutoff | int:
        """Why the run is cut off, or else the leader's exit status."""
        timeout, display = self._run.timeout, progress.Display(self._run.policy.folder)
        while True:
            statuses = _reap()
            if self._received:
                return Cutoff(signal=self._received[0])
            if leader in statuses:
                return statuses[leader]
            if timeout is not None and time.monotonic() - self._run.started >= timeout:
                return Cutoff(timeout=timeout)
            if select.select([self._lifeline], [], [], _POLL_SECONDS)[0]:
                return Cutoff(signal=signal.SIGKILL)
            if self._run.owns_process:
                display.update()

    def _kill_all(self) -> None:
        processes.kill_all(lambda: processes.below([os.getpid()]))
        _reap()


def _reap() -> dict[int, int]:
    statuses = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return statuses
