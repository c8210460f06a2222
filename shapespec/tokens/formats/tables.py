"""What the formats share whose tokens are a column of a table, which their library decodes."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from shapespec.core.errors import ShapeSpecError
from shapespec.tokens.formats.files import bad_file, brief

USUAL_COLUMNS = ("input_ids", "tokens", "token_ids")


def library(path: str, module: str, distribution: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise bad_file(path, f"`pip install {distribution}` to read it ({error})") from None


@contextmanager
def decoding(path: str, kind: str) -> Iterator[None]:
    """A library's errors, which are of many types, become ours."""
    try:
        yield
    except (ShapeSpecError, MemoryError):
        raise
    except Exception as error:
        raise bad_file(path, f"is not {kind}, or is damaged or cut short: {error}") from None


def token_column(
    path: str, wanted: str | None, names: Collection[str], lists: Collection[str]
) -> str:
    """`lists` are the columns in which each row holds several integers."""
    shown = ", ".join(map(brief, list(names)[:20]))
    if wanted is not None:
        if wanted not in names:
            raise bad_file(path, f"has no column {brief(wanted)}; it has {shown}")
        return wanted
    found = [name for name in USUAL_COLUMNS if name in lists] or list(lists)
    found = found or [name for name in USUAL_COLUMNS if name in names]
    if len(found) != 1:
        problem = "several columns that may hold" if found else "no column of"
        raise bad_file(path, f"has {problem} token ids among {shown}; give column=, or --column")
    return found[0]
