"""The table of shape rules, and what surrounds each call of one.

A rule has the parameters of its NumPy function. Those annotated `Array`, `Arrays` or `Target`
arrive as abstract arrays, and a first parameter called `func` gets the function itself.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from shapespec.core.errors import as_ours
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.shapes.numpy.array import (
    CALLS,
    AbstractArray,
    AbstractScalar,
    Array,
    is_abstract,
    overwrite,
)
from shapespec.shapes.numpy.errors import NUMPY_ERRORS, unsupported
from shapespec.shapes.numpy.known import call_known, run_real
from shapespec.shapes.numpy.operands import as_array, as_arrays, has_unknown, like, probe
from shapespec.shapes.numpy.sizes import require_shape
from shapespec.shapes.numpy.symbols import folded
from shapespec.shapes.rules import REGISTERED, apply_rule

Call = Callable[..., Any]
F = TypeVar("F", bound=Call)
Target = Array  # an array that the function writes into

FAMILIES: dict[Any, str] = {}  # each function that has a rule, and the module that holds it
BODIES: dict[Any, Call] = {}


def _as_optional_array(value: object) -> object:
    return value if value is None or value is np._NoValue else as_array(value)


def _as_target(value: object) -> Array:
    target = as_array(value)
    overwrite(target)
    return target


_CONVERTERS: dict[str, Call] = {
    "Array": as_array,
    "Array | None": _as_optional_array,
    "Arrays": as_arrays,
    "Target": _as_target,
}


def rule(*funcs: object) -> Callable[[F], F]:
    """Register a function that returns the abstract result."""
    return functools.partial(_register, funcs, None)


def shape_rule(*funcs: object, view: bool = False, **harmless: object) -> Callable[[F], F]:
    """Register a function that returns only the shape, or a list of shapes.

    The dtype and the checks of the other arguments come from NumPy, which is called first on
    arrays of one element. `harmless` replaces arguments that would not suit such arrays.
    """
    return functools.partial(_register, funcs, (view, harmless))


def _register(funcs: tuple[Any, ...], probing: tuple[bool, dict[str, Any]] | None, body: F) -> F:
    for func in funcs:
        parameters = _Parameters(body)
        inner: Call = functools.partial(body, func) if parameters.takes_func else body
        if probing is not None:
            inner = _probed(func, inner, parameters, *probing)
        CALLS[func] = dispatcher(func, parameters.converting(inner), parameters.target_of)
        FAMILIES[func], BODIES[func] = body.__module__.rpartition(".")[2], body
    return body


class _Parameters:
    def __init__(self, body: Any) -> None:
        code = body.__code__
        self.takes_func = code.co_argcount > 0 and code.co_varnames[0] == "func"
        self.names: list[str] = list(code.co_varnames[self.takes_func : code.co_argcount])
        notes = {name: note for name, note in body.__annotations__.items() if name != "return"}
        self.converters = {name: _CONVERTERS[n] for name, n in notes.items() if n in _CONVERTERS}
        self.written = next((name for name, note in notes.items() if note == "Target"), "out")
        starred = code.co_varnames[code.co_argcount + code.co_kwonlyargcount :][:1]
        self.starred = self.converters.get(starred[0]) if starred and code.co_flags & 4 else None

    def argument(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        if name in self.names and self.names.index(name) < len(args):
            return args[self.names.index(name)]
        return kwargs.get(name)

    def target_of(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return self.argument(self.written, args, kwargs)

    def converting(self, inner: Call) -> Call:
        by_name, starred, named = self.converters, self.starred, len(self.names)
        by_place = [(i, by_name[name]) for i, name in enumerate(self.names) if name in by_name]
        if not by_name:
            return inner

        # With an abstract array first and no more than this many arguments, all is in order.
        ready = min([place for place, f in by_place if place or f is not as_array] or [named])
        keywords = by_name.keys()

        def call(*given: object, **kwargs: object) -> Any:
            simple = 0 < len(given) <= ready and type(given[0]) is AbstractArray
            if simple and keywords.isdisjoint(kwargs):
                return inner(*given, **kwargs)
            args = list(given)
            for place, convert in by_place:
                if place < len(args):
                    args[place] = convert(args[place])
            if starred is not None:
                args[named:] = map(starred, args[named:])
            for name in kwargs:
                if name in by_name:
                    kwargs[name] = by_name[name](kwargs[name])
            return inner(*args, **kwargs)

        return call


def _probed(
    func: Any, body: Call, parameters: _Parameters, view: bool, harmless: dict[str, Any]
) -> Call:
    names = parameters.names
    out_place = names.index("out") if "out" in names else 1 << 30

    def call(*args: Any, **kwargs: Any) -> Any:
        if harmless:
            mild = [harmless.get(n, arg) for n, arg in zip(names, args, strict=False)]
            options = {name: harmless.get(name, value) for name, value in kwargs.items()}
            example = probe(func, *mild, *args[len(names) :], **options)
        else:
            example = probe(func, *args, **kwargs)
        shape = body(*args, **kwargs)
        out = args[out_place] if out_place < len(args) else kwargs.get("out")
        if type(shape) is tuple and type(example) is np.ndarray and out is None and not view:
            return AbstractArray(shape, example.dtype)
        if is_abstract(shape):  # a case in which the probe has the wrong dtype
            return shape
        if out is not None:
            return into(out, shape)
        found = like(example, shape)
        if view and args:
            found.storage = args[0].shared_storage()
        elif (
            isinstance(found, AbstractScalar) and args and not {"initial", "where"} & kwargs.keys()
        ):
            found.symbol = (
                folded(func.__name__, args[0])
                if is_abstract(args[0]) and found.dtype == int
                else None
            )
        return found

    return call


def into(out: Array, shape: Any) -> Array:
    require_shape(out.shape, shape, "the output array")
    overwrite(out)
    return out


def dispatcher(func: Callable[..., object], by_rule: Call, target_of: Call) -> Call:
    """What runs in place of `func`: the user's rule, else NumPy on known values, else ours."""
    key = id(func)

    def call(*args: object, **kwargs: object) -> Any:
        first = args[0] if args else None
        if type(first) is list and first:
            first = first[0]
        try:
            if (
                (type(first) is AbstractArray and first.held is None)
                or has_unknown(args)
                or has_unknown(kwargs.values())
            ):
                if key not in REGISTERED:
                    return by_rule(*args, **kwargs)
            else:
                return call_known(func, by_rule, args, kwargs, target_of(args, kwargs))
        except NUMPY_ERRORS as error:
            if "unexpected keyword" in str(error) and _takes(func, kwargs):
                unsupported(f"{name_of(func)} with {', '.join(kwargs)}")
            raise as_ours(error).with_traceback(None) from None
        return apply_rule(REGISTERED[key][1], args, kwargs, from_spec)

    return call


