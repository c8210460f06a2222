"""MLflow needs its server's answers, so a store in the scratch folder stands in for the job's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from shapespec.run.isolation.holding import Holding
from shapespec.run.isolation.network.hosts import read_host
from shapespec.run.kernel.session import Session


def install(session: Session) -> None:
    patches, holding = session.patches, session.extension(Holding)
    local = Path(holding.policy.folder, "mlruns").as_uri()

    def get_store(
        original: Callable[..., object], registry: object, /, *args: object, **kwargs: object
    ) -> object:
        named = args[0] if args else kwargs.get("store_uri")
        uri = str(named or sys.modules["mlflow"].get_tracking_uri())
        host = None if uri.startswith(("/", "file:")) else read_host(uri)
        if host is not None and holding.allows(host):
            return original(registry, *args, **kwargs)
        holding.hold("what MLflow logged, which went to a temporary folder", host)
        return original(registry, local)

    def redirect(name: str) -> Callable[[ModuleType], None]:
        return lambda module: patches.wrap(getattr(module, name), "get_store", get_store)

    patches.when_imported(
        "mlflow.tracking._tracking_service.registry", redirect("TrackingStoreRegistry")
    )
    patches.when_imported(
        "mlflow.tracking._model_registry.registry", redirect("ModelRegistryStoreRegistry")
    )
