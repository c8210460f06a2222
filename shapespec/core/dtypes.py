"""One canonical NumPy dtype for every framework's spelling of it."""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any

import numpy as np

from shapespec.core.errors import SpecTypeError

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
# After "torch." these differ from NumPy's meaning, or NumPy lacks them.
_TORCH_NAMES = {
    "float": "float32",
    "int": "int32",
    "long": "int64",
    "cfloat": "complex64",
    "cdouble": "complex128",
}
_CACHE_LIMIT = 512

KNOWN_SPELLINGS: dict[object, np.dtype[Any]] = {}


def canonical_dtype(spelling: object) -> np.dtype[Any]:
    """The NumPy dtype that a NumPy, JAX, torch or string spelling stands for."""
    try:
        return KNOWN_SPELLINGS[spelling]
    except KeyError:
        dtype = _resolve(spelling)
    except TypeError:  # unhashable, such as the field list of a structured dtype
        return _resolve(spelling)
    if len(KNOWN_SPELLINGS) < _CACHE_LIMIT:
        KNOWN_SPELLINGS[spelling] = dtype
    return dtype


@lru_cache(maxsize=_CACHE_LIMIT)  # NumPy works out a name in Python, each time
def dtype_name(dtype: np.dtype[Any]) -> str:
    """The short name, which `canonical_dtype` reads back for every unstructured dtype."""
    return str(dtype)


@lru_cache(maxsize=_CACHE_LIMIT)
def is_float(dtype: np.dtype[Any]) -> bool:
    """Also true of bfloat16 and the float8 types, which NumPy files under "void"."""
    return dtype.name.startswith(("float", "bfloat"))


@lru_cache(maxsize=_CACHE_LIMIT)
def is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith(("int", "uint"))


def to_torch_dtype(dtype: np.dtype[Any]) -> Any:
    import torch

    found = getattr(torch, dtype_name(dtype), None)
    if not isinstance(found, torch.dtype):
        raise SpecTypeError(f"torch has no dtype for {dtype}")
    return found


def _resolve(spelling: Any) -> np.dtype[Any]:
    if spelling is None:
        raise SpecTypeError("a dtype is required, got None")
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch is not None and isinstance(spelling, torch.dtype):
        spelling = str(spelling)
    if isinstance(spelling, str):
        return _from_name(spelling)
    if hasattr(spelling, "shape") and not isinstance(spelling, (type, np.dtype)):
        raise SpecTypeError(f"expected a dtype, got a {type(spelling).__name__}; pass its .dtype")
    if jax is not None and type(spelling).__name__ == "KeyTy":
        key_dtype: np.dtype[Any] = spelling  # JAX's random keys have no NumPy counterpart
        return key_dtype
    if isinstance(spelling, type) and not _names_a_scalar(spelling):
        raise SpecTypeError(f"{spelling.__name__} is not a dtype")
    try:
        return _normalised(np.dtype(spelling))
    except (TypeError, ValueError) as error:
        raise SpecTypeError(f"{spelling!r} is not a dtype: {error}") from None


def _names_a_scalar(cls: type) -> bool:
    """NumPy reads any class at all as the object dtype."""
    builtin = cls in (bool, int, float, complex, str, bytes, object)
    return builtin or issubclass(cls, np.generic) or hasattr(cls, "dtype")


def _from_name(text: str) -> np.dtype[Any]:
    prefix, _, name = text.strip().rpartition(".")
    if prefix == "torch":
        name = _TORCH_NAMES.get(name, name)
    elif prefix not in ("", "np", "numpy", "jnp", "jax.numpy", "ml_dtypes"):
        name = text
    for candidate in (name, _SHORT_NAMES.get(name.lower(), name.lower())):
        if candidate.startswith(("bfloat", "float8", "float6_", "float4", "int4", "uint4")):
            import ml_dtypes  # noqa: F401  # teaches NumPy these names
        try:
            return _normalised(np.dtype(candidate))
        except (TypeError, ValueError, SyntaxError):
            continue
    raise SpecTypeError(f"{text!r} is not a dtype that NumPy or ml_dtypes knows, such as 'int32'")


def _normalised(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.subdtype is not None:
        raise SpecTypeError(f"the dtype {dtype} has a shape of its own; put that in the shape")
    # np.longlong equals int64 but is another object with another scalar type.
    return np.dtype(dtype.name) if dtype.kind in "iu" and dtype.isnative else dtype
