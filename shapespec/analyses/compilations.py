"""What `torch.compile` makes of a job: its graphs, their breaks, and its recompiles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from shapespec.report.locations import Location
from shapespec.report.text import plural
from shapespec.run.kernel.events import Compilation, Conclude
from shapespec.run.kernel.session import Session

_MAX_SHOWN = 20


def listen(session: Session) -> None:
    compilations: list[Compilation] = []
    session.events.on(Compilation, compilations.append)
    session.events.at(Conclude, lambda: _report(session, compilations))


def _report(session: Session, compilations: list[Compilation]) -> None:
    if not compilations:
        return
    breaks = dict.fromkeys(each.graph_break for each in compilations if each.graph_break)
    again = [(each.called_at, each.failed_guard) for each in compilations if each.failed_guard]
    data: dict[str, Any] = {
        "graphs": sum(each.graphs for each in compilations),
        "breaks": [{**where._asdict(), "reason": reason} for where, reason in breaks],
        "recompiles": [{**where._asdict(), "reason": reason} for where, reason in again],
    }
    unchecked = len({each.source for each in compilations if not each.is_checked})
    session.report.details["compile"] = data
    session.report.sections["compile"] = list(_lines(data, unchecked))


def _lines(data: dict[str, Any], unchecked: int) -> Iterator[str]:
    counts = [plural(data["graphs"], "graph"), plural(len(data["breaks"]), "graph break")]
    counts.append(plural(len(data["recompiles"]), "recompile"))
    counts += [f"{plural(unchecked, 'function')} not checked"] * bool(unchecked)
    yield f"{', '.join(counts)}; Inductor's own failures are not found"
    for title, key in ("break", "breaks"), ("recompile", "recompiles"):
        entries = Counter((Location(x["file"], x["line"]), x["reason"]) for x in data[key])
        for (where, reason), count in list(entries.items())[:_MAX_SHOWN]:
            yield f"{title} at {where}: {reason}" + f" ({count} times)" * (count > 1)
        if len(entries) > _MAX_SHOWN:
            yield f"and {len(entries) - _MAX_SHOWN} more {key}, which --json lists"
