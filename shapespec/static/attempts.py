"""Trying one case, and what came of it."""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass, field, replace

from shapespec.contracts.building import CannotBuildError
from shapespec.contracts.errors import ContractError
from shapespec.contracts.patterns import Pattern
from shapespec.report.codes import ERRORS, INCONCLUSIVE
from shapespec.report.findings import Finding
from shapespec.report.locations import Location, error_location
from shapespec.run.kernel.releases import UnsupportedReleaseError
from shapespec.shapes.branches import OneSideError
from shapespec.static.arrays import Values
from shapespec.static.budget import raise_if_out_of_memory
from shapespec.static.calling import Caller, Case
from shapespec.static.failures import finding_for
from shapespec.static.given import GivenError
from shapespec.static.refusals import (
    is_about_shapes,
    is_about_the_setup,
    may_follow_from,
    reads_our_tracer,
)

_NEEDS_VALUES = ("unknown-value", "unsupported")
_WHATEVER_THE_VALUES = (AttributeError, NameError, TypeError)


class Unsuited(CannotBuildError):
    """The code refuses what it was built or called with, whatever the arrays are."""


@dataclass
class Attempt:
    case: Case
    failure: Finding | None = None
    error: BaseException | None = None
    lines: int = 0  # of the user's that have run, which says how far the call got
    has_returned: bool = False
    harmless: list[Finding] = field(default_factory=list)  # see `Breach.is_harmless`
    warnings: list[Finding] = field(default_factory=list)
    called: set[Location] = field(default_factory=set)  # the annotated functions that it ran


class Attempts:
    """Once shapes alone have not been enough, the function gets drawn values."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self.needs_values: Finding | None = None

    def of(self, case: Case) -> Attempt:
        if self.needs_values is None:
            attempt = self._run(case, "unknown")
            is_open = attempt.failure is not None and attempt.failure.code in _NEEDS_VALUES
            if not is_open or isinstance(attempt.error, OneSideError):
                return attempt
            self.needs_values = attempt.failure
        drawn = self._run(case, "drawn")
        # Ints may be lengths or counts, which have to agree with the sizes of other arrays.
        has_ints = any(_holds_ints(pattern) for _, pattern in self._caller.plan(case).paths)
        if drawn.failure is None or (drawn.failure.code == "contract" and not has_ints):
            return drawn
        # The code may count on values that we did not draw, such as equally many in each row.
        other = self._run(case, "ones")
        if other.failure is None or (other.failure.code == "contract" and not has_ints):
            return other
        error, is_same = drawn.error, drawn.failure.message == other.failure.message
        is_sure = error is None or isinstance(error, _WHATEVER_THE_VALUES) or is_about_shapes(error)
        recurs = is_same if has_ints else other.lines <= drawn.lines
        if drawn.failure.severity != "error" or (is_sure and recurs):
            return drawn
        assert self.needs_values is not None
        note = f"with drawn values: {drawn.failure.message.partition(chr(10))[0]}"
        return replace(drawn, failure=replace(self.needs_values, notes=(note,)))

    def _run(self, case: Case, values: Values) -> Attempt:
        watcher, own = self._caller.watcher, self._caller.target.location
        attempt, notes = Attempt(case), []
        try:
            notes = self._caller.call(case, values).warnings
        except (CannotBuildError, GivenError):
            if watcher.failure is None:
                raise
        except (Exception, SystemExit) as error:
            if watcher.failure is None:
                attempt.failure, attempt.error = self.explain(error, case), error
        self._caller.absences.raise_if_to_blame(watcher.failure and watcher.failure.message)
        reached = watcher.breach or watcher
        attempt.lines, attempt.has_returned = reached.lines, reached.has_returned
        attempt.called = set(watcher.called)
        attempt.harmless = [each.finding for each in watcher.breaches if each.is_harmless]
        attempt.failure = watcher.failure or attempt.failure
        for code, message, at in notes:
            where = at if at.file == own.file else own
            finding = Finding("error" if code in ERRORS else "warning", code, message, *where)
            if code in ERRORS or code in INCONCLUSIVE:
                attempt.failure = attempt.failure or finding
            else:
                attempt.warnings.append(finding)
        return attempt

    def explain(self, error: BaseException, case: Case) -> Finding:
        caller = self._caller
        if isinstance(error, UnsupportedReleaseError):
            raise error
        raise_if_out_of_memory(error)
        caller.absences.raise_if_to_blame(error)
        for path, what in caller.plan(case).made_up.items():
            if may_follow_from(error, what):
                raise CannotBuildError(
                    f"its annotations leave the {what} of {path} open: {error!r}"
                )
        kinds = {each.kind for each in caller.contract.signature.parameters.values()}
        if inspect.Parameter.VAR_POSITIONAL in kinds and re.search("missing.*argument", str(error)):
            raise CannotBuildError(f"its annotations leave its arguments open: {error!r}")
        if is_about_the_setup(error):
            raise Unsuited(f"it does not run as it is set up: {type(error).__name__}: {error}")
        if reads_our_tracer(error) and not caller.is_jitted:
            message = "it reads an array's values, and only shapes are known"
            return Finding("warning", "unknown-value", message, *error_location(error))
        in_stream = isinstance(error, ContractError)
        return finding_for(error, caller.watcher.last_exit if in_stream else caller.target.location)


def _holds_ints(pattern: Pattern) -> bool:
    return any("int" in dtype for dtype in pattern.dtypes.typical()[:1])
