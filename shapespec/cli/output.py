"""Writing a report to the terminal and to files."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Literal

from shapespec.core.errors import UsageError
from shapespec.report.findings import Report
from shapespec.report.github import annotation
from shapespec.report.layout import report_lines

_LEFT_OPEN: list[object] = []  # a wrapper that is collected closes the descriptor under it


class ReportFile:
    """Opened before the work starts: a bad path is refused at once, and a script can't hide it."""

    def __init__(self, path: str | None, form: Literal["JSON", "HTML"]) -> None:
        self._path, self._form, self._file = path, form, None
        if path is None or path == "-":
            return
        if path.lower().endswith((".py", ".ipynb")):
            raise UsageError(f"won't write the {form} report over {path}")
        self._is_new, self._full = not os.path.exists(path), os.path.abspath(path)
        try:
            self._file = open(path, "a", encoding="utf-8")  # noqa: SIM115  # closed on exit
        except FileNotFoundError:
            raise UsageError(f"can't write {path}: its folder does not exist") from None
        except OSError as error:
            raise UsageError(f"can't write {path}: {error.strerror}") from None

    def write(self, report: Report) -> None:
        if self._path is None:
            return
        if self._form == "JSON":
            text = json.dumps(report.to_dict(), indent=2) + "\n"
        else:
            text = import_module("shapespec.report.html").page(report)
        if self._path == "-":
            sys.stdout.write(text)
        elif self._file is not None:
            with suppress(OSError):  # a pipe or a terminal has nothing to cut
                self._file.truncate(0)
            self._file.write(text)

    def __enter__(self) -> ReportFile:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._file is not None:
            self._file.close()
            if failure is not None and self._is_new:
                with suppress(OSError):
                    os.remove(self._full)


@contextmanager
def streams_kept(owns_process: bool, *, divert_output: bool) -> Iterator[None]:
    """User code may replace or close the standard streams, and the report still needs them."""
    streams = {"stdout": sys.stdout, "stderr": sys.stderr}
    copies = {1: os.dup(1), 2: os.dup(2)} if owns_process else {}
    encodings = {name: stream.encoding for name, stream in streams.items()}
    if divert_output:
        sys.stdout = sys.stderr
        if copies:
            os.dup2(2, 1)
    try:
        yield
    finally:
        _LEFT_OPEN.extend((sys.stdout, sys.stderr) if copies else ())
        for stream in (sys.stdout, sys.stderr, *streams.values()):
            with suppress(Exception):
                stream.flush()
        for (number, copy), name in zip(copies.items(), encodings, strict=False):
            os.dup2(copy, number)
            streams[name] = os.fdopen(copy, "w", 1, encodings[name], "backslashreplace")
        sys.stdout, sys.stderr = streams.values()


def show_report(report: Report, style: str, *, verbose: bool, to_stderr: bool = False) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=to_stderr, soft_wrap=True)
    lines = list(report_lines(report, verbose=verbose))
    if style == "github":
        lines[:0] = [("", annotation(finding)) for finding in report.findings]
    for line_style, line in lines:
        encodable = line.encode(console.encoding, "backslashreplace").decode(console.encoding)
        console.print(Text(encodable, style=line_style))
