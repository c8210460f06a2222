"""What the source says about a value that is being read: which branch it picks, where it flows.

`int(x)` and `bool(x)` return plain Python objects that can't be followed, so we look at the code.
"""

from __future__ import annotations

import ast
import dis
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

from shapespec.report.locations import is_user_file

_TRUTH_TESTS = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT", "EXTENDED_ARG")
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
class Branch:
    """The truth value that has each effect, or None where neither has."""

    raises: bool | None = None
    skips_ahead: bool | None = None  # return, continue, break
    ends_loop: bool | None = None
    lines: range = range(0)
    keeps_best: bool | None = None  # as `if loss < best: best = loss`, which holds at least once


@dataclass(frozen=True)
class Flow:
    uses: frozenset[tuple[int, int, int]] = frozenset()  # the line and columns of each
    size_line: int | None = None  # the first that uses it as a size
    branches: tuple[range, ...] = ()  # the lines of each statement that tests it
    is_returned: bool = False


@lru_cache(maxsize=1024)
def branch_at(code: CodeType, offset: int) -> Branch:
    """What hangs on the truth value that the instruction at `offset` asks for."""
    path = _path_to_value(code, offset)
    value = True
    for child, parent in zip(reversed(path), reversed(path[:-1]), strict=False):
        if isinstance(parent, (ast.If, ast.While, ast.Assert)) and parent.test is child:
            return _effects(parent, value)
        if isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not):
            value = not value
        elif not isinstance(parent, ast.BoolOp) and _called(parent) != "bool":
            break
    return Branch() if path else _rewritten_assert(code, offset)


@lru_cache(maxsize=1024)
def flow_from(code: CodeType, offset: int) -> Flow:
    """Follow the number read at `offset` through the arithmetic of the rest of its function."""
    path = _path_to_value(code, offset)
    if not path:
        return Flow()
    read = path[-1]
    scope = next(node for node in reversed(path) if isinstance(node, _SCOPES))
    start = next(node for node in reversed(path) if isinstance(node, ast.stmt)).lineno
    if _called(read) == "range":
        return Flow(size_line=start)
    taint = _Taint(read)
    uses: set[tuple[int, int, int]] = set()
    size_lines: list[int] = []
    branches: list[range] = []
    is_returned = isinstance(scope, ast.Lambda) and taint.carries(scope.body)
    for node in _in_execution_order(scope):
        if (getattr(node, "end_lineno", None) or 0) < start:
            continue
        if isinstance(node, ast.expr) and taint.carries(node):
            uses.add(_span(node))
        if isinstance(node, (ast.If, ast.While)) and any(map(taint.carries, ast.walk(node.test))):
            branches.append(range(node.lineno, (node.end_lineno or 0) + 1))
        if taint.decides_size_of(node):
            size_lines.append(getattr(node, "lineno", start))
        is_returned |= isinstance(node, ast.Return) and taint.carries(node.value)
        for target, value in _bindings(node):
            taint.bind(target, value)
    return Flow(frozenset(uses), min(size_lines, default=None), tuple(branches), is_returned)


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
        if node is self._read or _name(node) in self._values:
            return True
        if isinstance(node, (ast.ListComp, ast.GeneratorExp)):
            return self.carries(node.elt) or self._iterates(node, [node.elt])
        if isinstance(node, ast.Call) and _called(node) == "len":
            return any(map(self._is_selection, node.args))
        return any(map(self.carries, _operands(node)))

    def decides_size_of(self, node: ast.AST) -> bool:
        if any(map(self.carries, _sizes_in(node))):
            return True
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            return isinstance(node.left, ast.List) and self.carries(node.right)
        makes_array = isinstance(node, ast.Call) and _called(node) in _MAKE_ARRAYS
        return makes_array and any(map(self._is_selection, getattr(node, "args", ())[:1]))

    def _iterates(self, node: ast.ListComp | ast.GeneratorExp, uses: list[ast.expr]) -> bool:
        """Whether a comprehension runs over the value, and `uses` mention its variable."""
        loops = [loop for loop in node.generators if any(map(self.carries, ast.walk(loop.iter)))]
        variables = {_id(part) for loop in loops for part in ast.walk(loop.target)} - {"?"}
        parts = (part for use in uses for part in _numeric_parts(use))
        return any(_id(part) in variables for part in parts)

    def _is_mask(self, node: ast.AST | None) -> bool:
        if isinstance(node, ast.Compare):
            return self.carries(node)
        return node is not None and (
            _name(node) in self._masks or any(map(self._is_mask, _operands(node)))
        )

    def _is_selection(self, node: ast.AST | None) -> bool:
        if node is None or _name(node) in self._selections:
            return node is not None
        if isinstance(node, ast.Subscript) and (
            self._is_mask(node.slice) or self._is_selection(node.slice)
        ):
            return True
        if isinstance(node, ast.ListComp):
            return self._iterates(node, [test for loop in node.generators for test in loop.ifs])
        if isinstance(node, ast.Call) and _called(node) in _SELECTIONS:
            return any(map(self.carries, node.args))
        reduces = _called(node) in ("mean", "sum", "min", "max", "any", "all")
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
    path = _path_to_value(code, offset) if is_user_file(code.co_filename) else []
    arguments = path[-1].args if path and isinstance(path[-1], ast.Call) else []
    return _span(arguments[0]) if arguments else (0, 0, 0)


def _span(node: ast.expr) -> tuple[int, int, int]:
    return node.lineno, node.col_offset, node.end_col_offset or 0


def names_in_statement(file: str, line: int) -> set[str]:
    """The variables that the simple statement on a line mentions."""
    statements = [
        node
        for node in ast.walk(_parse(file))
        if isinstance(node, ast.stmt)
        and not hasattr(node, "body")
        and node.lineno <= line <= (node.end_lineno or 0)
    ]
    return {n.id for node in statements for n in ast.walk(node) if isinstance(n, ast.Name)}


