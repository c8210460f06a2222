"""The range of an integer result whose values are not known."""

from __future__ import annotations

import operator as python
from collections.abc import Callable
from typing import Any

import torch

from shapespec.run.kernel.events import Bounds, Evidence
from shapespec.run.torch.engine.layouts import is_integral
from shapespec.run.torch.engine.operators import Operator, declare
from shapespec.run.torch.engine.tensor import bounds_of
from shapespec.run.torch.private import aten

Arguments = dict[str, Any]
Rule = Callable[[Arguments], Bounds | None]


def ranges_for(operator: Operator, arguments: Arguments) -> tuple[Bounds | None, ...]:
    """One entry for each result."""
    if operator.is_multi_tensor or operator.rules.ranges is None:
        return ()
    found = operator.rules.ranges(arguments)
    return (found,) if found is None or isinstance(found, Bounds) else found


def fitted(bounds: Bounds | None, dtype: torch.dtype) -> Bounds | None:
    """The bounds if the dtype holds them; a wrapped value could be anything."""
    if bounds is None or not is_integral(dtype):
        return None
    if dtype == torch.bool:
        truthy = bounds.low > 0 or bounds.high < 0
        return Bounds(int(truthy), int(bounds[:2] != (0, 0)), likely=bounds.likely)
    limits = torch.iinfo(dtype)
    return bounds if limits.min <= bounds.low and bounds.high <= limits.max else None


def hull(parts: list[Bounds | None], evidence: Evidence = Evidence.POSSIBLE) -> Bounds | None:
    known = [part for part in parts if part is not None]
    if not known or len(known) < len(parts):
        return None
    evidence = min(evidence, *(part.evidence for part in known))
    return Bounds(min(p.low for p in known), max(p.high for p in known), evidence)


def _whole(parts: list[Bounds | None]) -> Bounds | None:
    """Of a result that holds every value of every part."""
    bounds = hull(parts, Evidence.PRESENT)
    seen = [
        x for p in parts if p for x in (p[:2] if p.evidence == Evidence.PRESENT else p.witnesses)
    ]
    return bounds._replace(witnesses=(min(seen), max(seen))) if bounds and seen else bounds


def _padded(arguments: Arguments) -> Bounds | None:
    pads, value = arguments["pad"], _of(int(arguments["value"]))
    adds_only = min(pads, default=0) >= 0 and any(pads)
    return (_whole if adds_only else hull)([_of(arguments["self"]), value])


def _masked(arguments: Arguments) -> Bounds | None:
    source, value, mask = (_of(arguments[name]) for name in ("self", "value", "mask"))
    fills = mask is not None and mask.evidence == Evidence.PRESENT and mask.high == 1
    return (_whole if fills else hull)([hull([source]), value])


def _of(value: Any) -> Bounds | None:
    if isinstance(value, torch.Tensor):
        return bounds_of(value)
    return Bounds(int(value), int(value), Evidence.PRESENT) if isinstance(value, int) else None


def _same(arguments: Arguments) -> Bounds | None:
    return _of(arguments["src" if "src" in arguments else "self"])


def _part_of(arguments: Arguments) -> Bounds | None:
    return hull([_of(arguments["self"])], Evidence.IN_SOURCE)


def _joined(arguments: Arguments) -> Bounds | None:
    return _whole([_of(part) for part in arguments["tensors"] if part.numel()])


def _either(*names: str) -> Rule:
    return lambda arguments: hull([_of(arguments[name]) for name in names])


def _positions(arguments: Arguments) -> Bounds:
    source, axis = arguments["self"], arguments.get("dim", -1)
    count = source.numel() if axis is None or not source.dim() else source.shape[axis]
    return Bounds(0, max(count - 1, 0))


def _monotonic(combine: Callable[[int, int], int]) -> Rule:
    def rule(arguments: Arguments) -> Bounds | None:
        left, right = _of(arguments["self"]), _of(arguments["other"])
        if left is None or right is None or arguments.get("alpha", 1) != 1:
            return None
        if combine is python.floordiv and right.low <= 0:
            return None
        corners = [combine(a, b) for a in left[:2] for b in right[:2]]
        one_varies = left.low == left.high or right.low == right.high
        evidence = min(left.evidence, right.evidence) if one_varies else Evidence.POSSIBLE
        return Bounds(min(corners), max(corners), evidence)

    return rule


def _extreme(name: str) -> Rule:
    pick = max if name == "max" else min

    def rule(arguments: Arguments) -> Bounds | None:
        if "other" in arguments:
            return _monotonic(pick)(arguments)
        bounds = _of(arguments["self"])
        if bounds is not None and bounds.evidence == Evidence.PRESENT and "dim" not in arguments:
            return _of(pick(bounds[:2]))
        return hull([bounds])

    return rule


def _clamped(arguments: Arguments) -> Bounds | None:
    bounds = _of(arguments["self"])
    for name, pick in (("min", max), ("max", min)):
        if arguments.get(name) is not None:
            limit = _of(arguments[name])
            if bounds is None or limit is None:
                return _span(arguments.get("min"), arguments.get("max"))
            evidence = bounds.evidence if limit.low == limit.high else Evidence.POSSIBLE
            bounds = Bounds(pick(bounds.low, limit.low), pick(bounds.high, limit.high), evidence)
    return bounds


def _span(low: Any, high: Any, evidence: Evidence = Evidence.POSSIBLE) -> Bounds | None:
    usable = isinstance(low, int) and isinstance(high, int) and low <= high
    return Bounds(low, high, evidence) if usable else None


