"""What a rule raises: NumPy's own errors, or a reason why it has no answer."""

from __future__ import annotations

from typing import NoReturn

from shapespec.core.dims.tracer import give_up
from shapespec.core.errors import (
    InconclusiveError,
    UnsupportedError,
)

# Any other error from a rule is a fault of ours, and is not passed off as NumPy's.
NUMPY_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, OSError)


def needs_values(what: str) -> NoReturn:
    give_up(InconclusiveError(f"{what} depends on values, and eval_shape has only shapes"))


def unsupported(what: str) -> NoReturn:
    give_up(UnsupportedError(f"{what} has no shape rule; add one with shapespec.register_rule"))
