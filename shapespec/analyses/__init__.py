"""One module for each question that a dry run answers, fed by the engines' events.

Each has `listen(session)`, and is found by being in this folder. None imports a framework when it
is loaded.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from importlib import import_module

from shapespec.report.findings import Finding
from shapespec.run.kernel.session import Session


def install(session: Session) -> None:
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}").listen(session)


def compare(notes: Mapping[int, Mapping[str, object]]) -> list[Finding]:
    """An analysis may leave `session.notes[__name__]`; its `compare` gets those of all ranks."""
    findings: list[Finding] = []
    for name in sorted({name for left in notes.values() for name in left}):
        by_rank = {rank: left[name] for rank, left in notes.items() if name in left}
        findings += import_module(name).compare(by_rank)
    return findings
