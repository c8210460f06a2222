"""Folders that litdata wrote with its TokensLoader.

`index.json` lists the chunks. A chunk is a little-endian uint32 count n of documents, n + 1
uint32 byte offsets, and then the documents' tokens back to back.
"""

from __future__ import annotations

import ntpath
import os
import re
import struct
from typing import Any, Literal

import numpy as np

from shapespec.tokens.formats.files import (
    Shard,
    bad_file,
    brief,
    expect_size,
    is_count,
    read_json_object,
    reading,
)

INDEX_NAME = "index.json"
CHUNK_NAME = re.compile(r"chunk-\d+-\d+(\.[\w:]+)?\.bin")

_Origin = Literal["numpy", "torch"]
# Each origin has its own table of codes. torch's lists aliases, such as int and int32, apart.
_NUMPY_CODES = dict(enumerate(["<i1", "<i2", "<i4", "<i8", "<u1", "<u2", "<u4", "<u8"]))
_TORCH_CODES = {
    **dict(enumerate(["<u1", "<i1", "<i2", "<i2", "<i4", "<i4", "<i8", "<i8"], start=11)),
    20: "<u2",
}
_SERIALIZERS: dict[str, tuple[_Origin, dict[int, str]]] = {
    "no_header_numpy": ("numpy", _NUMPY_CODES),
    "no_header_tensor": ("torch", _TORCH_CODES),
}
_REWRITE = "write it with optimize(..., item_loader=TokensLoader())"


def claims(path: str) -> bool:
    return os.path.basename(path).lower() == INDEX_NAME


def read_shards(path: str, dtype: np.dtype[Any] | None) -> list[Shard]:
    with reading(path) as (file, size):
        index = read_json_object(path, file, size, "index")
    config, chunks = index.get("config"), index.get("chunks")
    if chunks == [] and config is None:
        raise bad_file(path, "the dataset is empty: the index lists no chunks")
    if not isinstance(config, dict) or not isinstance(chunks, list):
        raise bad_file(path, 'is not a litdata index, which has "config" and a list of "chunks"')
    origin, stored = _stored_type(path, config)
    shards: dict[str, Shard] = {}
    for number, entry in enumerate(chunks):
        shard = _read_chunk(path, number, entry, stored, origin)
        if shards.setdefault(shard.path, shard) is not shard:
            raise bad_file(path, f"lists {os.path.basename(shard.path)} twice")
    if not shards:
        raise bad_file(path, "the dataset is empty: the index lists no chunks")
    return list(shards.values())


def _stored_type(index: str, config: dict[str, Any]) -> tuple[_Origin, np.dtype[Any]]:
    if compression := config.get("compression"):
        raise bad_file(
            index,
            f"the dataset is compressed ({brief(compression)}), so it can't be memory-mapped; "
            "write it without compression",
        )
    if config.get("encryption"):
        raise bad_file(index, "the dataset is encrypted, so it can't be memory-mapped")
    formats = config.get("data_format")
    if not isinstance(formats, list) or not formats:
        raise bad_file(index, f'"data_format" should list the fields, but is {brief(formats)}')
    if len(formats) > 1:
        raise bad_file(index, f"is not a token dataset: it holds records of {len(formats)} fields")
    match = re.fullmatch(r"(\w+):([0-9]{1,4})", formats[0]) if type(formats[0]) is str else None
    if match is None or match[1] not in _SERIALIZERS:
        raise bad_file(
            index, f"is not a token dataset: its items are {brief(formats[0])}, not 1-D arrays"
        )
    loader = config.get("item_loader") or "TokensLoader"  # older versions don't record it
    if loader != "TokensLoader":
        raise bad_file(
            index, f"is not a token dataset: it was written for {brief(loader)}; {_REWRITE}"
        )
    origin, codes = _SERIALIZERS[match[1]]
    if int(match[2]) not in codes:
        raise bad_file(index, f"is not a token dataset: {formats[0]} is not an integer dtype")
    return origin, np.dtype(codes[int(match[2])])


def _read_chunk(
    index: str, number: int, entry: object, dtype: np.dtype[Any], origin: _Origin
) -> Shard:
    if not isinstance(entry, dict):
        raise bad_file(index, f"chunk {number} should be a JSON object, but is {brief(entry)}")
    path = _chunk_path(index, number, entry.get("filename"))
    if entry.get("dim") is None:
        raise bad_file(
            index,
            f'gives no token count ("dim") for {os.path.basename(path)}; {_REWRITE}, '
            "and leave out empty documents",
        )
    for key in ("dim", "chunk_size", "chunk_bytes"):
        if not is_count(entry.get(key)):
            raise bad_file(
                index,
                f'"{key}" of {os.path.basename(path)} should be a count, '
                f"but is {brief(entry.get(key))}",
            )
    documents = entry["chunk_size"]
    shard = Shard(path, "litdata", dtype, 4 * (documents + 2), entry["dim"], documents, origin)
    _verify_chunk(shard, documents, entry["chunk_bytes"])
    return shard


def _chunk_path(index: str, number: int, name: object) -> str:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise bad_file(index, f"chunk {number} has no usable file name: {brief(name)}")
    parts = re.split(r"[/\\]", name)
    if not parts[0] or ".." in parts or ntpath.splitdrive(name)[0]:
        raise bad_file(index, f"the file name {brief(name)} points outside the folder")
    return os.path.join(os.path.dirname(index), os.path.normpath(name))


def _verify_chunk(shard: Shard, documents: int, chunk_bytes: int) -> None:
    with reading(shard.path) as (file, size):
        expect_size(shard.path, size, chunk_bytes, f"{INDEX_NAME} says")
        count = int.from_bytes(file.read(4), "little")
        if count != documents:
            raise bad_file(
                shard.path,
                f"its header counts {count:,} documents, but {INDEX_NAME} says {documents:,}",
            )
        if shard.start > size:
            raise bad_file(shard.path, f"its header counts {count:,} documents in {size:,} bytes")
        (first,) = struct.unpack("<I", file.read(4))
        file.seek(shard.start - 4)
        (last,) = struct.unpack("<I", file.read(4))
    if (first, last) != (shard.start, size):
        raise bad_file(
            shard.path,
            f"its header puts the tokens at bytes {first:,} to {last:,}, "
            f"but they must lie at {shard.start:,} to {size:,}",
        )
    if shard.byte_of(shard.tokens) != size:
        raise bad_file(
            shard.path,
            f"holds {size - shard.start:,} bytes of tokens, but the {shard.tokens:,} "
            f"{shard.dtype} tokens in {INDEX_NAME} take {shard.tokens * shard.dtype.itemsize:,}: "
            "the documents were written with mixed dtypes, or the index is wrong",
        )
