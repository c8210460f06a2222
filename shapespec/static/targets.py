"""The annotated functions and methods of a module."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Literal

from shapespec.contracts.checked import GIVEN, SKIP
from shapespec.contracts.containers import Fields
from shapespec.contracts.hints import annotation_node
from shapespec.contracts.nodes import Node, array_nodes
from shapespec.contracts.scopes import Scope, type_names
from shapespec.contracts.signature import Contract
from shapespec.core.errors import ShapeSpecError
from shapespec.core.objects import closure_of
from shapespec.core.walking import breadth_first
from shapespec.integrations import catalog
from shapespec.report.locations import Location
from shapespec.static import sources

_SKIP_COMMENT = re.compile(r"#\s*shapespec:\s*skip\b[\s:(\[]*(.*?)[\s)\]]*$", re.IGNORECASE)
_MAX_WRAPPERS = 50

Kind = Literal["function", "method", "classmethod"]


@dataclass
class Target:
    """One function to evaluate, unless there is a `skip` or an `error` in its annotations."""

    name: str
    location: Location
    contract: Contract | None = None
    skip: str | None = None
    error: ShapeSpecError | None = None
    owner: type | None = None
    kind: Kind = "function"
    layers: list[Any] = field(default_factory=list)  # its decorators' wrappers, then itself
    given: dict[str, Any] = field(default_factory=dict)
    lines: range | None = None  # of an inner function


NO_BODY = "it has no body"


def find_targets(module: ModuleType, file: Path, survey: sources.Survey) -> list[Target]:
    tree = sources.parse(file)
    nodes = {_first_line(node): node for node in (sources.functions_in(tree) if tree else ())}
    targets: dict[int, Target | None] = {}
    for member, owner in _members(module, module.__name__, set()):
        layers = layers_of(member)
        function = layers[-1]
        if isinstance(function, FunctionType) and function.__globals__ is vars(module):
            line = function.__code__.co_firstlineno
            if line in nodes and targets.get(line) is None:
                targets[line] = _target(member, layers, owner, nodes[line], file, survey)
    for line, node in nodes.items():
        overload = any("overload" in ast.unparse(d) for d in node.decorator_list)
        if line not in targets and not overload and _names_a_spec(node, module):
            reason = "it can't be reached from its module, so only calls to it are checked"
            at, lines = Location(str(file), node.lineno), range(line, (node.end_lineno or line) + 1)
            targets[line] = Target(node.name, at, skip=reason, lines=lines)
    return [target for _, target in sorted(targets.items()) if target is not None]


def layers_of(member: object) -> list[Any]:
    """What decorators made of a function, outermost first, and the function itself."""
    if isinstance(member, (property, functools.cached_property)):
        member = member.fget if isinstance(member, property) else member.func
    layers = [member.__func__ if isinstance(member, (staticmethod, classmethod)) else member]
    while len(layers) < _MAX_WRAPPERS and callable(layers[-1]):
        inner = inspect.getattr_static(layers[-1], "__wrapped__", None)
        inner = inner.__get__(layers[-1]) if isinstance(inner, property) else inner
        inner = _forwarded_to(layers[-1]) if inner is None else inner
        if not callable(inner) or any(inner is layer for layer in layers):
            break
        layers.append(inner)
    return layers


def _forwarded_to(wrapper: object) -> FunctionType | None:
    """The one function that a `wrapper(*args)` holds, if its decorator left out `wraps`."""
    if not isinstance(wrapper, FunctionType) or not wrapper.__code__.co_flags & inspect.CO_VARARGS:
        return None
    held = closure_of(wrapper).values()
    functions = [value for value in held if type(value) is FunctionType and value is not wrapper]
    return functions[0] if len(functions) == 1 and not wrapper.__annotations__ else None


@functools.lru_cache(maxsize=4096)
def contract_in(function: Callable[..., object], owner: type | None) -> Contract:
    contract = Contract(function, type_names(vars(owner)) if owner else {}, owner)
    for name, node in (*contract.parameters.items(), ("return", contract.result)):
        scope_to_instances(node.children() if name == "self" else [node])
    return contract


def scope_to_instances(nodes: Iterable[Node]) -> None:
    """With another library's annotations, the dims of a class's fields belong to one instance.

    Only its own methods share them.
    """
    for node in breadth_first(nodes, lambda each: each.children()):
        if isinstance(node, Fields):
            node.has_own_dims = all(array.strict for array in array_nodes(node))


def _members(scope: object, module: str, seen: set[type]) -> Iterator[tuple[Any, type | None]]:
    for member in list(vars(scope).values()):
        if not issubclass(type(member), type):
            yield member, scope if isinstance(scope, type) else None
        elif member.__module__ == module and member not in seen:
            seen.add(member)
            yield from _members(member, module, seen)


def _target(
    member: object,
    layers: list[Any],
    owner: type | None,
    node: sources.Function,
    file: Path,
    survey: sources.Survey,
) -> Target | None:
    target = Target(layers[-1].__qualname__, Location(str(file), node.lineno), layers=layers)
    if owner is not None and not isinstance(member, staticmethod):
        target.kind = "classmethod" if isinstance(member, classmethod) else "method"
    target.owner = owner
    try:
        contract = target.contract = contract_in(layers[-1], owner)
    except ShapeSpecError as error:
        target.error = error
        return target
    if contract.result_is_plain and contract.parameters.keys() <= {"self"}:
        if not contract.missing or not survey.leads_to_a_spec(file, [node]):
            return None
        target.skip = f"its annotations use {contract.missing[0]}, which is undefined at run time"
    for holder in (owner, *reversed(layers)):
        target.given |= inspect.getattr_static(holder, GIVEN, {})
        target.skip = inspect.getattr_static(holder, SKIP, target.skip)
    target.skip = target.skip or _reason_to_skip(node, file)
    return target


def _names_a_spec(node: sources.Function, module: ModuleType) -> bool:
    """Judged from the source, for a function that does not exist until another one runs."""
    hints = " ".join(map(ast.unparse, sources.annotations_of(node)))
    scope = Scope(vars(module), {}, [])
    for name in vars(module).keys() & re.findall(r"\w+", hints):
        named = vars(module)[name]
        with contextlib.suppress(Exception):  # many are no type alone, such as `Annotated`
            if isinstance(named, type) and named.__module__.startswith(catalog.ANNOTATE_ARRAYS):
                return True
            if array_nodes(annotation_node(named, scope)):
                return True
    return "Spec(" in hints


def _reason_to_skip(node: sources.Function, file: Path) -> str | None:
    for line in range(_first_line(node), max(node.body[0].lineno, node.lineno + 1)):
        if comment := _SKIP_COMMENT.search(linecache.getline(str(file), line)):
            return comment[1] or "a comment says so"
    return NO_BODY if all(map(_is_filler, node.body)) else None


def _is_filler(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Raise):
        return ast.unparse(statement).startswith("raise NotImplementedError")
    constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return constant or isinstance(statement, ast.Pass)


def _first_line(node: sources.Function) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
