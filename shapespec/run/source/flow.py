"""Where a number goes in the rest of its function."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

from shapespec.report.locations import is_user_file
from shapespec.run.source.syntax import (
    bindings,
    called_name,
    path_to_value,
    plain_name,
    variable_name,
)

_PASS_THROUGH = {"int", "float", "bool", "round", "abs", "min", "max", "sum", "ceil", "floor"}
_PASS_THROUGH |= {"list", "tuple", "sorted", "item", "tolist", "any", "all", "divmod"}
_PASS_THROUGH |= {"mean", "argmax", "astype", "copy", "array", "asarray", "concatenate", "flatten"}
_SELECTIONS = {"nonzero", "flatnonzero", "argwhere", "unique", "set"}
_MAKE_ARRAYS = {"tensor", "as_tensor", "from_numpy", "LongTensor", "FloatTensor"}
_SIZES_IN_ALL_ARGUMENTS = {"range", "view", "reshape", "zeros", "ones", "empty", "rand", "randn"}
_SIZES_IN_ALL_ARGUMENTS |= {"arange", "repeat", "expand", "topk", "split", "chunk", "tile", "eye"}
_SIZES_IN_ALL_ARGUMENTS |= {"randperm", "new_zeros", "new_ones", "new_empty", "broadcast_to"}
_SIZES_IN_FIRST_ARGUMENT = {"full", "new_full"}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)


@dataclass(frozen=True)
class Flow:
    uses: frozenset[tuple[int, int, int]] = frozenset()  # the line and columns of each
    size_line: int | None = None  # the first that uses it as a size
    branches: tuple[range, ...] = ()  # the lines of each statement that tests it
    is_returned: bool = False
    is_returned_alone: bool = False  # and not in a tuple, whose other parts may be known


@lru_cache(maxsize=1024)
def flow_from(code: CodeType, offset: int) -> Flow:
    """Follow the number read at `offset` through the arithmetic of the rest of its function."""
    path = path_to_value(code, offset)
    if not path:
        return Flow()
    read = path[-1]
    scope = next(node for node in reversed(path) if isinstance(node, _SCOPES))
    start = next(node for node in reversed(path) if isinstance(node, ast.stmt)).lineno
    if called_name(read) == "range":
        return Flow(size_line=start)
    taint = _Taint(read)
    uses: set[tuple[int, int, int]] = set()
    size_lines: list[int] = []
    branches: list[range] = []
    results = [scope.body] if isinstance(scope, ast.Lambda) and taint.carries(scope.body) else []
    for node in _in_execution_order(scope):
        if (getattr(node, "end_lineno", None) or 0) < start:
            continue
        if isinstance(node, ast.expr) and taint.carries(node):
            uses.add(_span(node))
        if isinstance(node, (ast.If, ast.While)) and any(map(taint.carries, ast.walk(node.test))):
            branches.append(range(node.lineno, (node.end_lineno or 0) + 1))
        if taint.decides_size_of(node):
            size_lines.append(getattr(node, "lineno", start))
        if isinstance(node, ast.Return) and node.value and taint.carries(node.value):
            results.append(node.value)
        for target, value in bindings(node):
            taint.bind(target, value)
    alone = not any(isinstance(result, (ast.Tuple, ast.List)) for result in results)
    size_line = min(size_lines, default=None)
    return Flow(frozenset(uses), size_line, tuple(branches), bool(results), alone)


class _Taint:
    """Which variables hold the value that was read, a mask from it, or a selection by one."""

    def __init__(self, read: ast.AST) -> None:
        self._read = read
        self._values: set[str] = set()
        self._masks: set[str] = set()
        self._selections: set[str] = set()

    def bind(self, name: str, value: ast.AST | None) -> None:
        tests = self.carries(value), self._is_mask(value), self._is_selection(value)
        for names, holds in zip((self._values, self._masks, self._selections), tests, strict=True):
            (names.add if holds else names.discard)(name)

    def carries(self, node: ast.AST | None) -> bool:
        if node is None:
            return False
        if node is self._read or variable_name(node) in self._values:
            return True
        if isinstance(node, (ast.ListComp, ast.GeneratorExp)):
            return self.carries(node.elt) or self._iterates(node, [node.elt])
        if isinstance(node, ast.Call) and called_name(node) == "len":
            return any(map(self._is_selection, node.args))
        return any(map(self.carries, _operands(node)))

    def decides_size_of(self, node: ast.AST) -> bool:
        if any(map(self.carries, _sizes_in(node))):
            return True
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            return isinstance(node.left, ast.List) and self.carries(node.right)
        makes_array = isinstance(node, ast.Call) and called_name(node) in _MAKE_ARRAYS
        return makes_array and any(map(self._is_selection, getattr(node, "args", ())[:1]))

    def _iterates(self, node: ast.ListComp | ast.GeneratorExp, uses: list[ast.expr]) -> bool:
        """Whether a comprehension runs over the value, and `uses` mention its variable."""
        loops = [loop for loop in node.generators if any(map(self.carries, ast.walk(loop.iter)))]
        variables = {plain_name(part) for loop in loops for part in ast.walk(loop.target)} - {"?"}
        parts = (part for use in uses for part in _numeric_parts(use))
        return any(plain_name(part) in variables for part in parts)

    def _is_mask(self, node: ast.AST | None) -> bool:
        if isinstance(node, ast.Compare):
            return self.carries(node)
        return node is not None and (
            variable_name(node) in self._masks or any(map(self._is_mask, _operands(node)))
        )

    def _is_selection(self, node: ast.AST | None) -> bool:
        if node is None or variable_name(node) in self._selections:
            return node is not None
        if isinstance(node, ast.Subscript) and (
            self._is_mask(node.slice) or self._is_selection(node.slice)
        ):
            return True
        if isinstance(node, ast.ListComp):
            return self._iterates(node, [test for loop in node.generators for test in loop.ifs])
        if isinstance(node, ast.Call) and called_name(node) in _SELECTIONS:
            return any(map(self.carries, node.args))
        reduces = called_name(node) in ("mean", "sum", "min", "max", "any", "all")
        return not reduces and any(map(self._is_selection, _operands(node)))


def _numeric_parts(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for operand in _operands(node):
        yield from _numeric_parts(operand)


def takes_from(code: CodeType, offset: int, spans: set[tuple[str, int, int, int]]) -> bool:
    """Whether the first argument of the call at `offset` is one of these expressions."""
    return (code.co_filename, *_first_argument(code, offset)) in spans


@lru_cache(maxsize=1024)
def _first_argument(code: CodeType, offset: int) -> tuple[int, int, int]:
    path = path_to_value(code, offset) if is_user_file(code.co_filename) else []
    arguments = path[-1].args if path and isinstance(path[-1], ast.Call) else []
    return _span(arguments[0]) if arguments else (0, 0, 0)


def _span(node: ast.expr) -> tuple[int, int, int]:
    return node.lineno, node.col_offset, node.end_col_offset or 0


def _operands(node: ast.AST | None) -> list[ast.expr]:
    """The parts of an expression that its numeric value comes from."""
    match node:
        case ast.BinOp():
            return [node.left, node.right]
        case ast.UnaryOp():
            return [node.operand]
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.Tuple() | ast.List():
            return node.elts
        case ast.Subscript() | ast.Starred() | ast.NamedExpr():
            return [node.value]
        case ast.Call(func=ast.Attribute(value=owner)) if called_name(node) in _PASS_THROUGH:
            return [owner, *node.args]
        case ast.Call() if called_name(node) in _PASS_THROUGH:
            return node.args
    return []


def _sizes_in(node: ast.AST) -> list[ast.expr | None]:
    if isinstance(node, ast.Slice):
        return [node.lower, node.upper, node.step]
    if not isinstance(node, ast.Call):
        return []
    name = called_name(node)
    if name in _SIZES_IN_FIRST_ARGUMENT:
        return [*node.args[:1]]
    if name not in _SIZES_IN_ALL_ARGUMENTS:
        return []
    # In `np.reshape(x, shape)` the first argument is the data.
    takes_data = name in ("reshape", "repeat", "split", "tile", "topk", "chunk", "broadcast_to")
    module = plain_name(getattr(node.func, "value", node)) in ("np", "numpy", "jnp", "torch")
    return [*node.args[takes_data and module :], *(keyword.value for keyword in node.keywords)]


def _in_execution_order(scope: ast.AST) -> Iterator[ast.AST]:
    """Each node of a scope, a binding after its value and a header before its body."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, (*_SCOPES, ast.ClassDef)):
            continue
        is_header = isinstance(node, (ast.For, ast.If, ast.While))
        if is_header:
            yield node
        yield from _in_execution_order(node)
        if not is_header:
            yield node
