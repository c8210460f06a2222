"""The range of an integer result whose values are not known."""

from __future__ import annotations

import math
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

_BITS = 64  # no dtype holds a higher power of 2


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
    if not arguments["self"].numel():
        return value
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


def _exactly(value: int) -> Bounds:
    return Bounds(value, value, Evidence.PRESENT)


def _around(*values: int) -> Bounds:
    return Bounds(min(values), max(values))


def _times(left: Bounds, right: Bounds) -> Bounds:
    return _around(*(a * b for a in left[:2] for b in right[:2]))


def _plus(left: Bounds, right: Bounds) -> Bounds:
    return Bounds(left.low + right.low, left.high + right.high)


def _size(bounds: Bounds) -> int:
    return max(-bounds.low, bounds.high)


def _given(formula: Callable[..., Bounds | None], *names: str) -> Rule:
    """A rule that is a formula in the ranges of these arguments."""

    def rule(arguments: Arguments) -> Bounds | None:
        found = [_of(arguments[name]) for name in names]
        return None if None in found else formula(*found)

    return rule


def _same(arguments: Arguments) -> Bounds | None:
    return _of(arguments["src" if "src" in arguments else "self"])


def _part_of(arguments: Arguments) -> Bounds | None:
    return hull([_of(arguments["self"])], Evidence.IN_SOURCE)


def _joined(arguments: Arguments) -> Bounds | None:
    return _whole([_of(part) for part in arguments["tensors"] if part.numel()])


def _either(*names: str) -> Rule:
    """Of a result that takes each value from one of these, where the operator has them."""

    def rule(arguments: Arguments) -> Bounds | None:
        parts = [arguments[name] for name in names if name in arguments]
        return hull([_of(x) for x in parts if not isinstance(x, torch.Tensor) or x.numel()])

    return rule


def _among_zeros(arguments: Arguments) -> Bounds | None:
    return hull([_of(arguments["self"]), _exactly(0)])


_WRITTEN = "values", "value", "src", "source"


def _written_into(arguments: Arguments) -> Bounds | None:
    """The write may be what removes a value, so no end of the range is sure to occur."""
    return _either("self", *_WRITTEN)(arguments)


def _combined_into(how: str | None) -> Rule:
    """Of a write that may add to what is there, or multiply it, once for each index."""

    def rule(arguments: Arguments) -> Bounds | None:
        reduce = "sum" if arguments.get("accumulate") else arguments.get("reduce", how)
        either, given = _written_into(arguments), _either(*_WRITTEN)(arguments)
        if either is None or given is None or reduce not in ("sum", "add", "prod", "multiply"):
            return either
        indices = [x for x in arguments.get("indices") or [arguments["index"]] if x is not None]
        count = math.prod(index.numel() for index in indices)
        if reduce in ("prod", "multiply"):
            return _power(either, Bounds(1, count + 1))
        added = _times(given, _exactly(int(arguments.get("alpha", 1))))
        return _plus(either, _times(added, Bounds(0, count)))

    return rule


def _positions(arguments: Arguments) -> Bounds:
    source, axis = arguments["self"], arguments.get("dim", -1)
    count = source.numel() if axis is None or not source.dim() else source.shape[axis]
    return Bounds(0, max(count - 1, 0))


def _monotonic(combine: Callable[[int, int], int]) -> Rule:
    def rule(arguments: Arguments) -> Bounds | None:
        left, right = _of(arguments["self"]), _of(arguments["other"])
        if left is None or right is None or not isinstance(arguments.get("alpha", 1), int):
            return None
        if arguments.get("alpha", 1) != 1:
            right = _times(right, _exactly(arguments["alpha"]))._replace(evidence=right.evidence)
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
    return divisor and Bounds(min(divisor.low + 1, 0), max(divisor.high - 1, 0))


def _truncated_remainder(left: Bounds, right: Bounds) -> Bounds:
    most = max(_size(right) - 1, 0)
    return Bounds(min(max(left.low, -most), 0), max(min(left.high, most), 0))


