"""Late code as a part of one run: when it begins, which of its errors count, and its report."""

from __future__ import annotations

import ast
import gc
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from types import CodeType

from shapespec import integrations
from shapespec.core.errors import InconclusiveError
from shapespec.report.codes import INCONCLUSIVE
from shapespec.report.findings import Finding
from shapespec.report.locations import Location, error_location, user_frames_of
from shapespec.run.events import Allocation, Release, Step
from shapespec.run.isolation import journal
from shapespec.run.isolation.guard import files_of
from shapespec.run.isolation.interrupts import Interrupts
from shapespec.run.isolation.patches import forget_modules
from shapespec.run.late import coverage, schedules, unreached, waiting
from shapespec.run.late.blame import Blame
from shapespec.run.late.jumps import Jumps
from shapespec.run.late.restart import Checkpoints, Remembered
from shapespec.run.late.state import put_back
from shapespec.run.loaders import frames, loops
from shapespec.run.session import Session, StopRun, current_session

_RESTART_STEPS = 3
# What a job meets because its process has started it before.
_STARTED_TWICE = re.compile(r"already|twice|duplicate|reinitiali|only be .*once", re.IGNORECASE)
_NOTHING_LEFT = (NameError, ZeroDivisionError, IndexError, ValueError, StopIteration)


def with_probes(code: CodeType) -> CodeType:
    """The code to run in place of a script's."""
    session = current_session()
    return code if session is None else session.extension(Jumps).following.module(code)


