"""Compiling a file's source with probes that report its blocks, loops, tests and clock readings.

The probes keep every line and column, and leave each operation in the job's own frame, so
tracebacks and `inspect.getsource` are as without them. They are a constant of the code, and do
nothing once their run is over.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from types import CodeType
from typing import Any, TypeVar

from shapespec.run.job.formulas import Formula
from shapespec.run.job.hidden_tests import Hidden, hidden_test, matched_numbers
from shapespec.run.job.loops import called, last_name
from shapespec.run.job.probes import (
    CodeBlock,
    LoopNode,
    Probes,
    compile_tree,
)

T = TypeVar("T")
Function = ast.FunctionDef | ast.AsyncFunctionDef
Finish = Callable[[ast.Module], object]

CLOCKS = frozenset({"time", "monotonic", "perf_counter", "default_timer", "now", "utcnow"})
_PLACEHOLDER = "\0shapespec probes"
_ITEM = "@item"
_NOT_RUN = ("annotation", "returns", "type_params", "pattern")


def rewrite(
    tree: ast.Module, file: str, finish: Finish | None = None, passed: Collection[int | None] = ()
) -> tuple[CodeType, Probes]:
    """`finish` changes the result as the module's own importer would. `tree` is left as it is.

    The statements on the `passed` lines get a handler that ignores their errors.
    """
    probes = Probes(file)
    probes.tree = tree
    rewritten = _Rewriter(probes, tree, passed).visit(tree)
    probes.ran, probes.watched = bytearray(len(probes.blocks)), bytearray(len(probes.formulas))
    if finish is not None:
        finish(rewritten := copy.deepcopy(rewritten))
    return _with_probes(compile_tree(rewritten, file), probes), probes


def _with_probes(code: CodeType, probes: Probes) -> CodeType:
    def replaced(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _with_probes(constant, probes)
        return probes if type(constant) is str and constant == _PLACEHOLDER else constant

    return code.replace(co_consts=tuple(map(replaced, code.co_consts)))


def _placed(node: T, at: ast.AST) -> T:
    """Give the new parts of `node` the position of `at`."""
    pending: list[Any] = [node]
    while pending:
        if not hasattr(part := pending.pop(), "lineno"):
            pending += ast.iter_child_nodes(ast.copy_location(part, at))
    return node


def _member(name: str, context: ast.expr_context | None = None) -> ast.Attribute:
    return ast.Attribute(ast.Constant(_PLACEHOLDER), name, context or ast.Load())


def _call(name: str, *arguments: int | ast.expr) -> ast.Call:
    given = [ast.Constant(each) if isinstance(each, int) else each for each in arguments]
    return ast.Call(_member(name), given, [])


def array_probe(event: str, line: int, value: ast.expr, at: ast.AST) -> ast.Call:
    return _placed(_call("seen", ast.Constant(event), line, value), at)


def _leaves_loop(node: ast.If) -> bool:
    last = [block[-1] for block in (node.body, node.orelse) if block]
    for statement in last:
        exits = called(getattr(statement, "value", statement)) in ("exit", "_exit", "quit")
        if exits or isinstance(statement, ast.Break | ast.Raise):
            return True
        if isinstance(statement, ast.If) and _leaves_loop(statement):
            return True
    return False


def _is_type_test(node: ast.AST) -> bool:
    match node:
        case ast.Compare(ops=[ast.Is() | ast.IsNot()], left=ast.Call(ast.Name("type"), [_])):
            return True
        case ast.Compare(ops=[ast.Is() | ast.IsNot()], left=ast.Attribute(attr="__class__")):
            return True
    return False


def _tests_type(node: ast.AST) -> bool:
    return any(map(_is_type_test, ast.walk(node)))


class _TypeTests(ast.NodeTransformer):
    """The class of an abstract array can be equal to the real one, but not the same."""

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if _is_type_test(node):
            node.ops = [ast.Eq() if isinstance(node.ops[0], ast.Is) else ast.NotEq()]
        return self.generic_visit(node)


class _Rewriter:
    """Builds a new tree, which shares the unchanged nodes with the old one."""

    def __init__(self, probes: Probes, tree: ast.Module, passed: Collection[int | None]) -> None:
        self._probes, self._passed = probes, passed
        self._ends_loop = self._in_loop = self._in_handler = False
        self._slices: set[ast.AST] = set()
        self._block: int | None = None
        imports = (node for node in tree.body if isinstance(node, ast.ImportFrom))
        aliases = (alias for node in imports for alias in node.names)
        self._clocks = CLOCKS | {each.asname for each in aliases if each.name in CLOCKS}

    def visit(self, node: Any) -> Any:
        match node:
            case ast.Constant() | ast.Name() | ast.JoinedStr():
                return node
            case ast.Assert():
                return _TypeTests().visit(copy.deepcopy(node)) if _tests_type(node) else node
            case ast.Compare() if _is_type_test(node):
                return _TypeTests().visit(copy.deepcopy(node))
            case ast.Compare() | ast.BinOp(op=ast.Mod() | ast.BitAnd()):
                return self._test(node)
            case ast.BinOp() | ast.Call() | ast.AugAssign() if hidden := hidden_test(node):
                return self._hidden(node, hidden)
            case ast.Match() if hidden := matched_numbers(node):
                new = self._copy(node)
                new.subject = self._hidden(node.subject, hidden)
                return new
            case ast.Call(args=[] | [_]) if self._is_clock(node.func):
                new = self._copy(node)
                new.func = _placed(_call("clock", new.func), node.func)
                return new
            case ast.Call(args=[_, _], keywords=[]) if node in self._slices:
                new = self._copy(node)
                new.func = _placed(_call("slicer", new.func), node.func)
                return new
            case ast.For() if self._calls(node.body):
                self._slices.update(x for x in ast.walk(node.iter) if called(x) == "islice")
                new = self._copy(node)
                new.iter = _placed(_call("loop", self._numbered(node), new.iter), node.target)
                return new
            case ast.While(orelse=[]) if self._calls(node.body):
                new = self._copy(node)
                leave = _placed(
                    ast.If(ast.UnaryOp(ast.Not(), new.test), [ast.Break()], []), node.test
                )
                turns = _placed(_call("loop", self._numbered(node)), node.test)
                target = _placed(_member("unused", ast.Store()), node.test)
                return _placed(ast.For(target, turns, [leave, *new.body], []), node)
            case ast.GeneratorExp() | ast.ListComp() if self._repeats_a_call(node):
                return self._comprehension(node)
        return self._copy(node)

    def _numbered(self, loop: LoopNode) -> int:
        self._probes.loops.append(loop)
        return len(self._probes.loops) - 1

    def _repeats_a_call(self, node: ast.GeneratorExp | ast.ListComp) -> bool:
        match node.generators:
            case [ast.comprehension(target=ast.Name(id=name), ifs=[], is_async=0)]:
                parts = list(ast.walk(node.elt))
                is_plain = not any(isinstance(x, ast.NamedExpr | ast.Await) for x in parts)
                is_alike = all(getattr(each, "id", None) != name for each in parts)
                return is_plain and is_alike and self._calls([node.elt])
        return False

    def _comprehension(self, node: ast.GeneratorExp | ast.ListComp) -> ast.expr:
        """`f() for _ in x` becomes `item for _ in loop(x) for item in items(f())`."""
        new, number = self._copy(node), self._numbered(node)
        first = copy.copy(new.generators[0])
        first.iter = _placed(_call("loop", number, first.iter), node.generators[0].iter)
        item = _placed(ast.Name(_ITEM, ast.Store()), node.elt)
        items = _placed(_call("items", number, new.elt), node.elt)
        new.generators = [first, ast.comprehension(item, items, [], 0)]
        new.elt = _placed(ast.Name(_ITEM, ast.Load()), node.elt)
        made: ast.expr = new
        return made

    def _copy(self, node: Any) -> Any:
        new, outer = copy.copy(node), (self._ends_loop, self._in_loop, self._in_handler)
        self._in_handler |= isinstance(node, ast.ExceptHandler)
        if isinstance(node, Function | ast.For | ast.While):
            self._in_loop = not isinstance(node, Function)
        for name, value in ast.iter_fields(node):
            if name == "test" and isinstance(node, ast.If | ast.While):
                self._ends_loop = isinstance(node, ast.While) or _leaves_loop(node)
                self._ends_loop |= self._in_loop and isinstance(node.body[-1], ast.Return)
                new.test = self._condition(value)
                self._ends_loop = outer[0]
            elif name == "test" and isinstance(node, ast.IfExp):
                new.test = self._condition(value)
            elif isinstance(value, list) and value and self._is_block(node, name):
                setattr(new, name, self._probed(value, node))
            elif isinstance(value, list) and name not in _NOT_RUN:
                setattr(new, name, [self.visit(x) if isinstance(x, ast.AST) else x for x in value])
            elif isinstance(value, ast.AST) and value._fields and name not in _NOT_RUN:
                setattr(new, name, self.visit(value))
        self._ends_loop, self._in_loop, self._in_handler = outer
        return new

    @staticmethod
    def _is_block(node: ast.AST, field: str) -> bool:
        return field in ("body", "orelse", "finalbody") and not isinstance(node, ast.ClassDef)

    def _probed(self, statements: list[ast.stmt], owner: ast.AST) -> list[ast.stmt]:
        """A block begins with each list of statements, and after each that a run may end in."""
        has_text = isinstance(owner, Function | ast.Module) and ast.get_docstring(owner, False)
        skipped = int(isinstance(has_text, str))
        new, blocks = statements[:skipped], self._probes.blocks
        begins, outer = not isinstance(owner, ast.Module), self._block
        for index, statement in enumerate(statements[skipped:], skipped):
            if begins:
                flag = ast.Subscript(_member("ran"), ast.Constant(len(blocks)), ast.Store())
                new.append(_placed(ast.Assign([flag], ast.Constant(1)), statement))
                decider = statements[index - 1] if index > skipped else owner
                guard = decider.test if isinstance(decider, ast.If) else None
                facts = guard, self._block, decider is owner and isinstance(owner, Function)
                blocks.append(CodeBlock(statements[index:], self._in_handler, *facts))
                self._block = len(blocks) - 1
            new.append(self.visit(statement))
            lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
            if not hasattr(statement, "body") and any(line in lines for line in self._passed):
                errors = [ast.Name(name, ast.Load()) for name in ("Exception", "SystemExit")]
                handler = ast.ExceptHandler(ast.Tuple([*errors], ast.Load()), None, [ast.Pass()])
                new[-1] = _placed(ast.Try([new[-1]], [handler], [], []), statement)
            begins = not isinstance(statement, Function | ast.ClassDef) and (
                hasattr(statement, "body") or self._calls([statement])
            )
        self._block = outer
        return new

    def _condition(self, node: ast.expr) -> ast.expr:
        """A number that is tested for truth is a test too, as in `while remaining:`."""
        if isinstance(node, ast.BoolOp):
            return ast.copy_location(
                ast.BoolOp(node.op, [*map(self._condition, node.values)]), node
            )
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return ast.copy_location(ast.UnaryOp(node.op, self._condition(node.operand)), node)
        is_number = isinstance(node, ast.Name | ast.Attribute | ast.BinOp | ast.Subscript)
        visited: ast.expr = self._test(node) if is_number else self.visit(node)
        return visited

    def _test(self, node: ast.expr, *, is_rounded: bool = False) -> ast.expr:
        """`test` becomes `(test that reports its operands) if watched else test`."""
        if isinstance(node, ast.Compare) and len(node.ops) > 1:
            return self._chain(node)
        formula = Formula.of(node, self._probes.file, ends_loop=self._ends_loop)
        if formula is None:
            return self._copy(node) if node._fields and not isinstance(node, ast.Name) else node
        number = len(self._probes.formulas)
        self._probes.formulas.append(formula := replace(formula, is_rounded=is_rounded))
        plain = [self.visit(each) for each in formula.operands]
        reporting = [_placed(_call("operand", number, i, x), x) for i, x in enumerate(plain)]

        def build(part: Any, operands: list[Any]) -> Any:
            if part in formula.operands and (part is not node or len(plain) == 1):
                return operands[formula.operands.index(part)]
            new = copy.copy(part)
            if isinstance(part, ast.Compare):
                new.comparators = [build(part.comparators[0], operands)]
            for side in ("left", "right"):
                if hasattr(part, side):
                    setattr(new, side, build(getattr(part, side), operands))
            return new

        is_on = ast.Subscript(_member("watched"), ast.Constant(number), ast.Load())
        return _placed(ast.IfExp(is_on, build(node, reporting), build(node, plain)), node)

    def _hidden(self, node: ast.AST, hidden: Hidden) -> ast.AST:
        test = self._test(_placed(hidden.test, node), is_rounded=hidden.is_rounded)
        forms = [test.body, test.orelse] if isinstance(test, ast.IfExp) else [test]
        built = [_placed(hidden.rebuild(form), node) for form in forms]
        new = ast.IfExp(test.test, *built) if isinstance(test, ast.IfExp) else built[0]
        if isinstance(node, ast.AugAssign):
            return _placed(ast.AugAssign(node.target, node.op, new), node)
        return _placed(new, node)

    def _chain(self, node: ast.Compare) -> ast.expr:
        """`a < b < c` is `a < b and b < c`, if reading `b` twice does no harm."""
        parts = [node.left, *node.comparators]
        if self._calls(parts[1:-1]):
            copied: ast.expr = self._copy(node)
            return copied
        pairs = (ast.Compare(parts[i], [op], [parts[i + 1]]) for i, op in enumerate(node.ops))
        tests = [self._test(ast.copy_location(pair, node)) for pair in pairs]
        return ast.copy_location(ast.BoolOp(ast.And(), tests), node)

    def _is_clock(self, callee: ast.expr) -> bool:
        return (last_name(callee) or "").removesuffix("_ns") in self._clocks

    @staticmethod
    def _calls(nodes: Iterable[ast.AST]) -> bool:
        effects = ast.Call | ast.NamedExpr | ast.Await | ast.Yield
        return any(isinstance(part, effects) for node in nodes for part in ast.walk(node))
