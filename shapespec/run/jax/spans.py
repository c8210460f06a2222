"""The least and the greatest element of integer arrays that are too large to keep.

A rule answers only where both ends are sure to occur, so that a finding on a span is certain.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from shapespec.run.jax.jaxprs import Equation
from shapespec.run.jax.kernels import REARRANGING
from shapespec.run.jax.values import Span, is_key, is_whole

_ORDERS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "max": max,
    "min": min,
}
HAS_RULE = frozenset(
    {*REARRANGING, *_ORDERS, *_MONOTONIC, "convert_element_type", "select_n", "iota", "concatenate"}
)


def result_span(eqn: Equation, spans: Sequence[Span | None]) -> Span | None:
    out = eqn.outvars[0].aval
    if not is_whole(out.dtype) or is_key(out.dtype) or not out.size:
        return None
    span = _unchecked(eqn, spans)
    if span is None or out.dtype.kind == "b":
        return span if span is None or 0 <= span[0] <= span[1] <= 1 else None
    limits = np.iinfo(out.dtype)
    return span if limits.min <= span[0] and span[1] <= limits.max else None


def _unchecked(eqn: Equation, spans: Sequence[Span | None]) -> Span | None:
    name = eqn.primitive.name
    if name == "iota":
        return 0, eqn.params["shape"][eqn.params["dimension"]] - 1
    if name == "select_n":
        which = spans[0]
        settled = which is not None and which[0] == which[1] and 0 <= which[0] < len(spans) - 1
        return spans[1 + which[0]] if which is not None and settled else None
    known = [span for span in spans if span is not None]
    if len(known) < len(spans):
        return None
    if name in REARRANGING or name in ("convert_element_type", "concatenate"):
        return min(low for low, _ in known), max(high for _, high in known)
    left, right = known
    if left[0] != left[1] and right[0] != right[1]:
        return None
    function = _ORDERS.get(name) or _MONOTONIC[name]
    ends = [int(function(a, b)) for a in left for b in right]
    return min(ends), max(ends)
