"""For how many steps a variable goes on growing, as far as the user's source can tell.

The loops around the line that adds to it give the most. A condition on that line, a test of the
variable's length, and each statement that empties or replaces it can only make that less. Whatever
can't be worked out makes it zero.
"""

from __future__ import annotations

import ast
import linecache
import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from types import FrameType
from typing import Any, NamedTuple

from shapespec import integrations
from shapespec.report.locations import is_user_file
from shapespec.run import reachable
from shapespec.run.keeping.holders import Holder
from shapespec.run.loaders import frames, loops

_SHRINKING = {"clear", "pop", "popleft", "popitem", "remove", "discard"}
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


class Horizon(NamedTuple):
    steps: float
    # The steps of one epoch, if a library calls the code that empties it: that must be seen to run.
    if_emptied: float | None = None


class Pace(NamedTuple):
    items: float  # that the holder gains with each step
    epoch_steps: float | None  # in a whole pass of the loader
    steps_per_backward: float  # below 1 where gradients are accumulated
    loops: Mapping[loops.Loop, float | None]  # around the optimizer's step, with their true turns


@dataclass
class _Level:
    """One running frame of the user's, and the statements around its line, outermost first."""

    path: tuple[ast.AST, ...]
    known: dict[str, Any]


def horizon(holder: Holder, stack: list[tuple[FrameType, int]], pace: Pace) -> Horizon:
    """`stack` is that of the line that adds to the holder, innermost first."""
    levels = [
        _Level(loops.statements_around(frame.f_code.co_filename, line), frames.variables(frame))
        for frame, line in stack
    ]
    if not all(linecache.getlines(frame.f_code.co_filename) for frame, _ in stack):
        return Horizon(0)
    reading = _Reading(holder, levels, pace)
    return reading.horizon()


