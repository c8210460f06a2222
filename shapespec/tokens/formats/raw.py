"""Files that hold nothing but tokens, as `ndarray.tofile` and `np.memmap` write them."""

from __future__ import annotations

import os
import re
from typing import Any

import numpy as np

from shapespec.tokens.formats import litdata
from shapespec.tokens.formats.files import Shard, bad_file, reading, suffix_of

# Any bytes can be read as tokens, so what is known to be something else is refused first.
_SIGNATURES = {
    rb"\x1f\x8b\x08[\x00-\x1f]": "compressed with gzip",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"\xfd7zXZ\x00": "compressed with xz",
    rb"BZh[1-9]1AY&SY": "compressed with bzip2",
    rb"\x04\x22\x4d\x18[\x40-\x7f]": "compressed with lz4",
    rb"PK\x03\x04[\x00\x0a\x14\x2d]\x00[\x00\x02\x08][\x00\x08]": "a zip archive or a checkpoint",
    rb"version https://git-lfs": "a Git LFS pointer whose data was not fetched",
    rb"LITPKDS": "a packed dataset of lit-gpt",
}
_OTHER_SUFFIXES = frozenset(
    {".arrow", ".csv", ".h5", ".json", ".jsonl", ".md", ".npz", ".parquet", ".pkl", ".pt"}
    | {".pth", ".py", ".safetensors", ".tar", ".toml", ".txt", ".yaml", ".yml"}
)


def claims(path: str) -> bool:
    return suffix_of(path) not in _OTHER_SUFFIXES


def read_shards(path: str, dtype: np.dtype[Any] | None) -> list[Shard]:
    with reading(path) as (file, size):
        head = file.read(32)
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head):
            raise bad_file(path, f"is {kind}, not a file of raw tokens")
    if _is_litdata_chunk(path, head):
        raise bad_file(
            path, f"is a litdata chunk; give its folder, which must hold {litdata.INDEX_NAME}"
        )
    if dtype is None:
        raise bad_file(
            path,
            "a raw token file does not record its dtype; give the one it was written with, "
            "such as dtype='uint16' or --dtype uint16",
        )
    if size % dtype.itemsize:
        raise bad_file(
            path,
            f"its {size:,} bytes are not a whole number of {dtype} tokens: "
            "it is cut short, or has another dtype",
        )
    return [Shard(path, "raw", dtype, 0, size // dtype.itemsize)]


def _is_litdata_chunk(path: str, head: bytes) -> bool:
    count, first_offset = int.from_bytes(head[:4], "little"), int.from_bytes(head[4:8], "little")
    named_so = litdata.CHUNK_NAME.fullmatch(os.path.basename(path)) is not None
    return named_so and first_offset == 4 * (count + 2)
