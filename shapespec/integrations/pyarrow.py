"""Arrow writes its files in C++, past the file hooks."""

from __future__ import annotations

from functools import partial, reduce
from types import ModuleType

from shapespec.run.isolation.guard import files_of
from shapespec.run.session import Session

# The module, the function in it, and the position and name of its path.
_WRITERS = (
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where"),
    ("pyarrow.feather", "write_feather", 1, "dest"),
    ("pyarrow.csv", "write_csv", 1, "output_file"),
    ("pyarrow.ipc", "RecordBatchFileWriter.__init__", 1, "sink"),
    ("pyarrow.ipc", "RecordBatchStreamWriter.__init__", 1, "sink"),
    ("pyarrow", "output_stream", 0, "source"),
)


def install(session: Session) -> None:
    def divert(function: str, position: int, keyword: str, module: ModuleType) -> None:
        *owners, name = function.split(".")
        files_of(session).divert_argument(reduce(getattr, owners, module), name, position, keyword)

    for module, function, position, keyword in _WRITERS:
        session.patches.when_imported(module, partial(divert, function, position, keyword))
