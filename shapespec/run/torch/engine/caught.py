"""Errors that the script catches, and that would still ruin a real run."""

from __future__ import annotations

from collections import Counter

from shapespec.core.errors import InconclusiveError
from shapespec.report.locations import Location, user_location
from shapespec.run.kernel.session import Session, diagnosis_of
from shapespec.run.torch.engine.messages import code_for

_REPEATS = 3  # fewer may be a script's way to probe what works
_MAX_PLACES = 100


class CaughtErrors:
    def __init__(self) -> None:
        self._counts: Counter[Location] = Counter()
        self._first: dict[Location, tuple[str, str, bool]] = {}

    def notice(self, error: Exception, *, on_gpu: bool) -> None:
        if isinstance(error, InconclusiveError) or len(self._first) >= _MAX_PLACES:
            return
        where, known = user_location(), diagnosis_of(error)
        code = known.code if known else code_for(error) or "exception"
        is_device_assert = on_gpu and known is not None and code == "index-range"
        self._counts[where] += 1
        self._first.setdefault(where, (code, str(error), is_device_assert))

    def report(self, session: Session) -> None:
        """An error that ended the run has its finding already, so adding it again does nothing."""
        if any(finding.code == "unconfirmed" for finding in session.report.findings):
            return
        for where, (code, message, is_device_assert) in self._first.items():
            if is_device_assert:
                note = "the script catches this, but after a device-side assert no CUDA call works"
                session.add("error", code, message, notes=(note,), location=where)
            elif self._counts[where] >= _REPEATS and not (
                session.budget.steps or session.budget.backwards
            ):
                note = f"the script caught this {self._counts[where]:,} times, and never trained"
                session.add("warning", code, message, notes=(note,), location=where)
