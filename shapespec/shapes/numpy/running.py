"""One call of the user's function: specs in, abstract arrays inside, specs out."""

from __future__ import annotations

import functools
import re
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from shapespec.core.dims import Dim, deciding, depends_on_data
from shapespec.core.errors import InconclusiveError, ShapeSpecError, UnsupportedError
from shapespec.core.struct import ShapeDtypeStruct, spec_of
from shapespec.core.trees import is_array, map_leaves
from shapespec.shapes.namespaces import MISSING, substituted
from shapespec.shapes.numpy import families, following  # noqa: F401  # `families` fills the table
from shapespec.shapes.numpy.array import AbstractArray, AbstractNumber
from shapespec.shapes.numpy.builtins import BUILTINS, MATH
from shapespec.shapes.numpy.crossing import CrossedArray
from shapespec.shapes.numpy.known import MAX_KNOWN_SIZE
from shapespec.shapes.numpy.operands import has_unknown, holding
from shapespec.shapes.numpy.scope import stand_in_for, watching_numpy
from shapespec.shapes.numpy.table import from_spec
from shapespec.shapes.numpy.trace import TRACE, Trace
from shapespec.shapes.numpy.tracebacks import with_original_code

_OUR_TYPES = re.compile(
    r"Abstract(Array|Scalar|Number)|Crossed(Tensor|JaxArray)|'Dim'|(dims\.|not |got |type )Dim\b"
    r"|not a numpy array"
)


def evaluate(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_leaves(_argument, (args, kwargs))
    trace = Trace({_package_of(fn)} - {"numpy"})
    if trace.evaluation is not None:
        trace.evaluation.make_abstract = from_spec
    with watching_numpy(following.restore), substituted(fn, _replacement):
        token = TRACE.set(trace)
        try:
            with deciding(trace):
                for argument in (*args, *kwargs.values()):
                    following.follow(argument)
                found = (stand_in_for(fn) or following.follow(fn))(*args, **kwargs)
        except InconclusiveError as error:
            error.with_traceback(with_original_code(error.__traceback__))
            raise
        except Exception as error:
            cause = trace.swallowed() or trace.reworded_as(error) or _not_the_users_fault(error)
            error.with_traceback(with_original_code(error.__traceback__))
            if cause is None:
                raise
            raise cause from error
        finally:
            TRACE.reset(token)
    swallowed = trace.swallowed()
    if swallowed is not None:
        swallowed.add_note("The function caught this error, so its result can't be trusted.")
        raise swallowed
    return map_leaves(_result, found)


def _package_of(fn: Callable[..., object]) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return (getattr(fn, "__module__", None) or "").partition(".")[0]


def _replacement(name: str, value: object) -> Any:
    return BUILTINS.get(name) if value is MISSING else MATH.get(id(value)) or stand_in_for(value)


def _argument(leaf: object) -> object:
    if type(leaf) is np.ndarray:  # the function may write unknown values into it
        small = leaf.size <= MAX_KNOWN_SIZE
        array = holding(leaf.copy("K") if small else leaf)
        storage = array.shared_storage()
        storage.borrowed, storage.read_only = not small, not leaf.flags.writeable
        array.held.flags.writeable = leaf.flags.writeable
        return array
    if type(leaf).__name__ == "ShapeDtypeStruct" or getattr(leaf, "is_meta", False) is True:
        return from_spec(spec_of(leaf))
    return from_spec(leaf) if isinstance(leaf, ShapeDtypeStruct) else leaf


def _result(leaf: Any) -> object:
    if isinstance(leaf, CrossedArray):
        return leaf.spec
    if type(leaf) is AbstractNumber and isinstance(leaf.symbol, Dim) and leaf.dtype.kind == "i":
        return spec_of(leaf) if depends_on_data(leaf.symbol) else leaf.symbol
    if isinstance(leaf, AbstractArray) or is_array(leaf):
        return ShapeDtypeStruct(tuple(leaf.shape), leaf.dtype)
    return leaf


def _not_the_users_fault(error: Exception) -> InconclusiveError | None:
    """Compiled code rejects our arrays and dims by their type, or rewords what they raise."""
    reason = error.__cause__ or error.__context__
    if isinstance(reason, InconclusiveError):
        return reason
    if isinstance(error, ShapeSpecError) or not (_OUR_TYPES.search(str(error)) or _in_numpy(error)):
        return None
    first_line = str(error).strip().partition("\n")[0]
    fix = "give that code a rule with shapespec.register_rule"
    for backend, array in (("torch", "Tensor"), ("jax", "JAX")):
        frames = traceback.walk_tb(error.__traceback__)
        packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames}
        if array in first_line or backend in packages:
            fix = f'if it takes the arrays of {backend}, pass backend="{backend}"; or else {fix}'
    problem = UnsupportedError(
        f"the function calls code that needs real arrays or sizes ({first_line}); {fix}"
    )
    return problem.with_traceback(error.__traceback__)


def _in_numpy(error: Exception) -> bool:
    """Whether NumPy's own Python code failed on abstract values, for want of a rule."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    inside = str(frame.f_globals.get("__name__")).startswith("numpy.")
    return inside and not isinstance(error, AssertionError) and has_unknown(frame.f_locals.values())
