"""DeepSpeed: its compiled optimizers, and what a step is when ZeRO splits one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from shapespec.run.kernel.session import Session

_OPTIMIZERS = ("adam", "lion", "lamb", "adagrad")


def install(session: Session) -> None:
    def supply_kernels(builders: ModuleType) -> None:
        session.patches.replace(builders.OpBuilder, "load", _load)

    def count_steps(engine: ModuleType) -> None:
        session.patches.wrap(engine.DeepSpeedEngine, "_take_model_step", take_step)

    def take_step(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        with session.budget.one_step():  # ZeRO steps the optimizer for each group in turn
            return original(*args, **kwargs)

    session.patches.when_imported("deepspeed.ops.op_builder.builder", supply_kernels)
    session.patches.when_imported("deepspeed.runtime.engine", count_steps)


def _load(builder: Any, *_: object, **__: object) -> object:
    from shapespec.run.torch.engine.planning import unsupported

    if not builder.name.endswith(_OPTIMIZERS):
        unsupported(f"DeepSpeed's {builder.name} needs CUDA's compiler, and is not modelled")
    return _OptimizerKernels()


class _OptimizerKernels:
    """Each updates its tensors in place. No optional variant is supported."""

    def __getattr__(self, name: str) -> Callable[..., object]:
        return partial(bool, False) if name.endswith("_supported") else _update


def _update(*args: object) -> None:
    from shapespec.run.torch.engine.results import write_unknown
    from shapespec.run.torch.engine.tensor import tensors_in

    write_unknown([x for x in tensors_in(args) if x.is_floating_point()])
