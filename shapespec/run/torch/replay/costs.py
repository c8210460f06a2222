"""What a piece of work costs, noted while it is traced and told again when it is replayed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from shapespec.run.kernel.events import Replay, Work
from shapespec.run.torch.engine.runtime import DeviceMemory, current

SAME_PEAK = 1.001  # many jobs keep a few bytes of each step


@dataclass
class Costs:
    ops: int
    work: list[Work]
    extra_bytes: dict[DeviceMemory, int]  # the most, above what was in use at the start

    @classmethod
    def of(cls, action: Callable[[], object]) -> Self:
        run, events = current.run, current.run.session.events
        costs, ops_before = cls(0, [], {}), run.session.budget.ops
        before = {memory: (memory.live, memory.peak) for memory in run.memories.values()}
        for memory in before:
            memory.peak = memory.live
        events.on(Work, note := costs.work.append)
        try:
            action()
        finally:
            events.off(note)
            for memory, (live, peak) in before.items():
                costs.extra_bytes[memory] = memory.peak - live
                memory.peak = max(peak, memory.peak)
        costs.ops = run.session.budget.ops - ops_before
        return costs

    @property
    def would_peak(self) -> bool:
        """Such work is traced, so that the report can say what its memory is for."""
        needs = self.extra_bytes.items()
        return any(memory.live + extra > memory.peak * SAME_PEAK for memory, extra in needs)

    def repeat(self, ops_done: int = 0, effort: int = 1) -> None:
        session = current.run.session
        session.budget.count_ops(max(self.ops - ops_done, 0), effort)
        session.events.emit(Replay())
        for listener in session.events.listeners_of(Work):
            for work in self.work:
                listener(work)
