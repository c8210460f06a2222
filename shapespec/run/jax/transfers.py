"""The ways in which data gets onto devices without a computation."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding, SingleDeviceSharding

from shapespec.run.jax import private
from shapespec.run.jax.arrays import AbstractArray
from shapespec.run.jax.intake import Intake
from shapespec.run.jax.memory import ShardedMemory
from shapespec.run.jax.placement import Placement, default_placement, placement_of
from shapespec.run.jax.values import Value, data_of, may_be_known
from shapespec.run.kernel.patches import Patches


class Transfers:
    def __init__(
        self,
        intake: Intake,
        memory: ShardedMemory,
        make: Callable[[Any, Placement, Value | None], Any],
    ) -> None:
        self._intake, self._memory, self._make = intake, memory, make

    def install(self, patches: Patches) -> None:
        private.hook(patches, "device_put", self._device_put)
        private.hook(patches, "put_shards", self._put_shards)
        private.hook(patches, "join_shards", self._join_shards)
        patches.wrap(jax, "make_array_from_single_device_arrays", self._join_shards)
        private.hook(patches, "stage", self._stage)
        private.hook(patches, "full", self._full)

    def _device_put(
        self, _: object, /, *operands: Any, devices: Any, copy_semantics: Any, **unused: object
    ) -> list[Any]:
        results = [*map(self._put, operands, devices, copy_semantics)]
        self._memory.settle()
        return results

    def _put(self, operand: Any, target: Any, copying: Any) -> Any:
        value, before = self._intake.value_of(operand), placement_of(operand)
        target = target.sharding if isinstance(target, private.Format) else target
        if isinstance(target, jax.Device):
            target = SingleDeviceSharding(target)
        after = Placement(target) if isinstance(target, Sharding) else before
        if after == before and isinstance(operand, jax.Array) and copying.name == "REUSE_INPUT":
            return operand
        plain = jax.typeof(operand).update(sharding=None)
        moved = self._make(plain, after or default_placement(), value)
        if type(operand) is AbstractArray and type(moved) is AbstractArray:
            moved.made = operand.made or operand.node
            moved.is_learnt, moved.is_local = operand.is_learnt, operand.is_local
            moved.original = operand.original
        if copying.name == "DONATE_INPUT" and type(operand) is AbstractArray:
            operand.delete()
        elif copying.name == "REUSE_INPUT" and _shares_buffers(operand, moved):
            operand.stop_counting()
        return moved

    def _put_shards(
        self,
        _: Any,
        aval: Any,
        sharding: Any,
        shards: Sequence[Any],
        devices: Sequence[Any],
        committed: bool = True,
        enable_x64: Any = None,
    ) -> Any:
        value, first = None, self._intake.value_of(shards[0])
        if first is not None and sharding.is_fully_replicated:
            value = first
        elif first is not None and may_be_known(aval):
            pieces = [data_of(self._intake.value_of(shard)) for shard in shards]
            if all(piece is not None for piece in pieces):
                whole = np.empty(aval.shape, aval.dtype)
                indices = sharding.devices_indices_map(aval.shape)
                for device, piece in zip(devices, pieces, strict=True):
                    whole[indices[device]] = piece
                value = Value(whole, origin=first.origin)
        array = self._make(aval, Placement(sharding, committed), value)
        given = [shard for shard in shards if type(shard) is AbstractArray]
        if given and type(array) is AbstractArray:
            array.is_learnt = any(shard.is_learnt for shard in given)
            if len({shard.original for shard in given}) == 1:
                array.original = given[0].original
        self._memory.settle()
        return array

    def _join_shards(
        self, original: Any, shape: Any, sharding: Any, arrays: Any, *, dtype: Any = None
    ) -> Any:
        if not any(type(array) is AbstractArray for array in arrays):
            return original(shape, sharding, arrays, dtype=dtype)
        aval = jax.core.ShapedArray(tuple(shape), arrays[0].dtype)
        private.check_shards(arrays, sharding, aval)
        return self._put_shards(None, aval, sharding, arrays, [array.device for array in arrays])

    def _stage(self, stage: Any, operand: Any) -> object:
        """`jnp.asarray` narrows a host array to a new one before any other hook sees it."""
        array = stage(operand)
        if isinstance(operand, np.ndarray) and operand.dtype.kind in "iu":
            self._intake.check_narrowing(operand, array.dtype)
            if type(array) is AbstractArray and array.known is not None:
                origin = self._intake.origin_of(operand)
                array.known = dataclasses.replace(array.known, origin=origin)
        return array

    def _full(self, full: Any, /, *args: Any, sharding: Any = None, **kwargs: Any) -> Any:
        """JAX honours the sharding only for a real fill value."""
        if sharding is None or private.devices_of(sharding) is None or not private.is_top_level():
            return full(*args, sharding=sharding, **kwargs)
        with self._memory.deferring():
            whole = full(*args, **kwargs)
            placed = jax.device_put(whole, sharding)
            del whole
        return placed


def _shares_buffers(source: Any, moved: Any) -> bool:
    """A shard that is already where it has to be is not copied."""
    if type(source) is not AbstractArray or not source.devices() <= moved.devices():
        return False
    return bool(
        source.sharding.shard_shape(source.shape) == moved.sharding.shard_shape(moved.shape)
    )
