"""transformers."""

from __future__ import annotations

from types import FrameType, ModuleType

from shapespec.integrations._hardware import forget_hardware
from shapespec.run.loaders import frames
from shapespec.run.session import Session


def install(session: Session) -> None:
    patches = session.patches

    def keep_torch_layers(hub_kernels: ModuleType) -> None:
        """It would download GPU binaries to replace layers that have the same shapes."""
        if hasattr(hub_kernels, "_kernels_kernelize"):
            patches.replace(hub_kernels, "_kernels_kernelize", lambda model, **_: model)

    forget_hardware(patches, "transformers.utils.import_utils")
    patches.when_imported("transformers.integrations.hub_kernels", keep_torch_layers)


def planned_steps(frame: FrameType) -> float | None:
    """The optimizer steps of the whole run, if this is a frame of the Trainer's."""
    if frame.f_globals.get("__name__") != "transformers.trainer":
        return None
    state = getattr(frames.variables(frame).get("self"), "state", None)
    return getattr(state, "max_steps", None)
