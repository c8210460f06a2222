"""MLflow has no offline mode, so every store that a job names becomes one in the scratch folder."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from shapespec.report.locations import Location
from shapespec.run.isolation.guard import files_of
from shapespec.run.session import Session


def install(session: Session) -> None:
    patches, local = session.patches, Path(files_of(session).policy.folder, "mlruns").as_uri()

    def get_store(
        original: Callable[..., object], registry: object, *_: object, **__: object
    ) -> object:
        return original(registry, local)

    def redirect(name: str) -> Callable[[ModuleType], None]:
        return lambda module: patches.wrap(getattr(module, name), "get_store", get_store)

    patches.when_imported(
        "mlflow.tracking._tracking_service.registry", redirect("TrackingStoreRegistry")
    )
    patches.when_imported(
        "mlflow.tracking._model_registry.registry", redirect("ModelRegistryStoreRegistry")
    )
    session.assume("MLflow logged to a temporary folder, and not to its server", Location())
