"""Comet's experiments are disabled unless its host is allowed: they need a real server."""

from __future__ import annotations

import sys
from collections.abc import Callable

from shapespec.run.isolation.holding import Holding
from shapespec.run.isolation.outside import tracker_host
from shapespec.run.kernel.session import Session


def install(session: Session) -> None:
    comet, patches = sys.modules["comet_ml"], session.patches
    holding, host = session.extension(Holding), tracker_host("comet_ml")
    if holding.allows(host):
        return

    def construct(original: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        holding.hold("an experiment of Comet, which was disabled", host)
        original(*args, **{**kwargs, "disabled": True})

    def start(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        holding.hold("an experiment of Comet, which was disabled", host)
        return original(*args, **{**kwargs, "online": False})

    patches.wrap(comet.Experiment, "__init__", construct)
    if hasattr(comet, "start"):
        patches.wrap(comet, "start", start)
    if hasattr(comet, "login"):
        patches.replace(comet, "login", lambda *_, **__: None)
