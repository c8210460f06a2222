"""Running a project's checks, and the report on them."""

from __future__ import annotations

import fnmatch
import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from shapespec.core.errors import UsageError
from shapespec.report.findings import Finding, Report
from shapespec.report.locations import display_path
from shapespec.report.text import plural
from shapespec.static.baseline import Baseline
from shapespec.static.outcomes import Outcome
from shapespec.static.project import Check, Project, nothing_checked
from shapespec.static.workers import outcomes_of

_MAX_ADVISED = 8
_OBJECTS_PER_COLLECTION = 200_000  # imports and syntax trees make millions, and little garbage


def check_project(
    paths: Sequence[Path] = (),
    *,
    update: bool = False,
    report_files: Sequence[Path] = (),
    baseline_file: Path | None = None,
    patterns: Sequence[str] = (),
    min_checked: float | None = None,
) -> Report:
    """With a baseline, `update` writes that and not the lock file."""
    project = Project(paths, update=update and baseline_file is None)
    kept = (project.pipelines.file, project.settings.file)
    _refuse_to_overwrite("the report", report_files, (*kept, baseline_file))
    _refuse_to_overwrite("the baseline", [baseline_file] if baseline_file else [], kept)
    baseline = None if baseline_file is None else Baseline(baseline_file, update=update)
    thresholds = gc.get_threshold()
    try:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        checks = [check for check in project.checks() if _is_selected(check, patterns)]
        gc.freeze()
        outcomes = outcomes_of(checks)
    finally:
        gc.unfreeze()
        gc.set_threshold(*thresholds)
    _settle_inner_functions(outcomes)
    report = Report(project.reportable([f for outcome in outcomes for f in outcome.findings]))
    report.assumptions = [line for outcome in outcomes for line in outcome.assumptions]
    counts = Counter(outcome.status for outcome in outcomes)
    totals = {status: counts[status] for status in ("checked", "failed", "skipped")}
    report.summary = ", ".join(f"{count} {status}" for status, count in totals.items())
    report.details = {**totals, "checks": [_as_data(outcome) for outcome in outcomes]}
    skipped = [outcome for outcome in outcomes if outcome.status == "skipped"]
    report.sections["skipped"] = [f"{o.location}: {o.name}: {o.detail}" for o in skipped]
    report.sections["to check more, add to pyproject.toml"] = list(_advice(skipped))
    if baseline is not None:
        _apply(baseline, report, outcomes, update=update, is_whole=not paths and not patterns)
    elif update:
        project.pipelines.save()
        changes = project.pipelines.changes
        report.details["lock_changes"] = changes
        report.sections[display_path(str(project.pipelines.file))] = changes or ["not changed"]
    if patterns and not checks:
        message = f"no check matches {' or '.join(map(repr, patterns))}"
        report.findings.append(Finding("warning", "nothing-checked", message))
    elif not counts["checked"] and not counts["failed"]:
        report.findings.append(nothing_checked(skipped=bool(skipped)))
    _add_share(
        report, outcomes, project.settings.min_checked if min_checked is None else min_checked
    )
    return report


def _settle_inner_functions(outcomes: list[Outcome]) -> None:
    """Their contracts were enforced when the functions around them called them."""
    called = {location for outcome in outcomes for location in outcome.called}
    errors = [error for outcome in outcomes for error in outcome.errors]
    for outcome in outcomes:
        file, lines = outcome.location.file, outcome.lines
        if lines and (file, lines[0]) in called:
            has_failed = any(error.file == file and error.line in lines for error in errors)
            outcome.status = "failed" if has_failed else "checked"
            outcome.detail = "in the calls to it"


def _add_share(report: Report, outcomes: list[Outcome], least: float) -> None:
    total = sum(each.functions for each in outcomes)
    judged = sum(e.functions for e in outcomes if e.status != "skipped" and not e.is_import)
    percent = 100 * judged / total if total else 0.0
    report.details |= {"functions": total, "percent_checked": percent}
    share = f"{int(percent)}% of {plural(total, 'function')} got a verdict"
    report.summary += f"; {share}" * bool(total)
    if percent < least:
        message = f"{share}, and at least {least:g}% must"
        help = "see why the others were skipped, and give what they need in the settings"
        report.findings.append(Finding("error", "too-few-checked", message, help=help))


def _refuse_to_overwrite(what: str, files: Sequence[Path], kept: Sequence[Path | None]) -> None:
    for file in files:
        if file.resolve() in (each.resolve() for each in kept if each):
            raise UsageError(f"won't write {what} over {file}")


def _is_selected(check: Check, patterns: Sequence[str]) -> bool:
    name = f"{display_path(check.location.file or '')}::{check.name}".lower()
    wanted = (pattern.lower() for pattern in patterns)
    return not patterns or any(p in name or fnmatch.fnmatchcase(name, f"*{p}*") for p in wanted)


def _apply(
    baseline: Baseline, report: Report, outcomes: list[Outcome], *, update: bool, is_whole: bool
) -> None:
    names = [baseline.name_of(each.name, each.location.file) for each in outcomes]
    checks = {
        id(f): name for name, each in zip(names, outcomes, strict=True) for f in each.findings
    }
    found, gone = report.findings, baseline.gone(report.findings, names)
    if update:
        baseline.record([(checks[id(each)], each) for each in found], None if is_whole else names)
    report.findings = baseline.new_among(found)
    known = len(found) - len(report.findings)
    report.details["baseline"] = {"known": known, "gone": gone}
    report.summary += f"; the baseline {'now ' * update}holds {plural(known, 'finding')} of these"
    report.summary += f", and {gone} that --update would drop" * bool(gone and not update)


def _advice(skipped: list[Outcome]) -> Iterator[str]:
    """The settings that would unlock most."""
    missing = [outcome.missing for outcome in skipped if outcome.missing is not None]
    samples = dict(reversed(missing))
    if missing:
        yield "[tool.shapespec.given]"
    for name, count in Counter(name for name, _ in missing).most_common(_MAX_ADVISED):
        need = plural(count, "function needs", "functions need")
        yield f"{name} = {samples[name]}  # {need} it"


def _as_data(outcome: Outcome) -> dict[str, object]:
    file, line = outcome.location
    reason = "reason" if outcome.status == "skipped" else "detail"
    head = {"name": outcome.name, "file": file, "line": line, "status": outcome.status}
    is_loose = outcome.status == "failed" and 0 < len(outcome.errors) <= outcome.loose
    return {**head, reason: outcome.detail, **({"loose": True} if is_loose else {})}
