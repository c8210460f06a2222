"""One module for each question that a dry run answers, fed by the engines' events.

Each has `listen(session)`, and is found by being in this folder. None imports a framework when it
is loaded.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from types import ModuleType

from shapespec.report.findings import Finding, Report, ReportPart
from shapespec.run.kernel.session import Session


@cache
def modules() -> list[ModuleType]:
    return [import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]


def install(session: Session) -> None:
    for module in modules():
        module.listen(session)


def compare(notes: Mapping[int, Mapping[str, object]], report: Report) -> list[Finding]:
    """An analysis may leave `session.notes[__name__]`; its `compare` gets those of all ranks.

    It gives findings, which are returned, and parts for the report, which are added to it.
    """
    findings: list[Finding] = []
    for name in sorted({name for left in notes.values() for name in left}):
        by_rank = {rank: left[name] for rank, left in notes.items() if name in left}
        for found in import_module(name).compare(by_rank):
            if isinstance(found, ReportPart):
                found.add_to(report)
            else:
                findings.append(found)
    return findings
