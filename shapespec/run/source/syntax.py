"""Finding the syntax behind a running instruction."""

from __future__ import annotations

import ast
import dis
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

_TRUTH_TESTS = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT", "EXTENDED_ARG")


def names_in_statement(file: str, line: int) -> set[str]:
    """The variables that the simple statement on a line mentions."""
    statements = [
        node
        for node in ast.walk(parse(file))
        if isinstance(node, ast.stmt)
        and not hasattr(node, "body")
        and node.lineno <= line <= (node.end_lineno or 0)
    ]
    return {n.id for node in statements for n in ast.walk(node) if isinstance(n, ast.Name)}


def is_in_decorator(file: str, line: int) -> bool:
    decorators = (d for node in ast.walk(parse(file)) for d in getattr(node, "decorator_list", ()))
    return any(decorator.lineno <= line <= decorator.end_lineno for decorator in decorators)


def parse(file: str) -> ast.Module:
    return _parse_text("".join(linecache.getlines(file)))


@lru_cache(maxsize=16)
def _parse_text(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def path_to_value(code: CodeType, offset: int) -> list[ast.AST]:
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

    return search(parse(code.co_filename))


def called_name(node: ast.AST | None) -> str | None:
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "attr", getattr(node.func, "id", None))


def variable_name(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return f"{variable_name(node.value)}[{node.slice.value!r}]"
    return (
        f"{variable_name(node.value)}.{node.attr}"
        if isinstance(node, ast.Attribute)
        else plain_name(node)
    )


def plain_name(node: ast.AST) -> str:
    return getattr(node, "id", "?")


def bindings(node: ast.AST) -> Iterator[tuple[str, ast.AST | None]]:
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
            yield variable_name(target), source
