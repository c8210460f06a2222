"""What each process of a run leaves for the report, and what stands in where it left nothing."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from shapespec.report.findings import Finding, Report
from shapespec.run.isolation import journal, progress
from shapespec.run.isolation.interrupts import describe_status
from shapespec.run.job.first_runs import FirstRun, FirstRuns, TestPlace
from shapespec.run.job.verdict import traced
from shapespec.run.kernel.events import Collective
from shapespec.run.kernel.session import Session
from shapespec.run.skipping import coverage


@dataclass
class RankOutcome:
    rank: int
    report: Report
    collectives: list[Collective] = field(default_factory=list)
    steps: int = 0
    stopped: bool = False  # by us, at the budget
    ended_early: bool = False  # by an error, or by something that we can't follow
    first_guess: int | None = None  # see `Session`; from there on it may have gone another way
    node: int = 0
    position: int = 0  # its steps, with those of late code
    world: str | None = None  # the same for ranks that the job started itself, and that meet
    has_joined: bool = False  # a process group of several ranks
    notes: dict[str, object] = field(default_factory=dict)  # see `analyses.compare`
    first_runs: dict[TestPlace, FirstRun] = field(default_factory=dict)  # if ranks were chosen

    @property
    def guessed(self) -> bool:
        return self.first_guess is not None


def outcome_of(session: Session) -> RankOutcome:
    ending = session.stopped is not None, session.raised, session.first_guess
    outcome = RankOutcome(
        session.rank, session.report, session.collectives, session.budget.steps, *ending
    )
    outcome.position = session.budget.position
    outcome.world = session.mailbox.world if session.mailbox else None
    outcome.notes, outcome.has_joined = session.notes, session.has_joined
    outcome.first_runs = (session.find(FirstRuns) or FirstRuns()).found
    return outcome


def post_child_outcome(scratch: str, outcome: RankOutcome) -> None:
    journal.post(scratch, f"child-{os.getpid()}", outcome)
    if outcome.stopped or outcome.ended_early:  # its parent may wait in vain for its results
        journal.Journal(scratch).add("gone", os.getpid())


def lost_outcome(scratch: str, pid: int, rank: int, status: int | None, who: str) -> RankOutcome:
    """Of a process that died, with what it had found until then."""
    (last,) = journal.read(scratch, f"status-{pid}") or [progress.Status(pid, rank)]
    outcome = _so_far(last, rank)
    where = progress.line_of_crash(scratch, pid) or last.line
    if status is not None and status > 0:
        found = Finding("error", "exception", f"{who} {describe_status(status)}", *where)
    else:
        help = "if it dies on an abstract tensor, stub the module with --stub; else run it alone"
        what = "died" if status is None else describe_status(status)
        found = Finding("warning", "crashed", f"{who} {what}", where.file, where.line, help=help)
    outcome.report.findings.append(found)
    return outcome


def of_ranks(folder: str, ranks: Sequence[int]) -> list[RankOutcome]:
    """A rank that was cut off has what its last status says."""
    last = {status.rank: status for status in progress.statuses(os.path.dirname(folder))}
    found = []
    for rank in ranks:
        posted: list[RankOutcome] = journal.read(folder, f"rank-{rank}")
        found += posted or [_so_far(last.get(rank) or progress.Status(0, rank), rank)]
    return found


def of_children(scratch: str) -> list[RankOutcome]:
    found: list[RankOutcome] = []
    ended_by_the_job = {pid for (pid,) in journal.entries_of(scratch, "signalled")}
    at_work = {pid for (pid,) in journal.entries_of(scratch, "abstract")}
    for pid in dict.fromkeys(pid for pid, _ in journal.entries_of(scratch, "child")):
        posted: list[RankOutcome] = journal.read(scratch, f"child-{pid}")
        if posted:
            found += posted
        elif progress.line_of_crash(scratch, pid) or pid in at_work - ended_by_the_job:
            found.append(lost_outcome(scratch, pid, 0, None, "a child process"))
        else:
            last = journal.read(scratch, f"status-{pid}")
            found += [replace(_so_far(status, 0), ended_early=False) for status in last]
    for command, reason, *where in journal.entries_of(scratch, "unfollowed"):
        message = f"`{command}` could not be dry-run, and was ended: {reason}"
        help = "dry-run that command by itself"
        finding = Finding("warning", "unsupported", message, where[0], where[1], help=help)
        found.append(RankOutcome(0, Report([finding]), ended_early=True))
    return found


def _so_far(status: progress.Status, rank: int) -> RankOutcome:
    report = Report(list(status.findings), list(status.assumptions))
    report.details = {"steps": status.steps, "operations": status.ops}
    spans = coverage.spans_of(status.position, status.gaps)
    report.details["coverage"] = coverage.data_of(coverage.Coverage(spans, None))
    report.summary = f"ended early; {traced(status.steps, 0, status.ops)}"
    return RankOutcome(rank, report, steps=status.steps, ended_early=True)