class _Reading:
    def __init__(
        self,
        holder: Holder,
        levels: list[_Level],
        pace: Pace,
    ) -> None:
        self._holder, self._levels = holder, levels
        self._per_step, self._epoch, self._stepping = pace.items, pace.epoch_steps, pace.loops
        self._steps_per_turn = pace.steps_per_backward
        self._library_depth = 0  # how many of the user's frames a library's loop has called
        parts = list(reachable.reachable_parts())
        self._nodes = [part.node for part in parts]
        whole = (n for file in {p.file for p in parts} for n in ast.walk(loops.parse_file(file)))
        self._parents = {child: node for node in whole for child in ast.iter_child_nodes(node)}
        value = holder.read()
        aliases = (name for level in levels for name, held in level.known.items() if held is value)
        self._names = {holder.names[-1], *aliases}
        self._spans = self._loop_spans()

    def horizon(self) -> Horizon:
        bounds = [max(self._spans.values(), default=0), self._own_limit()]
        for level in self._levels:
            bounds += [self._under(test, level) for test in _conditions(level.path)]
        tests = (node for node in self._nodes if isinstance(node, ast.Compare))
        bounds += [self._limit_in(test) or 0 for test in tests if self._tests_length(test)]
        by_library = False
        for node in self._nodes:
            if isinstance(node, ast.stmt) and self._shrinks(node):
                bound = self._until(node, set())
                by_library |= bound is None
                bounds.append(math.inf if bound is None else bound)
        return Horizon(min(bounds), (self._epoch or 0) if by_library else None)

    def _loop_spans(self) -> dict[ast.AST | None, float]:
        """The steps that each loop around the line runs for; None stands for a library's loop."""
        spans: dict[ast.AST | None, float] = {}
        span, epoch = 1.0, self._epoch
        for frame in frames.outside_frames():
            self._library_depth += is_user_file(frame.f_code.co_filename)
            if planned := integrations.first_answer("planned_steps", frame):
                return {None: planned}
        for level in self._levels:
            for loop in reversed(level.path):
                if not isinstance(loop, (ast.For, ast.While)) or loop not in self._stepping:
                    continue
                turns = self._stepping[loop] or _turns(loop, level.known)
                if not spans and not _counts(loop) and epoch is not None:
                    turns = epoch
                elif not spans and turns is not None:
                    turns *= self._steps_per_turn
                span = spans[loop] = min(span * (turns or 1), self._exits(loop, level, span))
                if turns is None or self._may_leave(loop):
                    return spans
        return spans

    def _exits(self, loop: loops.Loop, level: _Level, inner: float) -> float:
        """The steps after which an `if ...: break` ends a loop."""
        limits = [math.inf]
        for node in self._ways_out(loop):
            limit = self._limit_in(node.test, level.known) if isinstance(node, ast.If) else None
            limits.append(max(limit or 0, inner))
        return min(limits)

    def _may_leave(self, loop: loops.Loop) -> bool:
        return next(self._ways_out(loop), None) is not None

    def _ways_out(self, loop: loops.Loop) -> Iterator[ast.AST]:
        for node in loops.statements_in(loop):
            if isinstance(node, (ast.Break, ast.Return)):
                yield self._parents[node]

    def _own_limit(self) -> float:
        value, adding = self._holder.read(), self._levels[0].path
        if isinstance(value, deque) and value.maxlen is not None:
            return value.maxlen / self._per_step
        if isinstance(value, (dict, set)):  # a key may come again, unless it counts a loop's turns
            items = (n for n in ast.walk(adding[-1]) if isinstance(n, ast.Subscript))
            keys = [item.slice for item in items if isinstance(item.ctx, ast.Store)]
            for loop, span in self._spans.items():
                counting = loops.counters(loop) if isinstance(loop, (ast.For, ast.While)) else ()
                if any(loops.dotted(key) in counting for key in keys):
                    return span
            return 0
        cut = (n.value for n in ast.walk(adding[-1]) if isinstance(n, ast.Subscript))
        is_cut = any(self._is_holder(part) for node in cut for part in ast.walk(node))
        return 0 if is_cut and isinstance(adding[-1], ast.Assign) else math.inf

    def _under(self, test: ast.expr, level: _Level) -> float:
        """For how long a condition stays as it is now."""
        if isinstance(test, ast.BoolOp):
            return min(self._under(part, level) for part in test.values)
        if isinstance(test, ast.UnaryOp):
            return self._under(test.operand, level)
        if any(isinstance(part, ast.Mod) for part in ast.walk(test)):
            return math.inf  # it recurs, and the growth was measured over several steps
        if self._tests_length(test):
            return self._limit_in(test) or 0
        is_flag = isinstance(loops.value_of(test, level.known), (bool, str))
        is_identity = isinstance(test, ast.Compare) and isinstance(test.ops[0], (ast.Eq, ast.Is))
        names = {name.rpartition(".")[2] for name in loops.names_in(test)}
        stores = [n for n in self._nodes if _stored_name(n) in names]
        in_loop = any(self._loop_around(node) for node in stores)
        is_set_once = len(stores) == len(set(map(_stored_name, stores))) and not in_loop
        return math.inf if (is_flag or is_identity) and is_set_once else 0

    def _tests_length(self, test: ast.AST) -> bool:
        for node in ast.walk(test):
            match node:
                case (
                    ast.Call(func=ast.Name(id="len"), args=[sized])
                    | ast.Attribute(value=sized, attr="shape" | "size" | "numel")
                ) if self._is_holder(sized):
                    return True
        return False

    def _limit_in(self, test: ast.expr, known: dict[str, Any] | None = None) -> float | None:
        """The `n` of `x >= n` or of `x % n == 0`, in steps."""
        if not isinstance(test, ast.Compare):
            return None
        limit = test.comparators[0]
        if isinstance(test.left, ast.BinOp) and isinstance(test.left.op, ast.Mod):
            limit = test.left.right
        scopes = [known] if known else [level.known for level in self._levels]
        values = (loops.value_of(limit, scope) for scope in scopes)
        number = next((value for value in values if type(value) is int), None)
        if number is None or not self._tests_length(test):
            return number
        return number / self._per_step if isinstance(self._holder.read(), (list, deque)) else None

    def _is_holder(self, node: ast.AST) -> bool:
        while isinstance(node, ast.Subscript):
            node = node.value
        return getattr(node, "attr", getattr(node, "id", None)) in self._names

    def _shrinks(self, node: ast.stmt) -> bool:
        if node is self._levels[0].path[-1]:
            return False
        if isinstance(node, (ast.Assign, ast.AnnAssign, ast.Delete)):
            targets = [node.target] if isinstance(node, ast.AnnAssign) else node.targets
            if any(self._is_holder(part) for t in targets for part in getattr(t, "elts", [t])):
                return True
        own = (
            n for c in ast.iter_child_nodes(node) if isinstance(c, ast.expr) for n in ast.walk(c)
        )
        return any(
            isinstance(part, ast.Attribute)
            and part.attr in _SHRINKING
            and self._is_holder(part.value)
            for part in own
        )

    def _until(self, node: ast.AST, seen: set[ast.AST]) -> float | None:
        """The steps between two runs of a statement. None if only a library calls its function."""
        limits: list[float] = []
        while (parent := self._parents.get(node)) is not None and node not in seen:
            seen.add(node)
            if parent in self._spans:
                inner = [self._spans[n] for n in self._spans if n in set(ast.walk(parent))]
                return max([*limits, *inner[:-1], 0]) if all(limits) else 0
            if isinstance(parent, (ast.If, ast.While)):
                limits.append(self._limit_in(parent.test) or 0)
            if isinstance(parent, _FUNCTIONS):
                return self._between_calls(parent, limits, seen)
            node = parent
        return math.inf

    def _between_calls(
        self,
        function: ast.FunctionDef | ast.AsyncFunctionDef,
        limits: list[float],
        seen: set[ast.AST],
    ) -> float | None:
        inside = set(ast.walk(function))
        if own_loops := [span for loop, span in self._spans.items() if loop in inside]:
            return max(own_loops)  # each call makes the variable anew
        running = [level.path[0] for level in self._levels]
        if limits or function in running:
            is_outside = None in self._spans and function in running[self._library_depth :]
            return math.inf if is_outside else min(limits, default=0)
        if function.name in ("__init__", "__post_init__"):
            return self._between_instances(function, seen)
        calls = [node for node in self._nodes if loops.called(node) == function.name]
        is_method = isinstance(self._parents[function], ast.ClassDef)
        is_named = any(loops.dotted(node) == function.name for node in self._nodes)
        if not (calls or is_method or is_named or function.decorator_list):
            return math.inf
        bounds = [self._until(call, seen) for call in calls]
        known = [bound for bound in bounds if bound is not None]
        return min(known) if known and len(known) == len(bounds) else None

    def _between_instances(self, function: ast.AST, seen: set[ast.AST]) -> float:
        name = getattr(self._parents[function], "name", None)
        calls = [node for node in self._nodes if loops.called(node) == name]
        bounds = (self._until(call, seen) for call in calls if self._loop_around(call))
        return min((bound or 0 for bound in bounds), default=math.inf)

    def _loop_around(self, node: ast.AST) -> bool:
        while (parent := self._parents.get(node)) is not None:
            if isinstance(node := parent, (ast.For, ast.While)):
                return True
        return False


