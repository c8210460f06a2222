"""What a running frame is doing, read from its bytecode."""

from __future__ import annotations

import dis
import opcode
from functools import lru_cache
from types import CodeType, FrameType

_ATTRIBUTE_READS = frozenset(
    opcode.opmap[name]
    for name in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    if name in opcode.opmap
)


def reads_attribute(frame: FrameType) -> bool:
    """Whether the frame itself is looking a name up, and not compiled code that it has called.

    Compiled code takes the result of `np.empty` for a real array without checking.
    """
    return frame.f_code.co_code[frame.f_lasti] in _ATTRIBUTE_READS


def calls_what_it_reads(frame: FrameType) -> bool:
    """Whether the attribute being read is called at once, as in `np.float32(x)`."""
    return frame.f_lasti in _callees(frame.f_code).values()


def calls_isinstance(frame: FrameType) -> bool:
    """Whether the call that a frame is making is to `isinstance` itself."""
    callee = _callees(frame.f_code).get(frame.f_lasti)
    return callee is not None and _instructions(frame.f_code)[callee].argval == "isinstance"


@lru_cache(maxsize=64)
def _instructions(code: CodeType) -> dict[int, dis.Instruction]:
    return {instruction.offset: instruction for instruction in dis.get_instructions(code)}


@lru_cache(maxsize=64)
def _callees(code: CodeType) -> dict[int, int]:
    """For each call, the instruction that gives its function: the last to start where it does."""
    callees: dict[int, int] = {}
    last: dict[tuple[int | None, int | None] | None, int] = {}
    for offset, instruction in _instructions(code).items():
        at, name = instruction.positions, instruction.opname
        start = None if at is None else (at.lineno, at.col_offset)
        if name in ("PRECALL", "CALL", "CALL_KW") and start in last:
            callees[offset] = last[start]
        if name in ("CALL", "CALL_KW"):
            last.pop(start, None)
        elif name.startswith("LOAD_") and name != "LOAD_CONST" and start and start[1] is not None:
            last[start] = offset
    return callees
