"""Findings as GitHub Actions annotations."""

from shapespec.report.findings import Finding
from shapespec.report.locations import display_path
from shapespec.report.text import printable


def annotation(finding: Finding) -> str:
    """The workflow command that pins a finding to its line of a pull request."""
    properties = {
        "file": finding.file and display_path(finding.file),
        "line": finding.line,
        "title": f"shapespec {finding.code}",
    }
    head = ",".join(f"{key}={_property(str(value))}" for key, value in properties.items() if value)
    lines = [*finding.message.splitlines(), *finding.notes]
    if finding.help:
        lines.append(f"help: {finding.help}")
    return f"::{finding.severity} {head}::" + "%0A".join(map(_data, lines))


def _data(text: str) -> str:
    return printable(text).replace("%", "%25")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
