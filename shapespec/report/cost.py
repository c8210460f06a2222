"""What a job costs as a whole, and a report's `cost` in words."""

from __future__ import annotations

from shapespec.report.findings import Report
from shapespec.report.text import format_bytes, format_flops, format_seconds, plural

# Of the step time, on the published runs that were not calibrated on: see docs/planning.md.
MEDIAN_ERROR = 0.09


def publish(report: Report) -> None:
    """Once the ranks are merged and the job's length is known."""
    cost = report.details.get("cost")
    if cost is None:
        return
    if report.status != "ok" and cost["unit"] != "step":  # it ended before a whole one
        del report.details["cost"]
        return
    each = {"step": "a step", "batch": "a batch", "run": "in all"}[cost["unit"]]
    each += " on the busiest GPU" * (cost["gpus"] > 1)
    line = f"{format_flops(cost['flops_per_step'])} {each}"
    if cost["communication_bytes"]:
        line += f", and {format_bytes(cost['communication_bytes'])} communicated"
    lines = [line] if cost["flops_per_step"] or cost["communication_bytes"] else []
    if "step_seconds" in cost:
        time = f"about {format_seconds(cost['step_seconds'])} on {cost['gpu']}"
        lines.append(time + ", if the job were moved to it" * (not cost["uses_gpu"]))
        steps = report.details.get("coverage", {}).get("total_steps")
        if steps and cost["unit"] == "step":
            seconds = steps * cost["step_seconds"]
            hours = cost["gpu_hours"] = seconds * cost["gpus"] / 3600
            amount = f"{hours:,.0f}" if hours >= 100 else f"{hours:.2g}"
            lines.append(
                f"{plural(steps, 'step')} take about {format_seconds(seconds)}, "
                f"or {amount} GPU-hours, without evaluation and waiting for data"
            )
        other = "torch.compile" if cost["is_eager"] else "XLA"
        cost["is_eager"] &= not report.details.get("compile", {}).get("graphs")
        cost["median_error"] = MEDIAN_ERROR if cost["is_eager"] else None
        lines.append(
            "an estimate for eager execution, with a median error of "
            f"{MEDIAN_ERROR:.0%} on published runs of one card"
            if cost["is_eager"]
            else f"an estimate with the constants of eager torch, not compared with runs of {other}"
        )
    sections = report.sections
    first: dict[str, list[str]] = {
        title: sections[title] for title in ("ranks", "memory") if title in sections
    }
    report.sections = {**first, "cost": lines, **sections}
