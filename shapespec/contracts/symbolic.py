"""Contracts on sizes that are not plain ints."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from shapespec.contracts.compiling import is_compiling
from shapespec.core.dims import Dim, deciding, max_dim, min_dim, parse_dim, variables
from shapespec.core.errors import InconclusiveError


class _Bystander:
    """Takes the backend's place while sizes are compared: an open question of a contract's is
    no reason to give up on the traced code."""

    def as_value(self, dim: Dim) -> Any:
        raise InconclusiveError(f"the value of {dim} is not known")

    def gave_up(self, error: InconclusiveError) -> None:
        pass


def comparing_sizes() -> AbstractContextManager[None]:
    """Inside, a comparison of dims is true or false for every size, or else it raises."""
    return nullcontext() if is_compiling() else deciding(_Bystander())


def own_size(size: Any) -> Any:
    """JAX's symbolic sizes become our dims, which decide more."""
    if isinstance(size, tuple):
        return tuple(map(own_size, size))
    return parse_dim(str(size)) if type(size).__name__ == "_DimExpr" else size


def symbolic_extreme(name: str, a: Any, b: Any) -> Any:
    if "SymInt" in (type(a).__name__, type(b).__name__):
        return getattr(sys.modules["torch"], f"sym_{name}")(a, b)
    return (min_dim if name == "min" else max_dim)(own_size(a), own_size(b))


def declared_conditions(shape: Iterable[Any]) -> list[str]:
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
    return list(dict.fromkeys(conditions))
