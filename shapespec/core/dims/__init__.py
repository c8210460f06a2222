"""Named dimensions: sizes that are not known, with arithmetic on them.

`parser.py` reads every size in the project. An `Expression` keeps the user's spelling, for
contracts. A `Dim` holds the canonical form that `algebra.py` computes.
"""

from shapespec.core.dims.dim import (
    Dim,
    Size,
    ceil_div,
    decide_equal,
    depends_on_data,
    max_dim,
    min_dim,
    parse_dim,
    size_bounds,
    undecided,
)
from shapespec.core.dims.sizes import (
    declared_dim,
    dims,
    exact_divisions,
    fresh_dim,
    own_size,
    parse_declared,
    pool_bounds,
    same_size,
    substitute,
    variables,
)
from shapespec.core.dims.tracer import deciding

__all__ = [
    "Dim",
    "Size",
    "ceil_div",
    "decide_equal",
    "deciding",
    "declared_dim",
    "depends_on_data",
    "dims",
    "exact_divisions",
    "fresh_dim",
    "max_dim",
    "min_dim",
    "own_size",
    "parse_declared",
    "parse_dim",
    "pool_bounds",
    "same_size",
    "size_bounds",
    "substitute",
    "undecided",
    "variables",
]
