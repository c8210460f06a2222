"""The loss in which `[B]` meets `[B, 1]`, and which so averages over all pairs."""

from __future__ import annotations

import linecache
import re
from collections.abc import Sequence
from typing import Any

from shapespec.report.findings import Finding
from shapespec.report.locations import Location, user_location
from shapespec.run.jax.values import Suspicion

_COMPARING = frozenset({"sub", "mul", "eq", "ne"})
_FUNCTIONS = frozenset({"subtract", "multiply", "equal", "not_equal"})
_ADDS_AN_AXIS = re.compile(r"None\s*[\],]|newaxis|expand_dims|keepdims|reshape\(+\s*-1\s*,\s*1\b")


def makes_pairs(eqn: Any) -> bool:
    if eqn.primitive.name not in _COMPARING:
        return False
    left, right = (var.aval.shape for var in eqn.invars)
    return bool(len(left) == 2 and left == right[::-1] and min(left) == 1 and max(left) > 1)


class Pairings:
    """In a jaxpr, `[B]` has become `[1, B]`. So this notes where that was JAX's doing."""

    def __init__(self) -> None:
        self._implicit: set[Location] = set()

    def note_call(self, name: str, avals: Sequence[Any]) -> None:
        if name in _FUNCTIONS and len(avals) == 2:
            flat, column = sorted((aval.shape for aval in avals), key=len)
            if len(flat) == 1 and column == (*flat, 1):
                where = user_location()
                if not _ADDS_AN_AXIS.search(linecache.getline(where.file or "", where.line or 0)):
                    self._implicit.add(where)

    def __bool__(self) -> bool:
        return bool(self._implicit)

    def suspicion(self, eqn: Any, where: Location) -> Suspicion | None:
        if where not in self._implicit:
            return None
        rows = eqn.outvars[0].aval.shape[0]
        message = (
            f"[{rows}] meets [{rows}, 1] and broadcasts to [{rows}, {rows}], "
            "so the loss is taken over all pairs of rows"
        )
        help = "give both the same shape, with `.squeeze(-1)` on one or `[:, None]` on the other"
        finding = Finding("warning", "loss-broadcast", message, *where, (), help)
        return Suspicion(finding, proven=False, is_index=False)
