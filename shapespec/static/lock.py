"""The lock file: the batch specs of each pipeline, as versioned and sorted JSON."""

from __future__ import annotations

import json
from pathlib import Path

from shapespec.report.settings import read_text
from shapespec.static.stored import Stored

Batches = dict[str, dict[str, str]]  # the name of a batch -> the path of a field -> its spec


def read_lock(file: Path) -> Batches:
    """The entries of a lock file; none if the file is missing."""
    stored = Stored(file, "lock file", "batches")
    batches = stored.read({})
    if not isinstance(batches, dict):
        raise stored.damaged('it has no table of "batches"')
    for name, fields in batches.items():
        if not isinstance(fields, dict) or not all(isinstance(s, str) for s in fields.values()):
            raise stored.damaged(f"{name!r} is not a table of specs")
    return batches


def write_lock(file: Path, batches: Batches) -> None:
    ordered = {name: dict(sorted(fields.items())) for name, fields in sorted(batches.items())}
    Stored(file, "lock file", "batches").write(ordered)


def line_of(file: Path, name: str) -> int | None:
    """Where a batch's entry starts."""
    start = json.dumps(name, ensure_ascii=False) + ": {"
    lines = read_text(file).splitlines() if file.is_file() else []
    return next((n for n, line in enumerate(lines, 1) if line.strip().startswith(start)), None)
