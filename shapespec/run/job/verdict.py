"""Deciding whose fault an error is, and summing a run up."""

from __future__ import annotations

import re
import traceback
from itertools import pairwise

from shapespec.core.errors import InconclusiveError, ShapeSpecError, UnsupportedError
from shapespec.report.codes import ERRORS, INCONCLUSIVE
from shapespec.report.locations import (
    PACKAGE_ROOT,
    Location,
    error_location,
    is_user_file,
    user_frames_of,
)
from shapespec.report.text import plural
from shapespec.run.job.attribution import chain_of, is_raise, outside_cause, reworded
from shapespec.run.kernel.events import Ended, SetsAside
from shapespec.run.kernel.releases import unsupported_release
from shapespec.run.kernel.session import (
    Diagnosis,
    Explain,
    IsHeldBack,
    Session,
    StopRun,
    diagnosis_of,
)

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_MAX_CALLERS = _MAX_CAUSES = 3
_IN_A_THREAD = "this ends a thread, and the job goes on without it"


def record_error(session: Session, error: BaseException | None) -> None:
    """Turn what ended the user's code into a finding."""
    if error is None or any(isinstance(link, StopRun) for link in chain_of(error)):
        return
    error = _cause_of_exit(session, error)
    if isinstance(error, SystemExit) and error.code in (None, 0):
        session.exited = True
        return
    found = next(iter(session.events.ask(IsHeldBack(error))), None)
    if found is None and any(session.events.ask(SetsAside(error))):
        return
    session.raised = True
    found = found or _diagnose(session, error)
    session.add(
        "warning" if found.code in INCONCLUSIVE else "error",
        found.code,
        found.message or _message(error, found.code),
        notes=(*found.notes, *_causes(error), *_whereabouts(error)),
        help=found.help,
        location=found.location or error_location(error),
    )
    session.events.emit(Ended(error))


def record_side_error(session: Session, error: BaseException, started_at: Location) -> None:
    """Warn of an error that has ended a thread. Python prints it, and the job goes on."""
    if isinstance(error, SystemExit) or any(isinstance(x, StopRun) for x in chain_of(error)):
        return
    found = next(iter(session.events.ask(IsHeldBack(error))), None) or _diagnose(session, error)
    session.add(
        "warning",
        found.code,
        found.message or _message(error, found.code),
        notes=(*found.notes, *_causes(error), *_whereabouts(error), _IN_A_THREAD),
        help=found.help,
        location=found.location or (error_location(error) if user_frames_of(error) else started_at),
    )


def summary_of(session: Session, seconds: float) -> str:
    failed = any(f.severity == "error" or f.code in INCONCLUSIVE for f in session.report.findings)
    ending = session.stopped or ("ended early" if failed and session.raised else "ran to the end")
    budget = session.budget
    counts = traced(budget.steps, budget.backwards, budget.ops)
    if not (budget.ops or budget.steps):
        return f"{ending} in {seconds:.1f} s; {counts}"
    return f"{ending}; {counts} in {seconds:.1f} s"


def traced(steps: int, backwards: int, ops: int) -> str:
    if not (ops or steps):
        return "no abstract operation was traced"
    counts = [plural(steps, "optimizer step")]
    if backwards:
        counts.append(plural(backwards, "backward pass", "backward passes"))
    return f"traced {', '.join([*counts, plural(ops, 'operation')])}"


def _cause_of_exit(session: Session, error: BaseException) -> BaseException:
    """A wrapper may catch the job's error, print it and exit, even with 0."""
    cause = next((link for link in chain_of(error) if not isinstance(link, SystemExit)), None)
    if not isinstance(error, SystemExit):
        return error
    has_failed = error.code not in (None, 0)
    if cause is None and has_failed and session.last_printed is not None:
        printed, ops = session.last_printed
        cause = printed if ops == session.budget.ops else None
    if not isinstance(cause, Exception) or not user_frames_of(cause):
        return error
    answers = [diagnosis_of(cause), *session.events.ask(Explain(cause))]
    is_ours = any(answer is not None and answer.code != "exception" for answer in answers)
    return cause if has_failed or is_ours else error


def _diagnose(session: Session, error: BaseException) -> Diagnosis:
    if release := unsupported_release(error):
        return Diagnosis("unsupported", str(release), help=release.help)
    for link in chain_of(error):  # a library may wrap our error in one of its own
        if isinstance(link, InconclusiveError):
            code = "unsupported" if isinstance(link, UnsupportedError) else "unknown-value"
            return diagnosis_of(link) or Diagnosis(code, str(link))
    if cause := outside_cause(session, error):
        return cause
    answers = session.events.ask(Explain(error))
    answers += filter(None, [diagnosis_of(error)])
    if isinstance(error, ShapeSpecError) and (code := getattr(error, "code", "")) in ERRORS:
        answers.insert(0, Diagnosis(code))
    # A cause outside the code counts first, then whoever knows most.
    answers.sort(
        key=lambda a: (a.code not in INCONCLUSIVE, a.location is None, a.code == "exception")
    )
    return answers[0] if answers else Diagnosis("exception")


def _message(error: BaseException, code: str) -> str:
    if isinstance(error, SystemExit):
        return f"the script exited with {error.code!r}"
    try:
        text = _COLOURS.sub("", str(error)).strip()
    except Exception:
        text = ""
    for ours, theirs in (("AbstractTensor", "Tensor"), ("AbstractParameter", "Parameter")):
        text = text.replace(ours, theirs)
    if code != "exception" and text:
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _causes(error: BaseException) -> list[str]:
    """The errors behind a `raise ... from`. Of a long chain, the first to happen say most."""
    notes = []
    for outer, cause in pairwise(chain_of(error)):
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(outer.__traceback__)]
        is_hidden = outer.__suppress_context__ and outer.__cause__ is None
        if is_hidden or reworded(outer) is not cause:
            break
        if files and files[-1].startswith(PACKAGE_ROOT):
            break  # our own errors say all that their causes do
        lines = _message(cause, "exception").splitlines()
        if "Traceback (most recent call last):" in lines:  # as text, from a pool's process
            lines = [line for line in lines if line != '"""'][-1:]
        places = [str(error_location(cause))] if user_frames_of(cause) else _whereabouts(cause)
        notes.append(f"caused by {lines[0]}" + "".join(f" ({place})" for place in places))
    return notes[-_MAX_CAUSES:]


def _whereabouts(error: BaseException) -> list[str]:
    """The library line that raised it, and the user's lines that led there."""
    notes = []
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        if is_user_file(file):
            break
        if not file.startswith((PACKAGE_ROOT, "<")) and not module.startswith(("torch.", "jax.")):
            notes.append(f"raised in {module}, line {line}, in {frame.f_code.co_name}")
            break
    callers = [
        Location(frame.f_code.co_filename, line).brief
        for frame, line in reversed(user_frames_of(error)[:-1])
    ]
    if callers:
        notes.append(f"called from {', '.join(list(dict.fromkeys(callers))[:_MAX_CALLERS])}")
    return notes


def is_chosen(error: BaseException) -> bool:
    """Whether the job stopped itself: by an exit, or by an `assert` or `raise` in its own code."""
    if isinstance(error, SystemExit):
        return True
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return is_raise(error) and is_user_file(files[-1])
