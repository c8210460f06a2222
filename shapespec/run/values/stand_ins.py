"""NumPy arrays that stand in for a large model's weights, and take no memory.

A job that saves with NumPy or pickle first copies every weight to the host. Each such copy is one
short run of random numbers, mapped again and again. It is contiguous and can be written to like
any array, and only the pages that are written take room. Pickled, it is its shape and its dtype.
"""

from __future__ import annotations

import copyreg
import ctypes
import itertools
import math
import mmap
import os
import sys
from typing import Any, NamedTuple

import numpy as np

from shapespec.core.errors import InconclusiveError
from shapespec.run.kernel.session import Session, current_session
from shapespec.run.values.graph import Data

MIN_STAND_IN, LARGE_MODEL = 1 << 16, 1 << 22  # elements

_RUN_BYTES, _MAX_DISTINCT = 16 << 20, (1 << 20) - 3  # a prime, so that rows differ
_STARTS = 1 << 16
_MAX_RUNS = 512  # in one array: a process can have only so many mappings
_MAP_FIXED, _MAP_NORESERVE, _CLOSE_ON_EXEC = 0x10, 0x4000, 1
_libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None  # `os` may lack `memfd_create`


class Look(NamedTuple):
    """All that sets the numbers of a stand-in, so what is loaded equals what was saved."""

    is_positive: bool
    start: int  # in the run


class _Pages(mmap.mmap):
    """The memory of a stand-in."""

    look: Look


class StandIns:
    """As `session.extension(StandIns)`."""

    def __init__(self, session: Session) -> None:
        self.weight_shapes: set[tuple[int, ...]] = set()  # of a large model, where roles don't tell
        self._patches = session.patches
        self._runs: dict[tuple[np.dtype[Any], bool], int] = {}  # a file in memory for each
        self._starts = itertools.cycle(range(_STARTS))

    def new_look(self, is_positive: bool) -> Look:
        """Weights differ from each other, and from what they were before an update."""
        return Look(is_positive, next(self._starts))

    def make(self, shape: tuple[int, ...], dtype: np.dtype[Any], look: Look) -> Data:
        if np.ndarray not in copyreg.dispatch_table:
            self._patches.set_item(copyreg.dispatch_table, np.ndarray, _reduce)
        offset, strides = look.start * dtype.itemsize, None
        nbytes = offset + math.prod(shape) * dtype.itemsize
        if hasattr(_libc, "memfd_create") and nbytes <= _MAX_RUNS * _RUN_BYTES:
            pages = _repeated(self._run_for(dtype, look.is_positive), nbytes)
        else:  # one row stands for all
            pages = _Pages(-1, offset + shape[-1] * dtype.itemsize)
            pages.write(_numbers(look.start + shape[-1], dtype, look.is_positive))
            strides = (*[0] * (len(shape) - 1), dtype.itemsize)
        pages.look = look
        return np.ndarray(shape, dtype, pages, offset, strides)

    def _run_for(self, dtype: np.dtype[Any], is_positive: bool) -> int:
        if (dtype, is_positive) not in self._runs:
            file = self._runs[dtype, is_positive] = _libc.memfd_create(b"shapespec", _CLOSE_ON_EXEC)
            self._patches.callback(os.close, file)
            os.write(file, _numbers(_RUN_BYTES // dtype.itemsize, dtype, is_positive))
        return self._runs[dtype, is_positive]


def pages_of(array: object) -> _Pages | None:
    """None unless it is a stand-in, or a large view of one."""
    if type(array) is not np.ndarray or array.size < MIN_STAND_IN:
        return None
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, _Pages) else None


def restored(shape: tuple[int, ...], dtype: np.dtype[Any], *look: Any) -> Data:
    """What a saved stand-in turns back into."""
    if (session := current_session()) is None:
        raise InconclusiveError("this array was saved in a dry run and has no values")
    return session.extension(StandIns).make(shape, dtype, Look(*look))


def _reduce(array: Data) -> Any:
    if (pages := pages_of(array)) is None:
        return array.__reduce__()
    return restored, (array.shape, array.dtype, *pages.look)


def _numbers(count: int, dtype: np.dtype[Any], is_positive: bool) -> bytes:
    numbers: Data = np.random.default_rng(0).standard_normal(min(count, _MAX_DISTINCT), np.float32)
    numbers = np.abs(numbers) if is_positive else numbers
    if dtype == "V2":  # NumPy's files have no name for bfloat16, the upper half of a float32
        numbers, dtype = numbers.view(np.uint32) >> 16, np.dtype(np.uint16)
    return np.resize(numbers.astype(dtype), count).tobytes()


def _repeated(file: int, nbytes: int) -> _Pages:
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
    pages = _Pages(-1, nbytes, flags)
    address, map_at = np.frombuffer(pages, np.uint8).ctypes.data, _libc.mmap
    map_at.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    for start in range(0, nbytes, _RUN_BYTES):
        size, access = min(_RUN_BYTES, nbytes - start), mmap.PROT_READ | mmap.PROT_WRITE
        map_at(address + start, size, access, flags | _MAP_FIXED, file, 0)
    return pages
