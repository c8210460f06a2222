"""Finding the size of a name from an axis such as `2*T+1`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shapespec.contracts.expressions import Expression, Sizes

LARGEST = 2**48


def solutions(expression: Expression, name: str, size: int, sizes: Sizes) -> range | None:
    """The values of `name`, the only unknown, that give `size`. None if we can't tell."""
    trend = expression.trend(name)
    if not trend or not all(type(sizes.get(other, 0)) is int for other in expression.names):
        return None

    def rising(value: int) -> Any:
        return trend * expression.loosely({**sizes, name: value})

    try:
        first = _first(lambda value: rising(value) >= trend * size)
        return range(first, _first(lambda value: rising(value) > trend * size))
    except ArithmeticError:
        return None


def symbolic_solution(expression: Expression, name: str, size: Any, sizes: Sizes) -> Any:
    """The dim that gives `size` if the expression were a straight line; check it afterwards."""
    start = expression.evaluate({**sizes, name: 0})
    return (size - start) // (expression.evaluate({**sizes, name: 1}) - start)


def _first(reached: Callable[[int], bool]) -> int:
    low, high = 0, 1
    while high < LARGEST and not reached(high):
        low, high = high + 1, high * 16
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if reached(middle) else (middle + 1, high)
    return low
