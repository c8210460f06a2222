"""The further probes of `shapespec shapes`: on each call, assignment, `return` and `yield`."""

from __future__ import annotations

import ast

from shapespec.run.job.rewriting import Function, array_probe

CALL, ASSIGN, RETURN, YIELD = "call", "assign", "return", "yield"


def add_array_probes(tree: ast.Module) -> None:
    for node in list(ast.walk(tree)):
        for field in ("body", "orelse", "finalbody"):
            if isinstance(statements := getattr(node, field, None), list):
                setattr(node, field, [x for each in statements for x in _with_probe(each)])
        if isinstance(node, Function):
            node.body.insert(ast.get_docstring(node) is not None, _statement(CALL, node))
        elif isinstance(node, ast.For):
            node.body.insert(0, _statement(ASSIGN, node))
        elif isinstance(node, ast.Return | ast.Yield) and node.value is not None:
            event = RETURN if isinstance(node, ast.Return) else YIELD
            node.value = array_probe(event, node.lineno, node.value, node)


def _with_probe(node: ast.stmt) -> list[ast.stmt]:
    assigns = isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value
    return [node, _statement(ASSIGN, node)] if assigns and not _is_probe(node) else [node]


def _is_probe(node: ast.stmt) -> bool:
    match node:
        case ast.Assign(targets=[ast.Subscript(ast.Attribute(ast.Constant()))]):
            return True
    return False


def _statement(event: str, node: ast.stmt) -> ast.stmt:
    at = node.target if isinstance(node, ast.For) else node
    return ast.copy_location(ast.Expr(array_probe(event, node.lineno, ast.Constant(None), at)), at)
