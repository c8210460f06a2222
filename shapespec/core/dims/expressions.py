"""A size or a condition as the user spelled it, to be evaluated on any kind of size.

Evaluation uses the sizes' own operators, so it serves ints, our dims, and the symbolic sizes of
JAX and torch, and `torch.compile` can trace it. All simplification is left to `algebra.py`.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, TypeVar

from shapespec.core.dims.parser import CEILING_DIVISIONS, Node, parse, unparse
from shapespec.core.dims.terms import MAX_BITS

V = TypeVar("V")
# What each name is bound to: a size of any framework's, or a tuple of them for a run of axes.
Sizes = dict[str, Any]
Evaluator = Callable[[Mapping[str, V]], V]
Operations = Mapping[str, Callable[[V, V], V]]

_NUMBERS = (int, float, Fraction)


class IndivisibleError(ArithmeticError):
    """`a / b` is exact division."""


def _exact_quotient(a: object, b: Any) -> object:
    if isinstance(a, (Fraction, float)):
        return a / b
    if a % b != 0:
        raise IndivisibleError(f"{a} is not divisible by {b}")
    return a // b


def _ceiling_quotient(a: Any, b: object) -> object:
    return -(-a // b) if isinstance(b, _NUMBERS) and b < 0 else (a + b - 1) // b


def _power(base: object, exponent: Any) -> object:
    """`base**exponent`, unless that is a fraction or would take long to compute."""
    bits = max(int(base).bit_length() - 1, 1) if isinstance(base, _NUMBERS) else 1
    if not 0 <= bits * exponent <= MAX_BITS:
        raise OverflowError(f"the power {base}**{exponent} is out of range")
    return base**exponent


def _extreme(name: str, builtin: Callable[[V, V], V]) -> Callable[[V, V], object]:
    def extreme(a: V, b: V) -> object:
        if isinstance(a, _NUMBERS) and isinstance(b, _NUMBERS):
            return builtin(a, b)
        if "SymInt" in (type(a).__name__, type(b).__name__):
            return getattr(sys.modules["torch"], f"sym_{name}")(a, b)
        from shapespec.core.dims import max_dim, min_dim, own_size

        return (min_dim if name == "min" else max_dim)(own_size(a), own_size(b))

    return extreme


ON_SIZES: Operations[Any] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "/": _exact_quotient,
    "%": operator.mod,
    "**": _power,
    "min": _extreme("min", min),
    "max": _extreme("max", max),
    "ceil": _ceiling_quotient,
}
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


class Expression:
    """`evaluate(sizes)` raises `KeyError` while one of `names` is unknown."""

    def __init__(self, tree: Node) -> None:
        self.tree, self.text = tree, unparse(tree)
        self.is_condition = tree.op == "compare"
        self.evaluate: Evaluator[Any] = _condition(tree) if self.is_condition else _size(tree)
        self.names = names_in(tree)
        self.name = tree.name or None  # if it is only a name
        self.offset = _offset(tree)  # `k` if it is a name plus `k`

    def __str__(self) -> str:
        return self.text

    def operands(self) -> list[Expression]:
        """The sides of a condition."""
        return [Expression(side) for side in self.tree.args]

    def moduli(self) -> list[Expression]:
        """The right side of each `%` and `/`."""
        return [Expression(node.args[1]) for node in self.tree.walk() if node.op in ("%", "/")]


def parse_expression(text: str, *, floats: bool = False) -> Expression:
    return Expression(parse(text, floats=floats))


def names_in(tree: Node) -> tuple[str, ...]:
    """Each name once, from left to right."""
    names, pending = [], [tree]
    while pending:
        node = pending.pop()
        names += [node.name] if node.name else []
        pending += reversed(node.args)
    return tuple(dict.fromkeys(names))


def evaluator(node: Node, operations: Operations[V], number: Callable[[Any], V]) -> Evaluator[V]:
    """A function from the names' values to the tree's. `number` makes a value of a literal."""
    if node.op == "name":
        name = node.name
        return lambda sizes: sizes[name]
    if node.op == "number":
        value = number(node.number)
        return lambda _: value
    first, steps = node.chain()
    if node.op == "neg":
        first, steps = Node("number", number=-1), [("*", node.args[0])]
    elif node.op in ("ceil", "floor"):
        first, divisor = node.args[0].args
        steps = [("ceil" if node.op == "ceil" else "//", divisor)]
    elif not steps:
        op = "ceil" if node.op in CEILING_DIVISIONS else node.op
        first, steps = node.args[0], [(op, arg) for arg in node.args[1:]]
    start = evaluator(first, operations, number)
    rest = [(operations[op], evaluator(operand, operations, number)) for op, operand in steps]
    if len(rest) == 1:
        ((only, right),) = rest
        return lambda sizes: only(start(sizes), right(sizes))

    def evaluate(sizes: Mapping[str, V]) -> V:
        total = start(sizes)
        for operation, operand in rest:
            total = operation(total, operand(sizes))
        return total

    return evaluate


def _size(tree: Node) -> Evaluator[Any]:
    return evaluator(tree, ON_SIZES, operator.pos)


def _condition(tree: Node) -> Evaluator[Any]:
    sides = [_size(side) for side in tree.args]
    steps = [(_COMPARISONS[op], sides[i], sides[i + 1]) for i, op in enumerate(tree.comparisons)]
    return lambda sizes: all([test(a(sizes), b(sizes)) for test, a, b in steps])  # noqa: C419


def _offset(tree: Node) -> int | None:
    match tree.op, *(arg.op for arg in tree.args):
        case ("+", "name", "number") | ("+", "number", "name"):
            return int(tree.args[0].number + tree.args[1].number)
        case ("-", "name", "number"):
            return -int(tree.args[1].number)
    return None
