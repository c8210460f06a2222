"""What the formats share: the description of a token file, and careful reading."""

from __future__ import annotations

import json
import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

from shapespec.core.errors import SpecValueError

MAX_JSON_BYTES = 100_000_000  # the limit of safetensors, and an index of a million chunks
_PREFAULT = getattr(mmap, "MAP_POPULATE", 0)


class DataFileError(SpecValueError):
    """A data file is missing, damaged, or not what it is taken for."""


class Shard(NamedTuple):
    """One file's run of tokens. Blocks never cross from one shard to the next."""

    path: str
    format: str
    dtype: np.dtype[Any]
    start: int  # the byte at which the tokens begin; they run to the end of the file
    tokens: int
    documents: int | None = None
    origin: Literal["numpy", "torch"] = "numpy"

    def byte_of(self, token: int) -> int:
        return self.start + token * self.dtype.itemsize

    def map(self, first: int, count: int, *, prefault: bool = False) -> np.ndarray[Any, Any]:
        """A read-only view of some tokens. The file is unmapped when the view is dropped."""
        skipped = self.byte_of(first) % mmap.ALLOCATIONGRANULARITY
        offset, length = self.byte_of(first) - skipped, skipped + count * self.dtype.itemsize
        with reading(self.path) as (file, size):
            expect_size(self.path, size, self.byte_of(self.tokens), "the dataset was opened with")
            access: dict[str, Any] = {"access": mmap.ACCESS_READ}
            if prefault and _PREFAULT:
                access = {"flags": mmap.MAP_SHARED | _PREFAULT, "prot": mmap.PROT_READ}
            mapped = mmap.mmap(file.fileno(), length, offset=offset, **access)
        return np.frombuffer(mapped, self.dtype, count, skipped)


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
