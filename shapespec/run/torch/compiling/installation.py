"""Switching the checks of `torch.compile` on. Nothing is loaded until a compiled call is made."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any

import torch

from shapespec.run.kernel.events import Conclude
from shapespec.run.kernel.session import Session
from shapespec.run.torch import private
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.replay.watching import refuse_replay


def install_compiling(session: Session) -> None:
    patches, run, pid = session.patches, current.run, os.getpid()
    has_concluded: list[bool] = []

    def may_trace() -> bool:
        """A restart, a trial and a loader's worker would only repeat what the job has traced."""
        is_job = pid == os.getpid() and run is current.run and run.reads_values
        if thread.is_in_graph or has_concluded or not is_job:
            return False
        if threading.get_ident() != session.owner[1]:
            session.assume("what other threads compile was not checked")
            return False
        from shapespec.run.torch.compiling.frames import Compiler

        with session.supporting("torch"):
            run.extension(Compiler)
        refuse_replay()
        return True

    session.events.at(Conclude, lambda: has_concluded.append(True))
    private.ask_before_tracing(patches, may_trace)
    patches.wrap(torch, "compile", _compile)
    patches.wrap(torch.autograd.function.BackwardCFunction, "apply", _custom_backward)


def inductor(*_: object, **__: object) -> Any:
    """Stands for the backend of that name, which takes seconds to import. No backend is called."""


def _compile(original: Callable[..., Any], model: object = None, **options: Any) -> object:
    if model is None:
        return partial(_compile, original, **options)
    if options.get("backend") in (None, "inductor"):
        private.check_inductor_options(options.get("mode"), options.get("options"))
        options["backend"] = inductor
    compiled = original(model, **options)
    if compiled is model or options.get("disable"):
        return compiled
    if isinstance(compiled, torch.nn.Module):
        vars(compiled)["forward"] = _as_compiled(compiled.forward)
    return _as_compiled(compiled) if isinstance(compiled, FunctionType | MethodType) else compiled


def _as_compiled(function: Callable[..., object]) -> Callable[..., object]:
    @wraps(function)
    def compiled_call(*args: object, **kwargs: object) -> object:
        return run_compiled(function, args, kwargs)

    return compiled_call


def run_compiled(function: Callable[..., object], args: Any, kwargs: Any) -> object:
    """With the kernels that only the compiler has."""
    thread.compiled_calls += 1
    first = private.next_node_number()
    try:
        return function(*args, **kwargs)
    finally:
        thread.compiled_calls -= 1
        if nodes := range(first, private.next_node_number()):
            current.run.compiled_nodes.append(nodes)


def _custom_backward(original: Callable[..., Any], node: Any, /, *gradients: object) -> object:
    """The compiler lets `backward` leave out the Nones for its last arguments; eager does not."""
    result = original(node, *gradients)
    given = result if isinstance(result, tuple) else (result,)
    missing = node.needs_input_grad[len(given) :]
    if missing and not any(missing):
        number = private.running_node_number()
        if any(number in nodes for nodes in current.run.compiled_nodes):
            return *given, *(None for _ in missing)
    return result
