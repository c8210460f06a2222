"""MosaicML's MDS folders, whose samples mosaicml-streaming decodes.

`index.json` lists the shards. A shard is a uint32 count n, n + 1 uint32 byte offsets, and then the
samples. We slice those ourselves, since a `StreamingDataset` would write into the folder.
"""

from __future__ import annotations

import mmap
import ntpath
import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shapespec.tokens.formats import litdata
from shapespec.tokens.formats.files import (
    Parts,
    Shard,
    bad_file,
    brief,
    expect_size,
    read_json_object,
    reading,
    token_dtype,
)
from shapespec.tokens.formats.tables import decoding, library, token_column

_KIND, _DISTRIBUTION = "an MDS dataset", "mosaicml-streaming"
_INTEGER_ARRAY = re.compile(r"ndarray(:u?int\d+(:.*)?)?")


def claims(path: str) -> bool:
    """litdata's index has the same name."""
    return litdata.claims(path) and "shards" in _index(path)


def read_shards(path: str, dtype: np.dtype[Any] | None, column: str | None) -> list[Shard]:
    with decoding(path, _KIND):
        shards = [_read_shard(path, entry, dtype, column) for entry in _index(path)["shards"]]
    if not shards:
        raise bad_file(path, "the dataset is empty: the index lists no shards")
    return shards


def _index(path: str) -> dict[str, Any]:
    with reading(path) as (file, size):
        return read_json_object(path, file, size, "index")


def _read_shard(index: str, entry: Any, dtype: np.dtype[Any] | None, column: str | None) -> Shard:
    if entry["format"] != "mds":
        raise bad_file(index, f"its shards are in the format {brief(entry['format'])}, not mds")
    encodings = dict(zip(entry["column_names"], entry["column_encodings"], strict=True))
    if "pkl" in encodings.values():
        raise bad_file(index, "has a column of pickles, which can run code when they are read")
    lists = [name for name, encoding in encodings.items() if _INTEGER_ARRAY.fullmatch(encoding)]
    name = token_column(index, column, encodings, lists)
    if encodings[name] == "bytes" and dtype is None:
        raise bad_file(index, f"its column {brief(name)} holds bytes; give dtype=, or --dtype")
    if encodings[name] != "bytes" and name not in lists:
        raise bad_file(index, f"its column {brief(name)} holds {encodings[name]}, not integers")
    samples = _Samples(index, entry, name, dtype)
    first = samples.read(0)
    # Samples of one size have as many tokens, unless another column varies in size too.
    sizes = dict(zip(encodings, entry["column_sizes"], strict=True))
    kinds = np.diff(samples.offsets) if all(sizes[n] for n in sizes if n != name) else None
    if sizes[name]:
        counts = np.full(entry["samples"], first.size)
    elif kinds is not None and encodings[name] != "ndarray":
        _, examples, kind_of = np.unique(kinds, return_index=True, return_inverse=True)
        counts = np.array([samples.read(example).size for example in examples])[kind_of]
    else:
        counts = np.array([samples.read(number).size for number in range(entry["samples"])])
    parts = Parts(partial(_open, index, entry, name, dtype), counts)
    stored = token_dtype(samples.path, first.dtype)
    return Shard(samples.path, "mds", stored, 0, int(counts.sum()), len(counts), parts=parts)


def _open(*arguments: Any) -> Callable[[int], np.ndarray[Any, Any]]:
    return _Samples(*arguments).read


class _Samples:
    """One shard, mapped or else decompressed in memory."""

    def __init__(self, index: str, entry: Any, column: str, dtype: np.dtype[Any] | None) -> None:
        self._column, self._dtype = column, dtype
        self.path = _file(index, entry["raw_data"])
        is_compressed = entry["zip_data"] is not None and not os.path.exists(self.path)
        if is_compressed:
            self.path = _file(index, entry["zip_data"])
        with reading(self.path) as (file, size):
            stored = entry["zip_data" if is_compressed else "raw_data"]
            expect_size(self.path, size, stored["bytes"], "its index says")
            self._data: Any = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        formats = library(index, "streaming.base.format", _DISTRIBUTION)
        with decoding(self.path, _KIND):
            if is_compressed:
                codecs = library(index, "streaming.base.compression", _DISTRIBUTION)
                self._data = codecs.decompress(entry["compression"], self._data[:])
            self._reader = formats.reader_from_json(os.path.dirname(index), None, entry)
            self.offsets = np.frombuffer(self._data, "<u4", entry["samples"] + 1, 4)
        expect_size(self.path, len(self._data), int(self.offsets[-1]), "its header says")

    def read(self, number: int) -> np.ndarray[Any, Any]:
        with decoding(self.path, _KIND):
            data = self._data[self.offsets[number] : self.offsets[number + 1]]
            value = self._reader.decode_sample(data)[self._column]
            return np.ravel(np.frombuffer(value, self._dtype) if type(value) is bytes else value)


def _file(index: str, described: dict[str, Any]) -> str:
    name = described["basename"]
    if ntpath.isabs(name) or name.startswith("/") or ".." in re.split(r"[\\/]", name):
        raise bad_file(index, f"names the file {brief(name)}, which is outside its folder")
    return os.path.join(os.path.dirname(index), name)
