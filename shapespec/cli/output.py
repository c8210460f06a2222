"""Writing a report to the terminal and to a JSON file."""

from __future__ import annotations

import json
import os
import sys

from shapespec.core.errors import UsageError
from shapespec.report.findings import Report
from shapespec.report.github import annotation
from shapespec.report.text import report_lines


def check_writable(path: str) -> str:
    """Refuse a bad path before the work starts. Absolute, as a script may change directory."""
    if path == "-":
        return path
    if os.path.isdir(path):
        raise UsageError(f"can't write {path}: it is a folder")
    if not os.path.isdir(os.path.dirname(os.path.abspath(path))):
        raise UsageError(f"can't write {path}: its folder does not exist")
    return os.path.abspath(path)


def write_json(report: Report, path: str) -> None:
    text = json.dumps(report.to_dict(), indent=2) + "\n"
    if path == "-":
        sys.stdout.write(text)
        return
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"can't write {path}: {error.strerror}") from None


def show_report(report: Report, style: str, *, to_stderr: bool = False) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=to_stderr, soft_wrap=True)
    lines = list(report_lines(report))
    if style == "github":
        lines[:0] = [("", annotation(finding)) for finding in report.findings]
    for line_style, line in lines:
        encodable = line.encode(console.encoding, "backslashreplace").decode(console.encoding)
        console.print(Text(encodable, style=line_style))
