"""Weights & Biases is disabled, also where the script asks for it to be online."""

from __future__ import annotations

import sys
from collections.abc import Callable

from shapespec.report.locations import Location
from shapespec.run.session import Session


def install(session: Session) -> None:
    wandb = sys.modules["wandb"]
    if not hasattr(wandb, "init"):  # the folder of its logs, imported as a namespace
        return

    def init(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        return original(*args, **{**kwargs, "mode": "disabled"})

    session.patches.wrap(wandb, "init", init)
    session.patches.replace(wandb, "login", lambda *_, **__: True)
    session.assume("wandb was disabled, so nothing was logged to it", Location())
