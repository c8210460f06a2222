"""Checking the annotations on a running function's locals and attributes."""

from __future__ import annotations

import ast
import functools
import inspect
from types import FrameType

from shapespec.contracts.hints import annotation_node
from shapespec.contracts.matching import Matcher
from shapespec.contracts.nodes import Node, array_nodes
from shapespec.contracts.scopes import Scope
from shapespec.core.errors import ShapeSpecError
from shapespec.run.job.loops import loops_around
from shapespec.run.job.statements import assigned
from shapespec.static.sizes import named_sizes
from shapespec.static.targets import scope_to_instances


class Locals:
    """Of one call. Their dims agree with the arguments' and with each other's."""

    def __init__(self, arguments: Matcher | None, nodes: dict[ast.AST, Node | None]) -> None:
        self._arguments, self._nodes = arguments, nodes
        self._own = Matcher()

    def check(self, statement: ast.AnnAssign, frame: FrameType) -> None:
        if statement not in self._nodes:
            self._nodes[statement] = _node(ast.unparse(statement.annotation), frame)
        # A size may change from turn to turn, as when a sequence grows.
        is_repeated = bool(loops_around(frame.f_code.co_filename, statement.lineno))
        for name, value in assigned(statement, frame):
            self._check(self._nodes[statement], name, value, frame, binds=not is_repeated)

    def check_attributes(self, frame: FrameType) -> None:
        """Those that the class declares, when its constructor ends."""
        name = frame.f_code.co_varnames[0]
        subject, owner = frame.f_locals.get(name), frame.f_code.co_qualname.split(".")[-2:][0]
        for cls in (cls for cls in type(subject).__mro__ if cls.__name__ == owner):
            for field, hint in inspect.get_annotations(cls).items():
                value = getattr(subject, field, None)
                self._check(_node(hint, frame), f"{name}.{field}", value, frame, binds=True)

    def _check(
        self, node: Node | None, name: str, value: object, frame: FrameType, *, binds: bool
    ) -> None:
        if node is None or value is None:
            return
        matcher, code = Matcher(), frame.f_code
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        given = {each: frame.f_locals.get(each) for each in names}
        holders = [given] * (code.co_name == "__init__") + list(given.values())
        wanted = {dim for array in array_nodes(node) for dim in array.pattern.names}
        for dim, size in named_sizes(holders, {}).items():
            if dim in wanted:
                matcher.bind(dim, size, "the object's settings")
        for earlier in filter(None, (self._own, self._arguments)):
            for dim, size in earlier.sizes.items():
                matcher.bind(dim, size, earlier.origins.get(dim, "the arguments"))
        walk = functools.partial(node.walk, value, name)
        matcher.run(walk, f"{name} in {code.co_qualname}() does not fit its annotation")
        self._own = matcher if binds else self._own


def _node(hint: object, frame: FrameType) -> Node | None:
    """Python never evaluates a local's annotation, so it may be anything."""
    try:
        node = annotation_node(hint, Scope(frame.f_globals, {}, []))
    except (ShapeSpecError, TypeError):
        return None
    scope_to_instances([node])
    return node if array_nodes(node) else None
