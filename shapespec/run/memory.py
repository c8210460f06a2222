"""Live bytes on each device over time, and what they were for at the peak."""

from __future__ import annotations

from collections import Counter
from typing import Any

from shapespec.report.locations import Location, user_location
from shapespec.report.text import format_bytes

ROLES = ("parameters", "gradients", "optimizer_state", "activations")
_CHART_WIDTH = 48
_BARS = "▁▂▃▄▅▆▇█"
_MAX_SAMPLES = 100_000


class Allocation:
    """Its role may be learnt later: a gradient is only known as one when backward ends."""

    __slots__ = ("born", "ledger", "nbytes", "role")

    def __init__(self, ledger: Ledger, nbytes: int, born: int) -> None:
        self.ledger, self.nbytes, self.born = ledger, nbytes, born
        self.role = "activations"


class Ledger:
    """The allocations on one device."""

    def __init__(self, device: str, granularity: int = 1) -> None:
        self.device = device
        self.live = self.peak = 0
        self.peak_location = Location()
        self._granularity = granularity
        self._clock = self._peak_time = 0
        self._allocations: set[Allocation] = set()
        self._freed_since_peak: Counter[str] = Counter()
        self._step: list[int] = []
        self._highest_step: list[int] = []

    def allocate(self, nbytes: int) -> Allocation:
        nbytes += -nbytes % self._granularity
        self._clock += 1
        allocation = Allocation(self, nbytes, self._clock)
        self._allocations.add(allocation)
        self.live += nbytes
        if self.live > self.peak:
            self.peak, self._peak_time = self.live, self._clock
            self.peak_location = user_location()
            self._freed_since_peak.clear()
        self._step.append(self.live)
        if len(self._step) > _MAX_SAMPLES:
            self._step = _maxima(self._step, _MAX_SAMPLES // 2)
        return allocation

    def free(self, allocation: Allocation) -> None:
        self._allocations.discard(allocation)
        self.live -= allocation.nbytes
        if allocation.born <= self._peak_time:
            self._freed_since_peak[allocation.role] += allocation.nbytes

    def end_step(self) -> None:
        if max(self._step, default=0) >= max(self._highest_step, default=0):
            self._highest_step = _maxima(self._step, _CHART_WIDTH)
        self._step = []

    def summary(self) -> dict[str, Any]:
        if not self._highest_step or max(self._highest_step) < self.peak:
            self.end_step()
        split = self._freed_since_peak.copy()
        for allocation in list(self._allocations):
            if allocation.born <= self._peak_time:
                split[allocation.role] += allocation.nbytes
        return {
            "device": self.device,
            "peak_bytes": self.peak,
            **{role: split[role] for role in ROLES},
            "file": self.peak_location.file,
            "line": self.peak_location.line,
            "step": self._highest_step,
        }


def memory_lines(summary: dict[str, Any]) -> list[str]:
    """A ledger's summary for people."""
    peak, where = summary["peak_bytes"], Location(summary["file"], summary["line"])
    parts = (f"{role.replace('_', ' ')} {format_bytes(summary[role])}" for role in ROLES)
    chart = "".join(_BARS[live * (len(_BARS) - 1) // peak] for live in summary["step"])
    return [
        f"peak {format_bytes(peak)} on {summary['device']}, at {where}",
        ", ".join(parts),
        f"one step: {chart}",
    ]


def _maxima(samples: list[int], count: int) -> list[int]:
    total = len(samples)
    if total <= count:
        return samples
    return [max(samples[i * total // count : (i + 1) * total // count]) for i in range(count)]
