"""pandas."""

from __future__ import annotations

import sys
from typing import Any

from shapespec.core.objects import is_instance_of
from shapespec.run.isolation.guard import files_of
from shapespec.run.kernel.session import Session

_MAX_CELLS = 1 << 24


def install(session: Session) -> None:
    """It hands the path of a Parquet file to C++, past the file hooks."""
    files_of(session).divert_argument(sys.modules["pandas"].DataFrame, "to_parquet", 1, "path")


def columns_as_arrays(table: Any) -> list[Any] | None:
    """The numbers of a frame as one matrix, and each other column by itself."""
    if is_instance_of(table, "pandas", "Series"):
        return [table.to_numpy()]
    if not is_instance_of(table, "pandas", "DataFrame") or table.size > _MAX_CELLS:
        return None
    others = table.select_dtypes(exclude="number")
    return [table.select_dtypes("number").to_numpy(), *(x.to_numpy() for _, x in others.items())]
