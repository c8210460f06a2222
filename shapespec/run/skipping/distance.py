"""Whether a training loop is ready for a jump, and how far that may go."""

from __future__ import annotations

import math
from itertools import takewhile
from weakref import WeakKeyDictionary

from shapespec.run.kernel.session import Session
from shapespec.run.loaders.passes import Pass
from shapespec.run.loaders.records import Records
from shapespec.run.skipping import iterators
from shapespec.run.skipping.clock import Clock
from shapespec.run.skipping.conditions import Conditions
from shapespec.run.skipping.progress import Cycle, History, Loop
from shapespec.run.skipping.state import Path, Slot

MIN_SKIP = 2
_SEEN_OPENINGS = 3
MAX_WAITS = 4  # cycles, after which a new pace is the usual one


def is_settling(
    conditions: Conditions, now: int, history: History, slots: dict[Path, Slot]
) -> bool:
    """A test has just changed sides, and maybe a counter's pace: once, or from now on?"""
    if (cycle := history.cycle) is None:
        return False
    gap = cycle[1]
    turned = [t for t in conditions.moving() if t.changes]
    if any(t.changes[-1] >= now - gap and t.formula.is_threshold for t in turned):
        return True
    is_recent = any(t.changes[-1] >= now - (MAX_WAITS + 1) * gap for t in turned)
    return is_recent and history.has_just_bumped(slots)


def reading_rates(records: Records, loop: Loop, conditions: Conditions) -> dict[Pass, int]:
    """The batches that the last cycle took from each loader."""
    rates = {}
    before, loop.given = loop.given, WeakKeyDictionary()
    for each in list(records.running):
        loop.given[each] = each.given
        if before is None or each not in before:
            loop.openings[each.name] = loop.openings.get(each.name, 0) + 1
        # Once the loop has been seen to open a loader anew, its ends are nothing new, unless the
        # loop may be counting them.
        elif each.given > before[each] and (
            loop.openings[each.name] < _SEEN_OPENINGS or _ends_by_rare_count(conditions)
        ):
            rates[each] = each.given - before[each]
    return rates


def _ends_by_rare_count(conditions: Conditions) -> bool:
    return any(test.formula.ends_loop and test.counts_rarely for test in conditions.moving())


def has_more(conditions: Conditions, clock: Clock, histories: dict[Loop, History]) -> bool:
    """Whether the training loops, outermost first, have anything new ahead."""
    tests = conditions.tests.values()
    for place, (loop, history) in enumerate(histories.items()):
        has_end = iterators.turns_left(loop.iterator) != math.inf or loop.given
        if has_end and (not place or not history.has_ended):
            return True
        if loop.boundaries < 3 and (tests or not loop.boundaries):
            return True
    by_clock = clock.readings and any(test.moves for test in tests)
    return bool(by_clock) or conditions.next_visit() < math.inf


def cycles_to_skip(
    session: Session,
    conditions: Conditions,
    loops: list[Loop],
    loop: Loop,
    cycle: Cycle,
    rates: dict[Pass, int],
) -> float:
    """Up to the next visit, the loop's last turn or a loader's last batch."""
    (turns, steps), now = cycle, session.budget.position
    limits = [(conditions.next_visit(cycle=steps) - 1 - now) / steps]
    limits.append(iterators.most_turns(loop.iterator) / turns - 1)
    end = min(now + limits[1] * steps, conditions.next_visit(only_exits=True))
    has_end = end < math.inf
    outer = takewhile(lambda each: each is not loop, loops)
    if has_end and all(iterators.turns_left(each.iterator) == 0 for each in outer):
        limits.append((conditions.last_visit(int(end)) - 1 - now) / steps)
    if loop.is_outer and iterators.reads_few_items(loop.iterator):
        return 0
    if len(rates) == 1 and (passes := _whole_passes(conditions, loop, rates, min(limits))):
        return passes
    for own, rate in rates.items():
        if own.left is not None:
            limits.append(own.left / rate - 1)
        elif has_end:
            session.assume(f"{own.name} was taken to last until the loop's own end")
        elif own.surely_left >= rate * (MIN_SKIP + 1):
            limits.append(own.surely_left / rate - 1)
        else:
            return math.inf
    if min(limits) == math.inf:
        # Only reading on would show the end of such an iterator.
        return 1 << 40 if iterators.turns_left(loop.iterator) is None else math.inf
    return int(min(*limits, iterators.farthest_seek(loop.iterator) / turns))


def _whole_passes(conditions: Conditions, loop: Loop, rates: dict[Pass, int], most: float) -> int:
    """The cycles in as many passes as fit, where a loop has been seen to count its passes."""
    ((own, rate),) = rates.items()
    is_foreseen = conditions.next_visit(only_exits=True) < math.inf
    if not (is_foreseen and own.length and iterators.can_seek(loop.iterator)):
        return 0
    period = math.lcm(own.length, rate) // rate
    return int(most // period) * period if loop.openings[own.name] > _SEEN_OPENINGS else 0
