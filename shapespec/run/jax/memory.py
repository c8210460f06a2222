"""Telling the analyses of the arrays on each device, and of what a call holds beside them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter

import jax

from shapespec.report.locations import user_location
from shapespec.run.jax.arrays import AbstractArray
from shapespec.run.kernel.bus import Events
from shapespec.run.kernel.events import Allocation, Release, Role, Site

_MAX_SHARDINGS = 1024

Devices = frozenset[str]  # by their names in the report


@dataclass(eq=False, slots=True)
class Shards:
    """One array's memory."""

    devices: Devices
    nbytes: int  # on each
    is_guessed: bool
    site: Site
    events: Events
    live: set[Shards]
    allocations: list[Allocation]

    def allocate(self, device: str) -> None:
        allocation = Allocation(device, self.nbytes, "activations", self.site, self.is_guessed)
        self.allocations.append(allocation)
        self.events.emit(allocation)

    def assign_role(self, role: Role) -> None:
        for allocation in self.allocations:
            allocation.role = role

    def release(self) -> None:
        self.live.discard(self)
        for allocation in self.allocations:
            self.events.emit(Release(allocation))


class ShardedMemory:
    """Devices of a set hold the same, so only the first of each set that occurs is reported."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._sets: dict[jax.sharding.Sharding, Devices] = {}
        self._reported: set[str] = set()
        self._live: set[Shards] = set()
        self._new: list[tuple[weakref.ref[AbstractArray], bool]] = []
        self._deferring = 0

    def add(self, array: AbstractArray, split_evenly: bool = False) -> None:
        """It counts from the next `settle`, by when what its call has consumed is gone."""
        self._new.append((weakref.ref(array), split_evenly))

    def hold_briefly(self, buffers: Mapping[Site, int], sharding: jax.sharding.Sharding) -> None:
        """Those of a call at its peak. One that has no line gets the line of the call."""
        devices, here = self._devices_of(sharding), user_location()
        held = [
            self._take(
                devices,
                nbytes,
                site if site.file else Site(site.module, *here),
                is_guessed=len(devices) > 1,
            )
            for site, nbytes in ({} if self._deferring else buffers).items()
        ]
        for shards in held:
            shards.release()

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
        if self._new and not self._deferring:
            new, self._new = self._new, []
            site = Site("", *user_location())
            sharding, devices = None, Devices()
            for reference, split_evenly in new:
                if (array := reference()) is None or not array.is_counted:
                    continue
                if array.sharding is not sharding:  # most results of a call share theirs
                    sharding = array.sharding
                    on_host = sharding.memory_kind in ("pinned_host", "unpinned_host")
                    devices = Devices() if on_host else self._devices_of(sharding)
                if devices:
                    self._count(array, devices, split_evenly, site)

    def _count(self, array: AbstractArray, devices: Devices, split: bool, site: Site) -> None:
        elements, is_shared = math.prod(array.shape), len(devices) > 1
        if split:
            elements //= len(devices)
        elif is_shared:
            elements = math.prod(array.sharding.shard_shape(array.shape))
        nbytes, is_guessed = elements * array.dtype.itemsize, array.sharding_is_guessed
        array.shards = self._take(devices, nbytes, site, is_guessed=is_guessed and is_shared)

    def _take(self, devices: Devices, nbytes: int, site: Site, *, is_guessed: bool) -> Shards:
        shards = Shards(devices, nbytes, is_guessed, site, self._events, self._live, [])
        for device in self._reported & devices:
            shards.allocate(device)
        self._live.add(shards)
        return shards

    def _devices_of(self, sharding: jax.sharding.Sharding) -> Devices:
        devices = self._sets.get(sharding)
        if devices is None:
            if len(self._sets) >= _MAX_SHARDINGS:
                self._sets.clear()
            names = [f"jax:{n}" for n in sorted(map(attrgetter("id"), sharding.device_set))]
            devices, first = self._sets.setdefault(sharding, frozenset(names)), names[0]
            if first not in self._reported:
                self._reported.add(first)
                for shards in list(self._live):
                    if first in shards.devices:
                        shards.allocate(first)
        return devices
