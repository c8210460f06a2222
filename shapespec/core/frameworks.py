"""The few array operations that NumPy, JAX and torch spell differently.

Nothing here loads a framework until it is handed one of that framework's arrays.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from shapespec.core.dtypes import canonical_dtype, is_float
from shapespec.core.objects import is_instance_of
from shapespec.core.struct import ShapeDtypeStruct


class NumPy:
    """Also serves whatever else follows NumPy's protocols, such as abstract arrays."""

    @property
    def xp(self) -> Any:
        return np

    def has_values(self, array: object) -> bool:
        if isinstance(array, np.ndarray):  # an abstract array that was given as data has `value`
            return is_real(array) or getattr(array, "value", None) is not None
        return not is_spec(array) and not hasattr(array, "__array_function__")  # as a Series

    def to_numpy(self, array: object) -> np.ndarray[Any, Any]:
        if not isinstance(array, np.ndarray):
            return np.asarray(array)
        real: np.ndarray[Any, Any] = array if is_real(array) else getattr(array, "value", array)
        return real

    def convert(self, array: object, like: object = None) -> Any:
        return array if framework_of(array) is NUMPY else framework_of(array).to_numpy(array)

    def copy_as_ids(self, array: Any) -> Any:
        """A contiguous copy in the integer dtype that embeddings and losses take."""
        if isinstance(array, np.ndarray):
            return np.array(array, dtype=np.int64, order="C")
        return array.astype(np.int64)

    def contiguous(self, array: object) -> Any:
        return (
            np.require(array, requirements=["C", "W"]) if isinstance(array, np.ndarray) else array
        )

    def as_float(self, array: Any) -> Any:
        return array if is_float(canonical_dtype(array.dtype)) else array.astype(float)

    def steps(self, like: Any) -> Any:
        """0, 1, 2, ... along the last axis, in the shape of `like`."""
        if is_real(like):
            return np.broadcast_to(np.arange(like.shape[-1]), like.shape)
        return self.xp.cumsum(self.xp.ones_like(like), -1) - 1

    def running_max(self, array: Any) -> Any:
        return np.maximum.accumulate(array, axis=-1)

    def place(self, rows: Any, slots: Any, size: Any) -> Any:
        """`size` rows of -inf, with rows[i] at slots[i] - 1. Slot 0 is dropped; the last wins."""
        placed = np.full_like(rows, -np.inf, shape=(size + 1, *rows.shape[1:]), order="C")
        if is_real(rows) and rows.shape[1:] == (1,):  # one axis indexes faster
            placed[:, 0][slots] = rows[:, 0]
        else:
            placed[slots] = rows
        return placed[1:]


class Jax(NumPy):
    @property
    def xp(self) -> Any:
        import jax.numpy

        return jax.numpy

    def has_values(self, array: object) -> bool:
        return not isinstance(array, sys.modules["jax"].core.Tracer)

    def convert(self, array: object, like: object = None) -> Any:
        return self.xp.asarray(array)

    def copy_as_ids(self, array: Any) -> Any:
        return array.astype(int)  # int32, unless JAX is in 64-bit mode

    def running_max(self, array: Any) -> Any:
        return sys.modules["jax"].lax.cummax(array, axis=array.ndim - 1)

    def place(self, rows: Any, slots: Any, size: Any) -> Any:
        # A scatter of the rows would leave open which of two wins.
        jnp = self.xp
        source = jnp.zeros(size + 1, slots.dtype).at[slots].max(self.steps(slots) + 1, mode="drop")
        blank = jnp.full((1, *rows.shape[1:]), -np.inf, rows.dtype)
        return jnp.concatenate([blank, rows])[source[1:]]


class Torch(NumPy):
    @property
    def xp(self) -> Any:
        import torch

        return torch

    def has_values(self, array: Any) -> bool:
        return type(array) is self.xp.Tensor and not array.is_meta

    def to_numpy(self, array: Any) -> np.ndarray[Any, Any]:
        return np.asarray(array.numpy(force=True))

    def convert(self, array: object, like: Any = None) -> Any:
        if not isinstance(array, self.xp.Tensor):
            array = self.xp.from_numpy(np.array(array))
        return array if like is None else array.to(like.device)

    def copy_as_ids(self, array: Any) -> Any:
        return array.to(self.xp.int64, memory_format=self.xp.contiguous_format, copy=True)

    def contiguous(self, array: Any) -> Any:
        return array.contiguous()

    def as_float(self, array: Any) -> Any:
        return array if array.is_floating_point() else array.to(self.xp.get_default_dtype())

    def running_max(self, array: Any) -> Any:
        return array.cummax(-1).values

    def place(self, rows: Any, slots: Any, size: Any) -> Any:
        source = slots.new_zeros(size + 1).scatter_reduce(0, slots, self.steps(slots) + 1, "amax")
        blank = rows.new_full((1, *rows.shape[1:]), -np.inf)
        return self.xp.cat([blank, rows])[source[1:]]


NUMPY, JAX, TORCH = NumPy(), Jax(), Torch()
FRAMEWORKS = {"numpy": NUMPY, "jax": JAX, "torch": TORCH}


def framework_of(array: object) -> NumPy:
    if isinstance(array, np.ndarray):
        return NUMPY
    if is_instance_of(array, "torch", "Tensor"):
        return TORCH
    return JAX if is_instance_of(array, "jax", "Array") else NUMPY


def is_real(array: object) -> bool:
    """Unlike `isinstance`, False for the abstract arrays of `eval_shape`."""
    return issubclass(type(array), np.ndarray)


def is_spec(value: object) -> bool:
    return isinstance(value, ShapeDtypeStruct) or _is_jax_spec(value)


def default_dtype(kind: type, spec: object) -> np.dtype[Any]:
    """What `int` or `float` means for the arrays that a spec stands for."""
    if _is_jax_spec(spec):
        return canonical_dtype(sys.modules["jax"].dtypes.canonicalize_dtype(kind))
    return np.dtype(kind)


def _is_jax_spec(value: object) -> bool:
    return is_instance_of(value, "jax", "ShapeDtypeStruct")
