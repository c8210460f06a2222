"""accelerate."""

from __future__ import annotations

import sys
from types import ModuleType

from shapespec.integrations._hardware import forget_hardware
from shapespec.run.kernel.session import Session


def install(session: Session) -> None:
    patches = session.patches

    def isolate_state(state: ModuleType) -> None:
        """It keeps its device and precision in one dict for the whole process."""
        for cls in (state.PartialState, state.AcceleratorState, state.GradientState):
            if isinstance(cls._shared_state, dict):
                patches.set(cls, "_shared_state", {})

    forget_hardware(patches, "accelerate.utils.imports")
    forget_hardware(patches, "accelerate.utils.environment")
    patches.when_imported("accelerate.state", isolate_state)


def forget_job() -> None:
    """Before a restart, which a real job makes in a new process."""
    if (state := sys.modules.get("accelerate.state")) is not None:
        for cls in (state.PartialState, state.AcceleratorState, state.GradientState):
            cls._shared_state.clear()


def wrapped_loader(value: object) -> object:
    is_wrapper = type(value).__module__ == "accelerate.data_loader"
    return vars(value).get("base_dataloader") if is_wrapper else None
