"""A Hypothesis strategy for the values that fit a spec."""

from __future__ import annotations

import math
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from shapespec.contracts.building import ANY_RUN, Builder
from shapespec.contracts.checking import known_sizes
from shapespec.contracts.dtype_sets import integer_limits
from shapespec.contracts.examples import example, fitting_dtype, real_array
from shapespec.contracts.nodes import ArrayNode, array_nodes
from shapespec.contracts.patterns import Pattern
from shapespec.contracts.sampling import SizeSpace
from shapespec.contracts.spec_trees import contract_of
from shapespec.core.dims.expressions import Sizes
from shapespec.core.dtypes import canonical_dtype
from shapespec.core.errors import UsageError

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

_MAX_SIDE, _MAX_EDGE = 8, 512
_FLOAT_LIMIT = 100.0  # where no range is given; every float dtype holds it


def strategy(
    spec: object,
    /,
    dims: Mapping[Any, Any] | None = None,
    backend: str | None = None,
    **sizes: object,
) -> SearchStrategy[Any]:
    """Draws values that pass `check(value, spec)`. It takes the arguments of `example`.

    A dim has one size throughout a value: a small one, or one of its bounds. Floats are finite.
    """
    try:
        st = import_module("hypothesis.strategies")
    except ImportError:
        raise UsageError("strategy needs Hypothesis: `pip install hypothesis`") from None
    example(spec, dims, backend, **sizes)  # raises now what each draw would
    node = contract_of(spec)
    patterns = [array.pattern for array in array_nodes(node)]
    space = SizeSpace(patterns, known_sizes(dims, sizes))
    runs = {ANY_RUN, *(name for p in patterns for name in p.names if name[0] == "*")}
    edges = [pins for pins in space.edges() if len(pins) == 1 and max(pins.values()) <= _MAX_EDGE]

    def value(draw: DrawFn) -> object:
        pinned: Sizes = {}
        for name in space.names:
            usual = (space.choose(pinned) or {})[name]
            own = [pins[name] for pins in edges if name in pins]
            wishes = dict.fromkeys([*range(1, _MAX_SIDE + 1), usual, 2 * usual, *own])
            possible = [size for size in wishes if space.choose(pinned | {name: size})]
            pinned[name] = draw(st.sampled_from(possible))
        run = st.lists(st.integers(1, 3), max_size=2).map(tuple)
        chosen = {name: draw(run) for name in sorted(runs)} | space.fixed | pinned
        survey = Builder(chosen, lambda *_: None)
        survey.build(node, "value")
        picks = {at: draw(st.integers(0, len(all_) - 1)) for at, all_ in survey.choices.items()}

        def array(node: ArrayNode, shape: tuple[int, ...], dtype: str) -> object:
            framework = node.framework or backend
            plain = real_array(node, shape, dtype, chosen, framework)
            if dtype == "key" or not hasattr(plain, "shape"):
                return plain
            name = fitting_dtype(node.pattern, dtype, chosen, framework)
            return _like(plain, draw(_numbers(node.pattern, shape, name, chosen)), name)

        # A broadcast axis of size 1 everywhere would bind nothing, and still fit.
        return Builder(chosen, array, picks).build(node, "value")

    drawn: SearchStrategy[Any] = st.composite(value)()
    return drawn


def _numbers(pattern: Pattern, shape: tuple[int, ...], name: str, sizes: Sizes) -> Any:
    st, arrays = import_module("hypothesis.strategies"), import_module("hypothesis.extra.numpy")
    low, high = (end.evaluate(sizes) if end else None for end in (pattern.low, pattern.high))
    limits = (0, 1) if name == "bool" else integer_limits(name)
    if limits is not None:
        least = limits[0] if low is None else max(math.ceil(low), limits[0])
        most = limits[1] if high is None else min(math.floor(high), limits[1])
        return arrays.arrays(object, shape, elements=st.integers(least, most))
    least = min(high or 0, 0) - _FLOAT_LIMIT if low is None else low
    most = max(least, 0) + _FLOAT_LIMIT if high is None else high
    dtype = canonical_dtype(name)

    def is_stored_inside(number: float) -> bool:
        return bool(least <= complex(np.asarray(number).astype(dtype)).real <= most)

    return arrays.arrays(object, shape, elements=st.floats(least, most).filter(is_stored_inside))


def _like(plain: Any, numbers: Any, name: str) -> object:
    if hasattr(plain, "new_tensor"):
        plain.data.copy_(plain.new_tensor(numbers.tolist()).reshape(plain.shape))
        return plain
    data = np.array(numbers.tolist(), canonical_dtype(name)).reshape(numbers.shape)
    if isinstance(plain, np.ndarray | np.generic):
        return data if isinstance(plain, np.ndarray) else data[()]
    return import_module("jax.numpy").asarray(data)
