"""Megatron-LM's indexed datasets: tokens back to back in PREFIX.bin, described by PREFIX.idx.

After its header the index has each sequence's length (int32), each sequence's byte offset
(int64), the sequence at which each document begins and the last one ends (int64), and in a
multimodal dataset each sequence's mode (int8).
"""

from __future__ import annotations

import os
import re
import struct
from typing import Any, BinaryIO

import numpy as np

from shapespec.tokens.formats.files import (
    Shard,
    bad_file,
    expect_size,
    reading,
    suffix_of,
    token_dtype,
)

# Training leaves its shuffled sample order beside the data, as integer arrays.
CACHE_NAME = re.compile(
    r".*(_indexmap.*|[-_](doc|document|sample|shuffle|dataset)_(idx|index))\.npy"
)

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, document bounds
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_WINDOW = 2**16  # sequences verified at a time


def find_file(prefix: str, suffix: str) -> str | None:
    return next(filter(os.path.lexists, (prefix + suffix, prefix + suffix.upper())), None)


def claims(path: str) -> bool:
    prefix, suffix = os.path.splitext(path)[0], suffix_of(path)
    return suffix == ".idx" or (suffix == ".bin" and find_file(prefix, ".idx") is not None)


def read_shards(path: str, dtype: np.dtype[Any] | None) -> list[Shard]:
    prefix = os.path.splitext(path)[0]
    index = find_file(prefix, ".idx") or path
    data = find_file(prefix, ".bin") or prefix + ".bin"
    with reading(index) as (file, size):
        stored, sequences, bounds = _read_header(index, file, size)
        tokens = _count_tokens(index, file, sequences, stored.itemsize)
    with reading(data) as (_, size):
        expect_size(data, size, tokens * stored.itemsize, f"{os.path.basename(index)} says")
    return [Shard(data, "megatron", stored, 0, tokens, max(bounds - 1, 0))]


def _read_header(path: str, file: BinaryIO, size: int) -> tuple[np.dtype[Any], int, int]:
    header = file.read(_HEADER.size)
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise bad_file(path, "is not a Megatron index: its header does not begin with MMIDIDX")
    if len(header) < _HEADER.size:
        raise bad_file(path, f"is cut short: it has {size} bytes, less than a Megatron header")
    _, version, code, sequences, bounds = _HEADER.unpack(header)
    if version != 1:
        raise bad_file(path, f"its header has version {version}; only version 1 is known")
    if code not in _DTYPES:
        raise bad_file(path, f"its header has the unknown dtype code {code}")
    expected = _HEADER.size + 12 * sequences + 8 * bounds
    if size != expected + sequences:
        source = f"the {sequences:,} sequences and {bounds - 1:,} documents in its header take"
        expect_size(path, size, expected, source)
    return token_dtype(path, np.dtype(_DTYPES[code])), sequences, bounds


def _count_tokens(path: str, file: BinaryIO, sequences: int, itemsize: int) -> int:
    """The sum of the lengths, given that each sequence begins where the one before it ends."""
    tokens = 0
    for first in range(0, sequences, _WINDOW):
        count = min(_WINDOW, sequences - first)
        file.seek(_HEADER.size + 4 * first)
        lengths = np.frombuffer(file.read(4 * count), "<i4")
        file.seek(_HEADER.size + 4 * sequences + 8 * first)
        offsets = np.frombuffer(file.read(8 * count), "<i8")
        ends = tokens + np.cumsum(lengths, dtype=np.int64)
        expected = (ends - lengths) * itemsize
        wrong = (lengths < 0) | (offsets != expected)
        if wrong.any():
            at = int(wrong.argmax())
            fault = (
                f"has the length {lengths[at]:,}"
                if lengths[at] < 0
                else f"begins at byte {offsets[at]:,}, but the lengths and dtype of those "
                f"before it put it at {expected[at]:,}"
            )
            raise bad_file(path, f"the index is damaged: sequence {first + at:,} {fault}")
        tokens = int(ends[-1])
    return tokens
