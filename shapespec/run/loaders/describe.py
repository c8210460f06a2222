"""A loader's spec and coverage, as JSON data and as lines for people."""

from __future__ import annotations

from typing import Any

from shapespec.core.trees import format_path
from shapespec.report.text import plural
from shapespec.run.loaders.summary import Summary, dim_bounds, spec_texts

_MAX_FIELD_LINES = 16


def loader_data(
    name: str, summary: Summary, batch_size: int | None, coverage: dict[str, Any]
) -> dict[str, Any]:
    spec = summary.joined(batch_size)
    return {
        "name": name,
        "spec": spec_texts(spec) if summary.count else {},
        "alternatives": summary.alternatives(spec),
        "dims": {name: list(bounds) for name, bounds in dim_bounds(spec).items()},
        "ranges": {format_path(path, "batch"): list(ends) for path, ends in summary.ranges.items()},
        "variants": len(summary.variants),
        "coverage": coverage,
    }


def loader_lines(data: dict[str, Any]) -> list[str]:
    coverage = data["coverage"]
    length, read = coverage["length"], coverage["read"]
    extent = f"{read:,} of {plural(length, 'batch', 'batches')}" if length is not None else ""
    head = f"{data['name']}: read {extent or plural(read, 'batch', 'batches')}"
    if "given" in coverage:
        head += f", the loop got {coverage['given']:,}"
    if read:
        head += {
            "read": "" if read == length else "; the last was read",
            "inferred": "; the last was inferred from the length",
            "not reached": "; the end was not reached",
        }[coverage["last_batch"]]
    lines = []
    for path, text in list(data["spec"].items())[:_MAX_FIELD_LINES]:
        ends = data["ranges"].get(path)
        lines.append(f"  {path}: {text}" + (f", values {ends[0]}..{ends[1]}" if ends else ""))
    if len(data["spec"]) > _MAX_FIELD_LINES:
        lines.append(f"  and {len(data['spec']) - _MAX_FIELD_LINES:,} more fields")
    bounded = ((name, *ends) for name, ends in data["dims"].items() if ends[1] is not None)
    if bounds := [f"{name} in {low}..{high}" for name, low, high in bounded]:
        lines.append(f"  where {', '.join(bounds[:_MAX_FIELD_LINES])}")
    if samples := coverage.get("samples"):
        read, total = samples["read"], samples["total"]
        share = f"{100 * read // total}%" if 100 * read >= total else "under 1%"
        found = plural(len(samples["odd"]), "odd one")
        lines.append(f"  scanned {read:,} of {plural(total, 'sample')} ({share}) and found {found}")
    if repeats := coverage.get("repeated_samples"):
        lines.append(f"  slow to build, so {plural(repeats, 'sample')} were copies of others")
    return [head, *lines]
