"""Following both sides of each branch on an unknown value, as on whether a mask is all ones."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

from shapespec.core.errors import InconclusiveError, ShapeSpecError
from shapespec.core.trees import leaves_with_paths
from shapespec.report.locations import PACKAGE_ROOT, Location, calling_frame, location_of
from shapespec.run.job.attribution import is_raise

_MAX_PATHS = 16
_MAX_VISITS = 256  # of one branch in one call; more, and it is a loop's


class OneSideError(InconclusiveError):
    """A call raises on one side of a branch, which real values may never take."""


def on_every_path(call: Callable[[], Any], asked: Any) -> Any:
    """What `call` returns, if that is the same on each path that it does not itself refuse.

    A line takes the same side throughout a call, so a stack of like layers adds no paths.
    The backend calls `asked.decide` at each branch.
    """
    pending: list[dict[Location, bool]] = [{}]
    results: list[tuple[dict[Location, bool], Any]] = []
    refusals: list[Exception] = []
    while pending:
        sides, visits = pending.pop(), Counter[Location]()

        def decide(sides: Any = sides, visits: Counter[Location] = visits) -> bool:
            where = location_of(calling_frame())
            visits[where] += 1
            if visits[where] > _MAX_VISITS or len(results) + len(refusals) >= _MAX_PATHS:
                raise InconclusiveError(f"the branch at {where} needs an abstract tensor's values")
            if where not in sides:
                pending.append({**sides, where: True})
            return bool(sides.setdefault(where, False))

        outer, asked.decide = asked.decide, decide
        try:
            results.append((sides, call()))
        except Exception as error:
            if not visits or isinstance(error, ShapeSpecError):
                raise
            refusals.append(error)
        finally:
            asked.decide = outer
    if not results:
        raise next((error for error in refusals if not _is_deliberate(error)), refusals[0])
    sides, first = results[0]
    needs = f"the branch at {next(iter(sides), '')} needs the values of an abstract tensor"
    for slip in (error for error in refusals if not _is_deliberate(error)):
        raise OneSideError(f"{needs}, and one side raises {slip!r}") from slip
    for _, other in results[1:]:
        if _comparable(other) != _comparable(first):
            raise InconclusiveError(f"{needs}: one side gives {first}, and the other {other}")
    return first


def _comparable(result: object) -> str:
    leaves = leaves_with_paths(result)
    return repr([(path, type(x) if " at 0x" in repr(x) else x) for path, x in leaves])


def _is_deliberate(error: Exception) -> bool:
    """The code checks its input's values, and no shape comes of that."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_raised = isinstance(error, AssertionError) or is_raise(error)
    return is_raised and not frame.f_code.co_filename.startswith(PACKAGE_ROOT)
