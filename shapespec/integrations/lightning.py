"""Lightning: it is told of a shortened epoch, and its loops are followed to their late steps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from shapespec.integrations._hardware import forget_hardware
from shapespec.run.kernel.session import Session
from shapespec.run.loaders.records import Records
from shapespec.run.skipping.jumps import Jumps

# The functions that run the loops or decide by their counters, by module and class.
_FOLLOWED = {
    ("loops.fit_loop", "_FitLoop"): ("run",),
    ("loops.utilities", ""): ("_is_max_limit_reached",),
    ("loops.training_epoch_loop", "_TrainingEpochLoop"): (
        "run",
        "_num_ready_batches_reached",
        "_should_check_val_epoch",
        "_should_check_val_fx",
    ),
    ("utilities.combined_loader", "_Sequential"): ("__next__",),
    ("callbacks.model_checkpoint", "ModelCheckpoint"): ("on_train_batch_end", "on_train_epoch_end"),
    ("callbacks.timer", "Timer"): ("_check_time_remaining", "time_elapsed"),
    ("trainer.connectors.logger_connector.logger_connector", "_LoggerConnector"): (
        "should_update_logs",
    ),
}
# The classes that hold those counters, or lead to them.
_COUNTING = {
    "loops.progress": ("_BaseProgress",),
    "loops.loop": ("_Loop",),
    "loops.fetchers": ("_DataFetcher",),
    "utilities.combined_loader": ("CombinedLoader", "_ModeIterator"),
    "trainer.trainer": ("Trainer",),
}


def install(session: Session, package: str = "lightning.pytorch") -> None:
    fabric = "lightning.fabric" if "." in package else "lightning_fabric"
    session.patches.when_imported(
        f"{fabric}.utilities.device_parser", partial(_grant_gpus, session)
    )
    session.patches.when_imported(
        f"{fabric}.strategies.launchers.subprocess_script", partial(_drop_observer, session)
    )
    if (records := session.find(Records)) is None:
        return
    patches = session.patches
    ended: set[int] = set()
    _follow_loops(session, package)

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


def _drop_observer(session: Session, launcher: ModuleType) -> None:
    """That thread kills its own process once a rank has died, even after the run is over."""
    if observer := getattr(launcher, "_ChildProcessObserver", None):
        session.patches.replace(observer, "run", lambda _: None)


def is_training_loop(frame: FrameType) -> bool | None:
    return frame.f_globals.get("__name__", "").endswith(".loops.fit_loop") or None


def _follow_loops(session: Session, package: str) -> None:
    jumps, when_imported = session.extension(Jumps), session.patches.when_imported

    def follow(owner: str, names: tuple[str, ...], module: Any) -> None:
        jumps.follow(getattr(module, owner, module), *names)

    def allow_moving(names: tuple[str, ...], module: Any) -> None:
        jumps.allow_moving(*(getattr(module, name) for name in names if hasattr(module, name)))

    for holder in {package, package.replace(".pytorch", ".fabric"), "lightning_fabric"}:
        forget_hardware(session.patches, f"{holder}.accelerators.mps")
    for (name, owner), functions in _FOLLOWED.items():
        when_imported(f"{package}.{name}", partial(follow, owner, functions))
    for name, classes in _COUNTING.items():
        when_imported(f"{package}.{name}", partial(allow_moving, classes))