def _conditions(path: tuple[ast.AST, ...]) -> Iterator[ast.expr]:
    """The tests that decide whether a statement runs: around it, and early exits before it."""
    for outer, inner in pairwise(path):
        if isinstance(outer, ast.If):
            yield outer.test
        for step in getattr(outer, "body", ()):
            is_exit = isinstance(step, ast.If) and isinstance(
                step.body[-1], (ast.Return, ast.Continue)
            )
            if is_exit and step.lineno < getattr(inner, "lineno", 0):
                yield step.test


def _counts(loop: loops.Loop) -> bool:
    return isinstance(loop, ast.While) or loops.called(loops.iterated(loop)) in (
        "range",
        "trange",
        "count",
    )


def _turns(loop: loops.Loop, known: dict[str, Any]) -> float | None:
    if isinstance(loop, ast.While):
        match loop.test:
            case ast.Constant():
                return math.inf
            case ast.Compare(ops=[ast.Lt() | ast.LtE()], comparators=[bound]) if loops.dotted(
                loop.test.left
            ) in loops.counters(loop):
                turns = loops.value_of(bound, known)
                return turns if type(turns) is int else None
        return None
    source = loops.iterated(loop)
    if loops.called(source) == "count":
        return math.inf
    if isinstance(source, ast.Call) and loops.called(source) in ("range", "trange"):
        arguments = [loops.value_of(argument, known) for argument in source.args]
        return len(range(*arguments)) if all(type(n) is int for n in arguments) else None
    length = loops.value_of(ast.Call(ast.Name("len"), [source], []), known)
    return length if type(length) is int else None


def _stored_name(node: ast.AST) -> str | None:
    is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
    return getattr(node, "attr", getattr(node, "id", None)) if is_stored else None
