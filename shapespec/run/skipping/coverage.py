"""Which of a job's steps a run has covered, in words and as data."""

from __future__ import annotations

import ast
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from shapespec.report.coverage import PARTS, what_ran, which_steps
from shapespec.report.findings import Report
from shapespec.run.job.frames import Stack
from shapespec.run.kernel.session import Session
from shapespec.run.skipping.conditions import Test
from shapespec.run.skipping.jumps import Jumps

RESTARTED = "stopped after the restart's first steps"
NOTHING_SAVED = "the job saved nothing to restart from"
NOTHING_READ = "the restart read none of the files that the job had saved"

GAVE_UP = "gave up"  # in a report's details: why, from a session to `publish`


class Coverage(NamedTuple):
    spans: list[tuple[int, int]]  # the first and the last step of each stretch that ran
    total: float | None  # the job's steps: infinite if it has no end, None if that is not known
    parts: tuple[str, ...] = ()  # of `PARTS`
    has_restarted: bool = False


def spans_of(
    last: int, jumps: Sequence[tuple[int, int]], cuts: Sequence[tuple[int, int]] = ()
) -> list[tuple[int, int]]:
    """Each gap is the step that it came after, and its length."""
    spans, first, shift = list[tuple[int, int]](), 1, 0
    # A cut is not in the budget's position, so it shifts all later steps.
    gaps = [(after, count, 0) for after, count in jumps]
    gaps += [(after, 0, count) for after, count in cuts if count]
    for after, skipped, cut in (*sorted(gaps), (last, 0, 0)):
        spans += [(first + shift, after + shift)] * (after >= first)
        first, shift = max(first, after + skipped + 1), shift + cut
    return spans


def of(session: Session, jumps: Jumps, parts: tuple[str, ...]) -> Coverage:
    last = session.budget.position
    # A loop that we can't see may read a shortened epoch's loader again, until it has enough.
    spans = spans_of(last, session.budget.gaps, [] if jumps.has_no_loop else jumps.cuts)
    if not (session.stopped or session.raised):
        return Coverage(spans, last + jumps.left_out, parts)
    is_outrun = jumps.planned is not None and jumps.planned < last  # by a later loop
    return Coverage(spans, None if is_outrun else jumps.planned, parts)


def when(session: Session, jumps: Jumps, lines: Stack) -> str:
    """The step that is under way, with the job's own name and number for it where that differs."""
    position, now = session.budget.position, jumps.conditions.now
    if not (loops := jumps.loops_around(lines)):
        return f"after the loop, at step {position + jumps.left_out:,}"
    is_before_update = position == now and not all(loop.is_outer for loop in loops)
    step = position + jumps.left_out + is_before_update
    text = f"at step {step:,}"
    for test in sorted(jumps.conditions.moving(), key=lambda each: _lines_above(each, lines)):
        if test.is_steady and test.changes[-1:] == [now]:
            for node, series in zip(test.formula.operands, test.operands, strict=True):
                value = series.values[-1]
                if series.moves and isinstance(value, int) and value != step:
                    return f"{text}, when `{ast.unparse(node)}` is {value:,}"
            return text
    has_just_landed = any(after + count == now for after, count in session.budget.gaps)
    return f"{text}, or in the skipped steps before it" if has_just_landed else text


def _lines_above(test: Test, lines: Stack) -> float:
    """Of the tests that have just changed sides, the nearest above a fault likely led to it."""
    file, own = test.formula.file, test.formula.operands[0].lineno
    below = (line - own for code, line in lines if code.co_filename == file and line >= own)
    return min(below, default=math.inf)


def data_of(covered: Coverage) -> dict[str, Any]:
    total = covered.total
    return {
        "steps": [list(span) for span in covered.spans],
        "total_steps": None if total is None or total == math.inf else int(total),
        "is_endless": total == math.inf,
        "parts": list(covered.parts),
        "restarted": covered.has_restarted,
    }


def add_steps(report: Report, other: Report) -> None:
    """Count the steps that another attempt at the job ran."""
    if not (data := report.details.get("coverage")) or "coverage" not in other.details:
        return
    theirs, spans = other.details["coverage"], list[list[int]]()
    for first, last in sorted(data["steps"] + theirs["steps"]):
        if spans and first <= spans[-1][1] + 1:
            spans[-1][1] = max(spans[-1][1], last)
        else:
            spans.append([first, last])
    data["steps"], data["restarted"] = spans, data["restarted"] or theirs["restarted"]
    data["parts"] = [part for part in PARTS if part in data["parts"] + theirs["parts"]]
    if data["total_steps"] is not None and spans:
        data["total_steps"] = max(data["total_steps"], spans[-1][1])


def publish(report: Report) -> None:
    """Say in the data, and in the last line, how much of the job the verdict is about."""
    reasons = report.details.pop(GAVE_UP, [])
    if report.status != "ok":
        reasons = ["the job fails" if report.status == "failed" else "the run is inconclusive"]
    data = report.details.setdefault("coverage", data_of(Coverage([], None)))
    data |= {"complete": not reasons, "reason": reasons[0] if reasons else None}
    if data["steps"]:
        report.sections["coverage"] = [report.summary, f"ran {which_steps(data)}"]
        report.summary += f"; {what_ran(report)}"
    if reasons and report.status == "ok":
        report.summary = f"incomplete, as {reasons[0]}; {report.summary}"
