"""Contracts on sizes that are not plain ints."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from shapespec.contracts.compiling import is_compiling
from shapespec.core.dims import Dim, deciding, exact_divisions, own_size, variables
from shapespec.core.errors import InconclusiveError


class _QuietTracer:
    """The tracer while a contract compares sizes. Unlike a backend's, it doesn't make the whole
    evaluation inconclusive when a comparison can't be decided."""

    def as_value(self, dim: Dim) -> Any:
        raise InconclusiveError(f"the value of {dim} is not known")

    def gave_up(self, error: InconclusiveError) -> None:
        pass


def comparing_sizes() -> AbstractContextManager[None]:
    """Inside, a comparison of dims is true or false for every size, or else it raises."""
    return nullcontext() if is_compiling() else deciding(_QuietTracer())


def declared_conditions(shape: Sequence[object]) -> list[str]:
    """What the dims in a shape were declared with, in a spec's words."""
    conditions = []
    for dim in (dim for size in shape for dim in variables(own_size(size))):
        low, high = dim.bounds
        if low > dim.multiple_of:
            conditions.append(f"{dim}>={low}")
        if high is not None:
            conditions.append(f"{dim}<={high}")
        if dim.multiple_of > 1:
            conditions.append(f"{dim}%{dim.multiple_of}==0")
    for size in shape:
        conditions += [f"({a})%({b})==0" for a, b in exact_divisions(own_size(size))]
    return list(dict.fromkeys(conditions))
