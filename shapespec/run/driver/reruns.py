"""Running a job again with nothing skipped, where that is cheap or a verdict hangs on it.

The first attempt jumps over steps and shortens epochs, and so learns how long the job is and what a
step costs. A *whole* run then follows if the job is short, or if it is of middle length and the
first attempt left a doubt: an error, code that never ran, or a part that it gave up on. Its budget
is one of work, so the machine's load has no say. What it finds is the verdict.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from shapespec.report.findings import Finding, Report
from shapespec.report.locations import Location
from shapespec.run.driver.options import RunOptions
from shapespec.run.isolation import guard, settling
from shapespec.run.isolation.policy import Caches
from shapespec.run.skipping import coverage, skips, unreached

SHORT_JOB = 60_000  # in the units of `Budget.work`, each about a tenth of a millisecond
LONG_JOB = 600_000
UNKNOWN_JOB = 100_000  # for one that the first attempt gave up on, if its end is out of reach

_SLACK = 1.5  # the estimate leaves some work out
_MAX_PASSED = 3  # errors
_IMPROVING_SHARE = 0.3  # of a whole run; after it the scores do not improve
_OF_ANY_STEP = ("device-mismatch", "dtype-mismatch", "collate", "out-of-memory")

Attempt = Callable[[RunOptions], Report]


class _Plan(NamedTuple):
    work: float
    plateau: int | None = None
    keeps_steps: bool = True  # or only its evaluations are whole


def settled(first: Report, options: RunOptions, attempt: Attempt) -> Report:
    """`attempt` runs the job again from its start."""
    left_out: skips.Skips | None = first.details.pop(skips.KEY, None)
    if left_out is None:
        return first
    if (plan := _plan(first, left_out, options)) is not None:
        rerun = replace(
            options,
            work_limit=int(plan.work / _ranks_of(first)),
            keeps_steps=plan.keeps_steps,
            keeps_evaluations=True,
            outlook=replace(options.outlook, plateau=plan.plateau),
        )
        first = _run_again(first, left_out, rerun, attempt)
    return _past_unconfirmed(first, options, attempt)


def may_get_further(report: Report, options: RunOptions) -> bool:
    """Whether it gave up on a part of a job that may run again, and whose whole is wanted."""
    return report.status == "ok" and not _is_through(report) and _wants_whole(options)


def _wants_whole(options: RunOptions) -> bool:
    """The other runs would really send twice, or want only the first steps."""
    return not (options.allowed or options.repeats or options.notes_shapes)


def further_of(first: Report, attempt: Callable[[], Report]) -> Report:
    """A second attempt's report, unless that attempt did not get as far as the first."""
    second = in_place_of(first, attempt)
    return first if _steps_of(second) < first.details.get("steps", 0) else second


def in_place_of(first: Report, attempt: Callable[[], Report]) -> Report:
    """Another attempt's report, which the files of the first one have not stopped."""
    second = attempt()
    if _steps_of(second) < first.details.get("steps", 0) and _remove_prepared(first):
        return attempt()
    return second


def _past_unconfirmed(report: Report, options: RunOptions, attempt: Attempt) -> Report:
    """An error that may be false ends the job, so run on past it for those that it would hide."""
    latest = report
    for _ in range(_MAX_PASSED):
        doubtful = {Location(f.file, f.line) for f in latest.findings if f.code == "unconfirmed"}
        if latest.status != "ok" or doubtful <= options.passed_errors or options.allowed:
            break
        options = replace(options, passed_errors=options.passed_errors | doubtful)
        latest = attempt(options)
        has_run = latest.details.pop(skips.KEY, None) is not None
        if has_run and latest.status == "failed" and _steps_of(latest) >= _steps_of(report):
            latest.findings += [found for found in report.findings if found.code == "unconfirmed"]
            return latest
    return report


def _steps_of(report: Report) -> int:
    return max((last for _, last in report.details.get("coverage", {}).get("steps", ())), default=0)


