"""Reading a code object as a list of instructions, and making a new one from such a list.

Jumps and exception handlers refer to instructions, not to offsets, so a list can be edited freely.
This knows the formats of CPython 3.11 to 3.14 (`InternalDocs/` in its repository).
"""

from __future__ import annotations

import dis
import itertools
import opcode
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple

SUPPORTED = sys.implementation.name == "cpython" and sys.version_info < (3, 15)
_JUMPS = frozenset(dis.hasjrel)
_NO_LOCATION, _LONG_LOCATION = 15, 14
_MAX_RUN = 8  # code units in one entry of the location table

Position = tuple[int | None, int | None, int | None, int | None]  # lines, then columns


class Handler(NamedTuple):
    target: Instruction
    depth: int
    lasti: bool


@dataclass(eq=False)
class Instruction:
    name: str
    arg: int = 0
    position: Position = (None, None, None, None)
    handler: Handler | None = None
    target: Instruction | None = None  # of a jump


def disassemble(code: CodeType) -> list[Instruction]:
    raw, positions = code.co_code, list(code.co_positions())
    starts: dict[int, Instruction] = {}
    jumps = []
    start = unit = arg = 0
    while 2 * unit < len(raw):
        op, arg = raw[2 * unit], arg << 8 | raw[2 * unit + 1]
        if op == dis.EXTENDED_ARG:
            unit += 1
            continue
        name = dis.opname[op]
        starts[start] = Instruction(name, arg, positions[unit])
        unit += 1 + _caches(name)
        if op in _JUMPS:
            backward = "BACKWARD" in name or name == "END_ASYNC_FOR"
            jumps.append((starts[start], unit - arg if backward else unit + arg))
        start, arg = unit, 0
    for jump, target in jumps:
        jump.target = starts[target]
    for entry in vars(dis.Bytecode(code))["exception_entries"]:
        handler = Handler(starts[entry.target // 2], entry.depth, entry.lasti)
        for covered in filter(None, map(starts.get, range(entry.start // 2, entry.end // 2))):
            covered.handler = handler
    return list(starts.values())


def assemble(
    like: CodeType, instructions: list[Instruction], constants: tuple[object, ...], stack: int
) -> CodeType:
    """`like` with other instructions, further `constants`, and `stack` more room on its stack."""
    spans = _lay_out(instructions)
    raw = bytearray()
    for instruction in instructions:
        caches = _caches(instruction.name)
        *high, low = instruction.arg.to_bytes(len(spans[instruction]) - caches)
        for byte in high:
            raw += bytes((dis.EXTENDED_ARG, byte))
        raw += bytes((dis.opmap[instruction.name], low)) + bytes(2 * caches)
    return like.replace(
        co_code=bytes(raw),
        co_consts=like.co_consts + constants,
        co_stacksize=like.co_stacksize + stack,
        co_linetable=bytes(_location_table(spans, like.co_firstlineno)),
        co_exceptiontable=bytes(_exception_table(spans)),
    )


def _caches(name: str) -> int:
    """How many code units follow an instruction for the interpreter's own use."""
    sizes: dict[str, int] | list[int] = vars(opcode)["_inline_cache_entries"]
    return sizes.get(name, 0) if isinstance(sizes, dict) else sizes[dis.opmap[name]]


def _lay_out(instructions: list[Instruction]) -> dict[Instruction, range]:
    """The code units of each instruction. A longer jump takes more, which may lengthen others."""
    sizes = {one: 1 + _caches(one.name) + _prefixes(one.arg) for one in instructions}
    while True:
        edges = itertools.pairwise(itertools.accumulate(sizes.values(), initial=0))
        spans = {one: range(*edge) for one, edge in zip(instructions, edges, strict=True)}
        settled = True
        for jump in instructions:
            if jump.target is not None:
                jump.arg = abs(spans[jump.target].start - spans[jump].stop)
                needed = 1 + _caches(jump.name) + _prefixes(jump.arg)
                if needed > sizes[jump]:
                    sizes[jump], settled = needed, False
        if settled:
            return spans


def _prefixes(arg: int) -> int:
    return max(arg.bit_length() - 1, 0) // 8


def _location_table(spans: dict[Instruction, range], line: int) -> Iterator[int]:
    for instruction, span in spans.items():
        first, last, *columns = instruction.position
        for left in range(len(span), 0, -_MAX_RUN):
            kind = _NO_LOCATION if first is None else _LONG_LOCATION
            yield 128 | kind << 3 | min(left, _MAX_RUN) - 1
            if first is not None:
                step, line = first - line, first
                numbers = [abs(step) << 1 | (step < 0), (last or first) - first]
                for number in numbers + [0 if at is None else at + 1 for at in columns]:
                    yield from _continued(_six_bit_digits(number))


def _exception_table(spans: dict[Instruction, range]) -> Iterator[int]:
    for handler, group in itertools.groupby(spans, key=lambda one: one.handler):
        if handler is not None:
            covered = [spans[one] for one in group]
            start, target = covered[0].start, spans[handler.target].start
            numbers = start, covered[-1].stop - start, target, handler.depth << 1 | handler.lasti
            head, *rest = (b for n in numbers for b in _continued(_six_bit_digits(n)[::-1]))
            yield from (head | 128, *rest)


def _six_bit_digits(number: int) -> list[int]:
    """The least significant first."""
    return [number >> shift & 63 for shift in range(0, number.bit_length() or 1, 6)]


def _continued(digits: list[int]) -> list[int]:
    return [digit | 64 for digit in digits[:-1]] + digits[-1:]
