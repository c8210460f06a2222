"""Dropping the warnings that the user has switched off."""

import linecache
import re
from collections.abc import Collection, Iterable

from shapespec.report.codes import INCONCLUSIVE
from shapespec.report.findings import Finding

_COMMENT = re.compile(r"#\s*shapespec:\s*ignore\b(?:\s*\[([^\]]*)\])?", re.IGNORECASE)


def without_silenced(findings: Iterable[Finding], ignored: Collection[str]) -> list[Finding]:
    """Leave out warnings whose code is in `ignored` or in a `# shapespec: ignore[...]` comment."""
    return [finding for finding in findings if not _is_silenced(finding, ignored)]


def _is_silenced(finding: Finding, ignored: Collection[str]) -> bool:
    if finding.severity == "error" or finding.code in INCONCLUSIVE:
        return False
    if finding.code in ignored:
        return True
    if not finding.file or not finding.line:  # it may be a data file, which is not to be read
        return False
    comment = _COMMENT.search(linecache.getline(finding.file, finding.line))
    if comment is None:
        return False
    return comment[1] is None or finding.code in comment[1].lower().replace(",", " ").split()
