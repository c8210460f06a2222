"""Comet's experiments are disabled, also where the script asks for them to be online."""

from __future__ import annotations

import sys
from collections.abc import Callable

from shapespec.report.locations import Location
from shapespec.run.session import Session


def install(session: Session) -> None:
    comet, patches = sys.modules["comet_ml"], session.patches

    def construct(original: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        original(*args, **{**kwargs, "disabled": True})

    def start(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        return original(*args, **{**kwargs, "online": False})

    patches.wrap(comet.Experiment, "__init__", construct)
    if hasattr(comet, "start"):
        patches.wrap(comet, "start", start)
    if hasattr(comet, "login"):
        patches.replace(comet, "login", lambda *_, **__: None)
    session.assume("Comet was disabled, so nothing was logged to it", Location())
