"""All that relies on CPython's internals: lending methods to NumPy's C types for a while.

`table[ids]` on a real table offers an abstract index no hook, so `ndarray` itself must ask us.
"""

from __future__ import annotations

import ctypes
import dis
import gc
import opcode
import sys
import sysconfig
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from types import CodeType, FrameType
from typing import Any

import numpy as np

_WORD = ctypes.sizeof(ctypes.c_void_p)
# Places in a PyTypeObject, in words after the object header, and ids for PyType_GetSlot.
_REPR_FIELD, _MAPPING_FIELD, _STR_FIELD = 9, 12, 15
_SETITEM_SLOT, _LENGTH_SLOT, _GETITEM_SLOT, _REPR_SLOT, _STR_SLOT = 3, 4, 5, 66, 70
_ATTRIBUTE_READS = frozenset(
    opcode.opmap[name]
    for name in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    if name in opcode.opmap
)
# Without the GIL, another thread could be reading a type while it changes.
SUPPORTED = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")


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
    last: dict[Any, int] = {}
    for offset, instruction in _instructions(code).items():
        at, name = instruction.positions, instruction.opname
        start = None if at is None else (at.lineno, at.col_offset)
        if name in ("PRECALL", "CALL") and start in last:
            callees[offset] = last[start]
        if name == "CALL":
            last.pop(start, None)
        elif name.startswith("LOAD_") and start is not None and start[1] is not None:
            last[start] = offset
    return callees


def lend_methods(kind: type, methods: Mapping[str, Any]) -> Callable[[], None]:
    """Replace methods of a C type, and return the function that puts its own back."""
    if not SUPPORTED:
        return lambda: None
    (members,) = gc.get_referents(vars(kind))
    before = {name: members[name] for name in methods}
    indexing = _indexing_switch() if kind is np.ndarray else None

    def install(wanted: Mapping[str, Any], through_python: bool) -> None:
        members.update(wanted)
        _api("PyType_Modified", None, ctypes.py_object)(kind)
        if indexing is not None:
            field, own, lent = indexing
            field.value = ctypes.addressof(lent) if through_python else own

    install(methods, True)
    return lambda: install(before, False)


@cache
def _api(name: str, *types: Any) -> Any:
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


class _Indexable:
    """Its C slots call whatever `__getitem__` and `__setitem__` the type of an object has."""

    def __getitem__(self, index: Any) -> Any: ...

    def __setitem__(self, index: Any, value: Any) -> None: ...


@cache  # also keeps the lent table alive
def _indexing_switch() -> tuple[Any, int, Any] | None:
    """The field that points to ndarray's indexing slots, its own value, and the table to lend.

    None unless the fields on both sides hold what the public API says that they do.
    """
    slot = _api("PyType_GetSlot", ctypes.c_void_p, ctypes.py_object, ctypes.c_int)

    def field(place: int) -> Any:
        return ctypes.c_void_p.from_address(id(np.ndarray) + object.__basicsize__ + place * _WORD)

    neighbours = (_REPR_FIELD, _REPR_SLOT), (_STR_FIELD, _STR_SLOT)
    if any(field(place).value != slot(np.ndarray, known) for place, known in neighbours):
        return None
    lent = (ctypes.c_void_p * 3)(
        slot(np.ndarray, _LENGTH_SLOT),
        slot(_Indexable, _GETITEM_SLOT),
        slot(_Indexable, _SETITEM_SLOT),
    )
    return field(_MAPPING_FIELD), field(_MAPPING_FIELD).value, lent
