"""Which operands of an equation are indices, and what JAX does with a bad one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shapespec.core.struct import ShapeDtypeStruct
from shapespec.run.jax import private
from shapespec.run.jax.gathering import DYNAMIC_SLICES, SCATTERS, access_of, drops
from shapespec.run.jax.jaxprs import Aval, Equation
from shapespec.run.jax.values import Data, Span, Value, is_whole, span_of
from shapespec.run.kernel.events import Bounds, Evidence, Lookup


class Indexing(NamedTuple):
    lookup: Lookup
    # The elements of the result that bad indices spoil, if masking them would undo the harm.
    spoiled: Callable[[], Data | None] = lambda: None
    gives_nan: bool = False


def index_operands(eqn: Equation) -> Sequence[Any]:
    """The variables of an equation that are checked as indices."""
    name = eqn.primitive.name
    operands: Sequence[Any] = eqn.invars
    if name == "gather" or name in SCATTERS:
        return operands[1:2]
    if name in DYNAMIC_SLICES:
        return operands[1 if name == "dynamic_slice" else 2 :]
    return operands[:1] if is_one_hot(eqn) else ()


def is_one_hot(eqn: Equation) -> bool:
    return bool(eqn.primitive.name == "jit" and eqn.params["name"] == private.ONE_HOT)


def lookups_in(eqn: Equation, values: Sequence[Value | None]) -> Iterator[Indexing]:
    if is_one_hot(eqn):
        return _in_one_hot(eqn.invars[0].aval, eqn.outvars[0].aval, values[0])
    if eqn.primitive.name in DYNAMIC_SLICES:
        return _in_dynamic_slice(eqn, values)
    return _in_gather_or_scatter(eqn, values[1])


def _in_one_hot(labels: Aval, out: Aval, value: Value | None) -> Iterator[Indexing]:
    span = span_of(value)
    if value is None or span is None or not labels.size:
        return
    classes, data = out.size // labels.size, value.data
    # A negative label is the usual way to ask for a row of zeros.
    allowed, outcome = range(min(span[0], 0), classes), "one_hot gives a row of zeros"
    lookup = Lookup("one_hot", _bounds(span), allowed, outcome, origin=value.origin)
    if data is None or out.shape[:-1] != labels.shape:
        yield Indexing(lookup)
    else:
        yield Indexing(lookup, lambda: np.asarray(data)[..., None] >= classes)


def _in_dynamic_slice(eqn: Equation, values: Sequence[Value | None]) -> Iterator[Indexing]:
    operand, reads = eqn.invars[0].aval, eqn.primitive.name == "dynamic_slice"
    window = eqn.params["slice_sizes"] if reads else eqn.invars[1].aval.shape
    for axis, start in enumerate(values[1 if reads else 2 :]):
        if start is not None and window[axis] and (span := span_of(start)) is not None:
            lookup = _on_axis(span, operand, axis, window[axis], "JAX clamps it", start.origin)
            yield Indexing(lookup, lambda: np.asarray(True) if reads else None)


def _in_gather_or_scatter(eqn: Equation, indices: Value | None) -> Iterator[Indexing]:
    access, operand = access_of(eqn), eqn.invars[0].aval
    if indices is None or not math.prod(access.view_shape):
        return
    data, reads = indices.data, eqn.primitive.name == "gather"
    gives_nan = reads and drops(eqn) and not is_whole(operand.dtype)
    outcome = "JAX clamps it" if reads or not drops(eqn) else "JAX drops the update"
    if reads and drops(eqn):
        outcome = f"JAX returns {'NaN' if gives_nan else 'a fill value'} for it"

    def spoiled() -> Data | None:
        if data is None or not reads:
            return None
        return access.spread(np.asarray(access.outside(data).any(axis=-1)))

    for component, axis in enumerate(access.indexed):
        if data is not None:
            span = span_of(Value(data[..., component]))
        else:
            span = indices.span if len(access.indexed) == 1 else None
        if span is not None and access.window[axis]:
            lookup = _on_axis(span, operand, axis, access.window[axis], outcome, indices.origin)
            yield Indexing(lookup, spoiled, gives_nan)


def _on_axis(
    span: Span, operand: Any, axis: int, window: int, outcome: str, origin: str | None
) -> Lookup:
    allowed = range(operand.shape[axis] - window + 1)
    array = ShapeDtypeStruct(operand.shape, operand.dtype)
    return Lookup("axis", _bounds(span), allowed, outcome, axis, window, array, origin)


def _bounds(span: Span) -> Bounds:
    return Bounds(*span, Evidence.PRESENT)
