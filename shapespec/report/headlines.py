"""The few sentences that answer a run's question, for the short text and the top of the page."""

from __future__ import annotations

from collections import Counter

from shapespec.report.codes import INCONCLUSIVE
from shapespec.report.coverage import what_ran
from shapespec.report.findings import Report
from shapespec.report.locations import Location
from shapespec.report.text import format_apart, format_bytes, format_seconds, format_spans, plural

_MAX_RANKS_TEXT = 40


def verdict(report: Report) -> str:
    """What follows the status. Where the run's ending is the news, that is the whole summary."""
    ran = what_ran(report)
    if not ran or report.status == "inconclusive" or "trials" in report.details:
        return report.summary
    kinds = Counter(f.severity for f in report.findings if f.code not in INCONCLUSIVE)
    counts = " and ".join(plural(kinds[kind], kind) for kind in sorted(kinds))
    reason: str | None = report.details["coverage"].get("reason") if report.status == "ok" else None
    return "; ".join(filter(None, [reason and f"incomplete, as {reason}", counts, ran]))


def peak(report: Report) -> str | None:
    """The peak, and beside a limit the figure that the limit is compared with."""
    if not (memory := report.details.get("memory")):
        return None
    used, limit = memory["peak_bytes"], memory.get("limit_bytes")
    where = f" on {memory['device']}"
    where += f", at {Location(memory['file'], memory['line'])}" * bool(memory["file"])
    card = report.details.get("gpu")
    if limit is None or memory["device"] in ("cpu", "meta"):
        return f"{format_bytes(used)}{where}"
    if not card or card["memory_bytes"] != limit:
        return "{}{where}; the limit is {}".format(*format_apart(used, limit), where=where)
    needed, room = format_apart(used + memory["reserve_bytes"], limit)
    return f"{format_bytes(used)}{where}; with the reserve {needed} of the card's {room}"


def step_time(report: Report) -> str | None:
    cost = report.details.get("cost", {})
    if "step_seconds" not in cost:
        return None
    each = {"step": "a step", "batch": "a batch", "run": "in all"}[cost["unit"]]
    moved = ", if the job were moved to it" * (not cost["uses_gpu"])
    return f"about {format_seconds(cost['step_seconds'])} {each} on {cost['gpu']}{moved}"


def ranks_run(report: Report) -> str | None:
    if not (ranks := report.details.get("ranks")):
        return None
    run, size = ranks["run"], ranks["world_size"]
    listed = format_spans(run)
    is_named = len(run) < size and len(listed) <= _MAX_RANKS_TEXT
    return f"ran {len(run):,} of {size:,}" + f" ({listed})" * is_named


def why_chosen(report: Report) -> list[str]:
    """Of a world that was not run whole: what each rank that ran stands for."""
    return [
        f"rank{'s' * (len(each['ranks']) != 1)} {format_spans(each['ranks'])}: {each['why']}"
        for each in report.details.get("ranks", {}).get("chosen", [])
    ]
