"""Starting a job again, with other draws, where a drawn score may be all that stopped it.

Drawn values say nothing of how good a model gets. So after `assert accuracy > 0.9` has failed, or
the best checkpoint turns out never to have been saved, the job is run with a perfect model, and
then with very high and very low numbers for the last score that it read. An attempt that gets
further stands for the job. If none does, the stop is the job's own.

A check may also fail on arrays that were too large to replay, such as probabilities whose sums were
drawn by themselves. The job is then run with that line's arrays replayed, or the check passed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from shapespec.report.findings import Report
from shapespec.report.locations import Location, error_location, user_frames_of
from shapespec.run.job import frames, loops
from shapespec.run.job.attribution import is_raise
from shapespec.run.job.verdict import is_chosen
from shapespec.run.kernel.events import Ended
from shapespec.run.kernel.session import Session
from shapespec.run.values.draws import Draws, Guess, Outlook

STOP_KEY = "stop"  # in a report's details, from an attempt to `with_retries`

_MAX_STOPS = 6
_MAX_OPS_TO_RAISE = 8  # from a check to its error, for the message
_HIGH = 1000.0
_NEVER_SET = (NameError, FileNotFoundError)  # by a branch that only a good score takes
_ASSUMPTION = (
    "the job stopped here on a drawn score, which says nothing of the real one, so it was started "
    "again with draws that pass this branch"
)
_GUESSED = (
    "a check failed here on large arrays that were drawn one by one, so the job was started again "
    "with draws that pass it"
)


class Stop(NamedTuple):
    location: Location
    progress: int
    is_deliberate: bool
    score_line: Location | None
    numbers: tuple[str, ...]  # the floats that the statement went by
    guess: Guess | None


def prepare(session: Session, outlook: Outlook) -> None:
    """For each rank of an attempt."""
    session.extension(Draws).outlook = outlook
    session.events.on(Ended, lambda event: _note_stop(session, event.error))


def _note_stop(session: Session, error: BaseException) -> None:
    draws, where = session.extension(Draws), error_location(error)
    findings = [f for f in session.report.findings if (f.file, f.line) == where]
    is_python_s = isinstance(error, AssertionError) or any(f.code == "exception" for f in findings)
    guess = draws.last_guess if is_raise(error) or is_chosen(error) else None
    if guess is not None and session.budget.ops - guess.ops > _MAX_OPS_TO_RAISE:
        guess = None
    if not draws.count or not (is_python_s or guess):
        return
    is_deliberate = isinstance(error, AssertionError) or is_chosen(error)
    never_set = isinstance(error, _NEVER_SET) or "NoneType" in str(error)
    if is_deliberate or guess or (never_set and draws.last_score):
        line = draws.last_score and draws.last_score[0]
        numbers = tuple(f"{number:.4g}" for number in _numbers(error, draws))
        progress = session.budget.ops + draws.count
        session.report.details[STOP_KEY] = Stop(
            where, progress, is_deliberate, line, numbers, guess
        )


def _numbers(error: BaseException, draws: Draws) -> Iterator[float]:
    for frame, line in user_frames_of(error):
        if draws.last_score and draws.last_score[0] == (frame.f_code.co_filename, line):
            yield draws.last_score[1]
        variables = frames.variables(frame)
        for name in sorted(loops.names_in(*loops.read_on(frame, line))):
            if isinstance(value := variables.get(name), float):
                yield value


def with_retries(attempt: Callable[[Outlook], Report], outlook: Outlook) -> tuple[Report, Outlook]:
    """The attempt that stands for the job, and how it drew."""
    passed = list[str]()
    report = attempt(outlook)
    stop: Stop | None = report.details.pop(STOP_KEY, None)
    while stop is not None and len(passed) < _MAX_STOPS:
        varies = False
        for other in _other_outlooks(outlook, stop):
            again = attempt(other)
            later: Stop | None = again.details.pop(STOP_KEY, None)
            if _got_further(again, later, report, stop):
                why = _ASSUMPTION if other.truths == outlook.truths else _GUESSED
                passed.append(f"{stop.location}: {why}")
                outlook, report, stop = other, again, later
                break
            varies |= (
                later is not None
                and later.location == stop.location
                and later.numbers != stop.numbers
            )
        else:
            if varies and stop.is_deliberate:
                _doubt(report, stop.location)
            break
    failed = {(f.file, f.line) for f in report.findings if f.severity == "error"}
    report.findings = [  # what fails on a typical draw needs no word on extremes
        f for f in report.findings if f.code != "extreme" or (f.file, f.line) not in failed
    ]
    report.assumptions += passed
    return report, outlook


def _other_outlooks(outlook: Outlook, stop: Stop) -> Iterator[Outlook]:
    if stop.guess is not None:
        if stop.guess.location not in outlook.truths:
            yield replace(
                outlook, truths={**outlook.truths, stop.guess.location: not stop.guess.truth}
            )
        if not stop.is_deliberate:
            return
    if not outlook.is_perfect:
        yield replace(outlook, is_perfect=True)
    if stop.score_line is not None:
        for number in (_HIGH, -_HIGH, 0.0)[: 3 if stop.is_deliberate else 1]:
            yield replace(outlook, pinned={**outlook.pinned, stop.score_line: number})


def _got_further(again: Report, later: Stop | None, report: Report, stop: Stop) -> bool:
    if later is not None:
        return later.location != stop.location and later.progress >= stop.progress
    if any((f.file, f.line) == stop.location and f.severity == "error" for f in again.findings):
        return False
    operations = [each.details.get("operations", 0) for each in (again, report)]
    return again.status == "ok" or operations[0] >= operations[1]


def _doubt(report: Report, where: Location) -> None:
    """The check goes by a number that follows the draws, although none of ours passed it."""
    report.findings = [
        replace(
            finding,
            severity="warning",
            code="unknown-value",
            message=f"{finding.message}, which depends on how good the model gets",
            help="no draw passed this check; turn it off for the dry run to see what follows",
        )
        if (finding.file, finding.line) == where and finding.severity == "error"
        else finding
        for finding in report.findings
    ]
