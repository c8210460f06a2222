"""Following the elements that a finding is pending on, to see whether they do harm."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shapespec.report.findings import Finding
from shapespec.report.locations import Location
from shapespec.run.jax import gathering
from shapespec.run.jax.kernels import ELEMENTWISE, KERNELS, MOVING, REARRANGING, REDUCING, select
from shapespec.run.jax.values import Data, Followed, Value, data_of
from shapespec.run.kernel.session import Session

_MAX_FOLLOWED = 1 << 20  # distinct elements of a mask
_VIEWS = frozenset({"broadcast_in_dim", "rev", "slice", "split", "squeeze", "transpose", "unstack"})
_SETTLED = 4  # standing findings of one line, after which more are not looked into
_MAX_PER_LINE = 64


class PendingFindings:
    """Those raised so far. Those that stand are reported when the run ends."""

    def __init__(self) -> None:
        self._by_line: dict[tuple[str, Location], list[Followed]] = {}

    def add(self, item: Followed) -> None:
        finding = item.finding
        raised = self._by_line.setdefault((finding.code, Location(finding.file, finding.line)), [])
        if len(raised) >= _MAX_PER_LINE:
            raised[:] = [earlier for earlier in raised if earlier.stands][:1]
        raised.append(item)

    def is_settled(self, finding: Finding) -> bool:
        raised = self._by_line.get((finding.code, Location(finding.file, finding.line)), ())
        return sum(item.stands for item in raised) >= _SETTLED

    def report(self, session: Session) -> None:
        for raised in self._by_line.values():
            for item in raised:
                if item.stands:
                    session.add_finding(item.finding)


def marked(
    value: Value | None, aval: Any, followed: tuple[Followed, ...], affected: Any
) -> Value | None:
    plain = value or Value()
    mask = np.broadcast_to(np.asarray(affected, bool), aval.shape)
    return Value(plain.data, plain.span, plain.origin, followed, mask)


def follow(eqn: Any, operands: Sequence[Value | None], results: list[Value | None]) -> None:
    """Carry the findings pending on the operands over to `results`, or settle them."""
    held = (operand.followed for operand in operands if operand is not None)
    followed = tuple(dict.fromkeys(each for group in held for each in group))[:_MAX_PER_LINE]
    name = eqn.primitive.name
    if not followed or name not in KERNELS:
        return
    if name == "reduce_sum" and eqn.outvars[0].aval.size == 1:
        for item in followed:
            item.stands |= not item.is_index
        followed = tuple(item for item in followed if item.is_index)
    masks = [_mask(var.aval, operand) for var, operand in zip(eqn.invars, operands, strict=True)]
    # XLA turns a product with cast booleans into a select, which also gets rid of NaN.
    selects = any(operand is not None and operand.is_cast_mask for operand in operands)
    gives_nan = not selects and any(item.gives_nan for item in followed)
    spread = _spread(eqn, masks, [*map(data_of, operands)], gives_nan)
    if spread is None or not followed:
        return
    for number, mask in enumerate(spread if eqn.primitive.multiple_results else [spread]):
        if _compact(np.asarray(mask)).any():
            results[number] = marked(results[number], eqn.outvars[number].aval, followed, mask)
        elif name in ("select_n", "mul", "and", "slice"):
            for item in followed:
                item.stands &= not item.is_index


def is_cast_mask(eqn: Any, operands: Sequence[Value | None]) -> bool:
    name = eqn.primitive.name
    if name == "convert_element_type" and eqn.invars[0].aval.dtype == bool:
        return True
    passes_on = name in REARRANGING or name == "convert_element_type"
    return passes_on and operands[0] is not None and operands[0].is_cast_mask


def _mask(aval: Any, value: Value | None) -> Data:
    if value is None or value.affected is None:
        return np.broadcast_to(False, getattr(aval, "shape", ()))
    return value.affected


def _compact(array: Data) -> Data:
    """Without the repeats that broadcasting made: a bad row of an embedding is one element."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def _spread(eqn: Any, masks: list[Data], data: list[Any], gives_nan: bool) -> Any:
    name, small = eqn.primitive.name, [*map(_compact, masks)]
    if name in REDUCING:
        return small[0].any(axis=tuple(eqn.params["axes"]))
    if name in ELEMENTWISE:
        deciding = [None if array is None else _compact(array) for array in data]
        shapes = (array.shape for array in (*small, *deciding) if array is not None)
        if math.prod(np.broadcast_shapes(*shapes)) > _MAX_FOLLOWED:
            return None
        if name == "select_n" and deciding[0] is not None:
            return select(eqn, deciding[0], *small[1:]) | small[0]
        if name in ("mul", "and") and not gives_nan:
            left, right = (True if factor is None else factor != 0 for factor in deciding)
            return small[0] & right | small[1] & left | small[0] & small[1]
        return functools.reduce(np.logical_or, small)
    if name not in _VIEWS and any(var.aval.size > _MAX_FOLLOWED for var in eqn.outvars):
        return None
    if name in MOVING:
        return MOVING[name](eqn, *masks)
    if name == "gather" and data[1] is not None and masks[0].size:
        return masks[0][gathering.access_of(eqn).coordinates(data[1])]
    if name == "dynamic_slice" and all(start is not None for start in data[1:]):
        return gathering.dynamic_slice(eqn, masks[0], *data[1:])
    return None
