"""Which of the compiler's errors a real run would raise too, and how they are told."""

from __future__ import annotations

import re

from shapespec.report.locations import user_location
from shapespec.run.kernel.session import Diagnosis, diagnosed
from shapespec.run.torch.compiling import private
from shapespec.run.torch.compiling.traces import Trace, mentions_us, place_in, reason_in

_HINT = re.compile(r"^\s*Hint: (.+)$", re.MULTILINE)
_MAX_LINE = 200


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:_MAX_LINE]


def is_the_jobs(error: Exception) -> bool:
    """With a GPU, Dynamo may know more about the functions of `torch.cuda`."""
    needs_gpu = "cuda" in reason_in(str(error)).lower() and private.stack_of(error)
    return private.is_refusal(error) and not mentions_us(str(error)) and not needs_gpu


def with_diagnosis(error: Exception, trace: Trace) -> Exception:
    text, call = str(error), user_location()
    place = place_in(private.stack_of(error)) or call
    notes: tuple[str, ...] = ()
    hint = _HINT.search(text)
    help = hint and hint[1]
    if trace.passed_limit is not None:
        place = call
        message = f"`{trace.name}` has been compiled {trace.passed_limit} times, which is the limit"
        notes = (f"the guard that fails: {trace.failed_guard}",)
        help = "make that the same in each call, or raise torch._dynamo.config.recompile_limit"
    elif violated := re.findall(r"^\s+- (.+)$", text, re.MULTILINE) * ("Constraints viol" in text):
        message = f"a size that is marked as dynamic is not: {private.as_written(violated[0])}"
        help = "use maybe_mark_dynamic, or don't let the code fix that size"
    else:
        message = f"torch.compile can't trace this: {reason_in(text)}"
    return diagnosed(error, Diagnosis("compile-error", message, notes, help, place))
