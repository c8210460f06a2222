"""Ufuncs and their methods."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shapespec.shapes.numpy import symbols
from shapespec.shapes.numpy.arguments import Integers
from shapespec.shapes.numpy.array import (
    CALLS,
    NDARRAY,
    UFUNC_METHODS,
    AbstractArray,
    AbstractScalar,
    Array,
    DType,
    Shape,
    Size,
    result,
)
from shapespec.shapes.numpy.errors import unsupported
from shapespec.shapes.numpy.families.indexing import check_indices, select
from shapespec.shapes.numpy.families.reductions import reduced, require_elements
from shapespec.shapes.numpy.operands import as_array, like, one_element, probe
from shapespec.shapes.numpy.sizes import (
    axis_index,
    broadcast,
    identity,
    is_int,
    mismatch,
    replaced,
    require_broadcast_to,
    same,
    show,
    token_for,
)
from shapespec.shapes.numpy.table import (
    FAMILIES,
    Call,
    Target,
    dispatcher,
    into,
    rule,
    shape_rule,
    without_rule,
)
from shapespec.shapes.rules import REGISTERED

_BOOL = np.dtype(bool)
_SHORTCUT_LIMIT = 256


def apply_ufunc(ufunc: np.ufunc, *args: object, **options: object) -> object:
    inputs = [as_array(value) for value in args[: ufunc.nin]]
    given = args[ufunc.nin :] or options.pop("out", None)
    outs = given if type(given) is tuple else () if given is None or given is ... else (given,)
    targets = [None if out is None else as_array(out) for out in outs]
    if targets:
        options["out"] = tuple(targets)
    # Not probed: NumPy 2.4 crashes on a masked comparison with an int that is out of range.
    where = as_array(options.pop("where")) if "where" in options else None
    if where is not None and where.value is None and where.dtype != _BOOL:
        raise TypeError(f"Cannot cast array data from {where.dtype} to bool for `where`")
    if ufunc is np.power and inputs[0].dtype.kind != "u" and is_int(inputs[0].size, 0):
        inputs = [_without_sign(x) for x in inputs]  # no element, so no negative power
    examples = probe(ufunc, *inputs, **options)
    if ufunc.signature is not None:
        shapes = _core_shapes(ufunc, inputs, options)
    else:
        others = [array for array in (*targets, where) if array is not None]
        shapes = [broadcast(*(array.shape for array in inputs + others))] * ufunc.nout
    if ufunc.nout > 1:
        outputs = like(examples, shapes)
        filled = zip(targets or [None] * ufunc.nout, outputs, strict=True)
        return tuple(new if out is None else into(out, new.shape) for out, new in filled)
    if targets and targets[0] is not None:
        return into(targets[0], shapes[0])
    output = like(examples, shapes[0])
    if type(output) is AbstractScalar and (output.itemsize == 8 or output.dtype == _BOOL):
        output.symbol = symbols.combined(ufunc.__name__, inputs)
    elif output.dtype == _BOOL and not options and where is None:
        output.origin = token_for(ufunc, *map(_recipe, inputs))
    return output


def _without_sign(operand: Array) -> Array:
    signed = type(operand.held) is int and operand.held < 0
    return as_array(1) if signed else operand


def _recipe(operand: Array) -> object:
    if operand.value is None:
        return identity(operand)
    return object() if operand.shape else (operand.dtype, repr(operand.value))


@functools.lru_cache(maxsize=128)
def _cores(signature: str) -> list[list[list[str]]]:
    groups = [re.findall(r"\(([^)]*)\)", side) for side in signature.split("->")]
    return [[re.findall(r"[\w?]+", group) for group in side] for side in groups]


def _core_shapes(ufunc: np.ufunc, inputs: list[Array], options: dict[str, Any]) -> list[Shape]:
    name = ufunc.__name__
    if "axes" in options:
        unsupported(f"numpy.{name} with axes=")
    input_cores, output_cores = _cores(ufunc.signature or "")
    sizes: dict[str, Size] = {}
    loops = []
    for array, core in zip(inputs, input_cores, strict=False):
        shape = array.shape
        if len(shape) < len(core):
            core = [axis for axis in core if not axis.endswith("?")]
        if "axis" in options:
            axis = axis_index(options["axis"], len(shape))
            shape = (*replaced(shape, axis), shape[axis])
        loops.append(shape[: len(shape) - len(core)])
        for label, size in zip(core, shape[len(loops[-1]) :], strict=True):
            if not same(sizes.setdefault(label, size), size):
                shown = " and ".join(show(operand.shape) for operand in inputs)
                message = f"{name}: mismatch in the core dimension of shapes {shown}"
                mismatch(sizes[label], size, f"{message}: {sizes[label]} and {size} differ")
    loop = broadcast(*loops)
    if options.get("keepdims"):
        axis = axis_index(options.get("axis", -1), len(loop) + 1)
        loop = (*loop[:axis], 1, *loop[axis:])
    if any(label not in sizes and label[-1] != "?" for core in output_cores for label in core):
        unsupported(f"the ufunc {name}")
    return [(*loop, *[sizes[label] for label in core if label in sizes]) for core in output_cores]


def _call_of(ufunc: np.ufunc) -> Call:
    def target_of(args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return args[ufunc.nin :] or kwargs.get("out")

    general = dispatcher(ufunc, functools.partial(apply_ufunc, ufunc), target_of)
    if ufunc.nout > 1 or ufunc is np.power or (ufunc.signature and ufunc is not np.matmul):
        return general
    dtypes: dict[Any, DType] = {}
    ufunc_id, elementwise = id(ufunc), ufunc.signature is None

    def call(*args: Any, **kwargs: object) -> Any:
        """Plain calls whose dtypes were seen before need only their shapes worked out."""
        key, shape, unknown = [], None, False
        for arg in args:
            kind = type(arg)
            if kind is AbstractArray:
                key.append(arg.dtype)
                unknown = unknown or arg.held is None
                if shape is None:
                    shape = arg._shape
                elif not elementwise:
                    shape = _plain_matmul(shape, arg._shape)
                elif shape is not arg._shape:
                    shape = _plain_broadcast(shape, arg._shape)
            elif elementwise and (kind is float or kind is int):
                key.append(arg if kind is int else "float")
            else:
                return general(*args, **kwargs)
        if kwargs or not unknown or not shape or len(args) != ufunc.nin or ufunc_id in REGISTERED:
            return general(*args, **kwargs)
        dtype = dtypes.get(tuple(key))
        if dtype is None:
            if len(dtypes) >= _SHORTCUT_LIMIT:
                dtypes.clear()
            dtype = dtypes[tuple(key)] = general(*args).dtype
        output = AbstractArray(shape, dtype)
        if dtype is _BOOL:
            parts: Any = [_recipe(x) if type(x) is AbstractArray else (type(x), x) for x in args]
            output.origin = token_for(ufunc, *parts)
        return output

    return call


def _plain_broadcast(a: Shape, b: Shape) -> Shape:
    """The empty shape leaves an error to the general path."""
    try:
        return broadcast(a, b)
    except ValueError:
        return ()


def _plain_matmul(a: Shape, b: Shape) -> Shape:
    if len(a) < 2 or len(b) < 2 or not same(a[-1], b[-2]):
        return ()
    loop = a[:-2] if len(b) == 2 else _plain_broadcast(a[:-2], b[:-2])
    return (*loop, a[-2], b[-1]) if loop or len(b) == 2 else ()


@functools.lru_cache(maxsize=256)
def _outside_the_table(func: Callable[..., object]) -> Call:
    """The ufuncs of other libraries work as NumPy's do."""
    return _call_of(func) if isinstance(func, np.ufunc) else without_rule(func)


