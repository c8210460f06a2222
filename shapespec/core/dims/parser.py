"""Reading a dim expression, in Python's syntax or as JAX prints it."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable
from functools import reduce
from typing import NoReturn

from shapespec.core.dims import algebra as algebra
from shapespec.core.dims import terms as terms
from shapespec.core.dims.terms import Atom, Poly
from shapespec.core.errors import SpecValueError

MAX_LENGTH = 2000
MAX_NESTING = 32
_MAX_DIGITS = 40
_TOKEN = re.compile(r"[0-9]+(?:_[0-9]+)*|\w+|//|\*\*|\S")
_SHOWN = 40  # characters on each side of a mistake


def _ceil_divide(p: Poly, q: Poly) -> Poly:
    return terms.scale(algebra.floor_divide(terms.scale(p, -1), q, {}), -1)


_PRODUCTS: dict[str, Callable[[Poly, Poly], Poly]] = {
    "*": terms.multiply,
    "//": lambda p, q: algebra.floor_divide(p, q, {}),
    "%": lambda p, q: algebra.modulo(p, q, {}),
}
_FUNCTIONS: dict[str, Callable[[Poly, Poly], Poly]] = {
    "min": lambda p, q: algebra.extreme("min", p, q, {}),
    "max": lambda p, q: algebra.extreme("max", p, q, {}),
    "floordiv": _PRODUCTS["//"],
    "mod": _PRODUCTS["%"],
    "ceil_div": _ceil_divide,
    "ceildiv": _ceil_divide,
}


def is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text) and text not in ("min", "max")


def parse(text: str) -> Poly:
    if len(text) > MAX_LENGTH:
        raise SpecValueError(f"a dim expression has at most {MAX_LENGTH} characters")
    parser = _Parser(text)
    result = parser.sum(0)
    if parser.token:
        hint = "; write // to divide" if parser.token == "/" else ""
        parser.fail(f"unexpected {parser.token!r}{hint}")
    return result


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.matches = text, _TOKEN.finditer(text)
        self.token, self.position = "", 0
        self.advance()

    def advance(self) -> str:
        passed, match = self.token, next(self.matches, None)
        self.token, self.position = (match[0], match.start()) if match else ("", len(self.text))
        return passed

    def fail(self, problem: str, position: int | None = None) -> NoReturn:
        at = self.position if position is None else position
        start = max(0, at - _SHOWN)
        shown = "".join(c if c.isprintable() else "?" for c in self.text[start : at + _SHOWN])
        raise SpecValueError(
            f"bad dim expression: {problem} at column {at + 1}\n  {shown}\n  {' ' * (at - start)}^"
        )

    def expect(self, token: str) -> None:
        if self.token != token:
            self.fail(f"expected {token!r}")
        self.advance()

    def sum(self, depth: int) -> Poly:
        total = self.product(depth)
        while self.token in ("+", "-"):
            combine = terms.add if self.advance() == "+" else terms.subtract
            total = terms.within_limits(combine(total, self.product(depth)))
        return total

    def product(self, depth: int) -> Poly:
        total = self.factor(depth)
        while self.token in _PRODUCTS:
            total = terms.within_limits(_PRODUCTS[self.advance()](total, self.factor(depth)))
        return total

    def factor(self, depth: int) -> Poly:
        if depth > MAX_NESTING:
            self.fail(f"nested deeper than {MAX_NESTING} levels")
        if self.token in ("+", "-"):
            sign = 1 if self.advance() == "+" else -1
            return terms.scale(self.factor(depth + 1), sign)
        base = self.primary(depth)
        if self.token not in ("**", "^"):
            return base
        self.advance()
        position, power = self.position, terms.as_constant(self.factor(depth + 1))
        if power is None or not 0 <= power <= 64:
            self.fail("a power is a number from 0 to 64", position)
        result = terms.constant(1)
        for _ in range(power):
            result = terms.within_limits(terms.multiply(result, base))
        return result

    def primary(self, depth: int) -> Poly:
        position, token = self.position, self.advance()
        if token == "(":
            inner = self.sum(depth + 1)
            self.expect(")")
            return inner
        if token.isascii() and token[:1].isdigit():
            if len(token) > _MAX_DIGITS:
                self.fail("the number is too large", position)
            return terms.constant(int(token))
        if self.token == "(" and token.isidentifier():
            return self.call(token, position, depth)
        if not is_name(token):
            got = repr(token[:_SHOWN]) if token else "the end"
            self.fail(f"expected a name or a number, got {got}", position)
        return terms.single(Atom(token))

    def call(self, name: str, position: int, depth: int) -> Poly:
        if name not in _FUNCTIONS:
            self.fail(f"unknown function {name[:_SHOWN]!r}; use min, max or ceil_div", position)
        self.advance()
        args = [self.sum(depth + 1)]
        while self.token == ",":
            self.advance()
            args.append(self.sum(depth + 1))
        self.expect(")")
        most = 8 if name in ("min", "max") else 2
        if not 2 <= len(args) <= most:
            self.fail(f"{name} takes {'2' if most == 2 else f'2 to {most}'} arguments", position)
        return terms.within_limits(reduce(_FUNCTIONS[name], args))
