"""Lightning finds an epoch's end by counting batches, so it is told of a shortened one."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from shapespec.run.loaders import frames
from shapespec.run.session import Session


def install(session: Session, package: str = "lightning.pytorch") -> None:
    fabric = "lightning.fabric" if "." in package else "lightning_fabric"
    session.patches.when_imported(
        f"{fabric}.utilities.device_parser", partial(_grant_gpus, session)
    )
    if session.loaders is None:
        return
    patches, records = session.patches, session.loaders.records
    ended: set[int] = set()

    def fetch(original: Callable[[Any], Any], fetcher: Any) -> Any:
        before = records.final_batches
        batch = original(fetcher)
        ended.discard(id(fetcher))
        # Evaluation reads its loaders in sequence, and moves on by itself.
        if (
            records.final_batches > before
            and fetcher.length
            and fetcher.combined_loader._mode != "sequential"
        ):
            fetcher.done = True
            ended.add(id(fetcher))
        return batch

    def should_validate(original: Callable[..., bool], loop: Any, data_fetcher: Any) -> bool:
        at_end = id(data_fetcher) in ended and loop._should_check_val_epoch()
        return bool(original(loop, data_fetcher) or at_end)

    def patch(owner: str, name: str, around: Callable[..., Any], module: object) -> None:
        if hasattr(getattr(module, owner, None), name):
            patches.wrap(getattr(module, owner), name, around)

    patches.when_imported(
        f"{package}.loops.fetchers", partial(patch, "_DataFetcher", "__next__", fetch)
    )
    patches.when_imported(
        f"{package}.loops.training_epoch_loop",
        partial(patch, "_TrainingEpochLoop", "_should_check_val_fx", should_validate),
    )


def _grant_gpus(session: Session, device_parser: ModuleType) -> None:
    """Without a launcher the machine has the GPUs that `devices=` names. Lightning starts ranks."""

    def check(
        original: Callable[..., object], gpus: list[int], *args: object, **kw: object
    ) -> object:
        if session.world_size == 1 and max(gpus, default=0) >= session.gpus:
            session.gpus = max(gpus) + 1
            session.assume(f"the machine has at least {session.gpus} GPUs")
        return original(gpus, *args, **kw)

    session.patches.wrap(device_parser, "_sanitize_gpu_ids", check)


def planned_steps(frame: FrameType) -> float | None:
    """The optimizer steps of the whole fit, if this is the frame of its loop."""
    if not frame.f_globals.get("__name__", "").endswith(".loops.fit_loop"):
        return None
    trainer = getattr(frames.variables(frame).get("self"), "trainer", None)
    if trainer is None:
        return None
    epochs, steps = (
        n if n and n > 0 else math.inf for n in (trainer.max_epochs, trainer.max_steps)
    )
    return float(
        min(steps, epochs * trainer.num_training_batches / trainer.accumulate_grad_batches)
    )
