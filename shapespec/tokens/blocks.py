"""`TokenBlocks`, token files as a dataset of fixed-size blocks."""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, SupportsIndex

import numpy as np

from shapespec.core.errors import ShapeSpecError, SpecTypeError
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.tokens.arguments import whole_number
from shapespec.tokens.corpus import Paths, read_corpus
from shapespec.tokens.formats.files import Decoder, bad_file

MAX_OPEN_FILES = 16


class BlockIndexError(ShapeSpecError, IndexError):
    """There is no block with this index."""


class _DecodedRows:
    def __init__(self, decoder: Decoder, size: int) -> None:
        self._decoder, self._size = decoder, size

    def __getitem__(self, row: int) -> np.ndarray[Any, Any]:
        return self._decoder.read(row * self._size, self._size)


class TokenBlocks:
    """A map-style dataset of blocks of `block_size` tokens.

    `path` is a litdata or MDS folder, a raw, Megatron or llm.c `.bin`, a `.npy`, a Parquet or an
    Arrow file, or a folder, glob or list of them. A raw file needs `dtype`, and `column` picks a
    table's. Blocks cross documents but never files, so the end of each file is dropped. `spec`
    describes one block.
    """

    def __init__(
        self, path: Paths, block_size: int, *, dtype: object = None, column: str | None = None
    ) -> None:
        self._block_size = whole_number("block_size", block_size, least=1)
        self._shards = read_corpus(path, dtype, column)
        counts = (shard.tokens // self._block_size for shard in self._shards)
        *self._first_blocks, self._length = accumulate(counts, initial=0)
        self._as_tensor = self._shards[0].origin == "torch"
        self._mapped: dict[int, Any] = {}

    @property
    def spec(self) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((self._block_size,), self._shards[0].dtype)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: SupportsIndex) -> Any:
        """A copy of one block: a tensor if the tokens were stored from torch, else an ndarray."""
        try:
            block = operator.index(index)
        except TypeError:
            raise SpecTypeError(f"a block's index is an integer, got {index!r:.60}") from None
        if not -self._length <= block < self._length:
            raise BlockIndexError(f"block {block:,} is out of range: there are {self._length:,}")
        block %= self._length
        number = bisect_right(self._first_blocks, block) - 1
        rows = self._mapped.get(number)
        if rows is None:
            rows = self._map(number)
        tokens = rows[block - self._first_blocks[number]].copy()
        return self._to_tensor(tokens) if self._as_tensor else tokens

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self._length))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mapped": {}}

    def __repr__(self) -> str:
        return f"<TokenBlocks: {self._length:,} of {self.spec}>"

    def close(self) -> None:
        """Close the mapped files. Blocks stay valid, and a later read maps its file again."""
        self._mapped = {}

    def _map(self, number: int) -> Any:
        shard = self._shards[number]
        count = shard.tokens - shard.tokens % self._block_size
        rows: Any
        if shard.parts is None:
            rows = shard.map(0, count).reshape(-1, self._block_size)
        else:
            rows = _DecodedRows(Decoder(shard, shard.parts), self._block_size)
        # Replaced, never changed, so that threads need no lock.
        self._mapped = dict([*self._mapped.items(), (number, rows)][-MAX_OPEN_FILES:])
        return rows

    def _to_tensor(self, tokens: np.ndarray[Any, Any]) -> object:
        try:
            import torch
        except ImportError:
            raise bad_file(
                self._shards[0].path, "holds torch tensors; `pip install torch` to read its blocks"
            ) from None
        return torch.from_numpy(tokens)
