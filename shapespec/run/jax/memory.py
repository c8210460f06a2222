"""The bytes of the arrays that are alive between calls, for each device."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from shapespec.report.locations import Location, user_location
from shapespec.report.text import format_bytes
from shapespec.run.jax.arrays import AbstractArray
from shapespec.run.session import Session

_MAX_SHARDINGS = 1024
_LEFT_OUT = "activations and other temporaries inside jitted calls, which XLA decides"


class Ledger:
    def __init__(self) -> None:
        self.peak = 0
        self._where = Location()
        self._guessed = False
        self._live: Counter[frozenset[Any]] = Counter()  # bytes on each device of a set
        self._sets: dict[Any, frozenset[Any]] = {}

    def charge(self, array: AbstractArray, split_evenly: bool = False) -> None:
        sharding = array.sharding
        devices = self._sets.get(sharding)
        if devices is None:
            if len(self._sets) >= _MAX_SHARDINGS:
                self._sets.clear()
            devices = self._sets[sharding] = frozenset(sharding.device_set)
        elements = math.prod(array.shape)
        if split_evenly:
            elements //= len(devices)
        elif len(devices) > 1:
            elements = math.prod(sharding.shard_shape(array.shape))
        if sharding.memory_kind not in ("pinned_host", "unpinned_host"):
            size = elements * array.dtype.itemsize
            self._guessed |= array.sharding_is_guessed and len(devices) > 1
            self._live[devices] += size
            array.release = partial(self._release, devices, size)

    def _release(self, devices: frozenset[Any], size: int) -> None:
        self._live[devices] -= size

    @contextmanager
    def passing(self) -> Iterator[None]:
        """What is made and dropped meanwhile would not exist in a real run."""
        before = self.peak, self._where
        yield
        self.peak, self._where = before
        self.note_peak()

    def note_peak(self) -> None:
        live = list(self._live.items())
        fullest = 0
        for devices, _ in live:
            device = next(iter(devices))
            fullest = max(fullest, sum(size for others, size in live if device in others))
        if fullest > self.peak:
            self.peak, self._where = fullest, user_location()

    def report(self, session: Session) -> None:
        report = session.report
        if not self._live or (self.peak <= report.peak_bytes and "memory" in report.details):
            return
        report.peak_bytes = max(report.peak_bytes, self.peak)
        report.details["memory"] = {
            "framework": "jax",
            "peak_bytes": self.peak,
            "lower_bound": True,
            "file": self._where.file,
            "line": self._where.line,
            "left_out": _LEFT_OUT,
            "shardings_guessed": self._guessed,
        }
        report.sections["memory"] = lines = [
            f"at least {format_bytes(self.peak)} of JAX arrays on one device, at {self._where}",
            f"a lower bound: it leaves out {_LEFT_OUT}",
        ]
        if self._guessed:
            lines.append("results without out_shardings were taken to be split like their inputs")
