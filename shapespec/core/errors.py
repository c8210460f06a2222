"""The errors that shapespec raises."""

from functools import lru_cache
from typing import Any


class ShapeSpecError(Exception):
    """Base of every error of ours."""


class SpecValueError(ShapeSpecError, ValueError):
    """An argument of the right type has a value that makes no sense."""


class SpecTypeError(ShapeSpecError, TypeError):
    """An argument has the wrong type, or a spec is used as if it held values."""


class UsageError(ShapeSpecError):
    """A command was called wrongly or its input can't be read: exit status 2."""


class InconclusiveError(ShapeSpecError):
    """The answer depends on something that shapes don't tell. No fault of the traced code."""


class UnsupportedError(InconclusiveError):
    """The traced code calls something that has no shape rule."""


def as_ours(error: BaseException) -> BaseException:
    """A library's error, of a type that is both its own and a `ShapeSpecError`."""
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


def _unpickled(kind: type, args: Any, state: Any = None) -> BaseException:
    error = _also_ours(kind)(*args)
    vars(error).update(state or {})
    return error