def _remainder(arguments: Arguments) -> Bounds | None:
    divisor = _of(arguments["other"])
    return Bounds(0, divisor.high - 1) if divisor is not None and divisor.low > 0 else None


def _compared(test: Callable[[int, int], bool]) -> Rule:
    def rule(arguments: Arguments) -> Bounds | None:
        left, right = _of(arguments["self"]), _of(arguments["other"])
        if left is None or right is None:
            return None
        low, high = left.low - right.high, left.high - right.low
        answers = {test(difference, 0) for difference in (low, high, min(max(0, low), high))}
        return Bounds(int(min(answers)), int(max(answers)))

    return rule


def _truth(value: torch.Tensor) -> Bounds:
    return fitted(_of(value), torch.bool) or Bounds(0, 1)


def _logical(pick: Callable[..., Any], *, bitwise: bool) -> Rule:
    def rule(arguments: Arguments) -> Bounds | None:
        operands = arguments["self"], arguments["other"]
        if bitwise and any((b := _of(x)) is None or b.low < 0 or b.high > 1 for x in operands):
            return None
        left, right = map(_truth, operands)
        likely = None if None in (left.likely, right.likely) else pick(left.likely, right.likely)
        return Bounds(pick(left.low, right.low), pick(left.high, right.high), likely=likely)

    return rule


def _negated(arguments: Arguments) -> Bounds:
    bounds = _truth(arguments["self"])
    likely = None if bounds.likely is None else not bounds.likely
    return Bounds(1 - bounds.high, 1 - bounds.low, likely=likely)


def _summed(arguments: Arguments) -> Bounds | None:
    source, bounds = arguments["self"], _of(arguments["self"])
    if bounds is None:
        return None
    count = source.numel()
    return Bounds(min(bounds.low, bounds.low * count), max(bounds.high, bounds.high * count))


def _drawn(arguments: Arguments) -> Bounds | None:
    """So many draws that they are not kept reach both ends, or would in a longer run."""
    high = arguments.get("high")
    return _span(arguments.get("low", 0), high and high - 1, Evidence.PRESENT)


def _counted(arguments: Arguments) -> Bounds | None:
    parts: tuple[Any, ...] = (
        arguments.get("start", 0),
        arguments.get("end", arguments.get("n")),
        arguments.get("step", 1),
    )
    steps = range(*parts) if all(isinstance(part, int) for part in parts) else range(0)
    ends = [*steps[:1], *steps[-1:]]
    return Bounds(min(ends), max(ends), Evidence.PRESENT) if ends else None


def _values_and_positions(arguments: Arguments) -> tuple[Bounds | None, Bounds]:
    return _part_of(arguments), _positions(arguments)


def _overall_or_along_axis(name: str) -> Callable[[Arguments], object]:
    overall = _extreme(name)
    return lambda a: _values_and_positions(a) if "dim" in a else overall(a)


declare(aten.topk, aten.sort, aten.kthvalue, aten.mode, ranges=_values_and_positions)
declare(aten.median, ranges=lambda a: _values_and_positions(a) if "dim" in a else None)
declare(aten.max, ranges=_overall_or_along_axis("max"))
declare(aten.min, ranges=_overall_or_along_axis("min"))
declare(
    *(aten.any, aten.all, aten._is_any_true, aten._is_all_true),
    ranges=lambda a: _truth(a["self"]) if a["self"].numel() else None,
)
for _name in ("add", "sub", "mul"):
    declare(getattr(aten, _name), ranges=_monotonic(getattr(python, _name)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    declare(getattr(aten, _name), ranges=_compared(getattr(python, _name)))
declare(aten._to_copy, aten.clone, aten.copy, aten.repeat, aten.flip, aten.roll, ranges=_same)
declare(aten.index, aten.index_select, aten.gather, aten.take, ranges=_part_of)
declare(aten.cat, aten.stack, ranges=_joined)
declare(aten.argmax, aten.argmin, aten.multinomial, ranges=_positions)
declare(aten.clamp, aten.clamp_min, aten.clamp_max, ranges=_clamped)
declare(aten.isnan, aten.isinf, ranges=lambda _: Bounds(0, 1, likely=False))
declare(aten.randint, aten.randint_like, ranges=_drawn)
declare(aten.arange, aten.randperm, ranges=_counted)
declare(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, ranges=lambda _: _of(0))
declare(aten.ones, aten.ones_like, aten.new_ones, ranges=lambda _: _of(1))
declare(aten.full, aten.full_like, aten.new_full, ranges=lambda a: _of(a["fill_value"]))
declare(aten.amax, ranges=_extreme("max"))
declare(aten.amin, ranges=_extreme("min"))
declare(aten.bitwise_and, ranges=_logical(min, bitwise=True))
declare(aten.bitwise_not, ranges=lambda a: _negated(a) if a["self"].dtype == torch.bool else None)
declare(aten.bitwise_or, ranges=_logical(max, bitwise=True))
declare(aten.fill, ranges=lambda arguments: _of(arguments["value"]))
declare(aten.floor_divide, ranges=_monotonic(python.floordiv))
declare(aten.logical_and, ranges=_logical(min, bitwise=False))
declare(aten.logical_not, ranges=_negated)
declare(aten.logical_or, ranges=_logical(max, bitwise=False))
declare(aten.masked_fill, ranges=_masked)
declare(aten.constant_pad_nd, ranges=_padded)
declare(aten.maximum, ranges=_extreme("max"))
declare(aten.minimum, ranges=_extreme("min"))
declare(aten.remainder, ranges=_remainder)
declare(aten.sum, aten.cumsum, ranges=_summed)
declare(aten.where, ranges=_either("self", "other"))
