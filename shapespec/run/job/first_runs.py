"""The numbers that each of the job's tests read when it first ran, to compare between ranks."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any, NamedTuple

from shapespec.report.locations import Location
from shapespec.run.job.formulas import Formula

_MAX_RUNS = 8  # of one test, which several lines may call
_MAX_TESTS = 20_000


class FirstRun(NamedTuple):
    formula: Formula
    operands: list[Any]  # whole numbers; the last is a list of them in a test of membership


# A test's line and column, and the line that called its function.
TestPlace = tuple[Location, int, Location]


class FirstRuns:
    def __init__(self) -> None:
        self.found: dict[TestPlace, FirstRun] = {}
        self._runs = Counter[Formula]()
        self._partial: dict[Formula, list[Any]] = {}

    def operand(self, formula: Formula, index: int, number: Any, depth: int) -> bool:
        """Whether the test is still of interest. Its frame is `depth` above the caller's."""
        if self._runs[formula] >= _MAX_RUNS:
            return False
        operands = self._partial.setdefault(formula, [])
        operands[index:] = [number]
        if index + 1 == len(formula.operands):
            self._runs[formula] += 1
            is_whole = len(operands) == index + 1 and all(type(x) in (int, list) for x in operands)
            if is_whole and not formula.is_rounded and len(self.found) < _MAX_TESTS:
                first, caller = formula.operands[0], sys._getframe(depth + 1).f_back
                called_at = Location(caller.f_code.co_filename, caller.f_lineno) if caller else None
                place = Location(formula.file, first.lineno), first.col_offset
                self.found.setdefault(
                    (*place, called_at or Location()), FirstRun(formula, operands[:])
                )
        return True
