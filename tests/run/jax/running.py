"""Helpers of the JAX backend's tests."""

import linecache

from shapespec import dry_run


def run(fn, **options):
    """The report of a dry run, and what `fn` returned."""
    results = []
    report = dry_run(lambda: results.append(fn()), **options)
    return report, results[0] if results else None


def clean(fn, **options):
    report, result = run(fn, **options)
    assert (report.status, report.findings) == ("ok", []), str(report)
    return result


def only_finding(fn, code, **options):
    """The one finding of a run, which has to be on a line marked `# here`."""
    report = dry_run(fn, **options)
    assert [finding.code for finding in report.findings] == [code], str(report)
    finding = report.findings[0]
    assert "# here" in linecache.getline(finding.file, finding.line), str(report)
    return finding
