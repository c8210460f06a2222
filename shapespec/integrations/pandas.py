"""pandas hands the path of a Parquet file to C++, past the file hooks."""

from __future__ import annotations

import sys

from shapespec.run.isolation.guard import files_of
from shapespec.run.kernel.session import Session


def install(session: Session) -> None:
    files_of(session).divert_argument(sys.modules["pandas"].DataFrame, "to_parquet", 1, "path")
