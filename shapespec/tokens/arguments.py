"""Validating the numbers and arrays that callers give."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from shapespec.core.dims import Dim, decide_equal
from shapespec.core.dtypes import canonical_dtype
from shapespec.core.errors import SpecTypeError, SpecValueError
from shapespec.core.frameworks import NUMPY, framework_of


def whole_number(name: str, value: Any, least: int = 0, below: int = 2**63) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise SpecTypeError(f"{name} must be an integer, got {value!r:.60}") from None
    if number < least:
        raise SpecValueError(f"{name} must be at least {least}, got {number}")
    if number >= below:
        raise SpecValueError(f"{name} must be less than {below}, got {number}")
    return number


def as_array(name: str, value: object) -> Any:
    """The frameworks' arrays and specs as they are, and anything else as a NumPy array."""
    if isinstance(value, np.ndarray) or framework_of(value) is not NUMPY:
        return value
    if not NUMPY.has_values(value):
        return value
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SpecValueError(f"{name} can't be made into one array: {error}") from None


def require_integers(name: str, array: Any) -> None:
    dtype = canonical_dtype(array.dtype)
    if dtype.kind not in "iu":
        raise SpecTypeError(f"{name} must hold integers, got {dtype}")


def sizes_differ(a: object, b: object) -> bool:
    """Whether two sizes surely differ. Named dims that may be equal get the benefit of doubt."""
    if isinstance(a, int) and isinstance(b, int):
        return a != b
    return isinstance(a, (int, Dim)) and isinstance(b, (int, Dim)) and decide_equal(a, b) is False


def shapes_differ(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    return len(a) != len(b) or any(map(sizes_differ, a, b))
