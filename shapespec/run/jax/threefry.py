"""JAX's default random generator in NumPy, so that shuffles and sampled indices are the real ones.

The cipher is Threefry-2x32 with 20 rounds (Salmon et al., 2011). A key is packed into a uint64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shapespec.run.jax import private
from shapespec.run.jax.jaxprs import Equation
from shapespec.run.jax.values import Data

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def pack(words: Data) -> Data:
    return _joined(words[..., 0], words[..., 1])


def unpack(keys: Data) -> Data:
    return np.stack(_halves(keys), axis=-1)


def _joined(high: Data, low: Data) -> Data:
    return np.asarray(high.astype(np.uint64) << np.uint64(32) | low.astype(np.uint64))


def _halves(packed: Data) -> tuple[Data, Data]:
    return (packed >> np.uint64(32)).astype(np.uint32), packed.astype(np.uint32)


def _encrypt(key0: Data, key1: Data, left: Data, right: Data) -> tuple[Data, Data]:
    schedule = key0, key1, key0 ^ key1 ^ _PARITY
    left, right = left + key0, right + key1
    for group in range(5):
        for bits in _ROTATIONS[group % 2]:
            left = left + right
            right = (right << bits | right >> (32 - bits)) ^ left
        left = left + schedule[(group + 1) % 3]
        right = right + schedule[(group + 2) % 3] + (group + 1)
    return left, right


def _counters(shape: tuple[int, ...]) -> tuple[Data, Data]:
    return _halves(np.arange(math.prod(shape), dtype=np.uint64).reshape(shape))


def _stream(eqn: Equation, keys: Data) -> tuple[Data, Data] | None:
    if not private.is_threefry(eqn.invars[0].aval.dtype) or not private.is_partitionable():
        return None
    shape = eqn.params["shape"]
    return _encrypt(*_halves(keys.reshape(keys.shape + (1,) * len(shape))), *_counters(shape))


def _split(eqn: Equation, keys: Data) -> Data | None:
    words = _stream(eqn, keys)
    return None if words is None else _joined(*words)


def _bits(eqn: Equation, keys: Data) -> Data | list[Data] | None:
    words = _stream(eqn, keys)
    if words is None or len(eqn.outvars) > 1:
        return None
    bits = _joined(*words) if eqn.params["bit_width"] == 64 else words[0] ^ words[1]
    return [bits] if eqn.primitive.multiple_results else bits  # as it has after 0.10


def _seed(eqn: Equation, seeds: Data) -> Data | None:
    if not private.is_threefry(eqn.outvars[0].aval.dtype):
        return None
    return seeds if seeds.itemsize == 8 else seeds.astype(np.uint32)


def _fold_in(eqn: Equation, keys: Data, message: Data) -> Data | None:
    if not private.is_threefry(eqn.invars[0].aval.dtype):
        return None
    return _joined(*_encrypt(*_halves(keys), *_halves(message.astype(np.uint64))))


KERNELS: dict[str, Callable[..., Any]] = {
    "iota_2x32_shape": lambda eqn: _counters(eqn.params["shape"]),
    "random_bits": _bits,
    "random_fold_in": _fold_in,
    "random_seed": _seed,
    "random_split": _split,
    "random_unwrap": lambda _, keys: unpack(keys),
    "random_wrap": lambda _, words: pack(words),
    "threefry2x32": lambda _, *words: _encrypt(*words),
}
