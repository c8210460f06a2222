"""NumPy's .npy files: as tokens, and as the spec of any array."""

from __future__ import annotations

import io
import math
import warnings
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from shapespec.core.struct import ShapeDtypeStruct
from shapespec.tokens.formats import raw
from shapespec.tokens.formats.files import (
    Shard,
    bad_file,
    expect_size,
    is_count,
    reading,
    suffix_of,
    token_dtype,
)

_MAX_HEADER = 10_000  # NumPy's own limit


class Header(NamedTuple):
    spec: ShapeDtypeStruct
    start: int
    fortran_order: bool


def claims(path: str) -> bool:
    if suffix_of(path) == ".npy":
        return True
    with reading(path) as (file, _):
        return _has_magic(file)


def read_shards(path: str, dtype: np.dtype[Any] | None) -> list[Shard]:
    with reading(path) as (file, size):
        if dtype is not None and not _has_magic(file):  # np.memmap writes no header
            return raw.read_shards(path, dtype)
        file.seek(0)
        spec, start, fortran_order = read_header(path, file, size)
    stored = token_dtype(path, spec.dtype)
    if spec.ndim not in (1, 2):
        raise bad_file(path, f"holds {spec}, but tokens have one axis, or two with a row each")
    if fortran_order and spec.ndim == 2:
        raise bad_file(path, "is stored in Fortran order; save np.ascontiguousarray(tokens)")
    rows = len(spec) if spec.ndim == 2 else None
    return [Shard(path, "npy", stored, start, (size - start) // stored.itemsize, rows)]


def read_specs(path: str) -> dict[str, ShapeDtypeStruct]:
    with reading(path) as (file, size):
        return {"": read_header(path, file, size).spec}


def read_header(name: str, file: IO[bytes], size: int) -> Header:
    """The header of a file or an archive's member, verified against its size."""
    head = io.BytesIO(file.read(_MAX_HEADER + 12))  # so that a false length reads no more
    if not _has_magic(head):
        raise bad_file(name, "has no .npy header; if it holds raw tokens, give their dtype")
    head.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            version = npy_format.read_magic(head)
            if version not in ((1, 0), (2, 0), (3, 0)):
                raise ValueError(f"unknown version {version}")
            first_version = version == (1, 0)  # the third differs only in its text encoding
            parse = (
                npy_format.read_array_header_1_0
                if first_version
                else npy_format.read_array_header_2_0
            )
            shape, fortran_order, dtype = parse(head)
        if not all(map(is_count, shape)):
            raise ValueError(f"impossible shape {shape}")
        spec = ShapeDtypeStruct(shape, dtype)
    except Exception as error:  # NumPy lets through whatever Python's tokenizer and parser raise
        cause = str(error).partition("\n")[0][:200]
        raise bad_file(name, f"its .npy header is damaged or cut short: {cause}") from None
    if not dtype.hasobject:  # those are pickled, at any size
        expected = head.tell() + math.prod(shape) * dtype.itemsize
        expect_size(name, size, expected, f"its header describes {spec}, which takes")
    return Header(spec, head.tell(), fortran_order)


def _has_magic(file: IO[bytes]) -> bool:
    return file.read(len(npy_format.MAGIC_PREFIX)) == npy_format.MAGIC_PREFIX
