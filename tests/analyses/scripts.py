"""Jobs that are written as text, and findings on their marked lines."""

import linecache
import runpy
from functools import partial


def job_of(text, folder):
    path = folder / "job.py"
    path.write_text(text)
    return partial(runpy.run_path, str(path))


def marked_finding(report, code, mark="# here"):
    assert [finding.code for finding in report.findings] == [code], str(report)
    (finding,) = report.findings
    assert mark in linecache.getline(finding.file, finding.line), str(report)
    return finding
