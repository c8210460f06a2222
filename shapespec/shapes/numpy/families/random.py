"""Random draws."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.random import Generator, RandomState
from numpy.typing import DTypeLike

from shapespec.core.dims import Dim, max_dim
from shapespec.shapes.numpy.arguments import Integers
from shapespec.shapes.numpy.array import (
    AbstractArray,
    AbstractScalar,
    Array,
    Shape,
    is_abstract,
    overwrite,
    result,
)
from shapespec.shapes.numpy.families.indexing import scalar_between
from shapespec.shapes.numpy.operands import as_array, like, one_element
from shapespec.shapes.numpy.sizes import (
    as_count,
    as_shape,
    as_size,
    at_least,
    axis_index,
    broadcast,
    is_int,
    product,
    replaced,
    require_broadcast_to,
    require_shape,
)
from shapespec.shapes.numpy.symbols import symbol_of
from shapespec.shapes.numpy.table import always_abstract, into

# Each distribution's parameters, which come before `size`.
DISTRIBUTIONS = {
    "beta": "a b",
    "binomial": "n p",
    "chisquare": "df",
    "exponential": "scale",
    "f": "dfnum dfden",
    "gamma": "shape scale",
    "geometric": "p",
    "gumbel": "loc scale",
    "laplace": "loc scale",
    "logistic": "loc scale",
    "lognormal": "mean sigma",
    "negative_binomial": "n p",
    "noncentral_chisquare": "df nonc",
    "noncentral_f": "dfnum dfden nonc",
    "normal": "loc scale",
    "pareto": "a",
    "poisson": "lam",
    "power": "a",
    "random": "",
    "random_sample": "",
    "rayleigh": "scale",
    "standard_cauchy": "",
    "standard_exponential": "",
    "standard_gamma": "shape",
    "standard_normal": "",
    "standard_t": "df",
    "uniform": "low high",
    "vonmises": "mu kappa",
    "wald": "mean scale",
    "weibull": "a",
}


def _scratch(rng: Generator | RandomState) -> Any:
    """Probes draw from this, so that the user's generator stays where it was."""
    return _generator_of(Generator if isinstance(rng, Generator) else RandomState)


@functools.lru_cache(maxsize=2)
def _generator_of(kind: type) -> object:
    return kind(np.random.PCG64(0))


def _drawn_shape(parameters: list[Array], size: object) -> Shape:
    shape = broadcast(*(parameter.shape for parameter in parameters))
    if size is None:
        return shape
    wanted = as_shape(size)
    require_broadcast_to(shape, wanted)
    return wanted


def distribution(
    name: str, rng: Generator | RandomState, /, *args: object, out: object = None, **kwargs: object
) -> object:
    names = DISTRIBUTIONS[name].split()
    given = dict(zip([*names, "size", "dtype"], args, strict=False)) | kwargs
    parameters = {key: as_array(given[key]) for key in names if key in given}
    size = given.pop("size", None)
    shape = _drawn_shape(list(parameters.values()), size)
    if out is not None:
        return into(as_array(out), as_array(out).shape if size is None else shape)
    given |= {key: _plausible(key, parameter) for key, parameter in parameters.items()}
    if name == "uniform":
        given = {}  # any two numbers will do
    example = getattr(_scratch(rng), name)(**given, size=None if size is None and not shape else 1)
    return like(example, shape)


def _plausible(name: str, parameter: Array) -> object:
    if parameter.value is not None and not parameter.shape:
        return parameter.value
    return 0.5 if name == "p" else np.ravel(one_element(parameter))[0]


def from_sizes(rng: Generator | RandomState, /, *sizes: object) -> object:
    return AbstractArray(as_shape(sizes), np.dtype(float)) if sizes else like(0.5, ())