def _run_again(
    first: Report, left_out: skips.Skips, options: RunOptions, attempt: Attempt
) -> Report:
    whole = attempt(options)
    may_be_leftovers = whole.status == "failed" and not _is_confirmed(first, whole)
    if (may_be_leftovers or not _has_got_as_far(whole, left_out)) and _remove_prepared(first):
        _remove_prepared(whole)
        whole = attempt(options)
    is_valid = _has_got_as_far(whole, left_out)
    reached = whole.details.pop(skips.KEY, left_out._replace(reached=0)).reached
    if not is_valid:
        return first
    if _is_confirmed(first, whole):
        return first
    is_past = _is_through(whole) or reached > left_out.reached
    if whole.status == "failed" or (_errors(first) and is_past):
        return whole
    return first if _errors(first) else _joined(first, whole)


def _plan(first: Report, left_out: skips.Skips, options: RunOptions) -> _Plan | None:
    reasons = set(first.details.get(coverage.GAVE_UP, ())) - {coverage.NOTHING_READ}
    errors, gave_up = _errors(first), bool(reasons)
    if left_out.first is None and not gave_up:
        return None
    total, ranks = first.details.get("coverage", {}).get("total_steps"), _ranks_of(first)
    if errors:
        # A rerun would restart from another checkpoint, and so settle nothing.
        if left_out.in_restart or all(found.code in _OF_ANY_STEP for found in errors):
            return None
        if ranks * left_out.work_up_to(left_out.reached) <= LONG_JOB:
            return _Plan(LONG_JOB * _SLACK)
        is_open = first.status == "ok" and 0 < ranks * left_out.other_work <= LONG_JOB
        return _Plan(ranks * left_out.work + LONG_JOB * _SLACK, None, False) if is_open else None
    if first.status != "ok" or not _wants_whole(options):
        return None
    limit = LONG_JOB if gave_up or unreached.has_open_branch(first) else SHORT_JOB
    if total is not None and ranks * left_out.work_up_to(total) <= limit:
        # Where we gave up, the job's end matters more than its early stop.
        return _Plan(limit * _SLACK, None if gave_up else int(total * _IMPROVING_SHARE))
    steps = (UNKNOWN_JOB / ranks - left_out.other_work) / max(left_out.step_work, 1)
    if not gave_up or steps < 2 * (left_out.first or left_out.reached):
        return None
    return _Plan(UNKNOWN_JOB, None if total is None else int(steps * _IMPROVING_SHARE))


def _joined(first: Report, whole: Report) -> Report:
    """Neither has found an error. The whole run may have stopped early, or run out of budget."""
    main, other = (whole, first) if _is_through(whole) else (first, whole)
    known = _places(main.findings)
    main.findings += [
        found for found in other.findings if other.status == "ok" and not _places([found]) & known
    ]
    main.details[unreached.KEY] = unreached.common([first, whole])
    coverage.add_steps(main, other)
    if other.peak_bytes > main.peak_bytes and "memory" in other.details:
        main.peak_bytes, main.details["memory"] = other.peak_bytes, other.details["memory"]
        main.sections["memory"] = other.sections["memory"]
    return main


def _is_confirmed(first: Report, whole: Report) -> bool:
    """Whether both runs fail in the same places."""
    return first.status == "failed" and _places(_errors(first)) <= _places(_errors(whole))


def _is_through(report: Report) -> bool:
    return report.status == "ok" and not report.details.get(coverage.GAVE_UP)


def _errors(report: Report) -> list[Finding]:
    return [f for f in report.findings if f.severity == "error" or f.code == "unconfirmed"]


def _places(findings: list[Finding]) -> set[tuple[object, ...]]:
    return {(f.file, f.line, f.severity == "error" or f.code) for f in findings}


def _ranks_of(report: Report) -> int:
    return len(report.details.get("ranks", {}).get("run", [0]))


def _has_got_as_far(whole: Report, left_out: skips.Skips) -> bool:
    """As far as the first attempt's first skip. If not, that attempt's files have stopped it."""
    own: skips.Skips | None = whole.details.get(skips.KEY)
    return own is not None and own.reached >= (left_out.first or 0) and own.work > 0


def _remove_prepared(report: Report) -> bool:
    """A job may refuse to start on the files that it wrote before training, or add to them."""
    caches = Caches.here()
    paths = [path for path in report.details["files"]["kept"] if not caches.holds(path)]
    settling.remove_all([*paths, *report.details.get(guard.NEW_FOLDERS, ())])
    return bool(paths)
