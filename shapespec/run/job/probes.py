"""What code that `rewriting` has compiled reports to as it runs, and finding that in the code."""

from __future__ import annotations

import ast
import mmap
import warnings
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice, repeat
from types import CodeType
from typing import Any, NamedTuple, Protocol, TypeVar

from shapespec.core.code import codes_in
from shapespec.run.job.counted import first_items
from shapespec.run.job.formulas import Formula

T = TypeVar("T")
LoopNode = ast.For | ast.While | ast.GeneratorExp | ast.ListComp

_FOREVER = repeat(None)


class CodeBlock(NamedTuple):
    """The statements from a probe to the end of their list."""

    statements: list[ast.stmt]
    is_handler: bool  # whether only an exception leads to it
    guard: ast.expr | None = None  # the test of the `if` that it is in, or that it follows
    before: int | None = None  # the block that holds that test
    opens_function: bool = False


class Listener(Protocol):
    def turns(self, source: LoopNode, iterable: Iterable[T]) -> Iterable[T]: ...

    def copies(self, source: LoopNode) -> int: ...

    def operand(self, probes: Probes, test: int, index: int, value: object) -> None: ...

    def clock_reader(self, function: Callable[[], object]) -> Callable[[], object]: ...


class Probes:
    """What the rewritten code of one file, or of one function in it, reports to."""

    def __init__(self, file: str = "", blocks: int = 0, tests: int = 0) -> None:
        self.file = file
        self.blocks: list[CodeBlock] = []
        self.formulas: list[Formula] = []
        self.loops: list[LoopNode] = []
        self.tree = ast.Module([], [])
        self.listener: Listener | None = None
        self.arrays: Callable[[str, int, object], None] | None = None  # see `array_probes`
        self.ran: bytearray | mmap.mmap = bytearray(blocks)
        self.watched = bytearray(tests)
        self.unused: object = None  # the variable of a `while` loop that became a `for`

    def __reduce__(self) -> tuple[object, ...]:
        return Probes, (self.file, len(self.ran), len(self.watched))

    @cached_property
    def reads(self) -> set[tuple[str, int]]:
        """Each name, attribute or key that the source reads, with its line."""
        found = set()
        for node in ast.walk(self.tree):
            if isinstance(node, ast.expr) and type(getattr(node, "ctx", None)) is ast.Load:
                key = getattr(getattr(node, "slice", None), "value", None)
                if isinstance(name := getattr(node, "id", getattr(node, "attr", key)), str):
                    found.add((name, node.lineno))
        return found

    @cached_property
    def plain(self) -> dict[tuple[object, ...], CodeType]:
        """The same functions, compiled as they are."""
        with warnings.catch_warnings(action="ignore"):
            module = compile_tree(self.tree, self.file)
        return {identity_of(code): code for code in codes_in(module)}

    def plain_code(self, code: CodeType) -> CodeType:
        return self.plain.get(identity_of(code), code)

    def attach(self, listener: Listener) -> None:
        self.listener = listener
        self.ran = mmap.mmap(-1, len(self.blocks) + 1)  # shared with a loader's forked workers

    def detach(self) -> None:
        self.listener, self.arrays, self.ran = None, None, bytearray(self.ran[:])
        self.watched[:] = bytes(len(self.watched))

    def loop(self, number: int, iterable: Iterable[Any] = _FOREVER) -> Iterable[Any]:
        listener = self.listener
        return iterable if listener is None else listener.turns(self.loops[number], iterable)

    def items(self, number: int, item: T) -> list[T]:
        """A comprehension's item, and a copy for each turn that was just left out."""
        return [item] * (1 + (self.listener.copies(self.loops[number]) if self.listener else 0))

    def operand(self, test: int, index: int, value: T) -> T:
        if self.listener is not None:
            self.listener.operand(self, test, index, value)
        return value

    def seen(self, event: str, line: int, value: T) -> T:
        if self.arrays is not None:
            self.arrays(event, line, value)
        return value

    def slicer(self, function: Callable[..., object]) -> Callable[..., object]:
        return first_items if self.listener is not None and function is islice else function

    def clock(self, function: Callable[[], object]) -> Callable[[], object]:
        return function if self.listener is None else self.listener.clock_reader(function)


def compile_tree(tree: ast.Module, file: str) -> CodeType:
    """A notebook may have `await` at its top level."""
    code: CodeType = compile(tree, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return code


def probes_in(code: CodeType) -> Probes | None:
    return next((each for each in code.co_consts if type(each) is Probes), None)


def probes_within(code: CodeType) -> Probes | None:
    """Also if only a function inside it has them."""
    return next(filter(None, map(probes_in, codes_in(code))), None)


def identity_of(code: CodeType) -> tuple[object, ...]:
    """The same with and without probes. Lambdas on one line differ in their columns."""
    spans = code.co_positions() if code.co_name in ("<lambda>", "<listcomp>") else ()
    start = min(((line, column) for line, _, column, end in spans if line and end), default=None)
    return code.co_qualname, code.co_firstlineno, code.co_freevars, code.co_argcount, start
