"""Code that Dynamo's cache runs in place of a function, and that hands the call on to us."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any

from shapespec.core.code import codes_in

_PLACEHOLDER = "\0the handler"


class Stub:
    """`handle(function, args, kwargs, variables)` gets each call of a function with this code."""

    def __init__(self, code: CodeType, handle: Callable[..., object]) -> None:
        self._code, self._handle = code, handle
        self._has_args = bool(code.co_flags & inspect.CO_VARARGS)
        self._has_keywords = bool(code.co_flags & inspect.CO_VARKEYWORDS)
        self._named = code.co_argcount + code.co_kwonlyargcount
        self._count = self._named + self._has_args + self._has_keywords

    def compile(self) -> CodeType:
        """Dynamo copies the arguments and the cells into its frame by their positions."""
        code = self._code
        arguments = "".join(f"a{n}," for n in range(self._count))
        free = "".join(f"f{n:04}," for n in range(len(code.co_freevars)))
        room = "".join(f"r{n} = " for n in range(len(code.co_cellvars) + 1))
        source = (
            f"def outer({free}):\n"
            f" def stub({arguments}):\n"
            f"  {room}{_PLACEHOLDER!r}\n"
            f"  return r0(({arguments}), (lambda: ({free})).__closure__)"
        )
        codes = codes_in(compile(source, "<compiled>", "exec"))
        stub = next(each for each in codes if each.co_name == "stub")
        constants = (self if each == _PLACEHOLDER else each for each in stub.co_consts)
        return stub.replace(co_consts=tuple(constants))

    def __call__(self, values: tuple[Any, ...], cells: tuple[CellType, ...] | None) -> object:
        code, names = self._code, self._code.co_varnames
        function = FunctionType(code, sys._getframe(1).f_globals, None, None, cells)
        args = (*values[: code.co_argcount], *(values[self._named] if self._has_args else ()))
        kwargs = {names[n]: values[n] for n in range(code.co_argcount, self._named)}
        kwargs |= values[-1] if self._has_keywords else {}
        pairs = zip(code.co_freevars, cells or (), strict=True)
        variables = {name: cell.cell_contents for name, cell in pairs if _is_filled(cell)}
        variables |= zip(names, values, strict=False)
        return self._handle(function, args, kwargs, variables)


def _is_filled(cell: CellType) -> bool:
    with suppress(ValueError):
        return cell.cell_contents is not cell
    return False