def integers(
    rng: Generator | RandomState,
    low: object,
    high: object = None,
    size: Integers | None = None,
    dtype: DTypeLike | None = None,
    endpoint: bool = False,
) -> Any:
    ends = [as_array(end) for end in ((0, low) if high is None else (low, high))]
    shape = _drawn_shape(ends, size)
    draw = _scratch(rng).integers if isinstance(rng, Generator) else _scratch(rng).randint
    known = all(end.value is not None and not end.shape for end in ends) and not endpoint
    limits = [end.value for end in ends] if known and not is_int(product(shape), 0) else [0, 1]
    options = {} if dtype is None else {"dtype": dtype}
    drawn = like(draw(*limits, None if size is None and not shape else 1, **options), shape)
    first, last = map(symbol_of, ends)
    if isinstance(first, (int, Dim)) and isinstance(last, (int, Dim)) and drawn.dtype.kind != "b":
        last -= not endpoint
        drawn.span = first, last
        if not is_int(drawn.size, 0) and not at_least(last, first):
            raise ValueError("low >= high")
        if isinstance(drawn, AbstractScalar):
            drawn.symbol = symbol_of(scalar_between(first, last, drawn.dtype))
    return drawn


def choice(
    rng: Generator | RandomState,
    a: object,
    size: Integers | None = None,
    replace: bool = True,
    p: object = None,
    axis: int = 0,
    shuffle: bool = True,
) -> object:
    source, shape = as_array(a), () if size is None else as_shape(size)
    if source.ndim > 1 and not isinstance(rng, Generator):
        raise ValueError("a must be 1-dimensional")
    if not source.shape and source.dtype.kind not in "iu":
        raise ValueError("a must be a sequence or an integer")
    pool = source.shape or (as_count(source),)
    axis = axis_index(axis, len(pool)) if source.shape else 0
    if not is_int(product(shape), 0) and not at_least(pool[axis], 1):
        raise ValueError("a cannot be empty unless no samples are taken")
    if p is not None:
        require_shape(as_array(p).shape, (pool[axis],), "p")
    if not replace and not at_least(pool[axis], product(shape)):
        raise ValueError("Cannot take a larger sample than population when replace is False")
    if not source.shape:
        return integers(rng, 0, a, size, int)
    taken = replaced(pool, axis, *shape)
    return AbstractArray(taken, source.dtype) if size is not None else result(taken, source.dtype)


def permutation(rng: Generator | RandomState, x: object, axis: int = 0) -> Array:
    source = as_array(x)
    if not source.shape and source.dtype.kind in "iu" and not source.mutable:
        return AbstractArray((max_dim(as_size(source), 0),), np.dtype(int))
    axis_index(axis, source.ndim)
    return AbstractArray(source.shape, source.dtype)


def permuted(
    rng: Generator | RandomState, x: object, *, axis: Integers | None = None, out: Any = None
) -> Array:
    source = as_array(x)
    if axis is not None:
        axis_index(axis, source.ndim)
    elif not source.shape:
        raise TypeError("len() of unsized object")
    return AbstractArray(source.shape, source.dtype) if out is None else into(out, source.shape)


def shuffle(rng: Generator | RandomState, x: Any, axis: int = 0) -> None:
    if not is_abstract(x):
        _scratch(rng).shuffle(x)  # the order of a list or a real array can't be made unknown
        return
    if not x.shape:
        raise TypeError("len() of unsized object")
    axis_index(axis, x.ndim)
    overwrite(x)


def _simplex(name: str, rng: Generator | RandomState, /, *args: Any, **kwargs: object) -> Array:
    names = ["alpha", "size"] if name == "dirichlet" else ["n", "pvals", "size"]
    given = dict(zip(names, args, strict=False)) | kwargs
    weights = as_array(given.get(names[-2], 0))
    if not weights.shape:
        raise TypeError(f"{names[-2]} must be a sequence")
    batch = [AbstractArray(weights.shape[:-1], weights.dtype), as_array(given.get("n", 1))]
    shape = (*_drawn_shape(batch, given.get("size")), weights.shape[-1])
    return AbstractArray(shape, np.dtype(float if name == "dirichlet" else int))


_DRAWS: dict[str, Any] = {
    **{name: functools.partial(distribution, name) for name in DISTRIBUTIONS},
    **{name: functools.partial(_simplex, name) for name in ("dirichlet", "multinomial")},
    "choice": choice,
    "integers": integers,
    "permutation": permutation,
    "permuted": permuted,
    "rand": from_sizes,
    "randint": integers,
    "randn": from_sizes,
    "shuffle": shuffle,
}
for _owner in (Generator, RandomState):
    for _name in _DRAWS.keys() & vars(_owner).keys():
        always_abstract(vars(_owner)[_name], _DRAWS[_name])
