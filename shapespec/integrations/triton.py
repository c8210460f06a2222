"""Triton, where it is installed. Its own code reads each launch and tunes; nothing is compiled."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from shapespec.integrations._triton import (
    Compiled,
    Driver,
    TracedDescriptor,
    run_once,
    traced_launch,
)
from shapespec.run.driver.stubs import is_stub
from shapespec.run.kernel.session import Diagnosis, Session, diagnosed, diagnosis_of

_REFUSALS = (LookupError, TypeError, ValueError, AssertionError)


def _traced(kernel: Any) -> object:
    while hasattr(kernel, "fn"):  # through its tuners
        kernel = kernel.fn
    return traced_launch(kernel)


def install(session: Session) -> None:
    if is_stub(triton := sys.modules["triton"]):
        return
    runtime, patches, met = triton.runtime, session.patches, set[int]()

    def keep_apart(owner: object, **fresh: object) -> None:
        """A real launch after the run must not find our kernels or timings."""
        if id(owner) not in met:
            met.add(id(owner))
            for name, value in fresh.items():
                patches.set(owner, name, value)

    @contextmanager
    def as_the_jobs_fault() -> Iterator[None]:
        """Any other error inside Triton is taken for its want of a GPU."""
        try:
            yield
        except (*_REFUSALS, triton.TritonError) as error:
            diagnosed(error, diagnosis_of(error) or Diagnosis("exception"))
            raise

    def run(original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        keep_apart(kernel, device_caches=defaultdict(kernel.create_binder))
        with as_the_jobs_fault():
            return original(kernel, *args, **kwargs)

    def tune(original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        keep_apart(tuner, cache={}, cache_results=False)
        with as_the_jobs_fault():
            return original(tuner, *args, **kwargs)

    def compile_nothing(kernel: Any, key: object, _: object, device: int, *more: Any) -> Compiled:
        options = SimpleNamespace(**vars(more[1]))
        compiled = Compiled(kernel.fn, kernel.src, options, runtime.errors.OutOfResources)
        kernel.device_caches[device][0][key] = compiled
        return compiled

    driver = Driver(import_module("triton.backends.compiler").GPUTarget)
    for name in ("active", "default"):
        patches.set(type(runtime.driver), name, property(lambda _: driver))
    patches.set(runtime.KernelInterface, "shapespec_stand_in", property(_traced))
    patches.when_imported(
        "triton.tools.tensor_descriptor",
        lambda tools: patches.set(tools.TensorDescriptor, "shapespec_stand_in", TracedDescriptor()),
    )
    patches.wrap(runtime.JITFunction, "run", run)
    patches.replace(runtime.JITFunction, "_do_compile", compile_nothing)
    patches.wrap(runtime.Autotuner, "run", tune)
    patches.set(runtime.Autotuner, "do_bench", property(lambda _: run_once))
