"""A test in the job's source, as arithmetic on the numbers that it reads."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]
Operands = Sequence[Any]  # for each, an array of numbers, or the members of a container

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.BitAnd: lambda a, b: (_low_bits(a) & _low_bits(b)).astype(float),
    ast.RShift: lambda a, b: np.floor_divide(a, np.exp2(b)),
}
_PERIODIC = ast.Mod | ast.BitAnd
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ZERO = ast.Constant(0)


@dataclass(frozen=True, eq=False)
class Formula:
    """`left` compared with `right`. A bare number is compared with 0."""

    left: ast.expr
    comparison: type[ast.cmpop]
    right: ast.expr
    operands: tuple[ast.expr, ...]  # the parts that are no arithmetic, in the order of evaluation
    file: str = ""
    ends_loop: bool = False  # whether a way out of a loop depends on it
    is_rounded: bool = False  # whether each whole number is another outcome, as for `int(left)`

    @classmethod
    def of(cls, node: ast.expr, file: str = "", *, ends_loop: bool = False) -> Formula | None:
        sides: tuple[ast.expr, type[ast.cmpop], ast.expr] = node, ast.NotEq, _ZERO
        if isinstance(node, ast.Compare):
            sides = node.left, type(node.ops[0]), node.comparators[0]
        operands = (*_operands(sides[0]), *_operands(sides[2]))
        has_text = any(isinstance(each, ast.Constant | ast.JoinedStr) for each in operands)
        if has_text or not operands or sides[1] in (ast.Is, ast.IsNot):
            return None
        return cls(*sides, operands, file, ends_loop)

    @property
    def is_membership(self) -> bool:
        return self.comparison in (ast.In, ast.NotIn)

    @property
    def is_equality(self) -> bool:
        return self.comparison in (ast.Eq, ast.NotEq) and not self.is_rounded

    @property
    def is_threshold(self) -> bool:
        is_periodic = any(isinstance(part.op, _PERIODIC) for part in _arithmetic(self.left))
        is_order = self.comparison in (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
        return (is_order or self.is_bare) and not is_periodic and not self.is_rounded

    @property
    def is_bare(self) -> bool:
        return self.right is _ZERO

    @property
    def is_remainder(self) -> bool:
        """A bare `a % b` or `a & mask`, whose result the job may keep."""
        is_kept = self.is_bare and not self.is_rounded
        return is_kept and isinstance(getattr(self.left, "op", None), _PERIODIC)

    def parts(self, values: Operands) -> tuple[Numbers, Numbers]:
        """The `a` and the `b` of a remainder."""
        assert isinstance(self.left, ast.BinOp)
        with np.errstate(all="ignore"):
            sides = (self._value(side, values) for side in (self.left.left, self.left.right))
            number, modulus = np.broadcast_arrays(*sides)
        if isinstance(self.left.op, ast.Mod):
            return number, modulus
        if _is_mask(number) and not _is_mask(modulus):
            number, modulus = modulus, number
        return number, modulus + 1

    def moduli(self, values: Operands) -> list[float]:
        """What it takes remainders by, which makes it periodic."""
        parts = (part for side in (self.left, self.right) for part in _arithmetic(side))
        with np.errstate(all="ignore"):
            return [self._modulus(each, values) for each in parts if isinstance(each.op, _PERIODIC)]

    def outcomes(self, values: Operands) -> NDArray[Any]:
        with np.errstate(all="ignore"):
            if self.is_remainder:  # a counter that wraps may step over 0
                number, modulus = self.parts(values)
                return np.asarray((self._value(self.left, values) != 0) + 2 * (number >= modulus))
            left, right = self._value(self.left, values), self._value(self.right, values)
            if self.is_rounded:
                return np.asarray(np.floor(left))
            if self.is_membership:
                return np.isin(left, right)
            return np.asarray(_COMPARISONS[self.comparison](left, right))

    def sides(self, values: Operands) -> NDArray[Any]:
        """Like `outcomes`, but a number that has passed its mark does not come back."""
        with np.errstate(all="ignore"):
            left, right = self._value(self.left, values), self._value(self.right, values)
            if self.is_membership:
                below = np.searchsorted(right, left)
                return np.asarray(below + np.searchsorted(right, left, "right"))
            if self.is_equality:
                return np.asarray(np.sign(left - right))
        return self.outcomes(values)

    def distances(self, values: Operands) -> Numbers:
        with np.errstate(all="ignore"):
            apart = self._value(self.left, values) - self._value(self.right, values)
        return np.asarray(np.abs(apart))

    def _modulus(self, node: ast.BinOp, values: Operands) -> float:
        left, right = (np.max(np.abs(self._value(x, values))) for x in (node.left, node.right))
        return float(right if isinstance(node.op, ast.Mod) else 2 * max(left, right) + 1)

    def _value(self, node: ast.expr, values: Operands) -> Any:
        if _is_number(node):
            return float(node.value)  # type: ignore[attr-defined]
        if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            sides = self._value(node.left, values), self._value(node.right, values)
            return _ARITHMETIC[type(node.op)](*sides)
        return values[self.operands.index(node)]


def _low_bits(numbers: Any) -> NDArray[np.int64]:
    """A hash may have more bits than an int64."""
    return np.asarray(np.fmod(numbers, 2.0**62)).astype(np.int64)


def _is_mask(numbers: Numbers) -> bool:
    """Whether all are the same, and one less than a power of two."""
    return bool(numbers.min() == numbers.max() and np.frexp(numbers.max() + 1)[0] == 0.5)


def _is_number(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


def _arithmetic(node: ast.expr) -> list[ast.BinOp]:
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        return [node, *_arithmetic(node.left), *_arithmetic(node.right)]
    return []


def _operands(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        return [*_operands(node.left), *_operands(node.right)]
    return [] if _is_number(node) else [node]
