"""Gathers, scatters and dynamic slices in NumPy, with XLA's handling of bad indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shapespec.run.jax.jaxprs import Equation
from shapespec.run.jax.values import Data

_COMBINERS: dict[str, np.ufunc | None] = {
    "scatter": None,
    "scatter-add": np.add,
    "scatter-sub": np.subtract,
    "scatter-mul": np.multiply,
    "scatter-min": np.minimum,
    "scatter-max": np.maximum,
}
SCATTERS = frozenset(_COMBINERS)
DYNAMIC_SLICES = frozenset({"dynamic_slice", "dynamic_update_slice"})


class Access(NamedTuple):
    """How a gather or a scatter addresses its operand. The view is the result or the updates."""

    shape: tuple[int, ...]
    window: tuple[int, ...]  # for each axis of the operand
    indexed: tuple[int, ...]  # the operand's axis for each component of an index
    window_axes: dict[int, int]  # an axis of the operand -> the axis of the view
    paired_axes: dict[int, int]  # an axis of the operand -> the axis of the indices
    view_shape: tuple[int, ...]

    def last_start(self, axis: int) -> int:
        return self.shape[axis] - self.window[axis]

    def spread(self, per_index: Data) -> Data:
        """An array with one element for each index, given the axes of the view."""
        return np.expand_dims(per_index, tuple(self.window_axes.values()))

    def outside(self, indices: Data) -> Data:
        """Which components of the indices are out of range."""
        return np.asarray((indices < 0) | (indices > [*map(self.last_start, self.indexed)]))

    def coordinates(self, indices: Data) -> tuple[Data, ...]:
        """For each axis of the operand, the clamped position of each element of the view."""
        places = [np.zeros((1,) * len(self.view_shape), np.int64) for _ in self.shape]
        for component, axis in enumerate(self.indexed):
            start = indices[..., component].astype(np.int64).clip(0, self.last_start(axis))
            places[axis] = self.spread(start)
        for axis, index_axis in self.paired_axes.items():
            places[axis] = self.spread(_along(self.shape[axis], index_axis, indices.ndim - 1))
        for axis, view_axis in self.window_axes.items():
            places[axis] = places[axis] + _along(self.window[axis], view_axis, len(self.view_shape))
        return tuple(np.broadcast_to(place, self.view_shape) for place in places)


def _along(size: int, axis: int, rank: int) -> Data:
    return np.arange(size).reshape([size if other == axis else 1 for other in range(rank)])


def access_of(eqn: Equation) -> Access:
    shape = eqn.invars[0].aval.shape
    view_axes, collapsed, indexed, paired, paired_in_indices = eqn.params["dimension_numbers"]
    kept = [axis for axis in range(len(shape)) if axis not in (*collapsed, *paired)]
    window_axes = dict(zip(kept, view_axes, strict=True))
    if eqn.primitive.name == "gather":
        view, window = eqn.outvars[0].aval.shape, eqn.params["slice_sizes"]
    else:
        view = eqn.invars[2].aval.shape
        window = [view[window_axes[axis]] if axis in kept else 1 for axis in range(len(shape))]
    pairs = dict(zip(paired, paired_in_indices, strict=True))
    return Access(shape, tuple(window), tuple(indexed), window_axes, pairs, view)


def drops(eqn: Equation) -> bool:
    """Whether a bad index is filled or dropped, and not clamped."""
    return bool(eqn.params["mode"].name == "FILL_OR_DROP")


def gather(eqn: Equation, operand: Data, indices: Data) -> Any:
    if not operand.size:
        return None
    access = access_of(eqn)
    taken = operand[access.coordinates(indices)]
    outside = access.outside(indices).any(axis=-1)
    if not drops(eqn) or not outside.any():
        return taken
    fill = eqn.params["fill_value"]
    if not isinstance(fill, (int, float, np.generic)):
        return None
    return np.where(access.spread(np.asarray(outside)), np.asarray(fill).astype(taken.dtype), taken)


def _scatter(eqn: Equation, operand: Data, indices: Data, updates: Data) -> Data | None:
    combine = _COMBINERS[eqn.primitive.name]
    if not operand.ndim or (combine is None and eqn.params["update_jaxpr"] is not None):
        return None
    access = access_of(eqn)
    kept = ~access.outside(indices).any(axis=-1) | (eqn.params["mode"].name == "CLIP")
    kept = np.broadcast_to(access.spread(np.asarray(kept)), updates.shape)
    places = tuple(place[kept] for place in access.coordinates(indices))
    out = operand.copy()
    if combine is None:
        out[places] = updates[kept]
    else:
        combine.at(out, places, updates[kept])
    return out


def _window(shape: Sequence[int], sizes: Sequence[int], starts: Sequence[Data]) -> Any:
    firsts = [min(max(int(s), 0), n - w) for n, w, s in zip(shape, sizes, starts, strict=True)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def dynamic_slice(eqn: Any, operand: Data, *starts: Data) -> Any:
    return operand[_window(operand.shape, eqn.params["slice_sizes"], starts)]


def _dynamic_update_slice(_: Any, operand: Data, update: Data, *starts: Data) -> Data:
    out = operand.copy()
    out[_window(operand.shape, update.shape, starts)] = update
    return out


KERNELS: dict[str, Callable[..., Any]] = {
    "dynamic_slice": dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": gather,
    **dict.fromkeys(SCATTERS, _scatter),
}
