"""Checking the names and bounds that a user declares, and the sizes put in their place."""

from __future__ import annotations

import keyword
from collections.abc import Iterable

import numpy as np

from shapespec.core.dims.bounds import Bound, Limits
from shapespec.core.errors import SpecTypeError, SpecValueError


def split_names(names: str | Iterable[str]) -> list[str]:
    if not isinstance(names, Iterable):
        raise SpecTypeError(f'dims takes names such as "B T", got {type(names).__name__}')
    listed = names.replace(",", " ").split() if isinstance(names, str) else list(names)
    if not listed:
        raise SpecValueError('dims needs at least one name, as in dims("B T")')
    return listed


def declare(name: str, least: int | None, most: int | None, multiple_of: int | None) -> Limits:
    if not isinstance(name, str):
        raise SpecTypeError(f"a dim's name is a str, got {type(name).__name__}")
    if not name.isidentifier() or keyword.iskeyword(name) or name in ("min", "max"):
        raise SpecValueError(f'a dim\'s name is an identifier such as "T", got {name[:60]!r}')
    return limits_of(name, least, most, multiple_of)


def limits_of(name: str, least: int | None, most: int | None, multiple_of: int | None) -> Limits:
    step = _option("multiple_of", multiple_of, 1) or 1
    limits = Limits(_option("min", least, 0), _option("max", most, 0), step)
    low, high = limits.span()
    if low > high:
        raise SpecValueError(f"no size fits {limits.describe(name)}")
    return limits


def require_fit(name: str, size: object, span: tuple[Bound, Bound], limits: Limits) -> None:
    """Refuse a size, whose bounds are `span`, that `name` can never have."""
    low, high = span
    uneven = isinstance(size, int) and size % limits.multiple_of
    if high < (limits.min or 0) or low > limits.span()[1] or uneven:
        raise SpecValueError(f"{name}={size} is not a size that fits {limits.describe(name)}")


def _option(option: str, value: object, least: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise SpecTypeError(f"{option} must be an int, got {type(value).__name__}")
    if int(value) < least:
        raise SpecValueError(f"{option} must be at least {least}, got {value}")
    return int(value)
