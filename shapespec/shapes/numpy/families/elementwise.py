"""Other elementwise functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import SupportsIndex

import numpy as np

from shapespec.core.dims import decide_equal
from shapespec.shapes.numpy.array import NDARRAY, AbstractArray, Array, Shape
from shapespec.shapes.numpy.families.searching import nonzero
from shapespec.shapes.numpy.operands import Arrays, like, probe
from shapespec.shapes.numpy.sizes import at_least, broadcast, is_int, require_same
from shapespec.shapes.numpy.table import into, rule, shape_rule


def _together(*operands: object) -> Shape:
    return broadcast(*[x.shape for x in operands if isinstance(x, AbstractArray)])


@rule(np.where)
def where(condition: Array, *choices: Array) -> object:
    if not choices:
        return nonzero(condition)
    if len(choices) == 2 and choices[0].dtype is choices[1].dtype and choices[0].mutable:
        dtype = choices[0].dtype
    else:
        dtype = probe(np.where, condition, *choices).dtype
    return AbstractArray(broadcast(condition.shape, choices[0].shape, choices[1].shape), dtype)


@shape_rule(np.clip, NDARRAY["clip"])
def clip(
    a: Array,
    a_min: Array | None = None,
    a_max: Array | None = None,
    out: Array | None = None,
    *,
    min: Array | None = None,
    max: Array | None = None,
    **_: object,
) -> Shape:
    return _together(a, a_min, a_max, min, max, out)


@shape_rule(np.round, np.around)
def rounded(a: Array, decimals: object = 0, out: Array | None = None) -> Shape:
    return a.shape


@shape_rule(np.fix, np.isposinf, np.isneginf, NDARRAY["conjugate"])
def with_out(x: Array, out: Array | None = None) -> Shape:
    return _together(x, out)


@shape_rule(np.sinc, np.i0, np.isreal, np.iscomplex, np.nan_to_num)
def unary(x: Array, *_: object, **__: object) -> Shape:
    return x.shape


@shape_rule(np.real, np.imag, view=True)
def part(val: Array) -> Shape:
    return val.shape


@shape_rule(np.angle)
def angle(z: Array, deg: bool = False) -> Shape:
    return z.shape


@shape_rule(np.unwrap)
def unwrap(p: Array, *_: object, **__: object) -> Shape:
    return p.shape


@shape_rule(np.isclose, np.allclose)
def close(
    func: Callable[..., object],
    a: Array,
    b: Array,
    rtol: Array | None = None,
    atol: Array | None = None,
    equal_nan: bool = False,
) -> Shape:
    shape = _together(a, b, rtol, atol)
    return shape if func is np.isclose else ()


@rule(np.array_equal)
def array_equal(a1: Array, a2: Array, equal_nan: bool = False) -> object:
    if a1.ndim != a2.ndim or False in map(decide_equal, a1.shape, a2.shape):
        return False
    return like(True, ())


@shape_rule(np.array_equiv)
def array_equiv(a1: Array, a2: Array) -> Shape:
    return ()


@shape_rule(np.select)
def select(condlist: Arrays, choicelist: Arrays, default: Array | None = None) -> Shape:
    return _together(*condlist, *choicelist, default)


@rule(np.choose)
def choose(a: Array, choices: Arrays, out: Array | None = None, mode: str = "raise") -> object:
    example = probe(np.choose, a, choices, mode="clip")
    shape = _together(a, *choices)
    return like(example, shape) if out is None else into(out, shape)


@shape_rule(np.interp)
def interp(x: Array, xp: Array, fp: Array, *_: object, **__: object) -> Shape:
    require_same(xp.size, fp.size, "fp and xp are not of the same length")
    if not is_int(x.size, 0) and not at_least(xp.size, 1):
        raise ValueError("array of sample points is empty")
    return x.shape


@shape_rule(np.polyval)
def polyval(p: Array, x: Array) -> Shape:
    return broadcast(p.shape[1:], x.shape)


@shape_rule(np.tril, np.triu)
def triangle(m: Array, k: SupportsIndex = 0) -> Shape:
    return m.shape * 2 if m.ndim == 1 else m.shape
