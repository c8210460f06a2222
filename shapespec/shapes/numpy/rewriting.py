"""Rewriting a function's code so that hooks see the values that it uses.

The new code holds the body twice. On entry it asks whether this thread is evaluating: if not, the
original instructions run. In the second body, each value that is loaded, returned by a call or
iterated over passes through `on_value`, and whatever is subscripted through `on_container`. It
works on bytecode, since a lambda, a prompt or `python -c` may have no source to read.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterator
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType
from typing import Protocol

from shapespec.core.code import OriginalCode, original_code
from shapespec.shapes.numpy.bytecode import Instruction, assemble, disassemble

Step = tuple[str, int]  # an instruction's name and argument

_SUBSCRIPT = ("BINARY_SUBSCR", 0) if "BINARY_SUBSCR" in dis.opmap else ("BINARY_OP", 26)
_EXTRA_STACK = 3
_IF_NOT_NONE = "POP_JUMP_IF_NOT_NONE"
if _IF_NOT_NONE not in dis.opmap:
    _IF_NOT_NONE = "POP_JUMP_FORWARD_IF_NOT_NONE"
# How far down the stack the container lies.
_CONTAINERS = {"BINARY_SUBSCR": 2, "STORE_SUBSCR": 2, "BINARY_SLICE": 3, "STORE_SLICE": 3}
_MAKE_FUNCTION = ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE")
_GIVE_A_VALUE = frozenset(
    {"BINARY_SUBSCR", "CALL", "CALL_FUNCTION_EX", "CALL_KW", "FOR_ITER", "IMPORT_FROM"}
    | {"LOAD_ATTR", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_SUPER_ATTR"}
)
# The lowest bit of their argument asks for a second stack entry, for the call that follows.
_FLAGGED = {"LOAD_GLOBAL", "LOAD_SUPER_ATTR"}
if sys.version_info >= (3, 12):
    _FLAGGED.add("LOAD_ATTR")
# That entry lies above the function since 3.13, and below it before.
_NO_SELF = [("PUSH_NULL", 0)] if sys.version_info >= (3, 13) else [("PUSH_NULL", 0), ("SWAP", 2)]


class Hook(Protocol):
    def __getitem__(self, value: object, /) -> object:
        """What the code is to use in place of the value."""


class Rewriter:
    """`evaluation()` returns None in a thread that is to run the original instructions."""

    def __init__(
        self, evaluation: Callable[[], object], on_value: Hook, on_container: Hook
    ) -> None:
        # Operators, unlike calls, take nearly the same instructions in every version of Python.
        ask = type("Ask", (), {"__neg__": staticmethod(evaluation)})()
        self._hooks = (ask, on_value, on_container)

    def rewritten(self, code: CodeType) -> CodeType:
        if original_code(code) is not code:
            return code
        ask, on_value, on_container = range(len(code.co_consts), len(code.co_consts) + 3)
        original, second = disassemble(code), disassemble(code)
        start = next(i for i, one in enumerate(original) if one.name == "RESUME") + 1
        resume, body = original[start - 1], second[start:]

        count = code.co_argcount + code.co_kwonlyargcount
        count += (code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)).bit_count()
        entry: list[Step] = [("NOP", 0)]
        for index in range(count):
            entry += [("LOAD_FAST", index), *_through(on_value), ("POP_TOP", 0)]
        hooked = _placed(entry, second[start - 1])
        for one, following in zip(body, [*body[1:], None], strict=True):
            first, *rest = _hooked(one, following, on_value, on_container)
            one.name, one.arg = first  # in place, since jumps lead here
            hooked += [one, *_placed(rest, one)]

        gate = _placed([("LOAD_CONST", ask), ("UNARY_NEGATIVE", 0), (_IF_NOT_NONE, 0)], resume)
        gate[-1].target = hooked[0]
        instructions = [*original[:start], *gate, *original[start:], *hooked]
        return assemble(code, instructions, (*self._hooks, OriginalCode(code)), _EXTRA_STACK)


def _placed(steps: list[Step], beside: Instruction) -> list[Instruction]:
    return [Instruction(name, arg, beside.position, beside.handler) for name, arg in steps]


def _through(hook: int, depth: int = 1) -> list[Step]:
    """Replace the value that lies this far down the stack by `hook[value]`."""
    swap = [("SWAP", depth)] if depth > 1 else []
    return [*swap, ("LOAD_CONST", hook), ("SWAP", 2), _SUBSCRIPT, *swap]


def _hooked(
    one: Instruction, following: Instruction | None, on_value: int, on_container: int
) -> Iterator[Step]:
    name, arg = one.name, one.arg
    kind = "BINARY_SUBSCR" if (name, arg) == _SUBSCRIPT else name
    if kind in _CONTAINERS:
        yield from _through(on_container, _CONTAINERS[kind])
    if name == "LOAD_METHOD" or (name in _FLAGGED and arg & 1):
        yield ("LOAD_ATTR", arg) if name == "LOAD_METHOD" else (name, arg - 1)
        yield from _through(on_value) + _NO_SELF
        return
    yield name, arg
    if name == "UNPACK_SEQUENCE":
        for depth in range(1, arg + 1):
            yield from _through(on_value, depth)
    elif name in _MAKE_FUNCTION:
        if following is not None and following.name != "SET_FUNCTION_ATTRIBUTE":
            yield from _through(on_value)
    elif kind in _GIVE_A_VALUE:
        yield from _through(on_value)
