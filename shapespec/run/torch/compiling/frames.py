"""Each call that Dynamo has no code for: it is traced, reported, and given code to run."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch

from shapespec.report.locations import user_location
from shapespec.run.kernel.events import Compilation
from shapespec.run.kernel.patches import Patches
from shapespec.run.torch import private as engine_private
from shapespec.run.torch.compiling import private
from shapespec.run.torch.compiling.errors import first_line, is_the_jobs, with_diagnosis
from shapespec.run.torch.compiling.installation import run_compiled
from shapespec.run.torch.compiling.regions import Regions
from shapespec.run.torch.compiling.stubs import Stub
from shapespec.run.torch.compiling.traces import Trace, TracedGraph, is_ours
from shapespec.run.torch.engine.module_calls import ModuleCalls
from shapespec.run.torch.engine.runtime import current, thread

# Our functions that stand between a compiled call and the job's code.
_PASSING_ON = frozenset(
    {"Patches.wrap.<locals>.wrapper", "Patches.replace.<locals>.<lambda>", "ModuleCalls.call"}
    | {"Calls.call", "_as_compiled.<locals>.compiled_call", "run_compiled"}
    | {"_forward", "_data_parallel"}
)
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_OPTIMIZERS = os.path.dirname(torch.optim.__file__) + os.sep


class Compiler:
    def __init__(self) -> None:
        self._session = session = current.run.session
        self._regions = Regions()
        self._kept: list[object] = []  # guards read globals that live as long as Dynamo's code
        # Unlike the run's other patches of torch, these stay on while Dynamo traces.
        patches = current.run.late_patches.enter_context(Patches())
        patches.spared_threads = session.patches.spared_threads
        self._hooks = private.Hooks(patches, session.patches, self._convert)

    def _convert(self, convert: Callable[[], Any], frame: Any) -> object:
        code: CodeType = frame.f_code
        if is_ours(code):
            return private.skipped(recursively=code.co_qualname not in _PASSING_ON)
        if code.co_filename.startswith(_OPTIMIZERS):  # Dynamo would rearrange its state
            if code.co_name in ("step", "wrapper", "_use_grad"):
                self._unchecked(code, "it is the step of one of torch's optimizers")
            return self._plain(code)
        trace = Trace(code, self._regions)
        try:
            with self._tracing(trace):
                result = convert()
        except Exception as error:
            if trace.obstacle is None and is_the_jobs(error):
                self._report(trace, has_code=False, has_failed=True)
                raise with_diagnosis(error, trace) from None
            trace.obstacle = trace.obstacle or first_line(error)
        finally:
            trace.forget_tensors()
        if trace.obstacle is not None:
            self._unchecked(code, trace.obstacle)
            return self._plain(code)
        rewritten = private.code_of(result)
        self._report(trace, has_code=rewritten is not None)
        if rewritten is None:
            return result
        self._kept.append(rewritten)
        if not trace.is_whole and trace.can_run_graph():
            return result
        if not trace.is_whole:
            self._unchecked(code, "we can't follow it past its graph break")
        if trace.graph is not None:
            trace.graph.drop_program()
        return private.with_code(result, Stub(code, partial(self._run, trace.graph)).compile())

    @contextmanager
    def _tracing(self, trace: Trace) -> Iterator[None]:
        """Dynamo sees torch as it is without us."""
        autocasts, thread.is_tracing = torch.is_autocast_enabled("cuda"), True
        try:
            with self._session.patches.lifted("torch"), self._hooks.tracing(trace):
                yield
        finally:
            thread.is_tracing = False
            torch.set_autocast_enabled("cuda", autocasts)

    def _plain(self, code: CodeType) -> object:
        """From now on, every call with this code runs as it is written."""
        if code.co_flags & _RESUMABLE or not code.co_flags & inspect.CO_OPTIMIZED:
            return private.skipped(recursively=True)  # only a plain function can have a stub
        return private.unguarded(Stub(code, partial(self._run, None)).compile())

    def _run(
        self,
        graph: TracedGraph | None,
        function: FunctionType,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        variables: dict[str, object],
    ) -> object:
        call = partial(run_compiled, function, args, kwargs)
        running = args[0] if args and isinstance(args[0], torch.nn.Module) else None
        if running is not None and _is_forward_of(running, function):  # it can be replayed whole
            replay = partial(current.run.extension(ModuleCalls).run, function, running)
            call = partial(run_compiled, replay, (args[1:], kwargs), {})
        outer, thread.is_in_graph = thread.is_in_graph, True
        try:
            if graph is None:
                return call()
            scope = {"L": variables, "G": function.__globals__}
            return graph.run(call, partial(graph.read_input, scope))
        finally:
            thread.is_in_graph = outer

    def _report(self, trace: Trace, *, has_code: bool, has_failed: bool = False) -> None:
        trace.mark_blocks()
        broken = None if has_failed or (has_code and trace.is_whole) else trace.graph_break()
        graphs = int((has_code or has_failed) and trace.graph is not None)
        if graphs or broken or trace.failed_guard or has_failed:
            code = trace.code
            name, source = trace.name, (code.co_filename, code.co_firstlineno, code.co_name)
            facts = graphs, broken, trace.failed_guard, None if has_failed else trace.passed_limit
            self._session.events.emit(Compilation(name, source, source[0], user_location(), *facts))
        if has_code and trace.graph is not None and trace.graph.problem is not None:
            self._session.assume(
                f"the compiled memory and backward pass of `{trace.name}` were not checked: "
                f"{trace.graph.problem}"
            )

    def _unchecked(self, code: CodeType, reason: str) -> None:
        name = private.name_of(code)
        self._session.assume(f"the compilation of `{name}` was not checked: {reason}")
        event = Compilation(name, code, code.co_filename, user_location(), is_checked=False)
        self._session.events.emit(event)


def _is_forward_of(module: torch.nn.Module, function: FunctionType) -> bool:
    is_own = getattr(type(module).forward, "__code__", None) is function.__code__
    return is_own and not engine_private.has_hooks(module)
