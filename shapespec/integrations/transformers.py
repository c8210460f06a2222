"""transformers."""

from __future__ import annotations

from types import ModuleType

from shapespec.integrations._hardware import forget_hardware
from shapespec.run.session import Session


def install(session: Session) -> None:
    patches = session.patches

    def keep_torch_layers(hub_kernels: ModuleType) -> None:
        """It would download GPU binaries to replace layers that have the same shapes."""
        if hasattr(hub_kernels, "_kernels_kernelize"):
            patches.replace(hub_kernels, "_kernels_kernelize", lambda model, **_: model)

    forget_hardware(patches, "transformers.utils.import_utils")
    patches.when_imported("transformers.integrations.hub_kernels", keep_torch_layers)
