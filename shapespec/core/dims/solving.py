"""Finding the size of a name from an axis such as `2*T+1`."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction

from shapespec.core.dims.dim import Dim, Size
from shapespec.core.dims.expressions import Expression, Sizes
from shapespec.core.dims.parser import CEILING_DIVISIONS, Node

LARGEST = 2**48


def solutions(expression: Expression, name: str, size: int, sizes: Sizes) -> range | None:
    """The values of `name`, the only unknown, that give `size`. None if we can't tell."""
    trend = _trend(expression.tree, name)
    if not trend or not all(type(sizes.get(other, 0)) is int for other in expression.names):
        return None

    # In fractions, an exact division has a value everywhere, which bisection needs.
    number = Fraction if "/" in expression.text.replace("//", "") else int
    known = {other: number(sizes[other]) for other in expression.names if other != name}

    def rising(value: int) -> int | Fraction:
        found: int | Fraction = expression.evaluate({**known, name: number(value)})
        return trend * found

    try:
        first = _first(lambda value: rising(value) >= trend * size)
        return range(first, _first(lambda value: rising(value) > trend * size))
    except ArithmeticError:
        return None


def symbolic_solution(expression: Expression, name: str, size: Dim, sizes: Sizes) -> Size:
    """The dim that gives `size` if the expression were a straight line; check it afterwards."""
    start = expression.evaluate({**sizes, name: 0})
    solution: Size = (size - start) // (expression.evaluate({**sizes, name: 1}) - start)
    return solution


def _first(reached: Callable[[int], bool]) -> int:
    low, high = 0, 1
    while high < LARGEST and not reached(high):
        low, high = high + 1, high * 16
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if reached(middle) else (middle + 1, high)
    return low


def _trend(node: Node, name: str) -> int | None:
    """1 if the value never falls as `name` grows, -1 if it never rises, 0 without `name`.

    None if we can't tell. Factors and divisors are taken to be sizes, so not negative.
    """
    first, steps = node.chain()
    if node.op == "**":
        first, steps = node.args[0], [("**", node.args[1])]
    if not steps:
        parts = [_trend(arg, name) for arg in node.args] or [int(node.name == name)]
        if node.op == "neg":
            return parts[0] and -parts[0]
        return None if node.op in CEILING_DIVISIONS and parts[1] != 0 else _agreed(parts)
    left, negated = _trend(first, name), _has_negation(first)
    for op, operand in steps:
        right, negated = _trend(operand, name), negated or _has_negation(operand)
        if op in ("+", "-"):
            left = _agreed([left, right and -right if op == "-" else right])
        elif left != 0 or right != 0:
            unknown = op == "%" or negated or (op != "*" and right != 0)
            left = None if unknown else _agreed([left, right])
    return left


def _has_negation(tree: Node) -> bool:
    return any(node.op == "neg" for node in tree.walk())


def _agreed(trends: list[int | None]) -> int | None:
    moving = set(trends) - {0}
    return 0 if not moving else moving.pop() if len(moving) == 1 else None
