"""Running a graph of Dynamo's on the job's tensors, each call as if from the line that wrote it."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from shapespec.report.locations import Location, is_user_file

_FRAME = re.compile(r'File "(.+)", line (\d+)')


def line_of(node: Node) -> Location:
    """The innermost of the user's."""
    return _innermost(node.meta.get("stack_trace") or "")


@lru_cache(maxsize=4096)
def _innermost(stack: str) -> Location:
    frames = (Location(file, int(line)) for file, line in reversed(_FRAME.findall(stack)))
    return next((each for each in frames if is_user_file(each.file or "")), Location())


_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


@lru_cache(maxsize=4096)
def _caller_at(line: Location) -> Callable[..., Any]:
    if line.file is None or line.line is None:
        return FunctionType(_CALL, {})
    return FunctionType(_CALL.replace(co_filename=line.file, co_firstlineno=line.line), {})


def _method(name: str) -> Callable[..., Any]:
    return lambda owner, /, *args, **kwargs: getattr(owner, name)(*args, **kwargs)


class _Step(NamedTuple):
    node: Node
    caller: Callable[..., Any]
    function: Callable[..., Any]
    arguments: Any
    last_uses: list[Node]


class GraphCalls:
    """A copy of a graph's calls, since the graph itself is changed for AOTAutograd."""

    def __init__(self, module: GraphModule) -> None:
        nodes = list(module.graph.nodes)
        last = {operand: node for node in nodes for operand in node.all_input_nodes}
        self._inputs = [node for node in nodes if node.op == "placeholder"]
        self._steps: list[_Step] = []
        for node in (each for each in nodes if each.op != "placeholder"):
            function: Any = node.target
            if node.op == "call_method":
                function = _method(node.target)
            elif node.op == "call_module":
                function = operator.attrgetter(node.target)(module)
            elif node.op == "get_attr":
                function = lambda name=node.target: operator.attrgetter(name)(module)  # noqa: E731
            elif node.op == "output":
                function = tuple
            ending = [
                each for each in (*node.all_input_nodes, node) if last.get(each, each) is node
            ]
            arguments = node.args, node.kwargs
            self._steps.append(_Step(node, _caller_at(line_of(node)), function, arguments, ending))

    def __call__(self, *inputs: object) -> object:
        values: dict[Node, Any] = dict(zip(self._inputs, inputs, strict=True))
        for node, caller, function, arguments, last_uses in self._steps:
            values[node] = caller(function, *_plain(map_arg(arguments, values.__getitem__)))
            if node.op == "output":
                break
            for each in last_uses:
                del values[each]
        return values[node]


def _plain(value: Any) -> Any:
    """A graph has lists and dicts of its own classes."""
    if type(value) is tuple:
        return tuple(map(_plain, value))
    if isinstance(value, list):
        return list(map(_plain, value))
    return (
        {name: _plain(each) for name, each in value.items()} if isinstance(value, dict) else value
    )
