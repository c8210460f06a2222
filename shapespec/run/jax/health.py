"""Tests for NaN and infinity, which a healthy run passes. They need no draw."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from shapespec.run.jax import private
from shapespec.run.jax.jaxprs import Equation
from shapespec.run.jax.values import Value

_KEEPING = frozenset(
    {"reduce_and", "reduce_or", "broadcast_in_dim", "reshape", "squeeze", "concatenate", "stack"}
)


def _healthy_answer(eqn: Equation) -> bool | None:
    name = eqn.primitive.name
    if name == "is_finite":
        return True
    if name not in ("eq", "ne"):
        return None
    left, right = eqn.invars
    if left is right:
        return bool(name == "eq")
    infinite = type(right) is private.Literal and isinstance(
        right.val, (float, np.generic, np.ndarray)
    )
    return name == "ne" if infinite and abs(right.val) == math.inf else None


def tests_health(eqn: Equation) -> bool:
    return _healthy_answer(eqn) is not None


def likely_result(eqn: Equation, operands: Sequence[Value | None]) -> bool | None:
    name = eqn.primitive.name
    if name not in _KEEPING and name not in ("not", "and", "or"):
        return _healthy_answer(eqn)
    answers = {None if operand is None else operand.likely for operand in operands}
    if name in ("and", "or") and (name == "or") in answers:
        return bool(name == "or")
    answer = answers.pop()
    return None if answers or answer is None else answer != (name == "not")