def _takes(func: Callable[..., object], keywords: Any) -> bool:
    """Another version of NumPy may have a parameter that the rule lacks."""
    try:
        return set(keywords) <= set(inspect.signature(func).parameters)
    except ValueError:
        return False


def from_spec(spec: ShapeDtypeStruct) -> Array:
    return AbstractArray(spec.shape, spec.dtype)


def without_rule(func: Callable[..., object]) -> Call:
    def call(*args: object, **kwargs: object) -> Any:
        if not has_unknown([args, list(kwargs.values())]):
            return run_real(func, args, kwargs)
        if id(func) not in REGISTERED:
            unsupported(name_of(func))
        return apply_rule(REGISTERED[id(func)][1], args, kwargs, from_spec)

    return call


def name_of(func: Callable[..., object]) -> str:
    owner = getattr(func, "__objclass__", None)
    if owner is not None:
        return f"numpy.{owner.__name__}.{func.__name__}"
    return f"{getattr(func, '__module__', None) or 'numpy'}.{func.__name__}"


def always_abstract(func: Callable[..., object], body: Call) -> None:
    """Register a rule for a function whose values count as unknown whatever its arguments."""

    def call(*args: object, **kwargs: object) -> Any:
        try:
            return body(*args, **kwargs)
        except NUMPY_ERRORS as error:
            raise as_ours(error).with_traceback(None) from None

    CALLS[func] = call
    FAMILIES[func] = getattr(body, "func", body).__module__.rpartition(".")[2]
