"""Products, einsum and convolution."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from shapespec.core.dims import max_dim, min_dim
from shapespec.shapes.numpy.array import Array, Shape, Size
from shapespec.shapes.numpy.operands import as_array, like, probe
from shapespec.shapes.numpy.sizes import (
    at_least,
    axis_index,
    axis_tuple,
    broadcast,
    mismatch,
    replaced,
    require_same,
    same,
    show,
)
from shapespec.shapes.numpy.table import into, rule, shape_rule


def _contracted(a: Array, b: Array, a_axes: object, b_axes: object) -> Shape:
    left, right = axis_tuple(a_axes, a.ndim), axis_tuple(b_axes, b.ndim)
    for i, j in zip(left, right, strict=True):
        if not same(a.shape[i], b.shape[j]):
            message = (
                f"shapes {show(a.shape)} and {show(b.shape)} not aligned: "
                f"{a.shape[i]} (dim {i}) != {b.shape[j]} (dim {j})"
            )
            mismatch(a.shape[i], b.shape[j], message)
    kept = [size for axis, size in enumerate(a.shape) if axis not in left]
    return (*kept, *[size for axis, size in enumerate(b.shape) if axis not in right])


@shape_rule(np.dot)
def dot(a: Array, b: Array, out: Array | None = None) -> Shape:
    return _contracted(a, b, -1, max(b.ndim - 2, 0)) if a.shape and b.shape else a.shape + b.shape


@shape_rule(np.inner)
def inner(a: Array, b: Array) -> Shape:
    return _contracted(a, b, -1, -1) if a.shape and b.shape else a.shape + b.shape


@shape_rule(np.vdot)
def vdot(a: Array, b: Array) -> Shape:
    require_same(a.size, b.size, "vectors have different lengths")
    return ()


@shape_rule(np.outer)
def outer(a: Array, b: Array, out: Array | None = None) -> Shape:
    return a.size, b.size


@shape_rule(np.tensordot)
def tensordot(a: Array, b: Array, axes: Any = 2) -> Shape:
    if isinstance(axes, (int, np.integer)):
        axes = range(-int(axes), 0), range(axes)
    return _contracted(a, b, *axes)


@shape_rule(np.kron)
def kron(a: Array, b: Array) -> Shape:
    left, right = (1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape
    return tuple(i * j for i, j in zip(left, right, strict=True))


@rule(np.cross)
def cross(
    a: Array, b: Array, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None
) -> object:
    if not a.shape or not b.shape:
        raise ValueError("At least one array has zero dimension")
    if axis is not None:
        axisa = axisb = axisc = axis
    axisa, axisb = axis_index(axisa, a.ndim), axis_index(axisb, b.ndim)
    widths = a.shape[axisa], b.shape[axisb]
    if not all(width in (3, 2) for width in map(int, widths)):
        raise ValueError("incompatible dimensions for cross product (dimension must be 2 or 3)")
    example = np.cross(np.ones(int(widths[0]), a.dtype), np.ones(int(widths[1]), b.dtype))
    shape = broadcast(replaced(a.shape, axisa), replaced(b.shape, axisb))
    if example.ndim:
        axisc = axis_index(axisc, len(shape) + 1)
        shape = (*shape[:axisc], 3, *shape[axisc:])
    return like(example, shape)


@shape_rule(np.convolve, np.correlate)
def convolve(func: Callable[..., object], a: Array, v: Array, mode: str | None = None) -> Shape:
    if not at_least(a.size, 1) or not at_least(v.size, 1):
        raise ValueError("the inputs cannot be empty")
    long, short = max_dim(a.size, v.size), min_dim(a.size, v.size)
    lengths = {"full": a.size + v.size - 1, "same": long, "valid": long - short + 1}
    return (lengths[mode or ("full" if func is np.convolve else "valid")],)


def _as_subscripts(args: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """The form `einsum(a, [0, 1], b, [1, 2], [0, 2])` as a string and operands."""
    letters = string.ascii_uppercase + string.ascii_lowercase

    def term(axes: Any) -> str:
        return "".join("..." if axis is ... else letters[axis] for axis in axes)

    output = f"->{term(args[-1])}" if len(args) % 2 else ""
    return ",".join(map(term, args[1::2])) + output, args[: len(args) - len(args) % 2 : 2]


@rule(np.einsum)
def einsum(*args: object, out: Array | None = None, **options: object) -> object:
    subscripts, given = (args[0], args[1:]) if type(args[0]) is str else _as_subscripts(args)
    operands = [as_array(operand) for operand in given]
    example = probe(np.einsum, subscripts, *operands, **options)
    inputs, arrow, output = subscripts.replace(" ", "").replace("...", ".").partition("->")
    sizes: dict[str, Size] = {}
    loops = []
    for term, operand in zip(inputs.split(","), operands, strict=True):
        before, dots, after = term.partition(".")
        end = operand.ndim - len(after) if dots else operand.ndim
        loops.append(operand.shape[len(before) : end])
        own: dict[str, Size] = {}
        labelled = operand.shape[: len(before)] + operand.shape[end:]
        for label, size in zip(before + after, labelled, strict=True):
            require_same(own.setdefault(label, size), size, f"the sizes of {label!r} in {term}")
            old = sizes.setdefault(label, size)
            if same(old, 1):
                sizes[label] = size
            elif not same(size, 1):
                require_same(old, size, f"the sizes of {label!r} in {subscripts}")
    if not arrow:
        counts = Counter(filter(str.isalpha, inputs))
        output = "." + "".join(sorted(label for label in counts if counts[label] == 1))
    loop = broadcast(*loops)
    shape = tuple(size for label in output for size in (loop if label == "." else (sizes[label],)))
    if out is not None:
        return into(out, shape)
    found = like(example, shape)
    if len(operands) == 1 and set(inputs) <= set(output):  # nothing is summed, so it is a view
        found.storage = operands[0].shared_storage()
    return found
