"""Compiling a function again from its source, with hooks where it may use a real array.

The hooks are members of one module. They stand only where a value has to be seen, so that
most of a plain loop runs as it is:

    def f(x):           def f(x):
                            1 in hooks.entered or hooks.enter(1)
        return x.g(t[i])    return hooks.follow(x.g)(hooks.container(t)[i])
"""

from __future__ import annotations
import __future__

import ast
import builtins
import functools
import inspect
import itertools
import linecache
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any, TypeVar

from shapespec.core.code import OriginalCode, codes_in

N = TypeVar("N", bound=ast.AST)

_HOOKS = "<shapespec's hooks>"  # a constant, which the module replaces in the compiled code
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_UNHOOKED_FIELDS = ("annotation", "returns", "type_params", "pattern")
BUILTIN_METHODS = frozenset(name for kind in (str, bytes, list, dict, set) for name in dir(kind))
_numbers = itertools.count()


class Rewriter:
    """A call of a method whose name is in `watched` always passes through `hooks.follow`."""

    def __init__(self, hooks: object, watched: Collection[str]) -> None:
        self._hooks, self._watched = hooks, watched
        self._source = functools.lru_cache(maxsize=64)(lambda text: _Source(text, watched))

    def rewritten(self, code: CodeType, namespace: dict[str, Any]) -> CodeType | None:
        """None unless there is a source that compiles to exactly this code."""
        linecache.checkcache(code.co_filename)
        text = "".join(linecache.getlines(code.co_filename, namespace))
        if not text and "-c" in sys.orig_argv[:-1]:
            text = sys.orig_argv[sys.orig_argv.index("-c") + 1]
        with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the first compilation has given them
            if hooked := self._source(text).hooked(code):
                return self._finished(hooked, code)
        return None

    def _finished(self, hooked: CodeType, code: CodeType) -> CodeType:
        """An inner function keeps its own code, as it may outlive the call."""
        inner = (each for each in code.co_consts if isinstance(each, CodeType))

        def finished(constant: object) -> object:
            if not isinstance(constant, CodeType):
                return self._hooks if type(constant) is str and constant == _HOOKS else constant
            own = next(inner)
            is_named = own.co_name == "<lambda>" or not own.co_name.startswith("<")
            is_function = is_named and own.co_flags & inspect.CO_OPTIMIZED
            return own if is_function else self._finished(constant, own)

        constants = (*map(finished, hooked.co_consts), OriginalCode(code))
        return hooked.replace(
            co_consts=constants, co_filename=code.co_filename, co_qualname=code.co_qualname
        )


class _Source:
    """One file. Each of its top-level statements is compiled when a function in it is needed."""

    def __init__(self, text: str, watched: Collection[str]) -> None:
        self._statements, self._watched = ast.parse(text).body, watched
        self._imports = list(_imports(self._statements))
        self._compiled: set[ast.stmt] = set()
        self._hooked: dict[CodeType, CodeType] = {}

    def hooked(self, code: CodeType) -> CodeType | None:
        for statement in self._statements:
            first = min(n.lineno for n in (statement, *getattr(statement, "decorator_list", ())))
            is_around = first <= code.co_firstlineno <= (statement.end_lineno or first)
            if is_around and statement not in self._compiled:
                self._compiled.add(statement)
                self._add(statement, code.co_flags & __future__.annotations.compiler_flag)
        return self._hooked.get(code)

    def _add(self, statement: ast.stmt, flags: int) -> None:
        def compiled(*body: ast.stmt) -> list[CodeType]:
            module = compile(ast.Module([*body], []), "", "exec", flags, dont_inherit=True)
            return list(codes_in(module))[1:]

        # A call on an imported name compiles otherwise, and a notebook compiles no import along.
        variants = compiled(*self._imports, statement), compiled(statement)
        hooked = compiled(*self._imports, _Hooking(statement, self._watched).visit(statement))
        for plain in variants:
            if [code.co_name for code in plain] == [code.co_name for code in hooked]:
                self._hooked.update(zip(plain, hooked, strict=True))


def _imports(nodes: list[Any]) -> Iterator[ast.stmt]:
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            if getattr(node, "module", None) != "__future__":
                yield node
        elif not isinstance(node, (*_DEFINITIONS, ast.expr)):
            yield from _imports(list(ast.iter_child_nodes(node)))


class _Hooking(ast.NodeTransformer):
    def __init__(self, statement: ast.stmt, watched: Collection[str]) -> None:
        self._watched = watched
        self._variables = {name for node in ast.walk(statement) if (name := _bound_by(node))}

    def generic_visit(self, node: Any) -> Any:
        kept = {name: vars(node).pop(name) for name in _UNHOOKED_FIELDS if name in vars(node)}
        super().generic_visit(node)
        vars(node).update(kept)
        return node

    def visit_FunctionDef(self, node: Any) -> Any:
        self.generic_visit(node)
        start = int(ast.get_docstring(node, clean=False) is not None)
        node.body.insert(start, _placed(ast.Expr(_entry()), node))
        node.decorator_list.append(_placed(_hook("follow"), node))
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        self.generic_visit(node)
        node.body = _placed(ast.BoolOp(ast.And(), [_entry(), node.body]), node.body)
        return _placed(_call("follow", node), node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        is_known = self._is_known(node.func)
        self.generic_visit(node)
        if not is_known:
            node.func = _placed(_call("follow", node.func), node.func)
        return node

    def _is_known(self, callee: ast.expr) -> bool:
        """What is reached from a global by name has been followed on entry."""
        if isinstance(callee, ast.Attribute):
            if callee.attr in self._watched:
                return False
            if callee.attr in BUILTIN_METHODS and not callee.attr.startswith("_"):
                return True
        root = _root(callee)
        return root is not None and root not in self._variables

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        reads, held, index = isinstance(node.ctx, ast.Load), node.value, node.slice
        if reads and not any(isinstance(part, (ast.Name, ast.Call)) for part in ast.walk(index)):
            return node
        if _root(held) in vars(builtins) and _root(held) not in self._variables:  # `list[int]`
            return node
        hooked: ast.expr = _call("container", held)
        # A name can be read twice, and a test of its type costs less than a call.
        for name, plain in ((held, "CONTAINERS"), (index if reads else None, "INDICES")):
            if isinstance(name, ast.Name) and _root(held):
                test = ast.Compare(_call("type_of", name), [ast.In()], [_hook(plain)])
                hooked = ast.IfExp(test, held, hooked)
        node.value = _placed(hooked, held)
        return node


def _bound_by(node: Any) -> str | None:
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.alias):
        return (node.asname or node.name).partition(".")[0]
    if isinstance(node, (ast.MatchAs, ast.ExceptHandler)):
        return node.name
    return node.arg if isinstance(node, ast.arg) else None


def _root(node: ast.expr) -> str | None:
    """The `a` of `a.b.c`."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _hook(name: str) -> ast.expr:
    return ast.Attribute(ast.Constant(_HOOKS), name, ast.Load())


def _call(name: str, argument: ast.expr) -> ast.expr:
    return ast.Call(_hook(name), [argument], [])


def _entry() -> ast.expr:
    number = ast.Constant(next(_numbers))
    has_entered = ast.Compare(number, [ast.In()], [_hook("entered")])
    return ast.BoolOp(ast.Or(), [has_entered, _call("enter", number)])


def _placed(node: N, at: ast.AST) -> N:
    """Give the new nodes a place in the source. Those that have one keep it."""
    if not hasattr(node, "lineno"):
        for child in ast.iter_child_nodes(ast.copy_location(node, at)):
            _placed(child, at)
    return node
