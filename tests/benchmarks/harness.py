"""Timing two pieces of work beside each other."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial


@dataclass
class Comparison:
    """`ours` should be at least `target` times as fast as `theirs`; None only reports."""

    work: str
    peer: str
    ours: Callable[[], object]
    theirs: Callable[[], object]
    target: float | None = None
    rounds: int = 7
    # For something other than time, such as bytes: each side returns its own cost in this unit.
    unit: str | None = None
    # Work that stays in this process can take `time.process_time`, which a busy machine spares.
    clock: Callable[[], float] = time.perf_counter


def growth(work, large, small, **options):
    """`large` is ten times the work of `small`, and should cost at most 12.5 times as much."""

    def ten_small():
        costs = [small() for _ in range(10)]
        return sum(costs) if options.get("unit") else None

    return Comparison(work, "ten runs at a tenth", large, ten_small, 0.8, **options)


def timed(work):
    """For work that is too long to warm up: as a side with the unit "s"."""
    return lambda: _seconds(work, 1)


def measure(comparison):
    """The best cost of each side over interleaved rounds, after a warm-up."""
    sides = comparison.ours, comparison.theirs
    if comparison.unit:
        rounds = [[side() for side in sides] for _ in range(comparison.rounds)]
    else:
        seconds = partial(_seconds, clock=comparison.clock)
        repeats = [max(1, int(0.03 / seconds(side, 1, warm_up=True))) for side in sides]
        rounds = [list(map(seconds, sides, repeats)) for _ in range(comparison.rounds)]
    ours, theirs = zip(*rounds, strict=True)
    return min(ours), min(theirs)


def _seconds(work, repeats, warm_up=False, clock=time.perf_counter):
    if warm_up:
        work()
    start = clock()
    for _ in range(repeats):
        work()
    return max(clock() - start, 1e-9) / repeats
