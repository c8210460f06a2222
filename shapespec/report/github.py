"""Findings as GitHub Actions annotations."""

import os
from pathlib import Path

from shapespec.report.findings import Finding
from shapespec.report.locations import display_path
from shapespec.report.notebooks import line_on_disk, place_of
from shapespec.report.text import printable


def annotation(finding: Finding) -> str:
    """The workflow command that pins a finding to its line of a pull request."""
    place = place_of(finding.file, finding.line)
    properties = {
        "file": finding.file and _in_repository(finding.file),
        "line": line_on_disk(str(finding.file), place) if place else finding.line,
        "title": f"shapespec {finding.code}",
    }
    head = ",".join(f"{key}={_property(str(value))}" for key, value in properties.items() if value)
    lines = [*finding.message.splitlines(), *finding.notes]
    if place:
        lines.append(f"in cell {place.cell.number}, line {place.line}")
    if finding.help:
        lines.append(f"help: {finding.help}")
    return f"::{finding.severity} {head}::" + "%0A".join(map(_data, lines))


def _in_repository(file: str) -> str:
    """GitHub matches the path from the checkout's root, which may lie inside the workspace."""
    path, workspace = Path(os.path.realpath(file)), os.environ.get("GITHUB_WORKSPACE")
    roots = [folder for folder in reversed(path.parents) if (folder / ".git").exists()]
    if workspace and path.is_relative_to(top := os.path.realpath(workspace)):
        roots = [*(root for root in roots if root.is_relative_to(top)), Path(top)]
    else:
        roots = roots[-1:]
    return path.relative_to(roots[0]).as_posix() if roots else display_path(file)


def _data(text: str) -> str:
    return printable(text).replace("%", "%25")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