class Reach:
    def __init__(self, session: Session, interrupts: Interrupts, *, late: bool) -> None:
        self._session, self._interrupts, self._late = session, interrupts, late
        self._jumps = session.extension(Jumps)
        self._tensors: set[str] = set()
        self._given_up: list[Location] = []
        self._notes: list[str] = []
        self._first_run: coverage.Coverage | None = None  # once the job is started again
        self._first_lines: set[Location] = set()
        self._restart_steps = 0
        self._lines_of_error: frames.Stack = ()
        self._started = time.process_time()
        self._process = os.getcwd(), list(sys.argv), set(sys.modules)
        session.budget.go_on, session.budget.is_extra = self._jumps.go_on, self._is_extra
        session.events.on(Step, self._note_step)
        session.on_finish.append(self._finish)
        if late:
            self._jumps.switch_on()
            self._checkpoints = Checkpoints(session)
            self._jumps.on_begin.append(self._begin)
            session.screen_error, session.screen_finding = self._sets_aside, self._screened

    def start(self, job: Callable[[], object], *, is_child: bool) -> None:
        session, jumps = self._session, self._jumps
        jumps.following.reachable_from(job)
        if self._late:
            jumps.on_spent = cache(partial(self._spare_the_caller, job))
            if session.loaders is not None:
                session.loaders.records.wants_whole = jumps.wants_whole
            session.patches.when_imported("torch", partial(schedules.install, session))
            if is_child and journal.entries_of(files_of(session).policy.folder, "late"):
                jumps.begin_late_code()
        job()

    def restart(self, job: Callable[[], object]) -> None:
        """Start the job again, if it has saved a checkpoint that it would pick up."""
        session, jumps = self._session, self._jumps
        is_whole = not session.raised and session.report.status == "ok" and not self._given_up
        if not jumps.is_on or self._interrupts.is_stopping or os.getpid() != session.owner[0]:
            return
        if session.mailbox is not None and not (session.budget.steps and jumps.votes.are_together):
            return
        if not all(jumps.votes.ask("whole run", is_whole) or [False]):
            return
        awaiting = jumps.votes.ask("restart", self._checkpoints.awaiting_restart())
        self._checkpoints.picked_up = [path for paths in awaiting for path in paths]
        if not self._checkpoints.picked_up:
            return
        self._first_run = coverage.of(session, jumps)
        self._first_lines = self._lines_not_run()
        jumps.on_spent()
        jumps.begin_late_code()
        undo = self._checkpoints.rewind() if self._leads else None
        ending = session.stopped, session.exited
        try:
            jumps.votes.ask("rewound", True)
            self._forget_the_job()
            job()
        except StopRun:
            if session.stopped != coverage.RESTARTED:
                raise
        finally:
            if jumps.votes.ask("restarted", True) and session.stopped in (None, coverage.RESTARTED):
                session.stopped, session.exited = ending
            if undo is not None:
                undo()

    def _spare_the_caller(self, job: Callable[[], object]) -> None:
        """The counters and lists that outlive the run are left as the traced steps left them."""
        slots = self._jumps.state.slots([], [job]).values()
        kept = [s for s in slots if s.kind == "list" or type(s.value) in (int, float)]
        self._session.patches.callback(put_back, kept)

    @property
    def _leads(self) -> bool:
        mailbox = self._session.mailbox
        return mailbox is None or self._session.rank == min(mailbox.ranks)

    def _forget_the_job(self) -> None:
        session, (folder, arguments, modules) = self._session, self._process
        session.resume()
        session.extension(Remembered).is_restart = True
        self._jumps.halt()
        # What the first start still holds would be counted on top.
        session.events.mute(Allocation, Release)
        os.chdir(folder)
        sys.argv[:] = arguments
        followed = {probes.file for probes in self._jumps.following.extents}
        forget_modules(modules, followed.__contains__)
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            distributed.destroy_process_group()
        list(integrations.answers("forget_job"))
        gc.collect(1)

    def _lines_not_run(self) -> set[Location]:
        found = unreached.find(self._jumps.following, set(), ())
        blocks = ((file, block) for file, each in found.items() for block in each)
        return {Location(file, n) for file, b in blocks for n in range(b.line, b.end_line + 1)}

    def _is_extra(self) -> bool:
        return self._first_run is not None or self._jumps.is_extra()

    def _note_step(self, _: Step) -> None:
        session, jumps = self._session, self._jumps
        if not session.budget.position:
            self._tensors = unreached.names_of_tensors()
        if self._first_run is not None:
            has_resumed = self._restart_steps or any(
                jumps.votes.ask("read", self._checkpoints.was_read)
            )
            if self._restart_steps >= _RESTART_STEPS or not has_resumed:
                session.stop(coverage.RESTARTED)
            self._restart_steps += 1
        elif self._late:
            # The other ranks have finished their part of a save only if they have voted since.
            is_alone = session.mailbox is None
            self._checkpoints.note_step(may_copy=self._leads and (is_alone or jumps.is_extra()))

    def _sets_aside(self, error: BaseException) -> bool:
        """Whether an error is no finding, and only ends what we can follow."""
        steps = traceback.walk_tb(error.__traceback__)
        self._lines_of_error = tuple((frame.f_code, line) for frame, line in steps)
        jumps = self._jumps
        jumps.doubts.has_jumped |= jumps.repeats.has_skipped
        is_late = jumps.has_begun or jumps.doubts.has_jumped
        if not is_late or not (reason := self._doubt_about(error)):
            return False
        where = error_location(error)
        text = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"[:200]
        self._notes.append(f"{where}: could not be followed, as {reason} ({text.rstrip(': ')})")
        self._given_up.append(where)
        self._session.stopped = self._session.stopped or "stopped in late code"
        return True

    def _doubt_about(self, error: BaseException) -> str | None:
        jumps = self._jumps
        if isinstance(error, InconclusiveError):
            return None  # see `_screened`
        lines = {Location(frame.f_code.co_filename, n) for frame, n in user_frames_of(error)}
        if self._first_run is not None and (reason := self._doubt_about_restart(error, lines)):
            return reason
        jumps.note_surprises()
        return Blame(jumps.doubts, {each.file for each in jumps.following.extents}).reason(error)

    def _doubt_about_restart(self, error: BaseException, lines: set[Location]) -> str | None:
        where = error_location(error)
        path = loops.statements_around(where.file or "", where.line or 0)
        is_refusal = isinstance(error, AssertionError | SystemExit | FileExistsError)
        is_refusal |= isinstance(path[-1], ast.Raise)
        if _STARTED_TWICE.search(str(error)) or isinstance(error, FileExistsError):
            return "the job can't be started twice here"
        if not self._checkpoints.was_read and (is_refusal or not lines & self._first_lines):
            return "the job does not start again on its own files"
        is_finished = not self._restart_steps and not lines & self._first_lines
        if is_finished and (is_refusal or isinstance(error, _NOTHING_LEFT)):
            return "the job may have had no step left to make"
        return None

    def _screened(self, finding: Finding) -> Finding | None:
        """A finding of late code says when it would happen. What we can't follow is no finding."""
        is_restart, budget = self._first_run is not None, self._session.budget
        if not self._jumps.has_begun or finding.code in ("timeout", "interrupted", "held-back"):
            return finding
        if finding.code in INCONCLUSIVE and (is_restart or self._jumps.is_spent):
            where = Location(finding.file, finding.line)
            if where not in self._given_up:
                self._notes.append(f"{where}: could not be followed: {finding.message}")
                self._given_up.append(where)
            return None
        if finding.severity == "warning" and (is_restart or not budget.has_skipped):
            return None if is_restart else finding
        if self._interrupts.is_over:  # an analysis sums the whole run up
            return finding
        lines = self._lines_of_error or frames.current_stack()
        when = "on restart, from the checkpoint that the job has saved"
        when = when if is_restart else coverage.when(self._session, self._jumps, lines)
        return replace(finding, message=f"{finding.message}\nthis would happen {when}")

    def _begin(self) -> None:
        files_of(self._session).guard_from_now_on()
        waiting.shorten_sleeps(self._session)
        waiting.limit_time(self._session, self._interrupts, self._started, self._is_late_now)

    def _is_late_now(self) -> bool:
        return self._jumps.is_spent or self._first_run is not None

    def _finish(self) -> None:
        session, jumps = self._session, self._jumps
        report, budget = session.report, session.budget
        if session.raised and self._given_up and report.status == "ok":
            session.stopped = session.stopped or "stopped in late code"
        blocks = unreached.find(jumps.following, self._tensors, self._given_up)
        # A job may be there to write an untrained checkpoint, and have no training code at all.
        only_saves = files_of(session).saves and not (budget.backwards or any(blocks.values()))
        is_untrained = not (budget.position or session.raised or session.stopped or only_saves)
        if budget.optimizer_line and is_untrained:
            session.add(
                "warning",
                "no-step",
                "the job builds an optimizer and never steps it, so no training was checked",
                help="call the optimizer's step, or pass the arguments that make the job train",
                location=budget.optimizer_line,
            )
        report.details[unreached.KEY] = blocks
        covered = self._first_run or coverage.of(session, jumps)
        has_resumed = self._first_run is not None and self._checkpoints.was_read
        notes = [*self._notes, *filter(None, [jumps.obstacle if budget.steps else None])]
        coverage.add_to(report, covered._replace(has_restarted=has_resumed), notes)
