"""Telling the analyses of the arrays on each device, and of what a call holds beside them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import jax

from shapespec.report.locations import user_location
from shapespec.run.events import Allocation, Events, Release, Role, Site
from shapespec.run.jax.arrays import AbstractArray

_MAX_SHARDINGS = 1024

Devices = frozenset[jax.Device]


@dataclass(eq=False)
class Shards:
    """One array's memory."""

    devices: Devices
    nbytes: int  # on each
    is_guessed: bool
    site: Site
    events: Events
    live: set[Shards]
    allocations: list[Allocation] = field(default_factory=list)

    def allocate(self, device: jax.Device) -> None:
        name = f"jax:{device.id}"
        self.allocations.append(
            Allocation(name, self.nbytes, site=self.site, sharding_is_guessed=self.is_guessed)
        )
        self.events.emit(self.allocations[-1])

    def assign_role(self, role: Role) -> None:
        for allocation in self.allocations:
            allocation.role = role

    def release(self) -> None:
        self.live.discard(self)
        for allocation in self.allocations:
            self.events.emit(Release(allocation))


class DeviceMemory:
    """Devices of a set hold the same, so only the first of each set that occurs is reported."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._sets: dict[jax.sharding.Sharding, Devices] = {}
        self._reported: set[jax.Device] = set()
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
            for reference, split_evenly in new:
                if (array := reference()) is not None and array.is_counted:
                    self._count(array, split_evenly, site)

    def _count(self, array: AbstractArray, split_evenly: bool, site: Site) -> None:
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
        nbytes = elements * array.dtype.itemsize
        array.shards = self._take(devices, nbytes, site, is_guessed=is_guessed)

    def _take(self, devices: Devices, nbytes: int, site: Site, *, is_guessed: bool) -> Shards:
        shards = Shards(devices, nbytes, is_guessed, site, self._events, self._live)
        for device in self._reported & devices:
            shards.allocate(device)
        self._live.add(shards)
        return shards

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
                        shards.allocate(first)
        return devices
