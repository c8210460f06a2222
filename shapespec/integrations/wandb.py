"""Weights & Biases is disabled unless its host is allowed: it needs a real server."""

from __future__ import annotations

import sys
from collections.abc import Callable

from shapespec.run.isolation.holding import Holding
from shapespec.run.isolation.network.hosts import Host
from shapespec.run.isolation.outside import tracker_host
from shapespec.run.kernel.session import Session


def install(session: Session) -> None:
    wandb, holding, host = sys.modules["wandb"], session.extension(Holding), tracker_host("wandb")
    # The folder of its logs may be imported as a namespace.
    if not hasattr(wandb, "init") or holding.allows(host):
        return

    def init(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        holding.hold("a run of wandb, which was disabled", host)
        return original(*args, **{**kwargs, "mode": "disabled"})

    session.patches.wrap(wandb, "init", init)
    session.patches.replace(wandb, "login", lambda *_, **__: True)


def publishes_to(program: str) -> Host | None:
    """Sweeps and the public API go through this program, also before the job has a model."""
    return tracker_host("wandb") if program == "wandb-core" else None
