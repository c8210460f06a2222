"""`example`: a real value that fits a spec."""

from __future__ import annotations

import math
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np

from shapespec.contracts.building import ANY_RUN, Builder
from shapespec.contracts.checking import known_sizes
from shapespec.contracts.dtype_sets import integer_limits
from shapespec.contracts.nodes import ArrayNode, array_nodes
from shapespec.contracts.patterns import Pattern
from shapespec.contracts.sampling import SizeSpace
from shapespec.contracts.spec_trees import contract_of
from shapespec.core.dims.expressions import Sizes
from shapespec.core.dtypes import canonical_dtype, to_torch_dtype
from shapespec.core.errors import SpecValueError

_FRAMEWORKS = ("numpy", "jax", "torch")


def example(
    spec: object,
    /,
    dims: Mapping[Any, Any] | None = None,
    backend: str | None = None,
    **sizes: object,
) -> Any:
    """A value that passes `check(value, spec)`, filled with the allowed value nearest to 0.

    Dims that are not given get small, distinct sizes. Arrays are of their annotated class, or
    else of `backend`: "numpy", "jax" or "torch".

    >>> example({"ids": "int32[B, T] in 1..9"}, B=1, T=2)
    {'ids': array([[1, 1]], dtype=int32)}
    """
    if backend is not None and str(backend) not in _FRAMEWORKS:
        raise SpecValueError(f"backend must be one of {', '.join(_FRAMEWORKS)}; got {backend!r}")
    node, given = contract_of(spec), known_sizes(dims, sizes)
    chosen = SizeSpace([array.pattern for array in array_nodes(node)], given).choose()
    if chosen is None:
        raise SpecValueError(f"found no sizes that meet the spec's conditions, given {given}")

    def make_array(array: ArrayNode, shape: tuple[Any, ...], dtype: str) -> Any:
        framework = array.framework or backend
        return real_array(array, shape, dtype, chosen, framework)

    return Builder({ANY_RUN: (2,), **chosen}, make_array).build(node, "value")


def fitting_dtype(pattern: Pattern, dtype: str, sizes: Sizes, framework: str | None) -> str:
    """JAX has no 64-bit integers by default, so there we take 32 bits if they suffice."""
    ends = [end.evaluate(sizes) for end in (pattern.low, pattern.high) if end]
    ends = [end for end in ends if isinstance(end, (int, float))]
    if framework == "jax" and dtype == "int64" and pattern.dtypes.allows("int32"):
        dtype = "int32"
    limits = integer_limits(dtype)
    if limits and not all(limits[0] <= end <= limits[1] for end in ends):
        wider = (name for name in ("int64", "uint64") if pattern.dtypes.allows(name))
        return next(wider, dtype)
    return dtype


def real_array(
    node: ArrayNode,
    shape: tuple[int, ...],
    name: str,
    sizes: Sizes,
    framework: str | None,
    near: float = 0,
) -> Any:
    """Filled with the allowed value that is nearest to `near`."""
    pattern = node.pattern
    if name == "key":
        random = import_module("jax.random")
        return random.split(random.key(0), shape) if shape else random.key(0)
    if pattern.device and pattern.device != "cpu":
        framework = framework or "torch"
    dtype = canonical_dtype(fitting_dtype(pattern, name, sizes, framework))
    low = pattern.low.evaluate(sizes) if pattern.low else -math.inf
    high = pattern.high.evaluate(sizes) if pattern.high else math.inf
    value = min(max(near, low), high)
    if dtype.kind in "iub":
        value = math.ceil(value) if value > 0 else math.floor(value)
    elif value and math.isfinite(low + high):  # an end may round to just outside
        value = (low + high) / 2
    elif value:
        value *= 2
    try:
        array = np.full(shape, value, dtype) if value else np.zeros(shape, dtype)
    except (OverflowError, MemoryError, ValueError) as error:
        raise SpecValueError(f"can't make an example of {pattern}: {error}") from None
    if node.cls in (bool, int, float, complex, np.generic) and not shape:
        return array[()] if node.cls is np.generic else array.item()
    if framework == "torch":
        torch = import_module("torch")
        tensor = torch.full(shape, value, dtype=to_torch_dtype(dtype), device=pattern.device)
        parameter, as_parameter = torch.nn.Parameter, node.cls is torch.nn.Parameter
        return parameter(tensor) if as_parameter else tensor
    return import_module("jax.numpy").asarray(array) if framework == "jax" else array
