"""Files that are made from a spec, and take next to no room.

A large one holds two periods of random values, and then a hole. Python's files, memory maps and
NumPy read the second period again wherever the hole is. Other readers find zeros there.
"""

from __future__ import annotations

import builtins
import ctypes
import io
import math
import mmap
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from io import FileIO as _FileIO
from itertools import pairwise
from mmap import mmap as _Map
from typing import Any

import numpy as np

from shapespec.contracts.spec import Spec
from shapespec.run.isolation import journal
from shapespec.run.kernel.patches import Patches

Original = Callable[..., Any]

# Whole pages on any system, times a prime, so that shards and blocks don't line up with it.
_PERIOD = 251 << 16
_MAX_PERIODS = 8192  # a process may have only so many mappings
_EXTREMES_EVERY = 97  # so that any batch has both ends of the range
_MAP_FIXED, _MAP_NORESERVE = 0x10, getattr(mmap, "MAP_NORESERVE", 0x4000 * (os.name == "posix"))
_open, _pread = open, os.pread  # the real ones, bound before any patch


def make(spec: Spec, place: str, *, is_npy: bool, folder: str) -> None:
    """`folder` is the run's scratch folder, whose journal lists the files with a hole."""
    dtype, shape = np.dtype(spec.dtype), tuple(int(size) for size in spec.dims)
    size = math.prod(shape) * dtype.itemsize
    period = _PERIOD * max(1, math.ceil(size / _PERIOD / _MAX_PERIODS))
    data = _values(spec, min(size, period) // dtype.itemsize).tobytes()
    with _open(place, "wb") as file:
        if is_npy:
            header = {"descr": np.lib.format.dtype_to_descr(dtype), "shape": shape}
            np.lib.format.write_array_header_1_0(file, {**header, "fortran_order": False})
        end = file.tell() + size
        file.writelines([data, data])
        file.truncate(end)
        if size > 2 * period:
            facts = os.fstat(file.fileno())
            journal.Journal(folder).add("periodic", facts.st_dev, facts.st_ino, end, period)


def _values(spec: Spec, count: int) -> np.ndarray[Any, Any]:
    dtype, random = np.dtype(spec.dtype), np.random.default_rng(0)
    ends: Any = spec.range or (0, 1)
    if dtype.kind not in "biu":  # rounding must not leave the range
        shares = 0.01 + 0.98 * random.random(count, np.float32)
        return np.asarray(ends[0] + shares * (ends[1] - ends[0]), dtype)
    low, high = math.ceil(ends[0]), math.floor(ends[1])
    values: np.ndarray[Any, Any] = random.integers(low, high, count, dtype, endpoint=True)
    values[::_EXTREMES_EVERY], values[1::_EXTREMES_EVERY] = high, low
    return values


class Holes:
    """Fills the holes for the readers in this process."""

    def __init__(self, folder: str) -> None:
        listed = journal.entries_of(folder, "periodic")
        self._periods = {tuple(identity): period for *identity, period in listed}

    def install(self, patches: Patches) -> None:
        if self._periods:
            for module in (builtins, io):
                patches.wrap(module, "open", self._open)
            patches.wrap(os, "pread", self._pread)
            patches.wrap(np, "fromfile", self._from_file)
            patches.set(mmap, "mmap", self._map_class())

    def _period_of(self, file: Any) -> int | None:
        """Of a path, a descriptor or an open file."""
        with suppress(OSError, ValueError, TypeError, OverflowError):
            facts = os.stat(file.fileno() if hasattr(file, "fileno") else file)
            return self._periods.get((facts.st_dev, facts.st_ino, facts.st_size))
        return None

    def _pread(self, original: Original, descriptor: int, size: int, offset: int) -> Any:
        if (period := self._period_of(descriptor)) is None:
            return original(descriptor, size, offset)
        data = bytearray(size)
        return bytes(data[: _read_into(memoryview(data), descriptor, offset, period)])

    def _open(self, original: Original, file: Any, mode: str = "r", *args: Any, **kw: Any) -> Any:
        opened = original(file, mode, *args, **kw)
        if set(mode) != set("rb") or (period := self._period_of(opened)) is None:
            return opened
        with opened:
            raw = _PeriodicFile(os.dup(opened.fileno()))
            raw.name, raw.period = opened.name, period
            return raw if isinstance(opened, _FileIO) else io.BufferedReader(raw)

    def _from_file(
        self,
        original: Original,
        /,
        file: Any,
        dtype: Any = float,
        count: int = -1,
        sep: str = "",
        offset: int = 0,
        **kwargs: Any,
    ) -> Any:
        """The array is a private map of the file, so even all of it takes no memory."""
        if sep or self._period_of(file) is None:
            return original(file, dtype, count, sep, offset, **kwargs)
        with nullcontext(file) if hasattr(file, "read") else open(file, "rb") as stream:
            pages = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
            start = min(stream.tell() + offset, len(pages))
            left = (len(pages) - start) // np.dtype(dtype).itemsize
            array = np.frombuffer(pages, dtype, left if count < 0 else min(count, left), start)
            stream.seek(start + array.nbytes)
        return array

    def _map_class(self) -> type:
        period_of = self._period_of

        class LikeTheReal(type):
            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, _Map) if cls is Map else cls in type(instance).mro()

        class Map(_Map, metaclass=LikeTheReal):
            def __new__(cls, fileno: int, length: int, *args: Any, **kwargs: Any) -> Any:
                if (period := period_of(fileno)) is None:
                    return _Map.__new__(
                        _Map if cls is Map else cls, fileno, length, *args, **kwargs
                    )
                offset = args[3] if len(args) > 3 else kwargs.get("offset", 0)
                flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
                pages = _Map.__new__(cls, fileno, length, flags, offset=offset)
                _repeat(pages, fileno, offset, period)
                return pages

        return Map


class _PeriodicFile(_FileIO):
    period: int

    def readinto(self, buffer: Any) -> int:
        count = _read_into(memoryview(buffer).cast("B"), self.fileno(), self.tell(), self.period)
        self.seek(count, os.SEEK_CUR)
        return count

    def read(self, size: int | None = -1) -> bytes:
        left = max(os.fstat(self.fileno()).st_size - self.tell(), 0)
        self.readinto(data := bytearray(left if size is None or size < 0 else min(size, left)))
        return bytes(data)

    def readall(self) -> bytes:
        return self.read()


def _pieces(start: int, end: int, period: int) -> list[tuple[int, int, int]]:
    """Each piece of a range of the file: its place in the range, its size, and where it is kept."""
    cuts = [start, *range((start // period + 1) * period, end, period), end]
    return [
        (at - start, following - at, min(at, period + at % period))
        for at, following in pairwise(cuts)
        if following > at
    ]


def _read_into(buffer: memoryview, descriptor: int, start: int, period: int) -> int:
    end = min(start + len(buffer), os.fstat(descriptor).st_size)
    for at, size, kept in _pieces(start, end, period):
        buffer[at : at + size] = _pread(descriptor, size, kept)
    return max(end - start, 0)


def _repeat(pages: mmap.mmap, descriptor: int, start: int, period: int) -> None:
    address, map_at = np.frombuffer(pages, np.uint8).ctypes.data, ctypes.CDLL(None).mmap
    map_at.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE | _MAP_FIXED
    for at, size, kept in _pieces(start, start + len(pages), period):
        map_at(address + at, size, access, flags, descriptor, kept)