def _divided(arguments: Arguments) -> Bounds | None:
    def divide(a: int, b: int) -> int:
        rounds_up = arguments.get("rounding_mode") == "trunc" and (a < 0) != (b < 0)
        return -(-a // b) if rounds_up else a // b

    left, right = _of(arguments["self"]), _of(arguments["other"])
    if left is None or right is None:
        return None
    if right.low <= 0 <= right.high:
        return Bounds(-_size(left), _size(left))
    return _monotonic(divide)(arguments)


def _power(base: Bounds, exponent: Bounds) -> Bounds:
    most = max(_size(base), 1) ** min(max(exponent.high, 0), _BITS)
    return Bounds(-most if base.low < 0 else 0, most)


def _shifted(shift: Callable[[int, int], int]) -> Rule:
    def formula(value: Bounds, by: Bounds) -> Bounds:
        counts = max(by.low, 0), max(min(by.high, _BITS), 0)
        ends = [shift(a, b) for a in value[:2] for b in counts]
        return _around(*ends, *((0, -1) if by.low < 0 else ()))

    return _given(formula, "self", "other")


def _bits(left: Bounds, right: Bounds) -> Bounds:
    """No operation on bits sets one that is higher than those of its operands."""
    limit = 1 << max(_size(left), _size(right)).bit_length()
    return Bounds(-limit if min(left.low, right.low) < 0 else 0, limit - 1)


def _common_bits(left: Bounds, right: Bounds) -> Bounds:
    masks = [each.high for each in (left, right) if each.low >= 0]
    return Bounds(0, min(masks)) if masks else _bits(left, right)


def _inverted(arguments: Arguments) -> Bounds | None:
    bounds = _of(arguments["self"])
    return bounds and Bounds(~bounds.high, ~bounds.low, bounds.evidence)


def _absolute(bounds: Bounds) -> Bounds:
    return Bounds(max(bounds.low, -bounds.high, 0), _size(bounds))


def _sum_of_products(left: str, right: str) -> Rule:
    """Of a matrix product or a convolution, with what it is added to."""

    def rule(arguments: Arguments) -> Bounds | None:
        start = arguments.get("bias", 0 if left == "self" else arguments.get("self"))
        added = _scaled(0 if start is None else start, arguments.get("beta", 1))
        if not arguments[left].numel() or not arguments[right].numel():
            return added
        terms = arguments[right].numel() if "bias" in arguments else arguments[left].shape[-1]
        terms *= len(arguments[left]) if left == "batch1" else 1
        parts = _scaled(arguments[left], arguments.get("alpha", 1)), _of(arguments[right])
        if parts[0] is None or parts[1] is None or added is None:
            return None
        return _plus(added, _times(_times(parts[0], parts[1]), Bounds(0, terms)))

    return rule


def _scaled(value: Any, factor: float) -> Bounds | None:
    bounds = _of(value)
    return bounds and _times(bounds, _around(math.floor(factor), math.ceil(factor)))


def _plus_product(left: str, right: str, factor: str) -> Rule:
    def rule(arguments: Arguments) -> Bounds | None:
        start = _scaled(arguments["self"], arguments.get("beta", 1))
        first, second = _scaled(arguments[left], arguments[factor]), _of(arguments[right])
        return _plus(start, _times(first, second)) if start and first and second else None

    return rule


def _multiplied_up(arguments: Arguments) -> Bounds | None:
    bounds = _of(arguments["self"])
    return bounds and _power(bounds, _exactly(arguments["self"].numel()))


def _averaged(arguments: Arguments) -> Bounds | None:
    """Padding counts as zeros, and with a divisor of the caller's a mean can be a sum."""
    return _summed(arguments) if arguments["divisor_override"] else _among_zeros(arguments)


def _crossed(left: Bounds, right: Bounds) -> Bounds:
    most = 2 * _size(left) * _size(right)
    return Bounds(-most, most)


def _for_each_part(arguments: Arguments) -> tuple[Bounds | None, ...]:
    """Of a split, which has at most one part for each place on its axis, or for each size."""
    source, sizes = arguments["self"], arguments.get("split_sizes", ())
    return (_part_of(arguments),) * max(len(sizes), *source.shape)


def _up_to_count(name: str) -> Rule:
    return lambda arguments: Bounds(0, arguments[name].numel())


def _places_between(name: str) -> Rule:
    return lambda arguments: Bounds(0, arguments[name].shape[-1])


def _pooled(axes: int) -> Callable[[Arguments], tuple[Bounds | None, Bounds]]:
    return lambda a: (hull([_of(a["self"])]), Bounds(0, math.prod(a["self"].shape[-axes:]) - 1))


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
            return _given(_common_bits if pick is min else _bits, "self", "other")(arguments)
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
        return None if source.numel() else _exactly(0)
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
declare(
    *(aten.median, aten.nanmedian),
    ranges=lambda a: _values_and_positions(a) if "dim" in a else hull([_of(a["self"])]),
)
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
declare(
    aten.bitwise_not,
    ranges=lambda a: _negated(a) if a["self"].dtype == torch.bool else _inverted(a),
)
declare(aten.bitwise_or, ranges=_logical(max, bitwise=True))
declare(aten.fill, ranges=lambda arguments: _of(arguments["value"]))
declare(aten.floor_divide, aten.div, ranges=_divided)
declare(aten.logical_and, ranges=_logical(min, bitwise=False))
declare(aten.logical_not, ranges=_negated)
declare(aten.logical_or, ranges=_logical(max, bitwise=False))
declare(aten.masked_fill, ranges=_masked)
declare(aten.constant_pad_nd, ranges=_padded)
declare(aten.maximum, aten.fmax, ranges=_extreme("max"))
declare(aten.minimum, aten.fmin, ranges=_extreme("min"))
declare(aten.remainder, ranges=_remainder)
declare(aten.sum, aten.nansum, aten.cumsum, aten.trace, ranges=_summed)
declare(aten.where, ranges=_either("self", "other"))

# Writes to a part of a tensor.
declare(aten.index_fill, aten.index_copy, aten.masked_scatter, ranges=_written_into)
declare(aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter, ranges=_written_into)
declare(aten.index_put, aten._index_put_impl, aten.put, ranges=_combined_into(None))
declare(aten.scatter, aten.scatter_reduce, aten.index_reduce, ranges=_combined_into(None))
declare(aten.scatter_add, aten.index_add, ranges=_combined_into("sum"))

# Operators that move values, or leave integers as they are.
declare(aten.floor, aten.ceil, aten.round, aten.trunc, aten.nan_to_num, ranges=_same)
declare(aten.channel_shuffle, aten.pixel_shuffle, aten.pixel_unshuffle, aten.rot90, ranges=_same)
declare(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d, ranges=_either("self"))
declare(aten.replication_pad1d, aten.replication_pad2d, ranges=_either("self"))
declare(aten.replication_pad3d, aten._unsafe_index, ranges=_either("self"))
declare(aten.upsample_nearest1d, aten.upsample_nearest2d, ranges=_either("self"))
declare(aten.upsample_nearest3d, aten._upsample_nearest_exact2d, ranges=_either("self"))
declare(aten.tril, aten.triu, aten.diag_embed, ranges=_among_zeros)
declare(aten.block_diag, aten._chunk_cat, ranges=lambda a: hull([_joined(a), _exactly(0)]))
for _name in ("alias", "expand", "permute", "squeeze", "t", "transpose", "unsqueeze", "view"):
    declare(getattr(aten, f"{_name}_copy"), ranges=_same)
declare(aten.conj_physical, aten._conj_physical, ranges=_same)
declare(aten.diagonal_copy, aten.narrow_copy, aten.unfold_copy, ranges=_part_of)
declare(aten.slice_copy, aten.select_copy, ranges=_part_of)
declare(aten.unsafe_split, aten.split_with_sizes_copy, aten.unbind_copy, ranges=_for_each_part)
declare(aten._unsafe_masked_index, ranges=_either("self", "fill"))
declare(aten._unsafe_masked_index_put_accumulate, ranges=_combined_into("sum"))
declare(aten.heaviside, ranges=lambda a: hull([_of(a["values"]), Bounds(0, 1)]))
declare(aten.avg_pool2d, aten.avg_pool3d, ranges=_averaged)
declare(aten.embedding, ranges=lambda a: hull([_of(a["weight"])], Evidence.IN_SOURCE))
declare(aten.threshold, ranges=_either("self", "value"))
declare(aten.cummax, aten.cummin, ranges=lambda a: (hull([_of(a["self"])]), _positions(a)))
declare(aten.aminmax, ranges=lambda a: (_extreme("min")(a), _extreme("max")(a)))
declare(aten.max_pool2d_with_indices, aten.adaptive_max_pool2d, ranges=_pooled(2))
declare(aten.max_pool3d_with_indices, aten.adaptive_max_pool3d, ranges=_pooled(3))
declare(aten.fractional_max_pool2d, ranges=_pooled(2))
declare(aten.fractional_max_pool3d, ranges=_pooled(3))

# Arithmetic.
declare(aten.neg, ranges=_given(lambda x: Bounds(-x.high, -x.low, x.evidence), "self"))
declare(aten.abs, ranges=_given(_absolute, "self"))
declare(aten.relu, ranges=lambda a: _clamped({**a, "min": 0}))
declare(
    aten.hardtanh,
    ranges=lambda a: _clamped({**a, "min": int(a["min_val"]), "max": int(a["max_val"])}),
)
declare(aten.sign, aten.sgn, ranges=lambda _: Bounds(-1, 1))
declare(
    aten.rsub,
    ranges=lambda a: _monotonic(python.sub)({**a, "self": a["other"], "other": a["self"]}),
)
declare(aten.fmod, ranges=_given(_truncated_remainder, "self", "other"))
declare(aten.pow, ranges=_given(_power, "self", "exponent"))
declare(aten.prod, aten.cumprod, ranges=_multiplied_up)
declare(aten.gcd, ranges=_given(lambda x, y: Bounds(0, max(_size(x), _size(y))), "self", "other"))
declare(aten.lcm, ranges=_given(lambda x, y: Bounds(0, _size(x) * _size(y)), "self", "other"))
declare(aten.linalg_cross, ranges=_given(_crossed, "self", "other"))
declare(aten.logical_xor, ranges=lambda _: Bounds(0, 1))
declare(aten.bitwise_xor, ranges=_given(_bits, "self", "other"))
declare(aten.bitwise_left_shift, aten.__lshift__, aten.__ilshift__, ranges=_shifted(python.lshift))
declare(aten.bitwise_right_shift, aten.__rshift__, aten.__irshift__, ranges=_shifted(python.rshift))
declare(aten.addcmul, ranges=_plus_product("tensor1", "tensor2", "value"))
declare(aten.addr, ranges=_plus_product("vec1", "vec2", "alpha"))
declare(aten.mm, aten.bmm, aten._int_mm, ranges=_sum_of_products("self", "mat2"))
declare(aten.mv, ranges=_sum_of_products("self", "vec"))
declare(aten.dot, ranges=_sum_of_products("self", "tensor"))
declare(aten.vdot, ranges=_sum_of_products("self", "other"))
declare(aten.addmm, ranges=_sum_of_products("mat1", "mat2"))
declare(aten.addmv, ranges=_sum_of_products("mat", "vec"))
declare(aten.baddbmm, aten.addbmm, ranges=_sum_of_products("batch1", "batch2"))
declare(aten.convolution, ranges=_sum_of_products("input", "weight"))

# Counts, positions and random numbers.
declare(aten.count_nonzero, ranges=_up_to_count("self"))
declare(aten.searchsorted, ranges=_places_between("sorted_sequence"))
declare(aten.bucketize, ranges=_places_between("boundaries"))
declare(aten.repeat_interleave, ranges=lambda a: Bounds(0, max(a["repeats"].numel() - 1, 0)))
declare(
    aten.nonzero_static,
    ranges=lambda a: _around(0, a["fill_value"], *(size - 1 for size in a["self"].shape)),
)
declare(aten.eye, aten.bernoulli, ranges=lambda _: Bounds(0, 1))
declare(aten.random, ranges=lambda a: _drawn({"low": a.get("from", 0), "high": a.get("to")}))
