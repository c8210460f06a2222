"""What a dry run knows about the contents of an array. `None` stands for nothing at all."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from shapespec.report.findings import Finding
from shapespec.run.jax.jaxprs import Aval

Data = np.ndarray[Any, np.dtype[Any]]
Span = tuple[int, int]

MAX_KNOWN_INTEGERS = 1 << 22
MAX_KNOWN_FLOATS = 1 << 18


@dataclass(eq=False, slots=True)
class Followed:
    """A pending finding, with what the code has done to the affected elements so far.

    A clamped index `stands` unless its result is masked out. All pairs of two vectors are
    no fault until they are summed into a loss.
    """

    finding: Finding
    stands: bool
    is_index: bool = True
    gives_nan: bool = False


@dataclass(eq=False, slots=True)
class Value:
    data: Data | None = None
    span: Span | None = None  # in place of data: a least and a greatest element that do occur
    origin: str | None = None  # the host array that it was computed from
    followed: tuple[Followed, ...] = ()
    affected: Data | None = None  # which elements those findings are about
    is_cast_mask: bool = False  # booleans, cast to numbers
    likely: bool | None = None  # of unknown booleans: what they are in a healthy run


@lru_cache(maxsize=256)
def is_key(dtype: Any) -> bool:
    return bool(jax.numpy.issubdtype(dtype, jax.dtypes.prng_key))


@lru_cache(maxsize=256)
def storage_dtype(dtype: Any) -> np.dtype[Any] | None:
    """The dtype that values are computed in. A random key is packed into one integer."""
    if is_key(dtype):
        return np.dtype(np.uint64) if dtype.itemsize == 8 else None
    usable = isinstance(dtype, np.dtype) and (dtype.kind in "biuf" or dtype.name == "bfloat16")
    return dtype if usable else None


def is_whole(dtype: object) -> bool:
    stored = storage_dtype(dtype)
    return stored is not None and stored.kind in "biu"


def may_be_known(aval: Aval) -> bool:
    """Whether anything is ever known of an array of this type. Large floats are weights."""
    if type(aval) is not jax.core.ShapedArray or storage_dtype(aval.dtype) is None:
        return False
    return is_whole(aval.dtype) or math.prod(aval.shape) <= MAX_KNOWN_FLOATS


def data_of(value: Value | None) -> Data | None:
    return None if value is None else value.data


def span_of(value: Value | None) -> Span | None:
    if value is None:
        return None
    if value.data is not None and value.data.size and value.data.dtype.kind in "biu":
        return int(value.data.min()), int(value.data.max())
    return value.span


def only_span(value: Value | None, part: Any = ...) -> Value | None:
    """What holds for all slices of `value[part]` taken together."""
    if value is None:
        return None
    span = value.span if value.data is None else span_of(Value(value.data[part]))
    return None if span is None else Value(span=span, origin=value.origin)
