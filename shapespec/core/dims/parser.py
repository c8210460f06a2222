"""The grammar of dims: text to a syntax tree, and back. Nothing of the text is ever executed.

condition = sum (("<" | "<=" | ">" | ">=" | "==" | "!=") sum)*
sum       = product (("+" | "-") product)*
product   = factor (("*" | "/" | "//" | "%") factor)*
factor    = ("+" | "-") factor | primary [("**" | "^") factor]
primary   = number | name ("." name)* | "{" name "}" | name "(" sum ("," sum)* ")" | "(" sum ")"
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

from shapespec.core.errors import SpecValueError

MAX_LENGTH = 2000
MAX_NESTING = 100
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
CEILING_DIVISIONS = ("cdiv", "ceildiv", "ceil_div")
CONSTANTS = ("True", "False", "None")
_SUMS, _PRODUCTS = ("+", "-"), ("*", "/", "//", "%")
_SPELLED_OUT = {"floordiv": "//", "mod": "%"}  # as JAX prints them
_PRECEDENCE = {**dict.fromkeys(_SUMS, 1), **dict.fromkeys(_PRODUCTS, 2), "neg": 3, "**": 4}

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = re.compile(rf"(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][+-]?{_DIGITS})?")
_TOKEN = re.compile(rf"{_NUMBER.pattern}|\w+|//|\*\*|[<>=!]=|\S")
_STRAY = re.compile(r"[^\w\s+\-*/%^().,<>=!{}]")
_GLUED = re.compile(r"(?<![\w.])\d[\d._]*(?:e[+-]?\d+)?+[a-zA-Z]")
_GRAMMAR = (
    "a size is made of names, whole numbers, + - * / // % **, min(a, b), max(a, b) and ceil(a/b)"
)


class DimSyntaxError(SpecValueError):
    """A dim expression can't be read. `offset` is the index of the bad character."""

    def __init__(self, message: str, offset: int = 0) -> None:
        super().__init__(message)
        self.offset = offset


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """`op` is "name", "number", "neg", "compare", an operator or the name of a function."""

    op: str
    args: tuple[Node, ...] = ()
    name: str = ""
    number: int | float = 0
    comparisons: tuple[str, ...] = ()

    def walk(self) -> Iterator[Node]:
        """This node and all below it, level by level."""
        nodes = [self]
        for node in nodes:
            yield node
            nodes.extend(node.args)

    def chain(self) -> tuple[Node, list[tuple[str, Node]]]:
        """`a*b - c` as `a` and the steps `* b`, `- c`, so that a long sum needs no recursion."""
        first, steps = self, []
        while first.op in _SUMS + _PRODUCTS:
            steps.append((first.op, first.args[1]))
            first = first.args[0]
        return first, steps[::-1]


def parse(text: str, *, floats: bool = False) -> Node:
    """The tree of a size or a condition. With `floats`, numbers need not be whole."""
    word = text.strip()
    if len(word) > MAX_LENGTH:
        raise DimSyntaxError(f"an expression has at most {MAX_LENGTH} characters")
    if not word:
        raise DimSyntaxError("a size is missing", len(text))
    if word.isidentifier():
        return Node("name", name=word)
    if stray := _STRAY.search(text):
        raise DimSyntaxError(f"{stray[0]!r} has no place in a size", stray.start())
    if glued := _GLUED.search(text):
        raise DimSyntaxError("a product is written 2*T", glued.end() - 1)
    parser = _Parser(text, floats)
    tree = parser.condition(0)
    parser.expect("")
    return tree


def unparse(node: Node, least: int = 0) -> str:
    """The text without spaces, and in parentheses if it binds more loosely than `least`."""
    if node.op in ("name", "number"):
        return node.name or repr(node.number).replace("inf", "1e309")
    if node.op == "compare":
        signs = ("", *node.comparisons)
        return "".join(sign + unparse(side) for sign, side in zip(signs, node.args, strict=True))
    if node.op not in _PRECEDENCE:
        return f"{node.op}({','.join(map(unparse, node.args))})"
    own = _PRECEDENCE[node.op]
    if node.op == "neg":
        text = "-" + unparse(node.args[0], own)
    elif node.op == "**":
        text = f"{unparse(node.args[0], own + 1)}**{unparse(node.args[1], own)}"
    else:
        text = ""
        while _PRECEDENCE.get(node.op) == own:
            text, node = node.op + unparse(node.args[1], own + 1) + text, node.args[0]
        text = unparse(node, own) + text
    return f"({text})" if own < least else text


