"""What could stop a variable from growing in the turns that a run leaves out."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from itertools import islice
from typing import Any

import numpy as np

from shapespec.core.objects import has_array_class
from shapespec.run.isolation.trials import Trials
from shapespec.run.keeping.holders import Holder
from shapespec.run.keeping.weights import size_of
from shapespec.run.kernel.session import Session
from shapespec.run.skipping.conditions import Conditions, Test

_MAX_LENGTH, _MAX_TURNS, _RECENT = 1 << 17, 1 << 18, 4


def may_be_bounded(value: Any) -> bool:
    """An array that is cut from another may be a window. Keys that don't rise may come again."""
    if has_array_class(value):
        return any(getattr(value, name, None) is not None for name in ("base", "_base"))
    keys = map(repr, islice(reversed(value), _RECENT)) if isinstance(value, dict) else ()
    order = [(len(key), key) for key in keys]
    return order != sorted(order, reverse=True)


def is_cut_back(session: Session, holder: Holder, length: int, event: object, fill: bool) -> bool:
    """Whether a list that had this length would be shorter a turn later, as by `del kept[:-9]`.

    A copy of the run tries it, from `event` to the next of its kind. Without `fill` the new items
    are None, so that the copy can't join them into a real array.
    """
    read, trials, length = holder.reader(), session.extension(Trials), min(length, _MAX_LENGTH)
    if not isinstance(value := read(), (list, deque)) or not value or not trials.can_start:
        return (getattr(value, "maxlen", None) or math.inf) < length
    if (outcome := trials.start()) is not None:
        return bool(outcome.answer)
    items = [value[-1] if fill else None] * (length - len(value)) + list(value)
    value.clear()
    value.extend(items)
    trials.answer = lambda: size_of(read()) < length
    session.events.on(type(event), lambda later: None if later is event else trials.end())
    return False


def turns_until_news(conditions: Conditions, *, between_steps: bool) -> float:
    """Until a test that no jump will visit comes out as it never has, and so may do anything.

    Those are the tests of a loop between two steps, or else those whose numbers a jump left behind.
    """
    runs: dict[object, list[Test]] = defaultdict(list)
    for key, test in conditions.tests.items():
        if test.steps[-1] == conditions.now if between_steps else test.was_surprising:
            runs[key[:2] if isinstance(key, tuple) and between_steps else key].append(test)
    soonest, turns = math.inf, np.arange(1, _MAX_TURNS)
    for tests in runs.values():
        start, last = -1 if between_steps else 0, tests[-1]
        rows = [
            row for t in tests for row in zip(*(s.values[start:] for s in t.operands), strict=True)
        ]
        seen = np.array(rows, float).T
        paces = np.median(np.diff(seen[:, -_RECENT:]), axis=1) if len(rows) > 2 else np.zeros(1)
        if paces.any() and not (paces % 0.5).any():  # counters, and not scores
            ahead = seen[:, -1:] + paces[:, None] * turns
            values = list(np.hstack([seen, ahead]))
            outcomes = last.formula.outcomes(last.with_members(values))
            news = np.flatnonzero(~np.isin(outcomes[len(rows) :], outcomes[: len(rows)]))
            soonest = min([soonest, *news[:1] + 1])
    return soonest
