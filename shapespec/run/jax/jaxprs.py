"""What we use of a jaxpr. JAX's own types say too little: to them, a value may have no shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import jax

Aval = jax.core.ShapedArray


class Atom(Protocol):
    """A variable or a literal."""

    aval: Aval
    val: Any  # of a literal


class Primitive(Protocol):
    name: str
    multiple_results: bool


class Equation(Protocol):
    primitive: Primitive
    params: dict[str, Any]
    invars: Sequence[Atom]
    outvars: Sequence[Atom]
    source_info: Any


class Jaxpr(Protocol):
    constvars: Sequence[Atom]
    invars: Sequence[Atom]
    outvars: Sequence[Atom]
    eqns: Sequence[Equation]
    debug_info: Any


class ClosedJaxpr(Protocol):
    jaxpr: Jaxpr
    consts: Sequence[object]
    in_avals: Sequence[Aval]
    out_avals: Sequence[Aval]
