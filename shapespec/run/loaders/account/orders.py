"""The indices that a sampler gives in one epoch, and what it is meant to give."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapespec.run.loaders.account.keys import host_array

Indices = NDArray[np.signedinteger[Any]]

MAX_INDICES = 50_000_000
_CHUNK = 1 << 16


def as_indices(value: Any) -> Indices | None:
    """A list, a range or an array of integers, as an array."""
    if isinstance(value, range):
        return np.arange(value.start, value.stop, value.step) if len(value) <= MAX_INDICES else None
    if isinstance(value, list | tuple) and value and isinstance(value[0], int | np.integer):
        try:
            return np.fromiter(value, np.int64, len(value))
        except (TypeError, ValueError, OverflowError):
            return None
    array = host_array(value)
    is_flat = array is not None and array.ndim == 1 and array.dtype.kind in "iu"
    return array.astype(np.int64) if array is not None and is_flat else None


@dataclass(eq=False)
class Order:
    """One rank's share of an epoch. The loop need not get these batches; a real one would."""

    size: int  # of the dataset
    batch_size: int = 1
    shuffles: bool = False
    pools: list[Indices] = field(default_factory=list)  # lists that the sampler may be picking from
    reach: int | None = None  # of one that draws at random: it draws from the first so many
    is_complete: bool = False
    is_lost: bool = False  # its indices are no positions, or too many
    _parts: list[Indices] = field(default_factory=list)
    _waiting: list[Any] = field(default_factory=list)
    _count: int = 0

    def add(self, indices: Any) -> None:
        self.is_complete = False
        if self.is_lost:
            return
        if type(indices) is list and len(indices) < _CHUNK:
            self._waiting += indices
            if len(self._waiting) >= _CHUNK:
                self._flush()
        elif isinstance(indices, int | np.integer):
            self.add([indices])
        else:
            self._flush()
            self._keep(as_indices(indices))

    def finish(self, *, drops_last: bool = False) -> None:
        if self.is_complete:
            return
        self._flush()
        whole = np.concatenate(self._parts) if self._parts else np.empty(0, np.int32)
        self._parts = [whole[: len(whole) - drops_last * (len(whole) % self.batch_size)]]
        self.is_complete = not self.is_lost
        holding = (pool for pool in self.pools if np.isin(whole, pool).all())
        self.pools = [*holding][:1]

    @property
    def indices(self) -> Indices:
        """Of an order that is complete."""
        return self._parts[0]

    def drop(self) -> None:
        self.is_lost, self.is_complete, self._parts, self._waiting = True, False, [], []

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            is_plain = isinstance(waiting[0], int | np.integer)
            self._keep(as_indices(waiting) if is_plain else _from_scalars(waiting))

    def _keep(self, indices: Indices | None) -> None:
        self._count += 0 if indices is None else len(indices)
        if (
            indices is None
            or self._count > MAX_INDICES
            or (len(indices) and not 0 <= indices.min() <= indices.max() < self.size)
        ):
            self.drop()
        else:
            self._parts.append(indices.astype(np.int32) if self.size < 2**31 else indices)


def _from_scalars(items: list[Any]) -> Indices | None:
    """As a sampler gives them that was handed a tensor."""
    arrays = [host_array(item) for item in items]
    if any(array is None or array.ndim or array.dtype.kind not in "iu" for array in arrays):
        return None
    return np.array(arrays, np.int64)
