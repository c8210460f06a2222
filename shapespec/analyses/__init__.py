"""One module for each question that a dry run answers, fed by the engines' events.

Each has `listen(session)`, and is found by being in this folder. None imports a framework when it
is loaded.
"""

from __future__ import annotations

import pkgutil
from importlib import import_module

from shapespec.run.session import Session


def install(session: Session) -> None:
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}").listen(session)
