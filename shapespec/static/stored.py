"""A versioned JSON file that a project commits: the lock, or a baseline."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shapespec.core.errors import UsageError
from shapespec.report.settings import read_text

VERSION = 1


@dataclass
class Stored:
    file: Path
    kind: str
    key: str  # the one beside "version"
    flags: str = "--update"  # with which `shapespec check` writes it

    def read(self, default: object) -> Any:
        """What the key holds, or `default` if the file is missing."""
        if not self.file.exists():
            return default
        text = read_text(self.file)
        try:
            data = json.loads(text, object_pairs_hook=_without_duplicates)
        except (ValueError, RecursionError) as error:
            conflict = any(line.startswith("<<<<<<<") for line in text.splitlines())
            raise self.damaged("it holds a merge conflict" if conflict else str(error)) from None
        version = data.get("version") if isinstance(data, dict) else None
        if type(version) is not int or version < 1:
            raise self.damaged('it has no "version"')
        if version > VERSION:
            raise UsageError(
                f"the {self.kind} {self.file} has version {version}, newer than the {VERSION} that "
                "this shapespec reads; upgrade shapespec"
            )
        if unknown := data.keys() - {"version", self.key}:
            raise self.damaged(f"it has the unknown key {min(unknown)!r}")
        return data.get(self.key)

    def write(self, content: object) -> None:
        """Replace the file atomically."""
        text = json.dumps({"version": VERSION, self.key: content}, indent=2, ensure_ascii=False)
        file = self.file.resolve()  # a link stays a link
        draft = file.with_name(f".{file.name}.{uuid.uuid4().hex}.tmp")
        try:
            with open(draft, "x", encoding="utf-8", errors="backslashreplace", newline="\n") as out:
                out.write(text + "\n")
                out.flush()
                os.fsync(out.fileno())
            if file.exists():
                shutil.copymode(file, draft)
            os.replace(draft, file)
        except OSError as error:
            raise UsageError(f"can't write the {self.kind} {file}: {error.strerror}") from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def damaged(self, cause: str) -> UsageError:
        return UsageError(
            f"the {self.kind} {self.file} is damaged: {cause}\n"
            f"it was left as it is; restore it, or delete it and run `shapespec check {self.flags}`"
        )


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"it has {key!r} twice")
        table[key] = value
    return table
