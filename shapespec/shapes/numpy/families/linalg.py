"""Linear algebra and Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np
from numpy import fft, linalg

from shapespec.core.dims import min_dim
from shapespec.shapes.numpy.arguments import Integers
from shapespec.shapes.numpy.array import CALLS, AbstractArray, Array, Shape, Size
from shapespec.shapes.numpy.families.reductions import reduced, require_elements
from shapespec.shapes.numpy.operands import probe
from shapespec.shapes.numpy.sizes import (
    as_count,
    as_size,
    at_least,
    axis_index,
    broadcast,
    is_int,
    replaced,
    require_same,
)
from shapespec.shapes.numpy.table import into, rule, shape_rule


def _require_square(a: Array) -> None:
    what = "the last 2 dimensions of the array must be square"
    require_same(a.shape[-2], a.shape[-1], what, linalg.LinAlgError)


@shape_rule(linalg.norm)
def norm(
    x: Array, ord: object = None, axis: Integers | None = None, keepdims: bool = False
) -> Shape:
    if ord == -np.inf:
        require_elements(x, axis, "minimum")
    return reduced(x, axis, keepdims)


@shape_rule(linalg.vector_norm)
def vector_norm(
    x: Array, *, axis: Integers | None = None, keepdims: bool = False, ord: object = 2
) -> Shape:
    return norm(x, ord, axis, keepdims)


@shape_rule(linalg.matrix_norm)
def matrix_norm(x: Array, *, keepdims: bool = False, ord: object = "fro") -> Shape:
    return norm(x, ord, (-2, -1), keepdims)


@shape_rule(linalg.matrix_rank)
def matrix_rank(A: Array, *_: object, **__: object) -> Shape:
    return A.shape[:-2]


@shape_rule(linalg.svdvals)
def singular_values(x: Array) -> object:
    return svd(x, compute_uv=False)


@rule(linalg.matmul, linalg.vecdot, linalg.tensordot, linalg.matrix_transpose)
def same_as_at_the_top_level(
    func: Callable[..., object], *args: object, **kwargs: object
) -> object:
    return CALLS[getattr(np, func.__name__)](*args, **kwargs)


@shape_rule(linalg.inv, linalg.cholesky, linalg.matrix_power)
def square_matrix(a: Array, *_: object, **__: object) -> Shape:
    _require_square(a)
    return a.shape


@shape_rule(linalg.det, linalg.slogdet)
def determinant(func: Callable[..., object], a: Array) -> object:
    _require_square(a)
    return a.shape[:-2] if func is linalg.det else [a.shape[:-2]] * 2


@shape_rule(linalg.eigh, linalg.eigvalsh)
def symmetric_eigen(func: Callable[..., object], a: Array, UPLO: str = "L") -> object:
    _require_square(a)
    return [a.shape[:-1], a.shape] if func is linalg.eigh else a.shape[:-1]


@shape_rule(linalg.solve)
def solve(a: Array, b: Array) -> Shape:
    _require_square(a)
    core = b.shape[-2:]
    require_same(a.shape[-1], core[0], "solve: the rows of a and b")
    return (*broadcast(a.shape[:-2], b.shape[:-2]), *core)


@shape_rule(linalg.pinv)
def pinv(a: Array, *_: object, **__: object) -> Shape:
    return (*a.shape[:-2], a.shape[-1], a.shape[-2])


@shape_rule(linalg.svd)
def svd(
    a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> object:
    *batch, rows, columns = a.shape
    rank = min_dim(rows, columns)
    left, right = (rows, columns) if full_matrices else (rank, rank)
    values = (*batch, rank)
    return [(*batch, rows, left), values, (*batch, right, columns)] if compute_uv else values


@shape_rule(linalg.qr)
def qr(a: Array, mode: str = "reduced") -> object:
    *batch, rows, columns = a.shape
    inner = rows if mode == "complete" else min_dim(rows, columns)
    if mode == "raw":
        return [(*batch, columns, rows), (*batch, inner)]
    upper = (*batch, inner, columns)
    return upper if mode == "r" else [(*batch, rows, inner), upper]


def _transformed(name: str, size: Size, n: SupportsIndex) -> Size:
    if n is not None:
        points = as_size(n)
    else:
        points = 2 * (size - 1) if name.startswith(("irfft", "hfft")) else size
    if not at_least(points, 1):
        raise ValueError(f"Invalid number of FFT data points ({points}) specified.")
    return points // 2 + 1 if name.startswith(("rfft", "ihfft")) else points


@rule(fft.fft, fft.ifft, fft.rfft, fft.irfft, fft.hfft, fft.ihfft)
def transform(
    func: Callable[..., object],
    a: Array,
    n: Any = None,
    axis: int = -1,
    norm: str | None = None,
    out: Array | None = None,
) -> Array:
    dtype = probe(func, a, 2, axis, norm).dtype
    axis = axis_index(axis, a.ndim)
    shape = replaced(a.shape, axis, _transformed(func.__name__, a.shape[axis], n))
    return AbstractArray(shape, dtype) if out is None else into(out, shape)


@rule(fft.fft2, fft.ifft2, fft.rfft2, fft.irfft2, fft.fftn, fft.ifftn, fft.rfftn, fft.irfftn)
def transform_axes(
    func: Callable[..., object],
    a: Array,
    s: Any = None,
    axes: Any = None,
    norm: str | None = None,
    out: Array | None = None,
) -> Array:
    name = func.__name__[:-1]
    if axes is None:
        axes = range(-(2 if func.__name__[-1] == "2" else a.ndim if s is None else len(s)), 0)
    steps = list(zip(axes, [None] * len(axes) if s is None else s, strict=True))
    others = [(fft.ifft if name[0] == "i" else fft.fft, *step) for step in steps[:-1]]
    last = [(getattr(fft, name), *steps[-1])] if steps or "r" in name else []
    for step, axis, n in others + last if name == "irfft" else last + others:
        a = transform(step, a, a.shape[axis] if is_int(n, -1) else n, axis, norm)
    return a if out is None else into(out, a.shape)


@shape_rule(fft.fftshift, fft.ifftshift)
def shift(x: Array, axes: Integers | None = None) -> Shape:
    return x.shape


@rule(fft.fftfreq, fft.rfftfreq)
def frequencies(
    func: Callable[..., object], n: SupportsIndex, d: object = 1.0, device: str | None = None
) -> Array:
    count = as_count(n)
    if not at_least(count, 1):
        raise ZeroDivisionError("float division by zero")
    return AbstractArray((count if func is fft.fftfreq else count // 2 + 1,), np.dtype(float))
