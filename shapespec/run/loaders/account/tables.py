"""Finding what a dataset keeps for each sample, so that no sample has to be decoded."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import getitem
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapespec import integrations
from shapespec.core.objects import own_attributes
from shapespec.run.loaders.account.keys import (
    MAX_COLUMNS,
    Keys,
    host_array,
    key_of,
    keys_of_items,
    keys_of_rows,
)

# Less than this is a label or a name, which different samples may share.
_MIN_NUMBERS, _MIN_TEXT = 4, 32
_MAX_NUMBERS, _MAX_TEXTS, _MAX_ARRAYS = 1 << 25, 250_000, 25_000
_SAMPLED = 16
_MAX_PARTS, _MAX_DEPTH = 16, 3


@dataclass
class Table:
    """A row for each sample, or for each file of a stream."""

    length: int
    read: Callable[[Any], Keys]  # for a slice or a list of rows
    is_small: bool  # enough to give every row a key
    names_files: bool = False
    is_continuous: bool = False

    @property
    def is_telling(self) -> bool:
        """Whether two equal rows are the same sample."""
        return self.names_files or self.is_continuous

    def sampled(self) -> Keys:
        return self.read(_spread(self.length))


def _spread(length: int) -> list[int]:
    return [(length - 1) * number // (_SAMPLED - 1) for number in range(_SAMPLED)]


def _is_continuous(rows: Iterable[NDArray[Any] | None]) -> bool:
    """Whether different rows have next to no number in common."""
    starts = {key_of(x): x.flat[:64] for x in rows if x is not None and x.dtype.kind == "f"}
    numbers = np.concatenate([np.empty(0), *starts.values()])
    return len(np.unique(numbers)) > 0.98 * len(numbers)


def table_of(dataset: object, length: int) -> Table | None:
    """The table that tells the samples apart best."""
    best, most = None, min(length, _SAMPLED) / 2
    for table in _tables(dataset, length):
        if (distinct := len(np.unique(table.sampled()))) > most:
            best, most = table, distinct
    return best


def files_of_stream(dataset: object) -> Keys | None:
    tables = (each for each in _tables(dataset, None) if each.names_files and each.is_small)
    try:
        return next((table.read(slice(None)) for table in tables), None)
    except (LookupError, TypeError, ValueError):  # a list whose rows are not all like its first
        return None


def _tables(dataset: object, length: int | None) -> Iterator[Table]:
    held = list(own_attributes(dataset).values())
    folders = ["", *(os.fspath(each) for each in held if isinstance(each, str | os.PathLike))]
    for value in (dataset, *held):
        is_group = isinstance(value, list | tuple | dict) and len(value) < min(length or 0, 8)
        parts: Any = value.values() if isinstance(value, dict) else value
        for part in parts if is_group else [value]:
            for column in integrations.first_answer("columns_as_arrays", part) or [part]:
                table = _as_table(column, length, folders)
                yield from filter(None, [table])


def _as_table(rows: Any, length: int | None, folders: list[str]) -> Table | None:
    array = host_array(rows)
    if array is not None:
        width = math.prod(array.shape[1:])
        if array.shape[:1] != (length,) or width < _MIN_NUMBERS:
            return None
        is_small = len(array) * min(width, MAX_COLUMNS) <= _MAX_NUMBERS
        is_continuous = _is_continuous(array[row] for row in _spread(len(array)))
        return Table(len(array), lambda x: keys_of_rows(array[x]), is_small, False, is_continuous)
    is_listed = isinstance(rows, list | tuple) or (isinstance(rows, np.ndarray) and rows.ndim == 1)
    if not is_listed or not len(rows) or length not in (None, len(rows)):
        return None
    for path, leaf in sorted(_leaves(rows[0], ()), key=lambda each: -_extent(each[1])):
        is_text = isinstance(leaf, str | os.PathLike)
        folder = _folder_of(leaf, folders) if is_text else None
        if folder is not None or _extent(leaf) >= (_MIN_TEXT if is_text else _MIN_NUMBERS):
            is_small = len(rows) <= (_MAX_TEXTS if is_text else _MAX_ARRAYS)
            read = partial(_keys_at, rows, path, folder)
            some = (host_array(reduce(getitem, path, rows[row])) for row in _spread(len(rows)))
            return Table(len(rows), read, is_small, folder is not None, _is_continuous(some))
    return None


def _leaves(row: object, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    is_numbers = isinstance(row, list) and bool(row) and isinstance(row[0], int | float)
    if isinstance(row, str | os.PathLike) or is_numbers or host_array(row) is not None:
        yield path, row
    elif isinstance(row, list | tuple | Mapping) and len(path) < _MAX_DEPTH:
        names = list(row) if isinstance(row, Mapping) else range(len(row))
        for name in names[:_MAX_PARTS]:
            yield from _leaves(row[name], (*path, name))


def _extent(leaf: Any) -> int:
    if hasattr(leaf, "shape"):
        return math.prod(leaf.shape)
    return len(leaf if isinstance(leaf, list) else str(leaf))


def _folder_of(name: Any, folders: list[str]) -> str | None:
    return next((each for each in folders if os.path.isfile(os.path.join(each, name))), None)


def _keys_at(rows: Sequence[Any], path: tuple[Any, ...], folder: str | None, which: Any) -> Keys:
    numbers = range(len(rows))[which] if isinstance(which, slice) else which
    leaves = (reduce(getitem, path, rows[number]) for number in numbers)
    return keys_of_items(map(partial(os.path.join, folder), leaves) if folder else leaves)
