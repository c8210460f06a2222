"""The parts of the user's source that the running job may still get to.

A dry run sees only some steps. Before an analysis says that something never happens, it asks here
whether the source could do it later. The answer errs towards yes.
"""

from __future__ import annotations

import ast
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from shapespec.report.locations import Location, is_user_file
from shapespec.run.job import frames, loops

_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_EQUALITIES: dict[type, Callable[[Any, Any], object]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, group: item in group,
    ast.NotIn: lambda item, group: item not in group,
}
_MAX_FILES = 200


class Part(NamedTuple):
    file: str
    node: ast.AST
    scope: ast.AST  # the function, class or module that it is in


def reachable_parts() -> Iterator[Part]:
    """Every node of the running functions, and of whatever they name, and so on.

    A branch of a running function is left out if a flag that it never changes rules it out.
    """
    running = frames.user_frames()
    files = {frame.f_code.co_filename for frame in running}
    defined: dict[str, list[tuple[str, ast.AST]]] = defaultdict(list)
    for file in [*files, *sorted(_imported_files(running) - files)][:_MAX_FILES]:
        for node in ast.walk(loops.parse_file(file)):
            if isinstance(node, _DEFINITIONS):
                defined[node.name].append((file, node))
    pending: list[tuple[str, ast.AST, dict[str, Any]]] = []
    for frame in running:
        file = frame.f_code.co_filename
        scope = loops.statements_around(file, frame.f_lineno)[0]
        pending.append((file, scope, frames.variables(frame)))
    seen = {scope for _, scope, _ in pending}
    while pending:
        file, scope, known = pending.pop()
        for node in _nodes_of(scope, _steady(scope, known)):
            yield Part(file, node, scope)
            found = defined.get(getattr(node, "attr", None) or getattr(node, "id", ""), [])
            if isinstance(node, _DEFINITIONS) and _is_called_unnamed(node, scope):
                found = [(file, node)]
            pending += [(where, named, {}) for where, named in found if named not in seen]
            seen.update(named for _, named in found)


def calls_ahead(names: Collection[str], ran: Collection[Location] = ()) -> list[Part]:
    """Where the job may call a function of one of these names, on a line that is not in `ran`."""
    return [
        part
        for part in reachable_parts()
        if isinstance(call := part.node, ast.Call)
        and loops.called(call) in names
        and not any(
            Location(part.file, line) in ran
            for line in range(call.lineno, (call.end_lineno or 0) + 1)
        )
    ]


def depends_on_progress(where: Location) -> bool:
    """Whether a line is under a test such as `step < warmup`, which may change later."""
    path = loops.statements_around(where.file or "", where.line or 0)
    tests = [node.test for node in path if isinstance(node, ast.If)]
    tests += [node.test for node in ast.walk(path[-1]) if isinstance(node, ast.IfExp)]
    parts = (part for test in tests for part in ast.walk(test))
    return any(isinstance(part, (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Mod)) for part in parts)


def _imported_files(running: list[Any]) -> set[str]:
    """The user's modules that the running ones can name, directly or through others."""
    files: set[str] = set()
    pending = [frame.f_globals for frame in running]
    while pending and len(files) < _MAX_FILES:
        for value in list(pending.pop().values()):
            owner = value if isinstance(value, type(sys)) or callable(value) else type(value)
            if not isinstance(owner, type(sys)):
                owner = sys.modules.get(str(getattr(owner, "__module__", None)))
            file = getattr(owner, "__dict__", {}).get("__file__")
            if isinstance(file, str) and file not in files and is_user_file(file):
                files.add(file)
                pending.append(vars(owner))
    return files


def _is_called_unnamed(definition: ast.AST, scope: ast.AST) -> bool:
    """A library may call any method of a class, and a function that a decorator has registered."""
    is_nested = not isinstance(scope, ast.Module)
    return is_nested or bool(getattr(definition, "decorator_list", None))


def _nodes_of(scope: ast.AST, known: dict[str, Any]) -> Iterator[ast.AST]:
    pending = list(ast.iter_child_nodes(scope))
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.If) and (truth := _truth(node.test, known)) is not None:
            pending += [node.test, *(node.body if truth else node.orelse)]
        elif not isinstance(node, _DEFINITIONS):
            pending += ast.iter_child_nodes(node)


def _steady(scope: ast.AST, known: dict[str, Any]) -> dict[str, Any]:
    """Without the variables that a loop assigns to, or to a part of."""
    around = (node for node in ast.walk(scope) if isinstance(node, (ast.For, ast.While)))
    stored = {
        (loops.dotted(node) or "").partition(".")[0]
        for loop in (around if known else ())
        for node in ast.walk(loop)
        if isinstance(getattr(node, "ctx", None), ast.Store)
    }
    return {name: value for name, value in known.items() if name not in stored | {"self"}}


def _truth(test: ast.expr, known: dict[str, Any]) -> bool | None:
    match test:
        case ast.UnaryOp(op=ast.Not()):
            truth = _truth(test.operand, known)
            return None if truth is None else not truth
        case ast.BoolOp():
            deciding = isinstance(test.op, ast.Or)
            truths = {_truth(part, known) for part in test.values}
            return deciding if deciding in truths else None if None in truths else not deciding
        case ast.Compare(ops=[op], comparators=[other]) if type(op) in _EQUALITIES:
            value = loops.value_of(test.left, known)
            choices = [loops.value_of(part, known) for part in getattr(other, "elts", [other])]
            if isinstance(value, (str, bool)) and all(type(c) is type(value) for c in choices):
                right = choices if hasattr(other, "elts") else choices[0]
                return bool(_EQUALITIES[type(op)](value, right))
            return None
    value = loops.value_of(test, known)
    return value if isinstance(value, bool) else None
