"""One report for a whole job, in which ranks that behave alike are told together."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from shapespec import analyses
from shapespec.report.codes import INCONCLUSIVE
from shapespec.report.findings import Finding, Report
from shapespec.report.locations import Location
from shapespec.report.text import format_spans, plural
from shapespec.run.job.verdict import traced
from shapespec.run.kernel.rank_lists import name_ranks
from shapespec.run.ranks.matching import compare_communication
from shapespec.run.ranks.outcomes import RankOutcome
from shapespec.run.ranks.side_by_side import side_by_side
from shapespec.run.skipping import coverage, library_loops, skips, unreached

T = TypeVar("T")


def merge(outcomes: Sequence[RankOutcome], world_size: int, seconds: float) -> Report:
    reports = [outcome.report for outcome in outcomes]
    fullest = max(reports, key=lambda report: report.peak_bytes)
    report = Report(peak_bytes=fullest.peak_bytes)
    report.findings = [*_grouped(outcomes, world_size), *compare_communication(outcomes)]
    report.findings += _key_disagreements(outcomes)
    report.findings += _compared(outcomes, report)
    if report.status == "ok":
        report.findings += _uneven_loaders(outcomes)
    report.assumptions = list(dict.fromkeys(text for each in reports for text in each.assumptions))
    run = [outcome.rank for outcome in outcomes]
    if len(run) < world_size:
        report.assumptions.append(
            f"only {name_ranks(run)} of {world_size} ran; the others were not compared"
        )
    if guessed := [outcome.rank for outcome in outcomes if outcome.guessed]:
        report.assumptions.append(
            f"the samples and weights of {name_ranks(guessed)} were not compared, since a message "
            "from another rank had to be guessed"
        )
    groups = _alike(outcomes)
    report.details = {
        **{key: value for each in reversed(reports) for key, value in each.details.items()},
        **report.details,
        **{key: fullest.details[key] for key in ("memory",) if key in fullest.details},
        **_highest_cost(reports),
        unreached.KEY: unreached.common(reports),
        **_how_far(reports),
        **_shapes(reports),
        "steps": max(outcome.steps for outcome in outcomes),
        "operations": sum(each.details.get("operations", 0) for each in reports),
        "ranks": {"world_size": world_size, "run": run, "groups": list(map(_group_data, groups))},
    }
    hangs = [f for f in report.findings if f.code in ("collective-mismatch", "unmatched-send")]
    if hangs:
        report.details["ranks"]["collectives"] = side_by_side(outcomes, hangs[0])
    report.sections = {
        "ranks": [line for group in groups for line in _group_lines(group)],
        "memory": fullest.sections.get("memory", []),
        **report.sections,
        "compile": next(filter(None, (each.sections.get("compile") for each in reports)), []),
        "late code": _distinct(each.sections.get("late code", []) for each in reports),
    }
    messages = plural(
        sum(len(outcome.collectives) for outcome in outcomes),
        "collective or transfer",
        "collectives and transfers",
    )
    report.summary = (
        f"ran {len(run)} of {world_size} ranks ({format_spans(run)}); traced up to "
        f"{plural(report.details['steps'], 'optimizer step')} each, {messages} in {seconds:.1f} s"
    )
    return report


def never_met(count: int, what: str = "ranks") -> Finding:
    message = f"the {count} {what} never met in one process group, so each trained by itself"
    help = "use the launcher whose variables the job reads, such as srun for SLURM_PROCID"
    return Finding("warning", "nothing-checked", message, help=help)


def add_children(
    report: Report, children: Sequence[RankOutcome], first: Sequence[RankOutcome]
) -> None:
    """Count what the job's own child processes did, and found, as the job's.

    `first` has the outcome of the job's first rank, which may have been in a world with them.
    """
    if not children:
        return
    own = report.findings
    if any(child.ended_early for child in children):  # a parent fails after its child, or on it
        own = [found for found in own if found.code != "exception"]
    elif any(child.stopped for child in children):
        own = [_after_a_stop(found) if found.code == "exception" else found for found in own]
    theirs = [found for child in children for found in child.report.findings]
    worlds: dict[str, list[RankOutcome]] = defaultdict(list)
    for child in (*first, *children):
        if child.world is not None:
            worlds[child.world].append(child)
    theirs += [found for ranks in worlds.values() for found in compare_communication(ranks)]
    theirs += [found for ranks in worlds.values() for found in _compared(ranks, report)]
    places = {
        (found.code, found.file, found.line, found.file or found.message): found
        for found in (*theirs, *own)
    }
    report.findings = list(places.values())
    reports = [report, *(child.report for child in children)]
    report.assumptions = list(dict.fromkeys(text for each in reports for text in each.assumptions))
    report.details[unreached.KEY] = unreached.common(reports)
    report.sections["late code"] = _distinct(each.sections.get("late code", []) for each in reports)
    report.details |= _how_far(reports) | _shapes(reports)
    at_work = [child for child in children if child.report.details.get("operations")]
    if not at_work:
        return
    for child in at_work:
        report.details = child.report.details | report.details
    fullest = max(reports, key=lambda each: each.peak_bytes)
    report.peak_bytes = fullest.peak_bytes
    if not report.details.get("steps") and "coverage" in fullest.details:
        report.details["coverage"] = fullest.details["coverage"]
    report.details |= _highest_cost(reports)
    if "ranks" in fullest.sections:
        report.sections.setdefault("ranks", fullest.sections["ranks"])
    for key in ("memory", "compile", "loaders", "data"):
        source = report if key != "memory" and report.details.get(key) else fullest
        if key in source.details:
            report.details[key], report.sections[key] = (
                source.details[key],
                source.sections.get(key, []),
            )
    steps, ops = (
        max(child.steps for child in at_work),
        sum(c.report.details["operations"] for c in at_work),
    )
    report.details["steps"] = max(report.details.get("steps", 0), steps)
    report.details["operations"] = report.details.get("operations", 0) + ops
    summary = report.summary.removesuffix("; no abstract operation was traced")
    report.summary = (
        f"{summary}; {traced(steps, 0, ops)} in {plural(len(at_work), 'child', 'children')}"
    )


def _shapes(reports: Sequence[Report]) -> dict[str, Any]:
    """A parent and its children, or the stages of a pipeline, run different lines."""
    lists = [each.details["shapes"] for each in reversed(reports) if "shapes" in each.details]
    by_place = {(x["file"], x["line"], x["name"]): x for entries in lists for x in entries}
    shapes = sorted(by_place.values(), key=lambda x: (x["file"], x["line"]))
    return {"shapes": shapes} if lists else {}


def _how_far(reports: Sequence[Report]) -> dict[str, Any]:
    found = [each.details[skips.KEY] for each in reports if skips.KEY in each.details]
    found.sort(key=lambda each: (each.first is not None, each.reached, each.work))
    reasons = _distinct(each.details.get(coverage.GAVE_UP, []) for each in reports)
    loops = frozenset[str]().union(*(each.details.get(library_loops.KEY, ()) for each in reports))
    return {coverage.GAVE_UP: reasons, library_loops.KEY: loops} | (
        {skips.KEY: found[-1]} if found else {}
    )


def _highest_cost(reports: Sequence[Report]) -> dict[str, Any]:
    """The slowest rank sets the pace."""
    costs = [each.details["cost"] for each in reports if "cost" in each.details]
    order = ("step_seconds", "flops_per_step")
    costs.sort(key=lambda cost: (cost["unit"] == "step", *(cost.get(key, 0) for key in order)))
    return {"cost": costs[-1]} if costs else {}


def _distinct(lists: Iterable[list[T]]) -> list[T]:
    return list({repr(item): item for each in lists for item in each}.values())


def _compared(outcomes: Sequence[RankOutcome], report: Report) -> list[Finding]:
    """A rank that went by a guess may have done what no real one does."""
    notes = {each.rank: each.notes for each in outcomes if not each.guessed}
    return analyses.compare(notes, report)


def _after_a_stop(found: Finding) -> Finding:
    message = f"{found.message}, after a child process was stopped at the step budget"
    return replace(found, severity="warning", code="cut-short", message=message)


def _grouped(outcomes: Sequence[RankOutcome], world_size: int) -> Iterator[Finding]:
    sharers: dict[tuple[Any, ...], dict[int, Finding]] = defaultdict(dict)
    for outcome in outcomes:
        for found in outcome.report.findings:
            sharers[found.code, found.severity, found.file, found.line].setdefault(
                outcome.rank, found
            )
    for by_rank in sharers.values():
        first = next(iter(by_rank.values()))
        verb = (
            "fail"
            if first.severity == "error"
            else "stop"
            if first.code in INCONCLUSIVE
            else "warn"
        )
        verb += "s" * (len(by_rank) == 1)
        who = f"{len(by_rank)} of {world_size} ranks ({format_spans(by_rank)})"
        where = f" at {Location(first.file, first.line)}" if first.file else ""
        yield replace(first, message=f"{first.message}\n{who} {verb}{where}", ranks=tuple(by_rank))


def _loaders(outcome: RankOutcome) -> list[dict[str, Any]]:
    loaders: list[dict[str, Any]] = outcome.report.details.get("loaders", [])
    return loaders


def _alike(outcomes: Sequence[RankOutcome]) -> list[list[RankOutcome]]:
    groups: dict[str, list[RankOutcome]] = defaultdict(list)
    for outcome in outcomes:
        findings = [(found.code, found.file, found.line) for found in outcome.report.findings]
        specs = [(loader["name"], loader["spec"]) for loader in _loaders(outcome)]
        groups[repr((findings, specs, outcome.steps))].append(outcome)
    return list(groups.values())


def _status_of(outcome: RankOutcome) -> str:
    was_cut_off = outcome.ended_early and outcome.report.status == "ok"
    return "inconclusive" if was_cut_off else outcome.report.status


def _group_data(group: list[RankOutcome]) -> dict[str, Any]:
    return {
        "ranks": [outcome.rank for outcome in group],
        "status": _status_of(group[0]),
        "steps": group[0].steps,
        "peak_bytes": max(outcome.report.peak_bytes for outcome in group),
        "loaders": _loaders(group[0]),
    }


def _group_lines(group: list[RankOutcome]) -> Iterator[str]:
    first = group[0]
    who = name_ranks(outcome.rank for outcome in group)
    own = {"ok": "no error", "failed": "failed", "inconclusive": "could not be followed"}
    steps = plural(first.steps, "optimizer step")
    yield f"{who}: {own[_status_of(first)]} in {steps}, before the ranks were compared"
    # The ranges of values are the first rank's alone.
    for line in first.report.sections.get("loaders", []):
        yield "  " + re.sub(r", values -?\d+\.\.-?\d+", "", line)


def _uneven_loaders(outcomes: Sequence[RankOutcome]) -> Iterator[Finding]:
    """Shortened epochs can be equally long where the real ones are not."""
    lengths: dict[tuple[Any, ...], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for outcome in outcomes:
        reduction = next(
            (e for e in outcome.collectives if e.name.startswith("DDP's gradient")), None
        )
        loaders = _loaders(outcome)
        for loader in [each for each in loaders if each.get("trained") or len(loaders) == 1][:1]:
            coverage = loader["coverage"]
            length = coverage["length"]
            if reduction and length and coverage["last_batch"] != "not reached":
                lengths[loader["name"], reduction.group, reduction.location][length].append(
                    outcome.rank
                )
    for (name, _, location), ranks_by_length in lengths.items():
        if len(ranks_by_length) > 1:
            notes = tuple(
                f"{name_ranks(r)}: {plural(n, 'batch', 'batches')}"
                for n, r in ranks_by_length.items()
            )
            message = f"{name} is longer on some ranks, which would hang at the end of the epoch"
            yield Finding("error", "collective-mismatch", message, location[0], location[1], notes)


def _key_disagreements(outcomes: Sequence[RankOutcome]) -> Iterator[Finding]:
    holders: dict[str, dict[frozenset[str], list[int]]] = defaultdict(lambda: defaultdict(list))
    places: dict[str, tuple[Any, Any]] = {}
    for outcome in outcomes:
        for loader in _loaders(outcome):
            if loader["spec"]:
                holders[loader["name"]][frozenset(loader["spec"])].append(outcome.rank)
                places[loader["name"]] = loader.get("file"), loader.get("line")
    for name, variants in holders.items():
        if len(variants) > 1:
            shared = frozenset.intersection(*variants)
            notes = tuple(
                f"{name_ranks(ranks)}: {', '.join(sorted(keys - shared)) or 'none of them'}"
                for keys, ranks in variants.items()
            )
            message = f"ranks disagree on the keys of {name}'s batches"
            help = "give every rank every key, with a placeholder where another rank holds the data"
            yield Finding("warning", "rank-batch-keys", message, *places[name], notes, help)
