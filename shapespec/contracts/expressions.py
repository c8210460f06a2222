"""Arithmetic and conditions over the names in a spec.

An expression keeps the user's spelling and runs on any kind of size: ints, our dims, and the
symbolic sizes of JAX and torch. Python's parser reads it; nothing of it is ever executed.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import reduce
from typing import Any

from shapespec.contracts.errors import SpecSyntaxError

MAX_LENGTH = 200
_MAX_POWER_BITS = 256
_STRAY = re.compile(r"[^\w\s+\-*/%().,<>=!{}]")
_GLUED = re.compile(r"(?<![\w.])\d[\d._]*(?:e[+-]?\d+)?+[a-zA-Z]")
_NUMBERS = (int, float, Fraction)

Sizes = dict[str, Any]
_Evaluate = Callable[[Mapping[str, Any]], Any]


class IndivisibleError(ArithmeticError):
    """`a / b` in a spec is exact division."""


def _exact_quotient(a: Any, b: Any) -> Any:
    if isinstance(a, (Fraction, float)):
        return a / b
    if a % b != 0:
        raise IndivisibleError(f"{a} is not divisible by {b}")
    return a // b


def _ceiling_quotient(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def _power(base: Any, exponent: Any) -> Any:
    bits = int(base).bit_length() if isinstance(base, _NUMBERS) else 1
    if not 0 <= bits * exponent <= _MAX_POWER_BITS:
        raise OverflowError(f"the power {base}**{exponent} is out of range")
    return base**exponent


def _extreme(name: str, builtin: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    def extreme(a: Any, b: Any) -> Any:
        if isinstance(a, _NUMBERS) and isinstance(b, _NUMBERS):
            return builtin(a, b)
        from shapespec.contracts.symbolic import symbolic_extreme

        return symbolic_extreme(name, a, b)

    return extreme


_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Div: _exact_quotient,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_FUNCTIONS = {
    "min": _extreme("min", min),
    "max": _extreme("max", max),
    "cdiv": _ceiling_quotient,
    "ceildiv": _ceiling_quotient,
    "ceil_div": _ceiling_quotient,
}
_ROUNDINGS = {"ceil": _ceiling_quotient, "floor": operator.floordiv}


class Expression:
    """`evaluate(sizes)` raises `KeyError` while one of `names` is unknown."""

    def __init__(self, tree: ast.expr, *, floats: bool = False) -> None:
        self._tree, self._floats = tree, floats
        self._found: dict[str, None] = {}
        self.is_condition = isinstance(tree, ast.Compare)
        self.evaluate = self._condition(tree) if isinstance(tree, ast.Compare) else self._term(tree)
        self.names = tuple(self._found)
        self.name = _name_of(tree)
        self.text = ast.unparse(tree).replace(" ", "")

    def __str__(self) -> str:
        return self.text

    def loosely(self, sizes: Sizes) -> Any:
        """The value in fractions, so that an exact division has one everywhere."""
        if "/" not in self.text.replace("//", ""):
            return self.evaluate(sizes)
        return self.evaluate({name: Fraction(sizes[name]) for name in self.names})

    def operands(self) -> list[Expression]:
        """The sides of a condition."""
        assert isinstance(self._tree, ast.Compare)
        return [Expression(side) for side in (self._tree.left, *self._tree.comparators)]

    def moduli(self) -> list[Expression]:
        """The right side of each `%` and `/`."""
        operations = (node for node in ast.walk(self._tree) if isinstance(node, ast.BinOp))
        return [Expression(op.right) for op in operations if isinstance(op.op, (ast.Mod, ast.Div))]

    def offset(self) -> int | None:
        """`k` if this is a single name plus `k`."""
        tree = self._tree
        if not (isinstance(tree, ast.BinOp) and isinstance(tree.op, (ast.Add, ast.Sub))):
            return None
        sides = (tree.left, tree.right)
        if any(map(_name_of, sides)) and any(isinstance(side, ast.Constant) for side in sides):
            name = self.names[0]
            return int(self.evaluate({name: 0})) if self.trend(name) == 1 else None
        return None

    def trend(self, name: str) -> int | None:
        """1 if the value never falls as `name` grows, -1 if it never rises, else None."""
        return _trend(self._tree, name)

    def _condition(self, tree: ast.Compare) -> _Evaluate:
        sides = [self._term(side) for side in (tree.left, *tree.comparators)]
        if any(type(op) not in _COMPARISONS for op in tree.ops):
            raise SpecSyntaxError("compare with <, <=, >, >=, == or !=", tree.col_offset)
        steps = [(_COMPARISONS[type(op)], sides[i], sides[i + 1]) for i, op in enumerate(tree.ops)]
        return lambda sizes: all([test(a(sizes), b(sizes)) for test, a, b in steps])  # noqa: C419

    def _term(self, node: ast.expr) -> _Evaluate:
        if (name := _name_of(node)) is not None:
            self._found[name] = None
            return lambda sizes: sizes[name]
        if isinstance(node, ast.Constant):
            number = node.value
            if type(number) is int or (self._floats and type(number) is float):
                return lambda _: number
            raise SpecSyntaxError(f"{number!r} is not a whole number", node.col_offset)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            operand = self._term(node.operand)
            return lambda sizes: -operand(sizes)
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return _applied(
                _OPERATORS[type(node.op)], self._term(node.left), self._term(node.right)
            )
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.keywords:
            called, args = node.func.id, node.args
            if called in _FUNCTIONS and (len(args) == 2 or (len(args) > 2 and called[0] == "m")):
                terms = map(self._term, args)
                return reduce(lambda a, b: _applied(_FUNCTIONS[called], a, b), terms)
            if called in _ROUNDINGS and (ratio := _only_ratio(args)) is not None:
                return _applied(_ROUNDINGS[called], self._term(ratio.left), self._term(ratio.right))
        raise SpecSyntaxError(
            "a size is made of names, whole numbers, + - * / // % **, min(a, b), max(a, b) "
            "and ceil(a/b)",
            node.col_offset,
        )


def parse_expression(text: str, *, floats: bool = False) -> Expression:
    """The offset of a `SpecSyntaxError` counts from the start of `text`."""
    stripped = text.strip()
    indent = len(text) - len(text.lstrip())
    if len(stripped) > MAX_LENGTH:
        raise SpecSyntaxError(f"an expression has at most {MAX_LENGTH} characters", indent)
    if stripped.isidentifier():  # also Python's keywords, such as `in`
        return Expression(ast.Name(stripped))
    # Python would read these as a comment, a string or a keyword, and print warnings about some.
    if stray := _STRAY.search(text):
        raise SpecSyntaxError(f"{stray[0]!r} has no place in a size", stray.start())
    if glued := _GLUED.search(text):
        raise SpecSyntaxError("a product is written 2*T", glued.end() - 1)
    try:
        tree = ast.parse(re.sub(r"\s", " ", stripped), mode="eval").body
        return Expression(tree, floats=floats)
    except SpecSyntaxError as error:
        raise SpecSyntaxError(str(error), indent + error.offset) from None
    except (SyntaxError, ValueError) as error:
        offset = (getattr(error, "offset", None) or len(stripped) + 1) - 1
        spaced = all(word.isalnum() for word in stripped.split()) and " " in stripped
        problem = "separate the axes with commas" if spaced else "this is not an expression"
        raise SpecSyntaxError(
            problem if stripped else "a size is missing", indent + offset
        ) from None


def _applied(function: Callable[[Any, Any], Any], left: _Evaluate, right: _Evaluate) -> _Evaluate:
    return lambda sizes: function(left(sizes), right(sizes))


def _only_ratio(args: list[ast.expr]) -> ast.BinOp | None:
    if len(args) == 1 and isinstance(args[0], ast.BinOp) and isinstance(args[0].op, ast.Div):
        return args[0]
    return None


def _name_of(node: ast.expr) -> str | None:
    """`T`, an argument's attribute such as `self.width`, or jaxtyping's `{argument}`."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and not isinstance(node.value, ast.Set):
        owner = _name_of(node.value)
        return owner and f"{owner}.{node.attr}"
    if isinstance(node, ast.Set) and len(node.elts) == 1 and not isinstance(node.elts[0], ast.Set):
        inner = _name_of(node.elts[0])
        return inner and f"{{{inner}}}"
    return None


