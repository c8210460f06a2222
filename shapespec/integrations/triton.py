"""Triton, where it is installed."""

from __future__ import annotations

import sys
from typing import Any

from shapespec.integrations._triton import launch
from shapespec.run.session import Session
from shapespec.run.stubs import is_stub


def install(session: Session) -> None:
    if is_stub(sys.modules["triton"]):
        return
    runtime = sys.modules["triton"].runtime

    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> None:
        if not warmup:
            launch(kernel.fn, kernel.src, grid, args, kwargs)

    def tune(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuner.best_config = tuner.configs[0]
        return tuner.fn.run(*args, **kwargs, **tuner.best_config.all_kwargs())

    session.patches.replace(runtime.JITFunction, "run", run)
    session.patches.replace(runtime.Autotuner, "run", tune)
