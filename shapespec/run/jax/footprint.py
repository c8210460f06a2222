"""The memory and the work of a jitted call, worked out once for each jaxpr and placement."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from shapespec.run.jax import private
from shapespec.run.jax.arrays import AbstractArray
from shapespec.run.jax.liveness import schedule
from shapespec.run.jax.plans import COLLECTIVES
from shapespec.run.jax.sites import module_of, site_of
from shapespec.run.jax.unrolling import Instruction, Program, Splits, unroll
from shapespec.run.kernel.events import Kernel, Site, Traffic, Work

_MAX_PLACEMENTS = 8  # of one jaxpr
_MAX_LOCATED = 512  # buffers; the smaller ones go to the line of the call
_DTYPES = {"float16": "float16", "bfloat16": "bfloat16", "float32": "tf32"}


@dataclass
class Footprint:
    buffers: dict[Site, int] = field(default_factory=dict)  # at the peak, beside the arguments
    events: list[Work | Traffic] = field(default_factory=list)


class Footprints:
    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Any, dict[Hashable, Footprint]] = WeakKeyDictionary()

    def of(self, params: dict[str, Any], args: Sequence[object], devices: int) -> Footprint:
        closed, splits = params["jaxpr"], ()
        if devices > 1:
            splits = tuple(map(_splits_of, args, params["in_shardings"]))  # type: ignore[assignment]
        known = self._known.setdefault(closed.jaxpr, {})
        key = splits, devices, tuple(params["donated_invars"])
        if key not in known:
            if len(known) >= _MAX_PLACEMENTS:
                known.clear()
            donated = {n for n, gives in enumerate(params["donated_invars"]) if gives}
            known[key] = _footprint(unroll(closed, splits, devices), donated, devices)
        return known[key]


def _splits_of(array: Any, declared: Any) -> Splits:
    sharding = getattr(array, "sharding", None) if declared is private.UNSPECIFIED else declared
    shape = getattr(array, "shape", ())
    if sharding is None or (declared is private.UNSPECIFIED and type(array) is not AbstractArray):
        return ()
    parts = zip(shape, sharding.shard_shape(shape), strict=True)
    return tuple(whole // part if part else 1 for whole, part in parts)


def _footprint(program: Program, donated: set[int], devices: int) -> Footprint:
    footprint, planned = Footprint(), schedule(program, donated)
    is_one_operation = len(program.instructions) == 1 and not program.instructions[0].bodies
    buffers = [] if is_one_operation else sorted(planned.at_peak, key=lambda x: -x.nbytes)
    for rank, buffer in enumerate(buffers):
        path = buffer.path if rank < _MAX_LOCATED else []
        site = Site(module_of(path), *site_of(path, only_inside=True).location)
        footprint.buffers[site] = footprint.buffers.get(site, 0) + buffer.nbytes
    flops, moved = Counter[tuple[Kernel, str, str]](), Counter[int]()
    _add_work(program, 1, flops, moved)
    footprint.events = [
        Work("jax", kernel, 0, count, dtype=dtype, module=module, launches=0)
        for (kernel, dtype, module), count in flops.items()
    ]
    footprint.events.append(Work("jax", Kernel.MEMORY_BOUND, moved[0]))
    members = tuple(range(devices))
    footprint.events += [Traffic(n, members, passes) for passes, n in moved.items() if passes]
    return footprint


def _add_work(
    program: Program, times: int, flops: Counter[tuple[Kernel, str, str]], moved: Counter[int]
) -> None:
    """`moved` counts bytes by their passes around the devices: none for those in memory.

    A `while` counts once, and a branch as its longest side.
    """
    traffic = schedule(program).traffic
    for each in program.instructions:
        if each.bodies:
            longest = max(each.bodies, key=lambda body: len(body.instructions))
            _add_work(longest, times * each.path[-1].params.get("length", 1), flops, moved)
            continue
        moved[0] += times * traffic.get(each, 0)
        if each.name in COLLECTIVES or each.summed_over > 1:
            nbytes = sum(x.nbytes for x in each.results)
            if each.name in COLLECTIVES:
                nbytes = max(nbytes, sum(x.nbytes for x in each.operands))
            moved[1 + each.name.startswith(("psum", "pm", "dot"))] += times * nbytes
        if count := _flops_of(each):
            kernel = Kernel.MATMUL if each.name == "dot_general" else Kernel.CONVOLUTION
            dtype = each.operands[0].dtype
            precision = _DTYPES.get(dtype.name, "float8" if dtype.itemsize == 1 else "float32")
            flops[kernel, precision, module_of(each.path)] += times * count


def _flops_of(each: Instruction) -> int:
    params = each.path[-1].params
    if each.name == "dot_general":
        left, result = each.operands[0], each.results[0]
        summed = math.prod(left.shape[axis] for axis in params["dimension_numbers"][0][0])
        parts = each.summed_over if each.summed_over > 1 else math.prod(result.splits)
        return 2 * math.prod(result.shape) * summed // parts
    if each.name == "conv_general_dilated":
        kernel = each.operands[1]
        taps = math.prod(kernel.shape) // max(kernel.shape[params["dimension_numbers"][1][0]], 1)
        return int(2 * each.results[0].size * taps // math.prod(params["lhs_dilation"]))
    return 0