def _trend(node: ast.expr, name: str) -> int | None:
    """0 stands for a part without `name`. Factors and divisors are taken to be sizes, so >= 0."""
    if _name_of(node) is not None or isinstance(node, ast.Constant):
        return int(_name_of(node) == name)
    if isinstance(node, ast.UnaryOp):
        inner = _trend(node.operand, name)
        return inner and -inner
    if isinstance(node, ast.Call):
        parts = [_trend(arg, name) for arg in node.args]
        divides = isinstance(node.func, ast.Name) and "div" in node.func.id
        return None if divides and parts[1] != 0 else _agreed(parts)
    assert isinstance(node, ast.BinOp)
    left, right = _trend(node.left, name), _trend(node.right, name)
    if isinstance(node.op, (ast.Add, ast.Sub)):
        return _agreed([left, right and -right if isinstance(node.op, ast.Sub) else right])
    if left == right == 0:
        return 0
    if isinstance(node.op, ast.Mod) or any(isinstance(n, ast.USub) for n in ast.walk(node)):
        return None
    if isinstance(node.op, ast.Mult):
        return _agreed([left, right])
    return left if right == 0 else None


def _agreed(trends: list[int | None]) -> int | None:
    moving = set(trends) - {0}
    return 0 if not moving else moving.pop() if len(moving) == 1 else None
