"""The lock file: the batch specs of each pipeline, as versioned and sorted JSON."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from shapespec.core.errors import UsageError
from shapespec.report.settings import read_text

VERSION = 1

Batches = dict[str, dict[str, str]]  # the name of a batch -> the path of a field -> its spec


def read_lock(file: Path) -> Batches:
    """The entries of a lock file; none if the file is missing."""
    if not file.exists():
        return {}
    text = read_text(file)
    try:
        data = json.loads(text, object_pairs_hook=_without_duplicates)
    except (ValueError, RecursionError) as error:
        conflict = any(line.startswith("<<<<<<<") for line in text.splitlines())
        raise _damaged(file, "it holds a merge conflict" if conflict else str(error)) from None
    version = data.get("version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise _damaged(file, 'it has no "version"')
    if version > VERSION:
        raise UsageError(
            f"the lock file {file} has version {version}, newer than the {VERSION} that this "
            "shapespec reads; upgrade shapespec"
        )
    if unknown := data.keys() - {"version", "batches"}:
        raise _damaged(file, f"it has the unknown key {min(unknown)!r}")
    batches = data.get("batches")
    if not isinstance(batches, dict):
        raise _damaged(file, 'it has no table of "batches"')
    for name, fields in batches.items():
        if not isinstance(fields, dict) or not all(isinstance(s, str) for s in fields.values()):
            raise _damaged(file, f"{name!r} is not a table of specs")
    return batches


def write_lock(file: Path, batches: Batches) -> None:
    """Write the lock file atomically."""
    ordered = {name: dict(sorted(fields.items())) for name, fields in sorted(batches.items())}
    text = json.dumps({"version": VERSION, "batches": ordered}, indent=2, ensure_ascii=False)
    file = file.resolve()  # a link stays a link
    draft = file.with_name(f".{file.name}.{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "x", encoding="utf-8", errors="backslashreplace", newline="\n") as stream:
            stream.write(text + "\n")
            stream.flush()
            os.fsync(stream.fileno())
        if file.exists():
            shutil.copymode(file, draft)
        os.replace(draft, file)
    except OSError as error:
        raise UsageError(f"can't write the lock file {file}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def line_of(file: Path, name: str) -> int | None:
    """Where a batch's entry starts."""
    start = json.dumps(name, ensure_ascii=False) + ": {"
    lines = read_text(file).splitlines() if file.is_file() else []
    return next((n for n, line in enumerate(lines, 1) if line.strip().startswith(start)), None)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"it has {key!r} twice")
        table[key] = value
    return table


def _damaged(file: Path, cause: str) -> UsageError:
    return UsageError(
        f"the lock file {file} is damaged: {cause}\n"
        "it was left as it is; restore it, or delete it and run `shapespec check --update`"
    )