CALLS.make_missing = _outside_the_table
for _ufunc in vars(np).values():
    if isinstance(_ufunc, np.ufunc):
        CALLS[_ufunc], FAMILIES[_ufunc] = _call_of(_ufunc), "ufuncs"


@rule(NDARRAY["__eq__"], NDARRAY["__ne__"])
def equality(func: Callable[..., object], a: Array, other: object) -> object:
    try:
        return CALLS[np.equal if func.__name__ == "__eq__" else np.not_equal](a, other)
    except TypeError:  # the operators call values of unrelated dtypes unequal
        return result(broadcast(a.shape, as_array(other).shape), _BOOL)


@shape_rule(UFUNC_METHODS["reduce"])
def reduce(
    ufunc: np.ufunc,
    array: Array,
    axis: Integers = 0,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: object = None,
    where: Array | None = None,
) -> Shape:
    if ufunc.identity is None and initial is None:
        require_elements(array, axis, ufunc.__name__)
    return reduced(array, axis, keepdims, where)


@shape_rule(UFUNC_METHODS["accumulate"])
def accumulate(
    ufunc: np.ufunc,
    array: Array,
    axis: Integers = 0,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Shape:
    return array.shape


@shape_rule(UFUNC_METHODS["reduceat"], indices=[0])
def reduceat(
    ufunc: np.ufunc,
    array: Array,
    indices: Array,
    axis: Integers = 0,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Shape:
    if indices.ndim != 1:
        raise ValueError("the indices of reduceat must have one dimension")
    axis = axis_index(axis or 0, array.ndim)
    check_indices(indices, array.shape[axis], axis, negative=False)
    return replaced(array.shape, axis, indices.shape[0])


@shape_rule(UFUNC_METHODS["outer"])
def outer(ufunc: np.ufunc, a: Array, b: Array, *, out: Array | None = None, **_: object) -> object:
    return a.shape + b.shape if ufunc.nout == 1 else [a.shape + b.shape] * ufunc.nout


@rule(UFUNC_METHODS["at"])
def at(ufunc: np.ufunc, a: Target, indices: object, b: Array | None = None) -> None:
    operands = () if b is None else (np.ravel(one_element(b)),)
    ufunc.at(np.ones(1, a.dtype), [0], *operands)
    shape = select(a, indices).shape
    if b is not None:
        require_broadcast_to(b.shape, shape)
