"""Late code as a part of one run: when it begins, which of its errors count, and its report."""

from __future__ import annotations

import gc
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from types import CodeType

from shapespec import integrations
from shapespec.core.errors import InconclusiveError
from shapespec.report.codes import INCONCLUSIVE
from shapespec.report.findings import Finding
from shapespec.report.locations import Location, error_location, user_frames_of
from shapespec.run.isolation import journal
from shapespec.run.isolation.guard import files_of
from shapespec.run.isolation.interrupts import Interrupts
from shapespec.run.job import frames
from shapespec.run.job.attribution import outside_cause
from shapespec.run.job.verdict import is_chosen
from shapespec.run.kernel.budget import AT_THE_BUDGET, OUT_OF_WORK
from shapespec.run.kernel.events import (
    Allocation,
    Finish,
    Found,
    GoesOn,
    IsLate,
    Overruns,
    Release,
    SetsAside,
    Step,
)
from shapespec.run.kernel.patches import forget_modules
from shapespec.run.kernel.session import Explain, Session, StopRun, current_session, diagnosis_of
from shapespec.run.loaders.records import GoesWhole, Records
from shapespec.run.skipping import coverage, schedules, skips, unreached, waiting
from shapespec.run.skipping.judge import Judge
from shapespec.run.skipping.jumps import Jumps, LateCodeBegins, StepsSpent
from shapespec.run.skipping.parts import JobParts
from shapespec.run.skipping.restart import Checkpoints, Remembered
from shapespec.run.skipping.state import put_back

_RESTART_STEPS = 3
# What a job meets because its process has started it before.
_STARTED_TWICE = re.compile(r"already|twice|duplicate|reinitiali|only be .*once", re.IGNORECASE)
_NOTHING_LEFT = (NameError, ZeroDivisionError, IndexError, ValueError, StopIteration)


def with_probes(code: CodeType) -> CodeType:
    """The code to run in place of a script's."""
    session = current_session()
    return code if session is None else session.extension(Jumps).following.module(code)


