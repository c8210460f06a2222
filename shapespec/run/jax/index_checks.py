"""Indices that JAX would clamp, drop or answer with NaN, without a word."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shapespec.core.struct import ShapeDtypeStruct
from shapespec.report.findings import Finding, Severity
from shapespec.report.locations import Location
from shapespec.run.jax import private
from shapespec.run.jax.gathering import DYNAMIC_SLICES, SCATTERS, access_of, drops
from shapespec.run.jax.values import Data, Span, Value, is_whole, span_of

_HELP = (
    "grow the axis to at least {size}, or fix the indices; "
    'if this is meant, say so with `.at[...]` and mode="clip", "fill" or "drop"'
)


class BadIndex(NamedTuple):
    severity: Severity
    message: str
    help: str
    origin: str | None
    # The elements of the result that are wrong, if masking them would undo the harm.
    spoiled: Data | None = None
    gives_nan: bool = False

    def finding(self, where: Location) -> Finding:
        notes = (f"computed from {self.origin}",) if self.origin else ()
        return Finding(self.severity, "index-range", self.message, *where, notes, self.help)


def index_operands(eqn: Any) -> Sequence[Any]:
    """The variables of an equation that are checked as indices."""
    name = eqn.primitive.name
    operands: Sequence[Any] = eqn.invars
    if name == "gather" or name in SCATTERS:
        return operands[1:2]
    if name in DYNAMIC_SLICES:
        return operands[1 if name == "dynamic_slice" else 2 :]
    return operands[:1] if is_one_hot(eqn) else ()


def is_one_hot(eqn: Any) -> bool:
    return bool(eqn.primitive.name == "jit" and eqn.params["name"] == private.ONE_HOT)


def find_bad_index(eqn: Any, values: Sequence[Value | None]) -> BadIndex | None:
    if is_one_hot(eqn):
        return _in_one_hot(eqn.invars[0].aval, eqn.outvars[0].aval, values[0])
    if eqn.primitive.name in DYNAMIC_SLICES:
        return _in_dynamic_slice(eqn, values)
    return _in_gather_or_scatter(eqn, values[1])


def _in_one_hot(labels: Any, out: Any, value: Value | None) -> BadIndex | None:
    span = span_of(value)
    if value is None or span is None or not labels.size:
        return None
    classes = out.size // labels.size
    if span[1] < classes:  # a negative label is the usual way to ask for a row of zeros
        return None
    message = f"label {span[1]} is outside {classes} classes, so one_hot gives a row of zeros"
    last = value.data is not None and out.shape[:-1] == labels.shape
    spoiled = np.asarray(value.data)[..., None] >= classes if last else None
    help = f"use at least {span[1] + 1} classes, or number the labels from 0"
    return BadIndex("warning", message, help, value.origin, spoiled)


def _in_dynamic_slice(eqn: Any, values: Sequence[Value | None]) -> BadIndex | None:
    operand, reads = eqn.invars[0].aval, eqn.primitive.name == "dynamic_slice"
    window = eqn.params["slice_sizes"] if reads else eqn.invars[1].aval.shape
    for axis, start in enumerate(values[1 if reads else 2 :]):
        span = span_of(start)
        if start is not None and span is not None and _exceeds(span, operand, axis, window[axis]):
            bad = _describe(span, operand, axis, window[axis], "JAX clamps it", start.origin)
            return bad._replace(spoiled=np.asarray(True) if reads else None)
    return None


def _in_gather_or_scatter(eqn: Any, indices: Value | None) -> BadIndex | None:
    access, operand = access_of(eqn), eqn.invars[0].aval
    if indices is None or not np.prod(access.view_shape):
        return None
    data, reads = indices.data, eqn.primitive.name == "gather"
    for component, axis in enumerate(access.indexed):
        if data is not None:
            span = span_of(Value(data[..., component]))
        else:
            span = indices.span if len(access.indexed) == 1 else None
        if span is None or not _exceeds(span, operand, axis, access.window[axis]):
            continue
        gives_nan = reads and drops(eqn) and not is_whole(operand.dtype)
        effect = "JAX clamps it" if reads or not drops(eqn) else "JAX drops the update"
        if reads and drops(eqn):
            effect = f"JAX returns {'NaN' if gives_nan else 'a fill value'} for it"
        bad = _describe(span, operand, axis, access.window[axis], effect, indices.origin)
        if data is None or not reads:
            return bad
        spoiled = access.spread(np.asarray(access.outside(data).any(axis=-1)))
        return bad._replace(spoiled=spoiled, gives_nan=gives_nan)
    return None


def _exceeds(span: Span, operand: Any, axis: int, window: int) -> bool:
    return bool(window and (span[0] < 0 or span[1] + window > operand.shape[axis]))


def _describe(
    span: Span, operand: Any, axis: int, window: int, effect: str, origin: str | None
) -> BadIndex:
    size, spec = operand.shape[axis], ShapeDtypeStruct(operand.shape, operand.dtype)
    place = f"axis {axis} of {spec}, which has size {size}; {effect}"
    if span[1] + window <= size:
        # By now JAX has added the size to a negative index.
        message = f"index {span[0] - size} is outside {place}"
        help = "replace such ids with a valid one before indexing, and mask the result"
        return BadIndex("error", message, help, origin)
    if window == 1:
        help = _HELP.format(size=span[1] + 1)
        return BadIndex("error", f"index {span[1]} is outside {place}", help, origin)
    message = f"the slice {span[1]}:{span[1] + window} runs past {place}, so the window moves back"
    help = "pad the array, or stop before the last full window"
    return BadIndex("warning" if span[1] < size else "error", message, help, origin)
