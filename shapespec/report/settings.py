"""The `[tool.shapespec]` table of `pyproject.toml`."""

from __future__ import annotations

import difflib
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from shapespec.core.errors import UsageError
from shapespec.report.codes import WARNINGS


@dataclass(frozen=True)
class Settings:
    ignore: tuple[str, ...] = ()


def load_settings(start: Path | None = None) -> Settings:
    """The settings of the nearest `pyproject.toml` at or above a folder."""
    folder = (start or Path.cwd()).resolve()
    files = (parent / "pyproject.toml" for parent in (folder, *folder.parents))
    file = next((file for file in files if file.is_file()), None)
    if file is None:
        return Settings()
    try:
        table = tomllib.loads(file.read_text("utf-8-sig")).get("tool", {}).get("shapespec", {})
    except (OSError, ValueError) as error:
        raise UsageError(f"can't read {file}: {error}") from None
    for code in table.get("ignore", ()):
        if code not in WARNINGS:
            raise UsageError(f"{file}: {code!r} is not a warning{did_you_mean(code, WARNINGS)}")
    return Settings(tuple(table.get("ignore", ())))


def did_you_mean(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word, choices, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""
