"""Telling the analyses of the arrays that are alive between calls, on each device."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import jax

from shapespec.run.events import Allocation, Events, Release
from shapespec.run.jax.arrays import AbstractArray

_MAX_SHARDINGS = 1024
_LEFT_OUT = "activations and other temporaries inside jitted calls, which XLA decides"

Devices = frozenset[jax.Device]


@dataclass(eq=False)
class _Shards:
    """One array's memory."""

    devices: Devices
    nbytes: int  # on each
    is_guessed: bool
    allocations: list[Allocation] = field(default_factory=list)


class DeviceMemory:
    """Devices of a set hold the same, so only the first of each set that occurs is reported."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._sets: dict[jax.sharding.Sharding, Devices] = {}
        self._reported: set[jax.Device] = set()
        self._live: set[_Shards] = set()
        self._new: list[tuple[weakref.ref[AbstractArray], bool]] = []
        self._deferring = 0

    def add(self, array: AbstractArray, split_evenly: bool = False) -> None:
        """It counts from the next `settle`, by when what its call has consumed is gone."""
        self._new.append((weakref.ref(array), split_evenly))

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """What is made and dropped meanwhile would not exist in a real run."""
        self._deferring += 1
        try:
            yield
        finally:
            self._deferring -= 1
        self.settle()

    def settle(self) -> None:
        if not self._deferring:
            new, self._new = self._new, []
            for reference, split_evenly in new:
                if (array := reference()) is not None and array.is_counted:
                    self._count(array, split_evenly)

    def _count(self, array: AbstractArray, split_evenly: bool) -> None:
        sharding = array.sharding
        if sharding.memory_kind in ("pinned_host", "unpinned_host"):
            return
        devices = self._devices_of(sharding)
        elements = math.prod(array.shape)
        if split_evenly:
            elements //= len(devices)
        elif len(devices) > 1:
            elements = math.prod(sharding.shard_shape(array.shape))
        is_guessed = array.sharding_is_guessed and len(devices) > 1
        shards = _Shards(devices, elements * array.dtype.itemsize, is_guessed)
        for device in self._reported & devices:
            self._allocate(shards, device)
        self._live.add(shards)
        array.release = partial(self._release, shards)

    def _devices_of(self, sharding: jax.sharding.Sharding) -> Devices:
        devices = self._sets.get(sharding)
        if devices is None:
            if len(self._sets) >= _MAX_SHARDINGS:
                self._sets.clear()
            devices = self._sets[sharding] = frozenset(sharding.device_set)
            first = min(devices, key=lambda device: device.id)
            if first not in self._reported:
                self._reported.add(first)
                for shards in list(self._live):
                    if first in shards.devices:
                        self._allocate(shards, first)
        return devices

    def _allocate(self, shards: _Shards, device: jax.Device) -> None:
        allocation = Allocation(
            f"jax:{device.id}", shards.nbytes, "activations", _LEFT_OUT, shards.is_guessed
        )
        shards.allocations.append(allocation)
        self._events.emit(allocation)

    def _release(self, shards: _Shards) -> None:
        self._live.discard(shards)
        for allocation in shards.allocations:
            self._events.emit(Release(allocation))
