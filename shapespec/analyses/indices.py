"""Indices outside their axis.

A GPU reports one in torch only as "device-side assert triggered". JAX clamps it, drops it or
answers with NaN, without a word.
"""

from __future__ import annotations

from functools import partial

from shapespec.report.findings import Finding, Severity
from shapespec.report.locations import user_location
from shapespec.run.kernel.events import Evidence, Lookup, Pending
from shapespec.run.kernel.session import Diagnosis, Session, diagnosed

_DOUBTS = {
    Evidence.IN_SOURCE: "that value is in the large tensor that these indices were taken from",
    Evidence.REACHABLE: "a typical step passes, but the model can produce that value",
}


def listen(session: Session) -> None:
    session.events.on(Lookup, partial(_check, session))


def _check(session: Session, lookup: Lookup) -> Pending | None:
    indices, allowed = lookup.indices, lookup.allowed
    all_outside = indices.low >= allowed.stop or indices.high < allowed.start
    is_certain = indices.evidence == Evidence.PRESENT or (
        all_outside and indices.evidence != Evidence.REACHABLE
    )
    ends = indices.high, indices.low
    for value in ends if is_certain else indices.witnesses:
        if value in allowed:
            continue
        if isinstance(lookup.outcome, str):
            return Pending(_silent(lookup, value))
        message, help = _wording(lookup, value)
        raise diagnosed(lookup.outcome(message), Diagnosis("index-range", message, help=help))
    for value in ends if indices.evidence in _DOUBTS else ():
        if value not in allowed:
            message, help = _wording(lookup, value)
            session.add(
                "warning", "index-range", message, notes=(_DOUBTS[indices.evidence],), help=help
            )
    return None


def _wording(lookup: Lookup, value: int) -> tuple[str, str | None]:
    """The message and the fix, where the framework raises."""
    size = lookup.allowed.stop
    if lookup.into == "embedding":
        help = f"grow the embedding to at least {value + 1} rows, or keep the ids below {size}"
        if value < 0:
            help = "ids can't be negative; padding such as -100 belongs in the labels only"
        return f"token id {value} is outside an embedding of {size} rows", help
    if lookup.into == "classes":
        help = f"labels count from 0; fix them, or give the model {value + 1} outputs"
        if value < 0:
            help = f"if {value} marks padding, pass ignore_index={value}"
        return f"target {value} is outside the loss's {size} classes", help
    if lookup.into == "one_hot":
        return f"class {value} is outside one_hot's {size} classes", None
    return f"index {value} is out of bounds for dimension {lookup.axis} with size {size}", None


def _silent(lookup: Lookup, value: int) -> Finding:
    """The finding where the framework goes on with a wrong result."""
    size = lookup.allowed.stop + lookup.window - 1
    place = f"axis {lookup.axis} of {lookup.array}, which has size {size}; {lookup.outcome}"
    severity: Severity = "error"
    if lookup.into == "one_hot":
        severity, message = (
            "warning",
            f"label {value} is outside {size} classes, so {lookup.outcome}",
        )
        help = f"use at least {value + 1} classes, or number the labels from 0"
    elif value < 0:
        # By now the framework has added the size to a negative index.
        message = f"index {value - size} is outside {place}"
        help = "replace such ids with a valid one before indexing, and mask the result"
    elif lookup.window == 1:
        message = f"index {value} is outside {place}"
        help = (
            f"grow the axis to at least {value + 1}, or fix the indices; "
            'if this is meant, say so with `.at[...]` and mode="clip", "fill" or "drop"'
        )
    else:
        severity = "warning" if value < size else "error"
        window = f"{value}:{value + lookup.window}"
        message = f"the slice {window} runs past {place}, so the window moves back"
        help = "pad the array, or stop before the last full window"
    notes = (f"computed from {lookup.origin}",) if lookup.origin else ()
    return Finding(severity, "index-range", message, *user_location(), notes, help)
