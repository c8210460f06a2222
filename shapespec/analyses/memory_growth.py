"""GPU memory that rises with each step, in a job that is long enough to run out of it.

Live bytes are compared from step to step, which costs nothing. Only after several rises in a row
are the job's variables measured, at two steps, to find the one that grows; then its lines are
watched until one adds to that variable, and the source says for how many steps that goes on.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from types import FrameType

from shapespec.report.locations import Location
from shapespec.report.text import format_bytes
from shapespec.run.events import Allocation, Batch, Finish, Release, Step
from shapespec.run.keeping.holders import GrowthTrace, Holder, holders
from shapespec.run.keeping.horizon import Horizon, Pace, horizon
from shapespec.run.late.jumps import Jumps
from shapespec.run.loaders import frames, loops
from shapespec.run.session import Session

_RISES = 3
_MAX_STEPS = 10**7  # slower growth is not looked into
_MIN_RATE = 4096
_HELP = "keep numbers (.item()) or copies on the host (.detach().cpu()), or keep only a few"


def listen(session: Session) -> None:
    growth = _Growth(session)
    session.events.on(Allocation, growth.allocate)
    session.events.on(Release, growth.release)
    session.events.on(Batch, growth.batch)
    session.events.on(Step, growth.step)
    session.events.at(Finish, growth.report)
    session.patches.callback(growth.stop_tracing)


@dataclass
class _Leak:
    holder: Holder
    rate: float  # bytes a step
    has_graph: bool
    step: int
    peak: int  # at that step
    size: int  # of the holder, at the latest step
    location: Location | None = None
    horizon: Horizon | None = None
    was_emptied: bool = False


class _Growth:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._live: dict[str, int] = {}
        self._peak = self._batches = 0
        self._epoch_batches: int | None = None
        # Live bytes, batches and backward passes at each step of the present rise.
        self._history: list[tuple[int, int, int]] = []
        self._step = -1
        self._sizes: dict[tuple[int, str], int] | None = None
        self._leak: _Leak | None = None
        self._trace: GrowthTrace | None = None
        self._searches = 0

    def allocate(self, allocation: Allocation) -> None:
        if (device := allocation.device) not in ("cpu", "meta"):
            live = self._live[device] = self._live.get(device, 0) + allocation.nbytes
            if live > self._peak:
                self._peak = live

    def release(self, release: Release) -> None:
        if release.allocation.device in self._live:
            self._live[release.allocation.device] -= release.allocation.nbytes

    def batch(self, batch: Batch) -> None:
        self._batches, self._epoch_batches = self._batches + 1, batch.length

    def step(self, _: Step) -> None:
        budget = self._session.budget
        if budget.steps == self._step:  # another optimizer of the same step
            return
        self._step = budget.steps
        if (leak := self._leak) is not None:
            if self._step > leak.step + 1:
                self.stop_tracing()
            before, leak.size = leak.size, leak.holder.size()
            leak.was_emptied |= leak.size < before
            return
        live = max(self._live.values(), default=0)
        if self._history and live <= self._history[-1][0]:
            self._history, self._sizes = [], None
        self._history.append((live, self._batches, budget.backwards))
        if len(self._history) > _RISES + 1 and self._searches < 2 * _RISES:
            self._search()

    def _search(self) -> None:
        first, last = self._history[-_RISES - 1], self._history[-1]
        rate, batches, backwards = ((b - a) / _RISES for a, b in zip(first, last, strict=True))
        if rate < max(_MIN_RATE, self._capacity / _MAX_STEPS):
            return
        self._searches += 1
        found = holders()
        before, self._sizes = self._sizes or {}, {key: found[key].size() for key in found}
        gains = {found[k]: size - before[k] for k, size in self._sizes.items() if k in before}
        weights = {holder: holder.newest_bytes(gain) for holder, gain in gains.items() if gain > 0}
        holder = max(weights, key=weights.__getitem__, default=None)
        if holder is None or not any(weights[holder]):
            return
        own, has_graph = weights[holder]
        if not has_graph and 2 * own < rate and len(weights) == 1:
            rate = max(own, 1)  # the rest is kept by something that we can't see
        leak = self._leak = _Leak(holder, rate, has_graph, self._step, self._peak, holder.size())
        epoch = self._epoch_batches / batches if batches and self._epoch_batches else None
        lengths = self._session.extension(Jumps).lengths()
        around = {
            loop: lengths.get((frame.f_code.co_filename, loop.lineno))
            for frame in frames.user_frames()
            for loop in loops.loops_around(frame.f_code.co_filename, frame.f_lineno)
        }
        pace = Pace(gains[holder], epoch, 1 / max(backwards, 1), around)
        self._trace = GrowthTrace(holder, partial(_locate, leak, pace))

    def stop_tracing(self) -> None:
        if self._trace is not None:
            self._trace.close()

    @property
    def _capacity(self) -> int:
        return self._session.max_memory or self._session.card.memory

    def report(self) -> None:
        self.stop_tracing()
        leak, self._leak = self._leak, None
        if leak is None or leak.horizon is None or leak.peak > self._capacity:
            return
        steps, if_emptied = leak.horizon
        if if_emptied is not None:
            steps = min(steps, if_emptied if leak.was_emptied else 0)
        full_at = leak.step + math.ceil((self._capacity - leak.peak) / leak.rate)
        if full_at > steps:
            return
        kept = "tensors and the graph behind them" if leak.has_graph else "arrays"
        notes = [f"`{'.'.join(leak.holder.names)}` keeps {kept} from every step"]
        if steps < math.inf:
            needed = leak.peak + leak.rate * (steps - leak.step)
            notes.append(f"after {steps:,.0f} steps the job would need {format_bytes(needed)}")
        message = (
            f"GPU memory grows by {format_bytes(leak.rate)} with each step, so "
            f"{format_bytes(self._capacity)} run out at about step {full_at:,}"
        )
        self._session.add(
            "warning", "memory-growth", message, notes=(*notes,), help=_HELP, location=leak.location
        )


def _locate(leak: _Leak, pace: Pace, stack: list[tuple[FrameType, int]]) -> None:
    leak.location = Location(stack[0][0].f_code.co_filename, stack[0][1])
    leak.horizon = horizon(leak.holder, stack, pace)
