"""Which arguments a Triton kernel stores to. Its body is never run, so its source must say."""

from __future__ import annotations

import ast
import builtins
import inspect
import textwrap
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from types import FunctionType, ModuleType

from shapespec.core.objects import closure_of

_READS = ("load", "program_id", "arange")  # their results are no pointers
_WRITES = ("store", "atomic")


@cache
def source_of(function: Callable[..., object]) -> str:
    return textwrap.dedent(inspect.getsource(function))


@lru_cache(maxsize=1024)
def stored_to(function: Callable[..., object], source: str) -> set[str]:
    """The variables from which a pointer is made that a store or an atomic gets."""
    return _Body(function, source, {}).stored


class _Body:
    """Of a kernel or of a helper that it calls."""

    def __init__(
        self, function: Callable[..., object], source: str, known: dict[object, _Body]
    ) -> None:
        assert isinstance(function, FunctionType)
        self.names = list(inspect.signature(function).parameters)
        self.stored = self.returned = set(self.names)  # for a helper that calls itself
        self._known, known[function] = known, self
        self._scope = function.__globals__ | closure_of(function)
        nodes = list(ast.walk(ast.parse(source)))
        self._assignments = [node for node in nodes if isinstance(node, ast.Assign)]
        calls = (node for node in nodes if isinstance(node, ast.Call))
        results = [node for node in nodes if isinstance(node, ast.Return)]
        written = [each for call in calls for each in self._written_by(call)]
        self.stored, self.returned = self._origins(written), self._origins(results)

    def _origins(self, nodes: list[ast.expr] | list[ast.Return]) -> set[str]:
        names, count = {name for node in nodes for name in self._pointers(node)}, 0
        while count < (count := len(names)):
            for assignment in self._assignments:
                if not names.isdisjoint(self._pointers(assignment.targets[0])):
                    names.update(self._pointers(assignment.value))
        return names

    def _written_by(self, call: ast.Call) -> list[ast.expr]:
        if (helper := self._helper(call.func)) is not None:
            return helper.given_for(helper.stored, call)
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        if isinstance(call.func, ast.Attribute):
            return [call.func.value, *given[:1]] if call.func.attr.startswith(_WRITES) else []
        # A function that is itself an argument may do anything.
        return [] if hasattr(builtins, getattr(call.func, "id", "")) else given

    def given_for(self, names: set[str], call: ast.Call) -> list[ast.expr]:
        """What a call of this helper passes for some of its parameters."""
        if any(isinstance(each, ast.Starred) for each in call.args):
            return [*call.args, *(keyword.value for keyword in call.keywords)]
        pairs = [*zip(self.names, call.args, strict=False)]
        pairs += [(keyword.arg or "", keyword.value) for keyword in call.keywords]
        return [value for name, value in pairs if name in names]

    def _pointers(self, node: ast.AST) -> Iterator[str]:
        parts = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Call):
            if (helper := self._helper(node.func)) is not None:
                parts = [*helper.given_for(helper.returned, node)]
            elif getattr(node.func, "attr", "") in _READS:
                return
        for part in parts:
            yield from self._pointers(part)

    def _helper(self, called: ast.expr) -> _Body | None:
        function = getattr(self._value_of(called), "fn", None)
        if not isinstance(function, FunctionType) or function.__module__.startswith("triton."):
            return None
        if function not in self._known:
            try:
                return _Body(function, source_of(function), self._known)
            except OSError:  # it was generated
                return None
        return self._known[function]

    def _value_of(self, node: ast.expr) -> object:
        if isinstance(node, ast.Attribute):
            owner = self._value_of(node.value)
            return vars(owner).get(node.attr) if isinstance(owner, ModuleType) else None
        is_outer = isinstance(node, ast.Name) and node.id not in self.names
        return self._scope.get(getattr(node, "id", "")) if is_outer else None