class Reach:
    def __init__(
        self,
        session: Session,
        interrupts: Interrupts,
        *,
        late: bool,
        passed: frozenset[Location],
        restart_with: Sequence[str] | None,
    ) -> None:
        self._restart_with = restart_with
        self._session, self._interrupts, self._late = session, interrupts, late
        self._jumps = session.extension(Jumps)
        self._jumps.following.passed = passed
        self._jumps.doubts.short_lines |= passed
        self._tensors: set[str] = set()
        self._loop_files: set[str] = set()  # on the stack at the first step
        self._given_up: list[Location] = []
        self._notes: list[str] = []
        self._reasons: list[str] = []  # why a part of the job was given up on
        self._meter, self._parts = skips.Meter(session), JobParts(session)
        self._first_run: coverage.Coverage | None = None  # once the job is started again
        self._first_lines: set[Location] = set()
        self._restart_steps = self._backwards_at_restart = 0
        self._lines_of_error: frames.Stack = ()
        self._started = time.process_time()
        self._process = os.getcwd(), list(sys.argv), set(sys.modules)
        self._cuts = session.extension(Records).cuts
        session.events.answer(GoesOn, lambda _: self._jumps.go_on())
        session.events.answer(
            IsLate, lambda _: self._first_run is not None or self._jumps.is_extra()
        )
        session.events.on(Step, self._note_step)
        session.events.at(Finish, self._finish)
        session.events.answer(SetsAside, lambda question: self._sets_aside(question.error))
        if late:
            self._jumps.switch_on()
            self._checkpoints = Checkpoints(session, restart_with)
            session.events.at(LateCodeBegins, self._begin)
            session.events.on(Found, self._screen)
            session.events.answer(Overruns, self._any_rank_overruns)

    def start(self, job: Callable[[], object], *, is_child: bool) -> None:
        session, jumps = self._session, self._jumps
        jumps.following.reachable_from(job)
        if self._late:
            session.events.at(StepsSpent, cache(partial(self._spare_the_caller, job)))
            session.events.answer(GoesWhole, lambda question: jumps.wants_whole(question.own))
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
        if not any(awaiting):
            if self._restart_with is not None and session.budget.steps:
                self._reasons.append(coverage.NOTHING_SAVED)
            return
        session.conclude()
        self._first_run = coverage.of(session, jumps, self._parts.so_far())
        self._first_lines = self._lines_not_run()
        session.events.emit(StepsSpent())
        jumps.begin_late_code()
        undo = self._checkpoints.rewind() if self._leads else None
        self._checkpoints.picked_up = [path for paths in awaiting for path in paths]
        self._backwards_at_restart = session.budget.backwards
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

    def _any_rank_overruns(self, question: Overruns) -> bool:
        return self._jumps.is_on and any(self._jumps.votes.ask("overrun", question.own))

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
        sys.argv[:] = *arguments, *(self._restart_with or ())
        followed = {probes.file for probes in self._jumps.following.extents}
        forget_modules(modules, followed.__contains__)
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            distributed.destroy_process_group()
        list(integrations.answers("forget_job"))
        gc.collect(1)

    def _lines_not_run(self) -> set[Location]:
        found = unreached.find(self._jumps.following, set())
        blocks = ((file, block) for file, each in found.items() for block in each)
        return {Location(file, n) for file, b in blocks for n in range(b.line, b.end_line + 1)}

    def _note_step(self, step: Step) -> None:
        session, jumps = self._session, self._jumps
        if not session.budget.position:
            self._tensors = unreached.names_of_tensors()
            self._loop_files = {frame.f_code.co_filename for frame in frames.user_frames()}
            jumps.following.begin_training(has_skipped=session.budget.first_skip is not None)
        if self._first_run is not None:
            if (
                step.optimizer is not None
                and session.budget.backwards == self._backwards_at_restart > 0
            ):
                return  # a step without gradients only makes the state that is to be loaded
            has_resumed = self._restart_steps or any(
                jumps.votes.ask("read", self._checkpoints.was_read)
            )
            is_enough = self._restart_steps >= _RESTART_STEPS and not session.budget.is_whole
            if is_enough or not has_resumed:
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
        if isinstance(error, InconclusiveError):
            return False  # see `_screened`
        session, where = self._session, error_location(error)
        text = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"[:200]
        text = text.rstrip(": ")
        if self._first_run is not None and (reason := self._doubt_about_restart(error)):
            self._notes.append(f"{where}: could not be followed, as {reason} ({text})")
        elif reason := self._doubt_about(error):
            enough = max(session.budget.position + jumps.left_out + 1, self._longest_pass())
            session.add(
                "warning",
                "unconfirmed",
                f"{text}\nthis came {coverage.when(session, jumps, self._lines_of_error)}",
                notes=(f"a real run may not fail here: {reason}",),
                help=f"to settle it, run the same command with --steps {enough} --no-late",
                location=where,
            )
            self._reasons.append(f"an error at {where} may come from what was skipped")
        else:
            return False
        self._given_up.append(where)
        session.stopped = session.stopped or "stopped in late code"
        return True

    def _longest_pass(self) -> int:
        return max((cut.record.length or 0 for cut in self._cuts), default=0)

    def _doubt_about(self, error: BaseException) -> str | None:
        """Why a skip may have caused it. If a whole run is cheap enough, that decides instead."""
        jumps = self._jumps
        if self._session.budget.first_skip is None or outside_cause(self._session, error):
            return None
        jumps.doubts.has_jumped |= jumps.repeats.has_skipped
        jumps.note_surprises()
        answers = *self._session.events.ask(Explain(error)), diagnosis_of(error)
        code = next((each.code for each in answers if each and each.code != "exception"), None)
        try:
            return Judge(error, jumps.doubts, self._cuts, jumps.following).reason(code)
        except Exception as failure:  # the job's objects may be anything
            return f"what it read could not be followed ({type(failure).__name__})"

    def _doubt_about_restart(self, error: BaseException) -> str | None:
        lines = {Location(frame.f_code.co_filename, n) for frame, n in user_frames_of(error)}
        is_refusal = isinstance(error, AssertionError) or is_chosen(error)
        is_library_s = not is_chosen(error) and _STARTED_TWICE.search(str(error))
        if is_library_s or isinstance(error, FileExistsError):
            return "the job can't be started twice here"
        if self._restart_with is not None and not self._checkpoints.was_read:
            return None  # it was asked to resume
        if not self._checkpoints.was_read and (is_refusal or not lines & self._first_lines):
            return "the job does not start again on its own files"
        is_finished = not self._restart_steps and not lines & self._first_lines
        if is_finished and (is_refusal or isinstance(error, _NOTHING_LEFT)):
            return "the job may have had no step left to make"
        return None

    def _screen(self, found: Found) -> None:
        found.finding = found.finding and self._screened(found.finding)

    def _screened(self, finding: Finding) -> Finding | None:
        """A finding of late code says when it would happen. What we can't follow is no finding."""
        is_restart, budget = self._first_run is not None, self._session.budget
        if not self._jumps.has_begun or finding.code in (
            "timeout",
            "interrupted",
            "held-back",
            "unconfirmed",
        ):
            return finding
        if finding.code in INCONCLUSIVE and (is_restart or self._jumps.is_spent):
            where = Location(finding.file, finding.line)
            if where not in self._given_up:
                self._notes.append(f"{where}: could not be followed: {finding.message}")
                self._reasons.append(f"{where} could not be followed")
                self._given_up.append(where)
            return None
        if finding.severity == "warning" and (is_restart or not budget.gaps):
            return None if is_restart and finding.code != "resume-mismatch" else finding
        if self._interrupts.is_over or self._session.is_concluding:  # it sums the whole run up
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
        unforeseen = jumps.conditions.unforeseen()
        blocks = unreached.find(
            jumps.following, self._tensors, self._given_up, unforeseen, self._loop_files
        )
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
        covered = self._first_run or coverage.of(session, jumps, self._parts.so_far())
        has_resumed = self._first_run is not None and self._checkpoints.was_read
        if self._restart_with is not None and self._first_run is not None and not has_resumed:
            self._reasons.append(coverage.NOTHING_READ)
        notes = [*self._notes, *filter(None, [jumps.obstacle if budget.steps else None])]
        report.details["coverage"] = coverage.data_of(covered._replace(has_restarted=has_resumed))
        report.sections["late code"] = notes
        report.details[coverage.GAVE_UP] = [*self._reasons, *filter(None, [self._why_stopped()])]
        if budget.work:
            is_restart = self._first_run is not None
            reached = covered.spans[-1][1] if is_restart and covered.spans else 0
            reached = reached or budget.position + jumps.left_out
            report.details[skips.KEY] = self._meter.skips(reached)._replace(in_restart=is_restart)

    def _why_stopped(self) -> str | None:
        """Unless the job has ended, or has no end and nothing new ahead."""
        stopped, jumps = self._session.stopped, self._jumps
        if stopped is None or jumps.is_endless or self._reasons:
            return None
        if self._first_run is not None:
            return None if self._given_up or stopped == OUT_OF_WORK else f"its restart {stopped}"
        if stopped == AT_THE_BUDGET and not self._late:
            return "late code was turned off"
        return jumps.obstacle or f"it {stopped}"
