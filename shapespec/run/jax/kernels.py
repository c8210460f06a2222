"""JAX's primitives in NumPy, for the small arrays whose values are known.

A kernel takes the equation and its operands' data. Its result is cast to the output's dtype and
shape; None means unknown. Float matmuls, convolutions and float random draws have no kernel on
purpose: that is where weights begin.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shapespec.run.jax import gathering, threefry
from shapespec.run.jax.jaxprs import Equation
from shapespec.run.jax.values import Data, is_whole

Kernel = Callable[..., Any]

_MAX_PRODUCTS = 1 << 24


def _plain(function: Callable[..., Any]) -> Kernel:
    return lambda _, *operands: function(*operands)


def _unsigned(x: Data) -> Data:
    return x.astype(f"u{x.itemsize}")


def _divide(_: object, x: Data, y: Data) -> object:
    if x.dtype.kind not in "iu":
        return x / y
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def _remainder(_: object, x: Data, y: Data) -> object:
    return np.where(y == 0, x, np.fmod(x, y)) if x.dtype.kind in "iu" else np.fmod(x, y)


def _round(eqn: Equation, x: Data) -> object:
    if eqn.params["rounding_method"].name == "TO_NEAREST_EVEN":
        return np.rint(x)
    return np.trunc(x.astype(np.float64) + np.copysign(0.5, x))


def _convert(eqn: Equation, x: Data) -> Data:
    target = eqn.outvars[0].aval.dtype
    if target.kind in "iu" and not is_whole(x.dtype):  # XLA saturates, where NumPy is undefined
        limits = np.iinfo(target)
        return np.asarray(np.nan_to_num(x.astype(np.float64)).clip(limits.min, limits.max))
    return x


def _bitcast(eqn: Equation, x: Data) -> Data | None:
    target = eqn.outvars[0].aval.dtype
    return x.view(target) if target.kind in "iu" and target.itemsize == x.itemsize else None


def _integer_power(eqn: Equation, x: Data) -> object:
    return x ** eqn.params["y"]


def select(_: object, which: Data, *cases: Data) -> Any:
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = np.where(which == number, case, chosen)
    return chosen


def _broadcast(eqn: Equation, x: Data) -> Data:
    shape = [1] * len(eqn.params["shape"])
    for size, axis in zip(x.shape, eqn.params["broadcast_dimensions"], strict=True):
        shape[axis] = size
    return np.broadcast_to(x.reshape(shape), eqn.params["shape"])


def _reshape(eqn: Equation, x: Data) -> Data:
    order = eqn.params.get("dimensions") if eqn.primitive.name == "reshape" else None
    return (x if order is None else x.transpose(order)).reshape(eqn.outvars[0].aval.shape)


def _slice(eqn: Equation, x: Data) -> object:
    p = eqn.params
    return x[
        tuple(map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim))
    ]


def _pad(eqn: Equation, x: Data, fill: Data) -> Data:
    out = np.full(eqn.outvars[0].aval.shape, fill, x.dtype)
    sources, targets = [], []
    for size, room, (low, _, gap) in zip(
        x.shape, out.shape, eqn.params["padding_config"], strict=True
    ):
        places = low + np.arange(size) * (gap + 1)
        inside = (places >= 0) & (places < room)
        sources.append(np.flatnonzero(inside))
        targets.append(places[inside])
    out[np.ix_(*targets)] = x[np.ix_(*sources)]
    return out


def _split(eqn: Equation, x: Data) -> list[Data]:
    return np.split(x, np.cumsum(eqn.params["sizes"])[:-1], eqn.params["axis"])


def _iota(eqn: Equation) -> Data:
    shape, axis = eqn.params["shape"], eqn.params["dimension"]
    return np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))


def _reduction(ufunc: np.ufunc) -> Kernel:
    def kernel(eqn: Equation, x: Data) -> Any:
        if not x.size and ufunc.identity is None:
            return None
        exact = x if is_whole(x.dtype) else x.astype(np.float64)
        return ufunc.reduce(exact, axis=tuple(eqn.params["axes"]), dtype=exact.dtype)

    return kernel


def _accumulation(ufunc: np.ufunc) -> Kernel:
    def kernel(eqn: Equation, x: Data) -> Data:
        axis = eqn.params["axis"]
        if eqn.params["reverse"]:
            return np.flip(ufunc.accumulate(np.flip(x, axis), axis), axis)
        return ufunc.accumulate(x, axis)

    return kernel


def _sortable(x: Data) -> Data:
    return x if is_whole(x.dtype) else x.astype(np.float64)


def _sort(eqn: Equation, *operands: Data) -> list[Data]:
    axis = eqn.params["dimension"]
    order = np.lexsort([*map(_sortable, operands[: eqn.params["num_keys"]])][::-1], axis)
    return [np.take_along_axis(operand, order, axis) for operand in operands]


def _top_k(eqn: Equation, x: Data) -> list[Data]:
    axis = eqn.params.get("axis", -1)
    backwards = np.argsort(np.flip(_sortable(x), axis), axis, kind="stable")
    order = (x.shape[axis] - 1 - np.flip(backwards, axis)).take(range(eqn.params["k"]), axis)
    return [np.take_along_axis(x, order, axis), order]


def _dot(eqn: Equation, x: Data, y: Data) -> object:
    (summed_x, summed_y), (batch_x, batch_y) = eqn.params["dimension_numbers"]
    out = eqn.outvars[0].aval
    if (
        not is_whole(out.dtype)
        or out.size * np.prod([x.shape[a] for a in summed_x]) > _MAX_PRODUCTS
    ):
        return None
    shared = dict(zip((*summed_y, *batch_y), (*summed_x, *batch_x), strict=True))
    axes_y = [shared.get(axis, x.ndim + axis) for axis in range(y.ndim)]
    free = [axis for axis in (*range(x.ndim), *axes_y) if axis not in shared.values()]
    x, y = x.astype(out.dtype), y.astype(out.dtype)
    return np.einsum(x, list(range(x.ndim)), y, axes_y, [*batch_x, *free])


def _comparison_with_nan_last(strict: bool) -> Kernel:
    def kernel(_: object, x: Data, y: Data) -> Any:
        if strict:
            return (x < y) | ((x == x) & (y != y))
        return (x <= y) | (y != y)

    return kernel


_SAME_NAME = "abs add cos exp expm1 floor ceil log log1p sign sin sqrt square tan tanh exp2 cbrt"
_OTHER_NAME: dict[str, Callable[..., Any]] = {
    "add_any": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "eq": np.equal,
    "eq_to": lambda x, y: (x == y) | ((x != x) & (y != y)),
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "population_count": lambda x: np.bitwise_count(_unsigned(x)),
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "shift_left": lambda x, y: _unsigned(x) << _unsigned(y),
    "shift_right_arithmetic": lambda x, y: x.astype(f"i{x.itemsize}") >> y.astype(f"i{x.itemsize}"),
    "shift_right_logical": lambda x, y: _unsigned(x) >> _unsigned(y),
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
# Each output is the matching operand, perhaps on another device.
IDENTITIES = frozenset(
    ("copy", "device_put", "name", "optimization_barrier", "pvary", "reshard", "stage")
) | {"layout_constraint", "mesh_cast", "random_clone", "sharding_constraint", "stop_gradient"}

ELEMENTWISE: dict[str, Kernel] = {
    **{name: _plain(getattr(np, name)) for name in _SAME_NAME.split()},
    **{name: _plain(function) for name, function in _OTHER_NAME.items()},
    "bitcast_convert_type": _bitcast,
    "convert_element_type": _convert,
    "div": _divide,
    "integer_pow": _integer_power,
    "le_to": _comparison_with_nan_last(strict=False),
    "lt_to": _comparison_with_nan_last(strict=True),
    "rem": _remainder,
    "round": _round,
    "select_n": select,
}
# These move every element of their one operand and drop none.
REARRANGING: dict[str, Kernel] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "rev": lambda eqn, x: np.flip(x, eqn.params["dimensions"]),
    "squeeze": _reshape,
    "tile": lambda eqn, x: np.tile(x, eqn.params["reps"]),
    "transpose": lambda eqn, x: x.transpose(eqn.params["permutation"]),
}
# These move elements, whatever their dtype.
MOVING: dict[str, Kernel] = {
    **REARRANGING,
    "concatenate": lambda eqn, *parts: np.concatenate(parts, eqn.params["dimension"]),
    "pad": _pad,
    "slice": _slice,
    "split": _split,
    "stack": lambda eqn, *parts: np.stack(parts, eqn.params["axis"]),
    "unstack": lambda eqn, x: list(np.moveaxis(x, eqn.params["axis"], 0)),
}
REDUCING: dict[str, Kernel] = {
    "argmax": lambda eqn, x: _sortable(x).argmax(eqn.params["axes"][0]),
    "argmin": lambda eqn, x: _sortable(x).argmin(eqn.params["axes"][0]),
    "reduce_and": _reduction(np.bitwise_and),
    "reduce_max": _reduction(np.maximum),
    "reduce_min": _reduction(np.minimum),
    "reduce_or": _reduction(np.bitwise_or),
    "reduce_prod": _reduction(np.multiply),
    "reduce_sum": _reduction(np.add),
    "reduce_xor": _reduction(np.bitwise_xor),
}
KERNELS: dict[str, Kernel] = {
    **ELEMENTWISE,
    **MOVING,
    **REDUCING,
    **gathering.KERNELS,
    **threefry.KERNELS,
    "cummax": _accumulation(np.maximum),
    "cummin": _accumulation(np.minimum),
    "cumprod": _accumulation(np.multiply),
    "cumsum": _accumulation(np.add),
    "dot_general": _dot,
    "iota": _iota,
    "sort": _sort,
    "top_k": _top_k,
}


def has_kernel(eqn: Equation) -> bool:
    name = eqn.primitive.name
    if name in ("dot_general", "bitcast_convert_type"):
        return is_whole(eqn.outvars[0].aval.dtype)
    return name in KERNELS
