"""The job's statements, the places that each reads and writes, and where a doubt spreads to.

A *place* is a variable or a member of an object. A member goes by its owner, which is looked up in
the frames of the error, so two classes can have an attribute of the same name and stay apart.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from types import FrameType, ModuleType
from typing import Any

from shapespec.core.objects import own_attributes
from shapespec.report.locations import Location
from shapespec.run.job import frames, loops
from shapespec.run.job.rewriting import Function
from shapespec.run.skipping.state import Member, Path, family_of

Place = tuple[Hashable, str]  # the outermost function, `GLOBAL` or an owner's family; and a name

GLOBAL = ""
_ANY_OWNER, _SOME_OWNER = "*", "?"  # for the reads and the writes whose owner is not known
_MUTATORS = {"append", "appendleft", "extend", "add", "update", "insert", "setdefault", "pop"}
_MUTATORS |= {"popleft", "remove", "put", "write", "add_", "mul_", "add_batch"}
_SIZES = {"shape", "dtype", "ndim", "device", "size", "len"}
_WAYS_OUT = ast.Break | ast.Return | ast.Continue


class Scope:
    """A module, or a function with all those inside it."""

    def __init__(self, name: str, values: dict[str, Any], function: Function | None = None) -> None:
        self.name, self.values = name, values
        nodes = list(ast.walk(function)) if function else []
        self._own = {n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
        self._own |= {n.arg for n in nodes if isinstance(n, ast.arg)}
        self._own -= {name for n in nodes if isinstance(n, ast.Global) for name in n.names}

    def places(self, node: ast.AST, *, writes: bool = False) -> set[Place]:
        match node:
            case ast.Name(id=name):
                return {(self.name if name in self._own else GLOBAL, name)}
            case (
                ast.Attribute(value=holder, attr=name)
                | ast.Subscript(value=holder, slice=ast.Constant(value=str(name)))
            ):
                return members(loops.value_of(holder, self.values), name, writes=writes)
            case ast.Subscript():
                return self.places(node.value, writes=writes)
        return set()

    def reads(self, nodes: Iterable[ast.AST], *, sizes: bool = True) -> set[Place]:
        found, pending = set[Place](), list(nodes)
        while pending:
            node = pending.pop()
            if sizes or (getattr(node, "attr", None) or loops.called(node)) not in _SIZES:
                pending += ast.iter_child_nodes(node)
                if type(getattr(node, "ctx", None)) is ast.Load:
                    found |= self.places(node)
        return found


def members(owner: object, name: str, *, writes: bool) -> set[Place]:
    if isinstance(owner, ModuleType):
        return {(GLOBAL, name)}
    if writes:
        return {(_SOME_OWNER if owner is None else family_of(owner), name), (_ANY_OWNER, name)}
    return (
        {(_ANY_OWNER, name)} if owner is None else {(family_of(owner), name), (_SOME_OWNER, name)}
    )


def places_of(paths: Iterable[Path]) -> set[Place]:
    found = set[Place]()
    for scope, variable, *rest in paths:
        if keys := [key for key in rest if isinstance(key, Member)]:
            found |= {(keys[-1].family, str(keys[-1])), (_ANY_OWNER, str(keys[-1]))}
        else:
            found.add((GLOBAL if scope.startswith(":") else scope.partition(".<")[0], variable))
    return found


@dataclass(eq=False)
class Statement:
    node: ast.stmt
    file: str
    scope: Scope
    guards: tuple[ast.expr, ...]  # the tests on which its running hangs
    around: tuple[ast.stmt, ...]  # its loops
    function: str
    owner: object  # the class of that function, if it is known

    @cached_property
    def parts(self) -> list[ast.AST]:
        children = ast.iter_child_nodes(self.node)
        return [each for each in children if isinstance(each, ast.expr | ast.withitem)]

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return [node for part in self.parts for node in ast.walk(part)]

    @cached_property
    def sets(self) -> set[Place]:
        return self._written(each for each in self._targets if not _is_element(each))

    @cached_property
    def changes(self) -> set[Place]:
        """In place."""
        calls = (each for each in self.nodes if loops.called(each) in _MUTATORS)
        owners = (getattr(getattr(each, "func", None), "value", each) for each in calls)
        return self._written([*filter(_is_element, self._targets), *owners])

    @cached_property
    def targets(self) -> set[Place]:
        """With its function's result, which goes by the function's own place."""
        value = getattr(self.node, "value", None)
        if not isinstance(self.node, ast.Return) and not isinstance(value, ast.Yield):
            return self.sets | self.changes
        own = {(GLOBAL, self.function), *members(self.owner, self.function, writes=True)}
        return self.sets | self.changes | own

    @cached_property
    def adds_to(self) -> set[Place]:
        """The places whose old contents go into the new."""
        if isinstance(self.node, ast.AugAssign):
            return self.sets | self.changes
        read = {ast.dump(each).replace("Load", "Store") for each in self.nodes if _is_read(each)}
        return (
            self._written(x for x in self._targets if ast.dump(x).replace("Load", "Store") in read)
            | self.changes
        )

    def has_line(self, file: str | None, line: int | None) -> bool:
        """Whether one of its own expressions begins there."""
        return file == self.file and any(getattr(n, "lineno", 0) == line for n in self.nodes)

    @cached_property
    def _targets(self) -> list[ast.AST]:
        inner = (each.target for each in self.nodes if type(each) is ast.comprehension)
        local = {node for target in inner for node in ast.walk(target)}
        return [
            n for n in self.nodes if type(getattr(n, "ctx", None)) is ast.Store and n not in local
        ]

    def _written(self, nodes: Iterable[ast.AST]) -> set[Place]:
        return {place for node in nodes for place in self.scope.places(node, writes=True)}


class Flow:
    def __init__(self, files: Iterable[str], running: list[FrameType]) -> None:
        self._running = running
        modules = map(own_attributes, list(sys.modules.values())[::-1])
        tables = {x["__file__"]: x for x in modules if isinstance(x.get("__file__"), str)}
        tables |= {frame.f_code.co_filename: frame.f_globals for frame in running[::-1]}
        self._active = self.statements = [
            statement
            for file in files
            for statement in self._within(
                Statement(ast.Pass(), file, Scope(GLOBAL, tables.get(file, {})), (), (), "", None),
                loops.parse_file(file),
            )
        ]

    def leave_out_idle_functions(self, run: set[Location], followed: set[str]) -> None:
        """No skip can reach a value through a function that has not run since."""
        active = {
            each.scope
            for each in self.statements
            if each.file not in followed
            or not each.scope.name
            or (each.file, each.node.lineno) in run
            or any((each.file, getattr(node, "lineno", 0)) in run for node in each.nodes)
        }
        self._active = [each for each in self.statements if each.scope in active]

    def at(self, file: str, line: int) -> Statement | None:
        inside = (each for each in reversed(self.statements) if each.file == file)
        return next((s for s in inside if s.node.lineno <= line <= (s.node.end_lineno or 0)), None)

    def spread(
        self, places: set[Place], *, sizes: bool, by_guards: Callable[[Statement], bool] = bool
    ) -> set[Place]:
        """With all that is computed from them, or, for some statements, under a test of them."""
        flows = [
            (s.scope.reads([*s.parts, *(s.guards if by_guards(s) else ())], sizes=sizes), s.targets)
            for s in (self._active if places else ())
            if s.targets
        ]
        while more := {x for reads, targets in flows if reads & places for x in targets} - places:
            places = places | more
        return places

    def carried(self) -> set[Place]:
        """The places whose value in one turn of a loop goes into the next."""
        updated, fresh = set[Place](), set[Place]()
        for each in self.statements:
            start = max((loop.lineno for loop in each.around), default=0)
            is_sometimes = bool(each.guards) and each.guards[-1].lineno > start
            updated |= each.adds_to | (each.sets if is_sometimes else set())
            inner = (part for loop in each.around[-1:] for part in loops.statements_in(loop))
            is_inner = not any(isinstance(part, ast.For | ast.While) for part in inner)
            if isinstance(each.node, ast.For) or (each.around and is_inner and not is_sometimes):
                fresh |= each.sets - each.adds_to
        return updated - fresh

    def _scope(self, outer: Statement, function: Function, prefix: str) -> Scope:
        scope = Scope(prefix + function.name, outer.scope.values, function)
        values = {k: v for k, v in scope.values.items() if (GLOBAL, k) in scope.places(ast.Name(k))}
        if outer.owner is not None and function.args.args:
            values[function.args.args[0].arg] = outer.owner  # a class is of its instances' family
        for frame in self._running:
            code = frame.f_code
            if (code.co_filename, code.co_qualname.partition(".<")[0]) == (outer.file, scope.name):
                values |= frames.locals_of(frame)
        scope.values = values
        return scope

    def _within(self, outer: Statement, node: ast.AST, prefix: str = "") -> Iterator[Statement]:
        """In the order of the source. `outer` has what the statements of `node` inherit."""
        file, scope, guards, around = outer.file, outer.scope, outer.guards, outer.around
        for child in ast.iter_child_nodes(node):
            if isinstance(child, Function):
                own = scope if scope.name else self._scope(outer, child, prefix)
                yield from self._within(
                    Statement(child, file, own, (), (), child.name, outer.owner), child
                )
            elif isinstance(child, ast.ClassDef):
                inner = Statement(
                    child, file, scope, (), (), outer.function, scope.values.get(child.name)
                )
                yield from self._within(inner, child, f"{prefix}{child.name}.")
            elif not isinstance(child, ast.expr):
                if isinstance(child, ast.stmt):
                    yield Statement(child, file, scope, guards, around, outer.function, outer.owner)
                tests = (*guards, child.test) if isinstance(child, ast.If) else guards
                within = (*around, child) if isinstance(child, ast.For | ast.While) else around
                inner = Statement(
                    outer.node, file, scope, tests, within, outer.function, outer.owner
                )
                yield from self._within(inner, child, prefix)
                if isinstance(child, ast.If) and isinstance(child.body[-1], _WAYS_OUT):
                    guards = tests


def _is_element(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and not isinstance(getattr(node.slice, "value", 0), str)


def _is_read(node: ast.AST) -> bool:
    return type(getattr(node, "ctx", None)) is ast.Load
