"""Errors that are both what NumPy raises and a `ShapeSpecError`."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NoReturn

from shapespec.core.dim_tracer import give_up
from shapespec.core.errors import (
    InconclusiveError,
    ShapeSpecError,
    SpecTypeError,
    SpecValueError,
    UnsupportedError,
)

# Any other error from a rule is a fault of ours, and is not passed off as NumPy's.
NUMPY_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, OSError)


def as_ours(error: BaseException) -> BaseException:
    if isinstance(error, ShapeSpecError):
        return error
    theirs: Any = type(error)
    kind = _also_ours(theirs)
    try:
        error.__class__ = kind
    except TypeError:  # a built-in type, whose arguments are all of its state
        return kind(*error.__reduce__()[1])
    return error


@lru_cache(maxsize=64)
def _also_ours(kind: Any) -> type[BaseException]:
    if kind in (ValueError, TypeError):
        return SpecValueError if kind is ValueError else SpecTypeError

    def reduce(error: BaseException) -> Any:
        return _unpickled, (kind, *kind.__reduce__(error)[1:])

    members = {"__module__": "shapespec", "__slots__": (), "__reduce__": reduce}
    return type(kind.__name__, (kind, ShapeSpecError), members)


def _unpickled(kind: Any, args: Any, state: Any = None) -> BaseException:
    error = _also_ours(kind)(*args)
    vars(error).update(state or {})
    return error


def needs_values(what: str) -> NoReturn:
    give_up(InconclusiveError(f"{what} depends on values, and eval_shape has only shapes"))


def unsupported(what: str) -> NoReturn:
    give_up(UnsupportedError(f"{what} has no shape rule; add one with shapespec.register_rule"))
