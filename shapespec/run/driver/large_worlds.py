"""The further attempts at a job of more ranks than can run together."""

from __future__ import annotations

from shapespec.report.findings import Report
from shapespec.run.driver.options import RunOptions
from shapespec.run.kernel.mailbox import MAX_TOGETHER
from shapespec.run.kernel.rank_lists import name_ranks
from shapespec.run.ranks import choosing
from shapespec.run.skipping import coverage

MAX_ROUNDS = 3


def better_choice(report: Report, options: RunOptions) -> choosing.Choice | None:
    """The ranks for another attempt, if this one has shown that it lacked some."""
    ran, better = report.details.get(choosing.KEY, (None, None))
    return better if ran and better.ranks != ran.ranks and _can_repeat(options) else None


def note_ranks_left_out(report: Report) -> None:
    """A run that lacked a rank that matters has not covered the job."""
    ran, better = report.details.pop(choosing.KEY, (None, None))
    if ran is not None:
        missing = {rank for rank, _ in (*better.ranks, *better.left_out)} - set(ran.numbers)
        if missing or better.left_out:
            who = name_ranks(missing) if missing else "the ranks that these receive from"
            reason = f"{who} may behave differently and did not run; --all-ranks runs all"
            report.details[coverage.GAVE_UP] = [*report.details.get(coverage.GAVE_UP, ()), reason]


def lacks_late_code(report: Report, options: RunOptions) -> bool:
    is_large = len(report.details.get("ranks", {}).get("run", ())) > MAX_TOGETHER
    return is_large and report.status == "ok" and options.late and _can_repeat(options)


def with_late_code(everyone: Report, late: Report) -> Report:
    """Every rank has run the first steps, and some of them the whole job."""
    if late.status != "ok":
        return late
    known = {(found.code, found.file, found.line) for found in everyone.findings}
    new = [found for found in late.findings if (found.code, found.file, found.line) not in known]
    late.findings = [*everyone.findings, *new]
    ran = name_ranks(late.details["ranks"]["run"])
    late.assumptions = [text for text in late.assumptions if not text.startswith("only rank")]
    late.assumptions.append(f"every rank ran the first steps, and {ran} the late code")
    late.summary = everyone.summary
    for key in ("ranks", "data", *(["memory"] if everyone.peak_bytes > late.peak_bytes else [])):
        if key in everyone.details:
            late.details[key], late.sections[key] = everyone.details[key], everyone.sections[key]
    late.peak_bytes = max(late.peak_bytes, everyone.peak_bytes)
    return late


def _can_repeat(options: RunOptions) -> bool:
    """Otherwise the job would write, or send, twice."""
    return options.protect_files and not (options.keep_files or options.allowed)
