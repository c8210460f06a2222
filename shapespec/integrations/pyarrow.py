"""Arrow: the specs of its tables. It writes its files in C++, past the file hooks."""

from __future__ import annotations

import sys
from functools import partial, reduce
from types import ModuleType
from typing import TYPE_CHECKING, Any

from shapespec.integrations._arrow_types import columns_of, spec_of_type

if TYPE_CHECKING:
    from shapespec.run.kernel.session import Session

# The module, the function in it, and the position and name of its path.
_WRITERS = (
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where"),
    ("pyarrow.feather", "write_feather", 1, "dest"),
    ("pyarrow.csv", "write_csv", 1, "output_file"),
    ("pyarrow.ipc", "RecordBatchFileWriter.__init__", 1, "sink"),
    ("pyarrow.ipc", "RecordBatchStreamWriter.__init__", 1, "sink"),
    ("pyarrow", "output_stream", 0, "source"),
)


def spec_of(value: Any) -> object:
    """Of a table, a batch, a Parquet file, a dataset, a schema or a column."""
    arrow = sys.modules["pyarrow"]
    if isinstance(value, arrow.Array | arrow.ChunkedArray):
        return spec_of_type(value.type, (len(value),), "item")
    if hasattr(value, "schema_arrow"):
        return columns_of(value.schema_arrow, value.metadata.num_rows)
    schema = getattr(value, "schema", value)
    schema = schema.to_arrow_schema() if hasattr(schema, "to_arrow_schema") else schema
    if not isinstance(schema, arrow.Schema):
        return None
    return columns_of(schema, getattr(value, "num_rows", None))


def install(session: Session) -> None:
    from shapespec.run.isolation.guard import files_of

    def divert(function: str, position: int, keyword: str, module: ModuleType) -> None:
        *owners, name = function.split(".")
        files_of(session).divert_argument(reduce(getattr, owners, module), name, position, keyword)

    for module, function, position, keyword in _WRITERS:
        session.patches.when_imported(module, partial(divert, function, position, keyword))
