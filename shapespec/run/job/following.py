"""Getting the probes into a job's code: its script, what it imports, and what it already holds."""

from __future__ import annotations

import ast
import copy
import functools
import gc
import linecache
import os
import runpy
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

from shapespec import integrations
from shapespec.core.code import codes_in
from shapespec.report.locations import (
    Location,
    counting_as_library_code,
    counting_as_user_code,
    is_user_file,
)
from shapespec.run.job.array_probes import add_array_probes
from shapespec.run.job.frames import outside_frames, user_stack
from shapespec.run.job.loops import MAX_FILES, UNREADABLE, parse_file
from shapespec.run.job.probes import Listener, Probes, identity_of, probes_in
from shapespec.run.job.rewriting import Finish, Function, rewrite
from shapespec.run.job.user_code import is_user_function, within_reach
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.real_paths import is_inside

_ONLY_IN_SETUP = 2  # in place of the 1 that a probe sets
_MAX_SOURCE = 1 << 20


@dataclass(eq=False)
class _Rewritten:
    code: CodeType
    probes: Probes


class Following:
    def __init__(self, patches: Patches, listener: Listener) -> None:
        self.probes: list[Probes] = []
        # The lines of the job's own code that has probes. Other functions of a test file are not.
        self.extents: dict[Probes, list[range]] = {}
        self._patches, self._listener = patches, listener
        self._open: set[Location] = set()
        self._started = time.time()
        self.watches_at_once = False  # whether tests report from their first run on
        self.passed: frozenset[Location] = frozenset()  # statements whose errors the job goes past
        self.arrays: Callable[[str, int, object], None] | None = None  # see `array_probes`

    @property
    def _finish(self) -> Finish | None:
        return None if self.arrays is None else add_array_probes

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """Around a call of the job's code that the job itself does not make."""
        before = [(each, each.ran[:], each.watched[:], each.listener) for each in self.probes]
        for each in self.probes:
            each.listener, each.watched[:] = None, bytes(len(each.watched))
        try:
            with redirect_stdout(None):
                yield
        finally:
            for each, ran, watched, listener in before:
                each.ran[:], each.watched[:], each.listener = ran, watched, listener

    def without_probes(self, code: CodeType) -> CodeType:
        probes = probes_in(code)
        return code if probes is None else probes.plain_code(code)

    def module(self, code: CodeType) -> CodeType:
        """The code to run in place of a module's."""
        linecache.checkcache(code.co_filename)
        found = _rewritten(code.co_filename, None, self._finish, self.passed)
        if found is None:
            return code
        self._attach(found.probes, range(1 << 30))
        return found.code

    def functions_of(self, module: ModuleType) -> None:
        """Give probes to all that a module defines."""
        own = [x for x in vars(module).values() if issubclass(type(x), (type, FunctionType))]
        own = [x for x in own if x.__module__ == module.__name__]
        members = (x for cls in own if isinstance(cls, type) for x in vars(cls).values())
        kinds = FunctionType, property, staticmethod, classmethod
        self.functions((x for x in (*own, *members) if type(x) in kinds), are_many=True)

    def functions(self, functions: Iterable[object], *, are_many: bool = False) -> None:
        """Give functions that exist already the code with probes, until the run ends."""
        for function in functions:
            while isinstance(function, property) or hasattr(function, "__wrapped__"):
                function = getattr(function, "fget", None) or getattr(function, "__wrapped__", None)
            if isinstance(function, FunctionType):
                self._swap(function, are_many=are_many)

    def reachable_from(self, start: object) -> None:
        """Follow a job: the functions that it holds, and the modules that it goes on to import."""
        self._patches.wrap(SourceFileLoader, "get_code", self._import)
        self._patches.wrap(runpy, "_run_code", self._run_path)
        for function in filter(is_user_function, within_reach(start)):
            self._swap(function)

    def reads(self, names: set[str], but: set[tuple[str, int]]) -> bool:
        """Whether the followed code reads one of these variables, but on some lines."""
        for probes in self.probes if names else ():
            extents = self.extents.get(probes, [range(1 << 30)])
            lines = (at for n, at in probes.reads if n in names and (probes.file, at) not in but)
            if any(at in extent for at in lines for extent in extents):
                return True
        return False

    def begin_training(self, *, has_skipped: bool) -> None:
        """From now on a probe tells whether its block has run again."""
        earlier = self.run_since_skips() if has_skipped else set()
        self._open = earlier | {Location(code.co_filename, line) for code, line in user_stack()}
        for probes in self.extents:
            for number in range(len(probes.blocks)):
                probes.ran[number] = probes.ran[number] and _ONLY_IN_SETUP

    def run_since_skips(self) -> set[Location]:
        """A line of each block that may have run after something was skipped."""
        return self._open | {
            Location(probes.file, block.statements[0].lineno)
            for probes in self.extents
            for number, block in enumerate(probes.blocks)
            if probes.ran[number] == 1
        }

    def not_run(self, file: str) -> set[int]:
        """The lines of a file's blocks that have not run yet."""
        idle, run = set[int](), set[int]()
        for probes in (each for each in self.extents if each.file == file):
            for number, (statements, *_) in enumerate(probes.blocks):
                first, last = statements[0], statements[-1]
                if probes.ran[number]:
                    run.add(first.lineno)
                else:
                    idle.update(range(first.lineno, (last.end_lineno or 0) + 1))
        return idle - run

    def _import(self, original: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
        code = original(loader, name)
        if is_user_file(loader.path) and self._is_generated(loader.path):
            self._patches.enter_context(counting_as_library_code(loader.path))
        is_ours = type(loader) is SourceFileLoader and is_user_file(loader.path)
        return self.module(code) if is_ours and code.co_filename == loader.path else code

    def _is_generated(self, file: str) -> bool:
        """Whether a library is importing a temporary file that was written during the run."""
        if not is_inside(file, tempfile.gettempdir()) or os.stat(file).st_mtime < self._started:
            return False
        names = ((frame, str(frame.f_globals.get("__name__"))) for frame in outside_frames())
        callers = (f for f, name in names if name.partition(".")[0] not in sys.stdlib_module_names)
        return not any(is_user_file(frame.f_code.co_filename) for frame in islice(callers, 1))

    def _run_path(self, original: Callable[..., Any], code: CodeType, *args: Any, **kw: Any) -> Any:
        if args[2:4] == ("__main__", None):  # by its path, as when a command starts a recipe
            self._patches.enter_context(counting_as_user_code(code.co_filename))
        is_ours = is_user_file(code.co_filename) and probes_in(code) is None
        return original(self.module(code) if is_ours else code, *args, **kw)

    def _swap(self, function: FunctionType, *, are_many: bool = False) -> None:
        """Where many of a file's functions get probes, the whole file is compiled once."""
        code, file = function.__code__, function.__code__.co_filename
        last = max((n for c in codes_in(code) for *_, n in c.co_lines() if n), default=0)
        lines = range(code.co_firstlineno, last + 1)
        if (probes := probes_in(code)) is not None:  # imported in an earlier run
            self._attach(probes, lines)
            return
        finish = integrations.source_rewriter(function.__globals__)
        line = None if are_many else code.co_firstlineno
        found = _rewritten(file, line, finish or self._finish, self.passed)
        if found is None:
            return
        for new in codes_in(found.code):
            is_same = identity_of(new) == identity_of(code) and new.co_name != "<lambda>"
            # The file may have been edited since it was imported.
            if is_same and (finish or code == found.probes.plain.get(identity_of(code))):
                self._attach(found.probes, lines)
                self._patches.set(function, "__code__", new)
                return

    def _attach(self, probes: Probes, lines: range) -> None:
        if probes not in self.probes:
            self.probes.append(probes)
            probes.attach(self._listener)
            probes.watched[:] = bytes([self.watches_at_once]) * len(probes.watched)
            probes.arrays = self.arrays if is_user_file(probes.file) else None
            self._patches.callback(probes.detach)
        if is_user_file(probes.file):
            self.extents.setdefault(probes, []).append(lines)


def compile_ahead(files: Iterable[str]) -> None:
    """Give modules their probes now, so that the processes that are forked later need not."""
    for file in files:
        _rewritten(file, None, None, frozenset())
        gc.freeze()  # or the collector would search each tree again and again


def _rewritten(
    file: str, line: int | None, finish: Finish | None, passed: frozenset[Location]
) -> _Rewritten | None:
    """With `line`, of only the outermost function around it."""
    source = "".join(linecache.getlines(file))
    if len(source) > _MAX_SOURCE:
        return None
    with suppress(*UNREADABLE), warnings.catch_warnings(action="ignore"), Patches() as undo:
        if gc.isenabled():  # it would search the growing trees again and again, in vain
            gc.disable()
            undo.callback(gc.enable)
        tree = parse_file(file)
        compilers = {name for name in integrations.catalog.COMPILE_BYTECODE if name in source}
        if not tree.body or (compilers and not compilers.isdisjoint(_imported(tree))):
            return None
        own = frozenset(each.line for each in passed if each.file == file)
        return _compiled(tree, file, line and _outermost_function(tree, line), finish, own)
    return None


@functools.lru_cache(maxsize=MAX_FILES)
def _compiled(
    tree: ast.Module,
    file: str,
    only: ast.AST | None,
    finish: Finish | None,
    passed: frozenset[int | None],
) -> _Rewritten:
    tree = tree if only is None else _pruned(tree, only)
    return _Rewritten(*rewrite(tree, file, finish, passed))


@functools.lru_cache(maxsize=64)
def _imported(tree: ast.Module) -> set[str]:
    nodes = list(ast.walk(tree))
    names = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    names += [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


def _holds(node: ast.AST, line: int) -> bool:
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))  # type: ignore[union-attr]
    return bool(first <= line <= getattr(node, "end_lineno", 0))


def _outermost_function(tree: ast.Module | ast.ClassDef, line: int) -> ast.AST | None:
    node = next((each for each in tree.body if _holds(each, line)), None)
    return _outermost_function(node, line) or node if isinstance(node, ast.ClassDef) else node


def _pruned(tree: Any, only: Any) -> Any:
    """Without the other functions. The rest stays, since imports change how calls compile."""
    new, new.body = copy.copy(tree), []
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and _holds(node, only.lineno):
            new.body.append(node if node is only else _pruned(node, only))
        elif node is only or not isinstance(node, Function | ast.ClassDef):
            new.body.append(node)
    return new
