"""The .bin shards of llm.c and modded-nanogpt: a header of 256 int32, then the tokens."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from shapespec.tokens.formats.files import Shard, expect_size, reading

_HEADER_BYTES = 1024
# A magic number and a version, then comes the count of tokens.
_DTYPES = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}


def claims(path: str) -> bool:
    with reading(path) as (file, _):
        return file.read(8) in _DTYPES


def read_shards(path: str, dtype: np.dtype[Any] | None) -> list[Shard]:
    with reading(path) as (file, size):
        stored = np.dtype(_DTYPES[file.read(8)])
        tokens = int.from_bytes(file.read(4), "little")
    shard = Shard(path, "llm.c", stored, _HEADER_BYTES, tokens)
    expect_size(path, size, shard.byte_of(tokens), "its header says")
    return [shard]
