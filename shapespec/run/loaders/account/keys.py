"""A 64-bit key for each sample, from its contents. Every process gives the same keys."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapespec.core.objects import is_instance_of
from shapespec.run.loaders.summary import batch_leaves

Keys = NDArray[np.uint64]

MAX_COLUMNS = 256  # of a row, that go into its key
_CHUNK = 1 << 18  # elements


def host_array(value: object) -> NDArray[Any] | None:
    """The numbers of an array whose values are those of the real run, without a copy."""
    if isinstance(value, np.ndarray):
        return value if value.dtype.kind in "biuf" and value.itemsize <= 8 else None
    if is_instance_of(value, "torch", "Tensor"):
        from shapespec.run.loaders.torch.arrays import as_array

        return as_array(value)
    return None


def key_of(value: object) -> int:
    array = host_array(value)
    data = str(value).encode(errors="replace") if array is None else array.tobytes()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def keys_of_items(items: Iterable[object]) -> Keys:
    return np.fromiter(map(key_of, items), np.uint64)


@lru_cache(64)
def _columns_of(shape: tuple[int, ...]) -> tuple[tuple[Any, ...], Keys]:
    """The elements of a row that count, and an odd factor for each."""
    width = math.prod(shape)
    picked = np.linspace(0, width - 1, min(width, MAX_COLUMNS)).astype(np.intp)
    factors = np.random.PCG64(0).random_raw(len(picked)) | np.uint64(1)
    return np.unravel_index(picked, shape) if shape else (None,), factors


def keys_of_rows(array: NDArray[Any]) -> Keys:
    columns, factors = _columns_of(array.shape[1:])
    keys, rows = np.empty(len(array), np.uint64), _CHUNK // len(factors)
    for start in range(0, len(array), rows):
        values = array[start : start + rows][:, *columns]
        bits = values.view(f"u{array.itemsize}").astype(np.uint64)
        keys[start : start + rows] = (bits ^ bits >> np.uint64(32)) @ factors
    return keys


def largest_array(batch: object) -> NDArray[Any] | None:
    largest = max((leaf for _, leaf in batch_leaves(batch)), key=_size, default=None)
    return host_array(largest) if _size(largest) else None


def _size(leaf: object) -> int:
    """0 for a scalar, and for what is no dense array. A nested tensor may have no shape."""
    shape = None if getattr(leaf, "is_nested", False) is True else getattr(leaf, "shape", None)
    if not isinstance(shape, tuple) or not shape:
        return 0
    return math.prod(size if type(size) is int else 0 for size in shape)


def keys_of_batch(batch: object) -> Keys | None:
    """By its largest array, or else by its texts."""
    if (array := largest_array(batch)) is not None:
        return keys_of_rows(array)
    lists = (leaf for _, leaf in batch_leaves(batch) if isinstance(leaf, list | tuple))
    texts = next((leaf for leaf in lists if leaf and isinstance(leaf[0], str | int | list)), None)
    return None if texts is None else keys_of_items(texts)


def shared_beyond_chance(known: Keys, others: Keys) -> NDArray[np.bool_] | None:
    """Which of `others` are among `known`. None if data like this would share as much anyway.

    A fresh sample equals a known one about as often as a known one equals another (Good-Turing).
    """
    values, counts = np.unique(known, return_counts=True)
    shared = np.isin(others, values)
    chance = (counts[counts > 1].sum() + 1) / max(len(known), 1) * len(others)
    return shared if shared.sum() > min(2 * chance, chance + len(others) / 2) + 2 else None
