"""From a path to the token files behind it, each read by its format."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable
from typing import Any, Protocol, TypeAlias

import numpy as np

from shapespec.core.dtypes import canonical_dtype
from shapespec.core.errors import SpecTypeError, SpecValueError
from shapespec.tokens.formats import arrow, litdata, llmc, mds, megatron, npy, npz, raw, safetensors
from shapespec.tokens.formats.files import Shard, bad_file, suffix_of

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class TokenFormat(Protocol):
    """A module in `formats`."""

    def claims(self, path: str) -> bool:
        """Whether the file is of this format, be it damaged or not."""

    def read_shards(self, path: str, dtype: np.dtype[Any] | None) -> list[Shard]:
        """Where the tokens lie, verified against the files' sizes. `dtype` is the caller's."""


class TableFormat(Protocol):
    """The same for a format that has columns."""

    def claims(self, path: str) -> bool: ...

    def read_shards(
        self, path: str, dtype: np.dtype[Any] | None, column: str | None
    ) -> list[Shard]: ...


TABLE_FORMATS: tuple[TableFormat, ...] = (mds, arrow)
TOKEN_FORMATS: tuple[TokenFormat, ...] = (litdata, megatron, npy, llmc, raw)  # the first claim wins
SPEC_READERS = {
    ".npy": npy.read_specs,
    ".npz": npz.read_specs,
    ".safetensors": safetensors.read_specs,
    **dict.fromkeys(arrow.SUFFIXES, arrow.read_specs),
}
TOKEN_SUFFIXES = (".bin", ".idx", ".npy", *arrow.SUFFIXES)  # what is taken from a folder
_SAVED_DATASET = "dataset_info.json"  # of Hugging Face's, which keeps its caches beside the data


def read_corpus(path: Paths, dtype: object = None, column: str | None = None) -> list[Shard]:
    """The shards of a file, a folder, a glob or a list of these. All have one dtype."""
    wanted = None if dtype is None else canonical_dtype(dtype)
    if wanted is not None and wanted.kind not in "iu":
        raise SpecValueError(f"token ids are integers, but the dtype given is {wanted}")
    shards = [
        shard
        for file in find_files(path, TOKEN_SUFFIXES)
        for shard in _read_file(file, wanted, column)
    ]
    first = shards[0]
    for shard in shards:
        if wanted is not None and shard.dtype != wanted:
            raise bad_file(shard.path, f"holds {shard.dtype} tokens, not the {wanted} given")
        if (shard.dtype, shard.origin) != (first.dtype, first.origin):
            raise bad_file(
                shard.path,
                f"holds {shard.origin} {shard.dtype} tokens, but {first.path} holds "
                f"{first.origin} {first.dtype}; a dataset can't have mixed dtypes",
            )
    return shards


def find_files(path: Paths, suffixes: tuple[str, ...]) -> list[str]:
    """Absolute paths, so that they still hold in a worker with another working directory."""
    entries: Iterable[Any] = [path]
    if isinstance(path, Iterable) and not isinstance(path, (str, bytes)):
        entries = path
    files = [file for entry in entries for file in _expand(_as_text(entry), suffixes)]
    if not files:
        raise SpecValueError("the list of paths is empty")
    return files


def _as_text(path: Any) -> str:
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise SpecTypeError(f"expected a path, got a {type(path).__name__}") from None
    if not text or "\0" in text:
        raise SpecValueError(f"{text!r} is not a path")
    return text


def _expand(text: str, suffixes: tuple[str, ...]) -> list[str]:
    if re.match(r"\w{2,}://", text):
        raise bad_file(text, "only local files can be read; download or mount the dataset")
    path = os.path.expanduser(text)
    if os.path.isdir(path):
        return _in_folder(_absolute(path), suffixes)
    if os.path.lexists(path):
        return [_absolute(path)]
    if index := megatron.find_file(path, ".idx"):  # Megatron names a dataset by its prefix
        return [_absolute(index)]
    matches = sorted(map(_absolute, glob.glob(path, recursive=True)), key=_natural_order)
    if not matches:
        is_pattern = glob.escape(path) != path
        raise bad_file(text, "no file matches" if is_pattern else "no such file or folder")
    folders = set(filter(os.path.isdir, matches))
    if "**" in path and len(folders) < len(matches):  # their files are among the matches
        matches = [match for match in matches if match not in folders]
        folders = set()
    wanted = folders.union(_data_files([m for m in matches if m not in folders], suffixes))
    return [
        file
        for match in matches
        if match in wanted or not wanted
        for file in (_in_folder(match, suffixes) if match in folders else [match])
    ]


def _in_folder(folder: str, suffixes: tuple[str, ...]) -> list[str]:
    try:
        names = [name for name in os.listdir(folder) if not name.startswith(".")]
    except OSError as error:
        raise bad_file(folder, f"can't be read: {error.strerror}") from None
    paths = [os.path.join(folder, name) for name in sorted(names, key=_natural_order)]
    subfolders = set(filter(os.path.isdir, paths))
    if files := _data_files([path for path in paths if path not in subfolders], suffixes):
        return files
    cause = f"holds no {litdata.INDEX_NAME} and no {', '.join(suffixes)} file"
    if subfolders:  # often train and val, which nobody wants joined in silence
        example = os.path.basename(min(subfolders))
        cause += f"; give one of its folders, such as {example}, or a glob"
    raise bad_file(folder, cause)


def _data_files(files: list[str], suffixes: tuple[str, ...]) -> list[str]:
    """One file for each dataset: an index stands for the files that it describes."""
    indexed = {os.path.dirname(file) for file in files if litdata.claims(file)}
    saved = {os.path.dirname(file) for file in files if os.path.basename(file) == _SAVED_DATASET}
    prefixes = {os.path.splitext(file)[0] for file in files if suffix_of(file) == ".idx"}

    def is_wanted(file: str) -> bool:
        if os.path.dirname(file) in indexed:
            return litdata.claims(file)
        if prefixes and megatron.CACHE_NAME.fullmatch(os.path.basename(file)):
            return False
        described = suffix_of(file) == ".bin" and os.path.splitext(file)[0] in prefixes
        is_cache = os.path.basename(file).startswith("cache-") and os.path.dirname(file) in saved
        return suffix_of(file) in suffixes and not described and not is_cache

    wanted = list(filter(is_wanted, files))
    # A table beside other token files is their metadata.
    return [file for file in wanted if not arrow.claims(file)] or wanted


def _read_file(file: str, dtype: np.dtype[Any] | None, column: str | None) -> list[Shard]:
    for table in TABLE_FORMATS:
        if table.claims(file):
            return table.read_shards(file, dtype, column)
    for candidate in TOKEN_FORMATS:
        if candidate.claims(file):
            if column is not None:
                raise bad_file(file, "has no columns; only Parquet, Arrow and MDS files do")
            return candidate.read_shards(file, dtype)
    needed = f"a litdata or MDS folder, or a {', '.join(TOKEN_SUFFIXES)} file is needed"
    raise bad_file(file, f"is not a token file: {needed}")


def _absolute(path: str) -> str:
    """Unlike `abspath`, right where ".." follows a link to a folder."""
    folder, name = os.path.split(path)
    if os.pardir in path.split(os.sep):
        return os.path.normpath(os.path.join(os.path.realpath(folder), name))
    return os.path.abspath(path)


def _natural_order(path: str) -> tuple[list[str | int], str]:
    """Puts shard_2 before shard_10."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], path
