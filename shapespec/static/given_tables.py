"""Adding what a dry run has passed to `[tool.shapespec.given]`, so that `check` can pass it too."""

from __future__ import annotations

import codecs
import json
import tomllib
from collections.abc import Mapping
from typing import Any

from shapespec.report.settings import Settings, read_text
from shapespec.static.annotating import Change

_MARKS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def with_tables(settings: Settings, tables: Mapping[str, Mapping[str, Any]]) -> Change | None:
    """Appends a table for each class or function that has none. The rest keeps its bytes."""
    file = settings.root / "pyproject.toml"
    before, text = (file.read_bytes(), read_text(file)) if settings.file else (b"", "")
    added = ""
    for name, table in tables.items():
        lines = [f"[tool.shapespec.given.{_key(name)}]", *_pairs(table)]
        more = "\n" + "".join(f"{line}\n" for line in lines)
        is_new = "<locals>" not in name and name not in settings.given
        if table and is_new and _is_valid(text + added + more):
            added += more
    if not added:
        return None
    encoding = _MARKS.get(before[:2], "utf-8")
    added = added if text.endswith("\n") else "\n" + added if text else added[1:]
    if "\r\n" in before.decode(encoding):
        added = added.replace("\n", "\r\n")
    return Change(str(file), before, before + added.encode(encoding))


def _pairs(table: Mapping[str, Any]) -> list[str]:
    return [f"{_key(name)} = {_value(value)}" for name, value in table.items()]


def _value(value: object) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(_pairs(value))} }}"
    return json.dumps(value, ensure_ascii=False)


def _key(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else _value(name)


def _is_valid(text: str) -> bool:
    """An inline table, for one, can't be added to."""
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return False
    return True
