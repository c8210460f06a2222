"""transformers."""

from __future__ import annotations

from types import FrameType, ModuleType

from shapespec.integrations._hardware import forget_hardware
from shapespec.run.kernel.session import Session
from shapespec.run.skipping.jumps import Jumps


def install(session: Session) -> None:
    patches, jumps = session.patches, session.extension(Jumps)

    def keep_torch_layers(hub_kernels: ModuleType) -> None:
        """It would download GPU binaries to replace layers that have the same shapes."""
        if hasattr(hub_kernels, "_kernels_kernelize"):
            patches.replace(hub_kernels, "_kernels_kernelize", lambda model, **_: model)

    def follow_loop(trainer: ModuleType) -> None:
        jumps.follow(trainer.Trainer, "_inner_training_loop", "_run_epoch", "evaluation_loop")

    def follow_schedule(callbacks: ModuleType) -> None:
        jumps.follow(callbacks.DefaultFlowCallback, "on_step_end", "on_epoch_end")
        jumps.allow_moving(callbacks.TrainerState)

    patches.when_imported("transformers.trainer", follow_loop)
    patches.when_imported("transformers.trainer_callback", follow_schedule)
    forget_hardware(patches, "transformers.utils.import_utils")
    patches.when_imported("transformers.integrations.hub_kernels", keep_torch_layers)


def is_training_loop(frame: FrameType) -> bool | None:
    return frame.f_globals.get("__name__") == "transformers.trainer" or None
