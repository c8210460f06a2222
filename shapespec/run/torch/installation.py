"""Switching the engine on for one run, in every thread that the run starts."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from shapespec.core.dtypes import to_torch_dtype
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.report.locations import Location
from shapespec.run.kernel.events import Batch, Finish
from shapespec.run.kernel.session import Session
from shapespec.run.torch import private  # their rules
from shapespec.run.torch.axes.recording import install_recording
from shapespec.run.torch.compiling.installation import install_compiling
from shapespec.run.torch.cuda import (
    dtypes,  # noqa: F401  # their rules
    limits,  # noqa: F401  # their rules
)
from shapespec.run.torch.cuda.api import install_cuda
from shapespec.run.torch.cuda.attention import install_attention
from shapespec.run.torch.cuda.autocast import install_autocast
from shapespec.run.torch.cuda.graphs import install_graphs
from shapespec.run.torch.cuda.runtime_kernels import CompiledKernel
from shapespec.run.torch.distributed import install_distributed
from shapespec.run.torch.engine.blocks import drop_annotations
from shapespec.run.torch.engine.caught import CaughtErrors
from shapespec.run.torch.engine.diagnosis import explain
from shapespec.run.torch.engine.dispatch import AbstractDispatch, forget_plans
from shapespec.run.torch.engine.functions import AbstractFunctions
from shapespec.run.torch.engine.layouts import contiguous
from shapespec.run.torch.engine.module_calls import ModuleCalls
from shapespec.run.torch.engine.operands import tag_batch
from shapespec.run.torch.engine.parameters import install_parameters
from shapespec.run.torch.engine.runtime import Run, current
from shapespec.run.torch.engine.settings import keep_global_settings
from shapespec.run.torch.engine.sites import install_sites
from shapespec.run.torch.engine.tensor import AbstractTensor, abstract_class
from shapespec.run.torch.engine.work import install_work
from shapespec.run.torch.learning import install_learning
from shapespec.run.torch.replay.adam import install_adam
from shapespec.run.torch.replay.backward import Passes
from shapespec.run.torch.replay.calls import Calls
from shapespec.run.torch.replay.effects import depending_on
from shapespec.run.torch.rules import (
    grouped_products,  # noqa: F401  # their rules
    lookups,  # noqa: F401  # their rules
    missing_kernels,  # noqa: F401  # their rules
)
from shapespec.run.torch.rules.nested import install_nested
from shapespec.run.torch.training.checkpoints import install_checkpoints
from shapespec.run.torch.training.exports import install_exports
from shapespec.run.torch.training.steps import install_training, start_autograd_without_threads
from shapespec.run.torch.values.drawing import install_drawing
from shapespec.shapes.rules import Maker, recognise_abstract


def install_run(session: Session, *, reads_values: bool = True, cpu_only: bool = False) -> Run:
    """`cpu_only` is for code that surely asks for no GPU and no rank, and saves most patches."""
    patches, run = session.patches, Run(session, reads_values=reads_values)
    nested = current.run.active
    start_autograd_without_threads()
    keep_global_settings(patches)
    patches.set(current, "run", run)
    patches.callback(drop_annotations, run.annotated_storages)
    patches.enter_context(run.late_patches)
    if not nested:
        if not cpu_only:
            install_cuda(patches)
        for install in (install_autocast, install_parameters, install_training):
            install(patches)
        run.extension(ModuleCalls).install(patches)
        install_adam(patches)
        run.extension(Passes).install(patches)
        install_attention(patches)
        install_graphs(patches)
        private.replace_kernel_compiler(patches, CompiledKernel)
        private.on_deterministic_mode(patches, forget_plans)
        if session.gpu is not None or torch.are_deterministic_algorithms_enabled():
            forget_plans()
            patches.callback(forget_plans)
        install_checkpoints(patches)
        install_exports(patches)
        install_compiling(session)
        install_nested(patches)
        install_learning(session)
        install_recording(session)
        install_sites(session)
        install_work(session)
        run.extension(Calls).install(patches)
        if not cpu_only:
            install_distributed(patches)
        private.keep_wrappers_off_the_gpu(patches)
        private.add_missing_meta_kernels(patches)
        patches.wrap(torch.Tensor, "as_subclass", _as_subclass)
        patches.wrap(threading.Thread, "start", _start_thread)
        patches.enter_context(_modes())
    session.events.on(Batch, lambda event: tag_batch(event.batch, event.origin))
    install_drawing(session)
    session.explain_with(explain)
    session.events.at(Finish, lambda: run.extension(CaughtErrors).report(session))
    session.events.at(Finish, lambda: _report_early_exit(run))
    return run


@contextmanager
def _modes() -> Iterator[None]:
    with (
        private.function_mode_entered(AbstractFunctions()),
        private.dispatch_mode_entered(AbstractDispatch()),
    ):
        yield


def _start_thread(original: Callable[..., Any], thread: threading.Thread) -> None:
    """Modes belong to a thread, so each new one has to enter them itself."""
    run, started_in = thread.run, current.run

    def run_in_modes() -> None:
        del thread.run
        with _modes():
            run()

    if started_in.active:
        thread.run = run_in_modes  # type: ignore[method-assign]
    original(thread)


def _as_subclass(original: Callable[..., Any], tensor: torch.Tensor, cls: type) -> object:
    if not isinstance(tensor, AbstractTensor):
        return original(tensor, cls)
    with private.DisableTorchFunction():
        alias = private.aten.alias.default(tensor)
    alias.__class__ = abstract_class(cls)
    return alias


def _report_early_exit(run: Run) -> None:
    if run.session.exited and run.counted_gpus and not run.session.budget.ops:
        message = "the script counted the GPUs and exited before it used any"
        run.session.add(
            "warning",
            "nothing-checked",
            message,
            help="--ranks N gives it N GPUs",
            location=Location(),
        )


def _maker_like(leaves: list[Any]) -> Maker | None:
    tensors = [leaf for leaf in leaves if isinstance(leaf, AbstractTensor)]

    def make(spec: ShapeDtypeStruct) -> Any:
        result = contiguous(spec.shape, to_torch_dtype(spec.dtype), tensors[0].device)  # type: ignore[arg-type]
        return depending_on(tensors, result)

    return make if tensors else None


recognise_abstract(_maker_like)
