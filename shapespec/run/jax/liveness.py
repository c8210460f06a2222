"""Which buffers a jitted call holds at its peak, beside its arguments.

XLA fuses cheap operations into their readers, so their results take no memory. A value gets a
buffer if a heavy operation makes or reads it, if it is costly and read twice, or if it is a result.
A buffer lives until its last reader, and a fused loop may write over an operand that ends with it.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from shapespec.run.jax.kernels import ELEMENTWISE
from shapespec.run.jax.unrolling import Array, Instruction, Program

_RESHAPES = frozenset({"reshape", "squeeze", "expand_dims", "sharding_constraint"})
_FUSED = frozenset(
    {*ELEMENTWISE, *_RESHAPES, "add_any", "broadcast_in_dim", "convert_element_type", "iota"}
    | {"select_n", "integer_pow", "slice", "dynamic_slice", "transpose", "pad", "rev", "split"}
    | {"concatenate", "stack", "tile", "bitcast_convert_type", "random_bits", "clamp", "gather"}
    | {"erf", "erfc", "erf_inv", "logistic", "rsqrt", "square"}
)
_COSTLY = frozenset(
    {"exp", "log", "log1p", "expm1", "tanh", "logistic", "div", "rsqrt", "sqrt", "pow", "erf"}
    | {"erfc", "erf_inv", "sin", "cos", "random_bits", "gather"}
)
_MAX_FUSED_INPUTS = 8


@dataclass(eq=False, slots=True)
class Buffer:
    nbytes: int
    path: list[Any]
    start: int
    end: int
    is_temporary: bool = True


@dataclass
class BufferUse:
    at_peak: list[Buffer]
    traffic: dict[Instruction, int] = field(default_factory=dict)  # bytes read and written


def schedule(program: Program, donated: Collection[int] = ()) -> BufferUse:
    """`donated` are the positions of the arguments whose memory a result may take."""
    stored = _stored(program)
    holders: dict[Array, list[Buffer]] = {
        x: [Buffer(x.nbytes, [], -1, len(program.instructions), False)] for x in program.arguments
    }
    buffers: list[Buffer] = []
    reads: dict[Instruction, list[Buffer]] = {}
    made: dict[Instruction, list[Buffer]] = {}
    for time, each in enumerate(program.instructions):
        sources = list({b: None for x in each.operands for b in holders.get(x, ())})
        is_view = _is_view(each, stored) and len(sources) == 1
        is_kept = not stored.isdisjoint(each.results) or len(sources) > _MAX_FUSED_INPUTS
        if is_view or not is_kept:
            holders.update(dict.fromkeys(each.results, sources))
            continue
        for source in sources:
            source.end = max(source.end, time)
        reads[each], made[each] = sources, []
        for result in each.results:
            holders[result] = [Buffer(result.nbytes, each.path, time, time)]
            made[each] += holders[result]
        buffers += made[each]
        inside = [schedule(body).at_peak for body in each.bodies]
        for held in max(inside, key=total, default=()):
            if held.is_temporary or each.name != "shard_map":
                buffers.append(Buffer(held.nbytes, held.path, time, time))
    room = [(x.shape, x.dtype) for n, x in enumerate(program.arguments) if n in donated]
    for result in program.results:
        for buffer in holders.get(result, ()):
            buffer.end, buffer.is_temporary = len(program.instructions), False
            if buffer.start >= 0 and (result.shape, result.dtype) in room:
                room.remove((result.shape, result.dtype))
                buffer.nbytes = 0
    traffic = {each: total([*reads[each], *made[each]]) for each in made}
    for each, (first, *_) in made.items():
        _overwrite_an_operand(each, first, reads[each])
    return BufferUse(_at_peak(buffers), traffic)


def total(buffers: Collection[Buffer]) -> int:
    return sum(buffer.nbytes for buffer in buffers)


def _stored(program: Program) -> set[Array]:
    stored = {*program.arguments, *program.results}
    for each in reversed(program.instructions):
        if each.name not in _FUSED:
            stored.update(each.results)
            if not each.name.startswith(("reduce_", "arg")) or "window" in each.name:
                stored.update(each.operands)
        elif each.name in _COSTLY and each.results[0].readers > 1:
            stored.update(each.results)
        elif _is_view(each, {*each.operands[:1]}) and each.results[0] in stored:
            stored.add(each.operands[0])
    return stored


def _is_view(each: Instruction, stored: Collection[Array]) -> bool:
    """A product reads a matrix either way round."""
    is_turned = each.name == "transpose" and len(each.results[0].shape) == 2
    return (each.name in _RESHAPES or is_turned) and each.operands[0] in stored


def _overwrite_an_operand(each: Instruction, result: Buffer, sources: list[Buffer]) -> None:
    if each.name in _FUSED or each.name.startswith(("scatter", "dynamic_update", "scan", "while")):
        for source in sources:
            ends_here = source.end == result.start and source.is_temporary
            if ends_here and source.nbytes == result.nbytes and each.name != "transpose":
                source.end -= 1
                return


def _at_peak(buffers: list[Buffer]) -> list[Buffer]:
    """Results are allocated for the whole call. Until one is written, a temporary may use it."""
    results = [buffer for buffer in buffers if not buffer.is_temporary]
    largest = max((buffer.nbytes for buffer in results), default=0)
    changes: dict[int, list[int]] = {}  # of the buffers that a result could hold, and of the rest
    for buffer in buffers:
        for time, sign in ((buffer.start, 1), (buffer.end + 1, -1)):
            changes.setdefault(time, [0, 0])[buffer.nbytes > largest] += sign * buffer.nbytes
    small = large = peak = moment = spare = 0
    room = total(results)
    for time in sorted(changes):
        small, large = small + changes[time][0], large + changes[time][1]
        if max(small, room) + large > peak:
            peak, moment, spare = max(small, room) + large, time, max(room - small, 0)
    alive = [buffer for buffer in buffers if buffer.start <= moment <= buffer.end]
    return [each for each in (*alive, Buffer(spare, [], moment, moment, False)) if each.nbytes]
