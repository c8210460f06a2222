"""What the formats share: the description of a token file, and careful reading."""

from __future__ import annotations

import json
import mmap
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

from shapespec.core.errors import SpecValueError

MAX_JSON_BYTES = 100_000_000  # the limit of safetensors, and an index of a million chunks
_PREFAULT = getattr(mmap, "MAP_POPULATE", 0)

Tokens = np.ndarray[Any, Any]


class DataFileError(SpecValueError):
    """A data file is missing, damaged, or not what it is taken for."""


class Parts:
    """The row groups or samples of a file that has to be decoded, with the tokens in each.

    `open()` gives a function from a part's number to its tokens. It can be pickled.
    """

    def __init__(self, open: Callable[[], Callable[[int], Tokens]], counts: Any) -> None:
        self.open, self.starts = open, np.cumsum(np.append(0, np.asarray(counts, np.int64)))


class Shard(NamedTuple):
    """One file's run of tokens. Blocks never cross from one shard to the next."""

    path: str
    format: str
    dtype: np.dtype[Any]
    start: int  # the byte at which the tokens begin; they run to the end of the file
    tokens: int
    documents: int | None = None
    origin: Literal["numpy", "torch"] = "numpy"
    parts: Parts | None = None  # if the tokens don't lie in the file as they are

    def byte_of(self, token: int) -> int:
        return self.start + token * self.dtype.itemsize

    def map(self, first: int, count: int, *, prefault: bool = False) -> np.ndarray[Any, Any]:
        """A read-only view of some tokens. The file is unmapped when the view is dropped."""
        if self.parts is not None:
            return Decoder(self, self.parts).read(first, count)
        skipped = self.byte_of(first) % mmap.ALLOCATIONGRANULARITY
        offset, length = self.byte_of(first) - skipped, skipped + count * self.dtype.itemsize
        with reading(self.path) as (file, size):
            expect_size(self.path, size, self.byte_of(self.tokens), "the dataset was opened with")
            access: dict[str, Any] = {"access": mmap.ACCESS_READ}
            if prefault and _PREFAULT:
                access = {"flags": mmap.MAP_SHARED | _PREFAULT, "prot": mmap.PROT_READ}
            mapped = mmap.mmap(file.fileno(), length, offset=offset, **access)
        return np.frombuffer(mapped, self.dtype, count, skipped)


class Decoder:
    """Reads any run of a shard's tokens from its parts, and keeps the part that it read last."""

    def __init__(self, shard: Shard, parts: Parts) -> None:
        self._shard, self._starts, self._read = shard, parts.starts, parts.open()
        self._last = -1, np.empty(0, shard.dtype)

    def read(self, first: int, count: int) -> Tokens:
        tokens, done = np.empty(count, self._shard.dtype), 0
        number = int(self._starts.searchsorted(first, "right")) - 1
        while done < count:
            start = first + done - self._starts[number]
            piece = self._part(number)[start : start + count - done]
            tokens[done : done + len(piece)] = piece
            done, number = done + len(piece), number + 1
        return tokens

    def _part(self, number: int) -> Tokens:
        last, tokens = self._last
        if last != number:
            tokens, expected = self._read(number), self._starts[number + 1] - self._starts[number]
            if (len(tokens), tokens.dtype) != (expected, self._shard.dtype):
                raise bad_file(
                    self._shard.path,
                    f"part {number:,} holds {len(tokens):,} {tokens.dtype} tokens, but the dataset "
                    f"was opened with {expected:,} {self._shard.dtype}",
                )
            self._last = number, tokens
        return tokens


def bad_file(path: str, cause: str) -> DataFileError:
    return DataFileError(f"{path}: {cause}")


def brief(value: object) -> str:
    """A value from a file, short enough for a message."""
    text = f"a {type(value).__name__}" if isinstance(value, (list, dict)) else repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def suffix_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()


@contextmanager
def reading(path: str) -> Iterator[tuple[BinaryIO, int]]:
    """An open file and its size. The system's errors become ours."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise bad_file(path, "is not a regular file")
        with open(path, "rb") as file:
            yield file, status.st_size
    except FileNotFoundError:
        raise bad_file(path, "the file is missing") from None
    except OSError as error:
        raise bad_file(path, f"can't be read: {error.strerror or error}") from None


def expect_size(path: str, size: int, expected: int, source: str) -> None:
    """`source` ends the sentence "... but <source> 100", such as "its header says"."""
    if size != expected:
        fault = "is cut short" if size < expected else "is too long"
        claimed = f"{expected:,}" if expected < 2**64 else "more than any disk holds"
        raise bad_file(path, f"{fault}: it has {size:,} bytes, but {source} {claimed}")


def token_dtype(path: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind not in "iu":
        raise bad_file(path, f"holds {dtype} values, but token ids are integers")
    return dtype


def read_json_object(path: str, file: BinaryIO, size: int, what: str) -> dict[str, Any]:
    if size > MAX_JSON_BYTES:
        raise bad_file(path, f"the {what} has {size:,} bytes; the limit is {MAX_JSON_BYTES:,}")
    try:
        data = json.loads(file.read(size))  # from bytes it detects UTF-16 and a BOM
    except RecursionError:
        raise bad_file(path, f"the {what} is nested too deep") from None
    except ValueError as error:
        raise bad_file(path, f"the {what} is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise bad_file(path, f"the {what} should be a JSON object, but is {brief(data)}")
    return data


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63
