"""Parquet and Arrow files, as Hugging Face's datasets writes them, through pyarrow."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shapespec.core.struct import ShapeDtypeStruct, spec_of
from shapespec.core.trees import leaves_with_paths
from shapespec.tokens.formats.files import Parts, Shard, bad_file, brief, reading, suffix_of
from shapespec.tokens.formats.tables import decoding, library, token_column

SUFFIXES = (".parquet", ".arrow", ".feather")
_KIND = "a Parquet or Arrow file"


def claims(path: str) -> bool:
    return suffix_of(path) in SUFFIXES


def read_shards(path: str, dtype: np.dtype[Any] | None, column: str | None) -> list[Shard]:
    with decoding(path, _KIND):
        table = _Table(path)
        fields = {field.name: field.type for field in table.schema}
        lists = [name for name, kind in fields.items() if _depth(kind) and _integers(kind)]
        name = token_column(path, column, fields, lists)
        if (stored := _integers(fields[name])) is None:
            raise bad_file(path, f"its column {brief(name)} holds {fields[name]}, not integers")
        counts = table.count_values(name)
        documents = table.rows() if _depth(fields[name]) else None
    parts = Parts(partial(_open, path, name), counts)
    return [Shard(path, table.format, stored, 0, sum(counts), documents, parts=parts)]


def read_specs(path: str) -> dict[str, ShapeDtypeStruct]:
    with decoding(path, _KIND):
        table = _Table(path)
        rows, columns = table.rows(), leaves_with_paths(spec_of(table.schema))
    return {".".join(steps): spec.subs(rows=rows) for steps, spec in columns}


def _open(path: str, column: str) -> Callable[[int], np.ndarray[Any, Any]]:
    with decoding(path, _KIND):
        table = _Table(path)

    def read(part: int) -> np.ndarray[Any, Any]:
        with decoding(path, _KIND):
            values = table.values(part, column)
            if values.null_count:
                raise bad_file(path, f"its column {brief(column)} has a null among its token ids")
            return np.asarray(values.to_numpy())

    return read


class _Table:
    """A part is a row group of Parquet, or a record batch of Arrow."""

    def __init__(self, path: str) -> None:
        with reading(path) as (file, _):
            magic = file.read(6)
        self._parquet: Any = None
        pyarrow = library(path, "pyarrow", "pyarrow")
        if suffix_of(path) == ".parquet":
            parquet = library(path, "pyarrow.parquet", "pyarrow")
            self._parquet = parquet.ParquetFile(pyarrow.memory_map(path))
            self.schema, self._parts = self._parquet.schema_arrow, self._parquet.num_row_groups
        elif magic == b"ARROW1":
            reader = pyarrow.ipc.open_file(pyarrow.memory_map(path))
            self.schema, self._parts = reader.schema, reader.num_record_batches
            self._batch = reader.get_batch
        else:  # a stream, whose batches are views of the mapped file
            reader = pyarrow.ipc.open_stream(pyarrow.memory_map(path))
            batches = list(reader)
            self.schema, self._parts, self._batch = reader.schema, len(batches), batches.__getitem__
        self.format = "arrow" if self._parquet is None else "parquet"

    def rows(self) -> int:
        if self._parquet is not None:
            return int(self._parquet.metadata.num_rows)
        return sum(self._batch(part).num_rows for part in range(self._parts))

    def values(self, part: int, column: str) -> Any:
        if self._parquet is not None:
            group = self._parquet.read_row_group(part, [column], use_threads=False)
            values = group[column].combine_chunks()
        else:
            values = self._batch(part)[column]
        for _ in range(_depth(values.type)):
            values = getattr(values, "storage", values).flatten()
        return values

    def count_values(self, column: str) -> list[int]:
        return [self._count(part, column) for part in range(self._parts)]

    def _count(self, part: int, column: str) -> int:
        if self._parquet is not None:
            group = self._parquet.metadata.row_group(part)
            chunks = [group.column(index) for index in range(group.num_columns)]
            own = [c for c in chunks if f"{c.path_in_schema}.".startswith(f"{column}.")]
            # An empty row counts as a value and as a null. Writers differ there, so then we look.
            stats = own[0].statistics if len(own) == 1 else None
            if stats is not None and stats.has_null_count and stats.null_count == 0:
                return int(own[0].num_values)
        return len(self.values(part, column))


def _depth(kind: Any) -> int:
    """How many lists there are around a value."""
    kind = getattr(kind, "storage_type", kind)
    return 1 + _depth(kind.value_type) if hasattr(kind, "value_field") else 0


def _integers(kind: Any) -> np.dtype[Any] | None:
    for _ in range(_depth(kind)):
        kind = getattr(kind, "storage_type", kind).value_type
    return np.dtype(str(kind)) if sys.modules["pyarrow"].types.is_integer(kind) else None
