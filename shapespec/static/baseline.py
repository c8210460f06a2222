"""A baseline: the findings that a project has put up with, so that only new ones fail it.

A finding is known by its file, its code and the text of its line, so it may move.
"""

from __future__ import annotations

import linecache
import os
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from shapespec.core.errors import UsageError
from shapespec.report.findings import Finding
from shapespec.static.stored import Stored

_KEYS = ("file", "code", "source", "check")

Entry = tuple[str, ...]


class Baseline:
    def __init__(self, file: Path, *, update: bool) -> None:
        if not file.exists() and not update:
            raise UsageError(f"there is no baseline {file}; write it with --update")
        self._stored = Stored(file, "baseline", "findings", f"--baseline {file} --update")
        self._root = file.resolve().parent
        listed = self._stored.read([])
        if not isinstance(listed, list) or not all(map(_is_entry, listed)):
            raise self._stored.damaged(f'its "findings" are no list of {", ".join(_KEYS)}')
        self._entries: list[Entry] = [tuple(each[key] for key in _KEYS) for each in listed]

    def new_among(self, findings: Sequence[Finding]) -> list[Finding]:
        known, new = Counter(entry[:-1] for entry in self._entries), []
        for finding in findings:
            known[self._key(finding)] -= 1
            new += [finding] * (known[self._key(finding)] < 0)
        return new

    def gone(self, findings: Sequence[Finding], ran: Collection[str]) -> int:
        known = Counter(entry[:-1] for entry in self._entries if entry[-1] in ran)
        return (known - Counter(map(self._key, findings))).total()

    def record(self, found: Sequence[tuple[str, Finding]], ran: Collection[str] | None) -> None:
        """Each finding comes with its check's name. If only some `ran`, other entries stay."""
        new = [(*self._key(finding), check) for check, finding in found]
        again = {entry[:-1] for entry in new}
        others = [] if ran is None else [e for e in self._entries if e[-1] not in ran]
        self._entries = sorted([*new, *(entry for entry in others if entry[:-1] not in again)])
        self._stored.write([dict(zip(_KEYS, entry, strict=True)) for entry in self._entries])

    def name_of(self, check: str, file: str | None) -> str:
        return f"{self._relative(file)}::{check}"

    def _key(self, finding: Finding) -> Entry:
        source = linecache.getline(finding.file or "", finding.line or 0)
        if not source or not str(finding.file).lower().endswith(".py"):
            source = " ".join([finding.message, *finding.notes])
        return self._relative(finding.file), finding.code, " ".join(source.split())

    def _relative(self, file: str | None) -> str:
        return Path(os.path.relpath(os.path.realpath(file), self._root)).as_posix() if file else ""


def _is_entry(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in _KEYS)