class _Parser:
    def __init__(self, text: str, floats: bool) -> None:
        self.text, self.floats, self.matches = text, floats, _TOKEN.finditer(text)
        self.token, self.position = "", 0
        self.advance()

    def advance(self) -> str:
        passed, match = self.token, next(self.matches, None)
        self.token, self.position = (match[0], match.start()) if match else ("", len(self.text))
        return passed

    def unexpected(self) -> NoReturn:
        spaced = all(word.isalnum() for word in self.text.split())
        problem = "separate the axes with commas" if spaced else "this is not an expression"
        raise DimSyntaxError(problem, self.position)

    def expect(self, token: str) -> None:
        if self.token != token:
            self.unexpected()
        self.advance()

    def condition(self, depth: int) -> Node:
        start, sides, signs = self.position, [self.sum(depth)], []
        while self.token in COMPARISONS:
            signs.append(self.advance())
            sides.append(self.sum(depth))
        if not signs:
            return sides[0]
        return Node("compare", _sizes(start, *sides), comparisons=tuple(signs))

    def sum(self, depth: int) -> Node:
        start, total = self.position, self.product(depth)
        while self.token in _SUMS:
            total = Node(self.advance(), _sizes(start, total, self.product(depth)))
        return total

    def product(self, depth: int) -> Node:
        start, total = self.position, self.factor(depth)
        while self.token in _PRODUCTS:
            total = Node(self.advance(), _sizes(start, total, self.factor(depth)))
        return total

    def factor(self, depth: int) -> Node:
        start = self.position
        if depth > MAX_NESTING:
            raise DimSyntaxError(f"an expression nests at most {MAX_NESTING} levels", start)
        if self.token in _SUMS:
            sign, operands = self.advance(), _sizes(start, self.factor(depth + 1))
            return Node("neg", operands) if sign == "-" else operands[0]
        if self.token == "(":
            self.advance()
            base = self.condition(depth + 1)
            self.expect(")")
        else:
            base = self.primary(depth)
        if self.token not in ("**", "^"):
            return base
        self.advance()
        return Node("**", _sizes(start, base, self.factor(depth + 1)))

    def primary(self, depth: int) -> Node:
        start = self.position
        if _NUMBER.fullmatch(self.token):
            word = self.advance()
            number = int(word) if word.replace("_", "").isdigit() else float(word)
            if type(number) is float and not self.floats:
                raise DimSyntaxError(f"{number!r} is not a whole number", start)
            return Node("number", number=number)
        if self.token in CONSTANTS:
            raise DimSyntaxError(f"{self.token} is not a whole number", start)
        if self.token == "{":  # an argument's value
            self.advance()
            name = self.name()
            if self.advance() != "}":
                raise DimSyntaxError(_GRAMMAR, start)
            return Node("name", name=f"{{{name}}}")
        name = self.name()
        if self.token != "(":
            return Node("name", name=name)
        self.advance()
        args = []
        while self.token != ")":
            args.append(self.sum(depth + 1))
            if self.token != ")":
                self.expect(",")
        self.advance()
        return _call(name, _sizes(start, *args), start)

    def name(self) -> str:
        """`T`, or an argument's attribute such as `self.width`."""
        parts = []
        while self.token.isidentifier():
            parts.append(self.advance())
            if self.token != ".":
                return ".".join(parts)
            self.advance()
        self.unexpected()


def _sizes(position: int, *operands: Node) -> tuple[Node, ...]:
    if any(operand.op == "compare" for operand in operands):
        raise DimSyntaxError(_GRAMMAR, position)
    return operands


def _call(name: str, args: tuple[Node, ...], position: int) -> Node:
    if name in ("min", "max"):
        valid = len(args) >= 2
    elif name in ("ceil", "floor"):
        valid = len(args) == 1 and args[0].op == "/"
    else:
        valid = len(args) == 2 and (name in CEILING_DIVISIONS or name in _SPELLED_OUT)
    if not valid:
        raise DimSyntaxError(_GRAMMAR, position)
    return Node(_SPELLED_OUT.get(name, name), args)