def is_in_decorator(file: str, line: int) -> bool:
    decorators = (d for node in ast.walk(_parse(file)) for d in getattr(node, "decorator_list", ()))
    return any(decorator.lineno <= line <= decorator.end_lineno for decorator in decorators)


def _parse(file: str) -> ast.Module:
    return _parse_text("".join(linecache.getlines(file)))


@lru_cache(maxsize=16)
def _parse_text(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _path_to_value(code: CodeType, offset: int) -> list[ast.AST]:
    """The nodes from the module down to the expression whose value the instruction handles."""
    before = [step for step in dis.get_instructions(code) if step.offset <= offset]
    while before and before[-1].opname.startswith(_TRUTH_TESTS):
        before.pop()
    span = before[-1].positions if before else None
    if span is None or span.end_lineno is None:
        return []

    def search(node: ast.AST) -> list[ast.AST]:
        first, last = getattr(node, "lineno", 0), getattr(node, "end_lineno", None)
        if last is not None and not first <= (span.end_lineno or 0) <= last:
            return []
        if isinstance(node, ast.expr):
            same_end = (last, node.end_col_offset) == (span.end_lineno, span.end_col_offset)
            # A method call that spans lines starts at its name, not at its receiver.
            if same_end and (node.col_offset == span.col_offset or isinstance(node, ast.Call)):
                return [node]
        found = next(filter(None, map(search, ast.iter_child_nodes(node))), [])
        return found and [node, *found]

    return search(_parse(code.co_filename))


def _rewritten_assert(code: CodeType, offset: int) -> Branch:
    """pytest rewrites asserts, which leaves their instructions only the right line."""
    line = next((n for start, end, n in code.co_lines() if start <= offset < end), None) or 0
    for node in ast.walk(_parse(code.co_filename)):
        if isinstance(node, ast.Assert) and node.lineno <= line <= (node.end_lineno or 0):
            return _effects(node, not isinstance(node.test, ast.UnaryOp))
    return Branch()


def _effects(statement: ast.If | ast.While | ast.Assert, enters: bool) -> Branch:
    lines = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
    if isinstance(statement, ast.Assert):
        return Branch(raises=not enters, lines=lines)
    if isinstance(statement, ast.While):
        return Branch(ends_loop=not enters)

    def leads_to(*kinds: type) -> bool | None:
        body, other = (any(_is(s, kinds) for s in b) for b in (statement.body, statement.orelse))
        return None if body == other else enters == body

    skips = leads_to(ast.Return, ast.Continue, ast.Break)
    compared = {_name(node) for node in ast.walk(statement.test)} - {"?"}
    assigned = {name for node in statement.body for name, _ in _bindings(node)}
    is_order = any(
        isinstance(node, (ast.Lt, ast.Gt, ast.LtE, ast.GtE)) for node in ast.walk(statement.test)
    )
    keeps_best = is_order and (compared & assigned or any("best" in name for name in compared))
    return Branch(
        leads_to(ast.Raise),
        skips,
        leads_to(ast.Break),
        lines,
        enters if keeps_best and skips is None else None,
    )


def _is(statement: ast.stmt, kinds: tuple[type, ...]) -> bool:
    if isinstance(statement, ast.Expr) and _called(statement.value) in ("exit", "quit", "_exit"):
        return ast.Raise in kinds
    return isinstance(statement, kinds)


def _called(node: ast.AST | None) -> str | None:
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "attr", getattr(node.func, "id", None))


def _name(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return f"{_name(node.value)}[{node.slice.value!r}]"
    return f"{_name(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else _id(node)


def _id(node: ast.AST) -> str:
    return getattr(node, "id", "?")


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
        case ast.Call(func=ast.Attribute(value=owner)) if _called(node) in _PASS_THROUGH:
            return [owner, *node.args]
        case ast.Call() if _called(node) in _PASS_THROUGH:
            return node.args
    return []


def _sizes_in(node: ast.AST) -> list[ast.expr | None]:
    if isinstance(node, ast.Slice):
        return [node.lower, node.upper, node.step]
    if not isinstance(node, ast.Call):
        return []
    name = _called(node)
    if name in _SIZES_IN_FIRST_ARGUMENT:
        return [*node.args[:1]]
    if name not in _SIZES_IN_ALL_ARGUMENTS:
        return []
    # In `np.reshape(x, shape)` the first argument is the data.
    takes_data = name in ("reshape", "repeat", "split", "tile", "topk", "chunk", "broadcast_to")
    module = _id(getattr(node.func, "value", node)) in ("np", "numpy", "jnp", "torch")
    return [*node.args[takes_data and module :], *(keyword.value for keyword in node.keywords)]


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.AST | None]]:
    match node:
        case ast.Assign(targets=targets, value=value):
            pairs: list[tuple[ast.expr, ast.expr | None]] = [(t, value) for t in targets]
        case ast.AugAssign():
            pairs = [(node.target, ast.BinOp(node.target, node.op, node.value))]
        case ast.AnnAssign() | ast.NamedExpr():
            pairs = [(node.target, node.value)]
        case ast.For() | ast.comprehension():
            pairs = [(node.target, node.iter)]
        case _:
            return
    while pairs:
        target, source = pairs.pop()
        if isinstance(target, (ast.Tuple, ast.List)):
            parts = source.elts if isinstance(source, ast.Tuple) else [source] * len(target.elts)
            pairs += zip(target.elts, parts, strict=False)
        elif isinstance(target, (ast.Name, ast.Attribute)) or (
            isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Constant)
        ):
            yield _name(target), source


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
