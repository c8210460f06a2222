"""dill: a function is pickled without its probes, since the bytes may name a cache."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from shapespec.run.kernel.session import Session
from shapespec.run.skipping.jumps import Jumps


def install(session: Session) -> None:
    without_probes = session.extension(Jumps).following.without_probes

    def save(
        original: Callable[..., None], pickler: Any, value: Any, /, *args: Any, **kw: Any
    ) -> None:
        original(pickler, without_probes(value) if type(value) is CodeType else value, *args, **kw)

    session.patches.wrap(sys.modules["dill"].Pickler, "save", save)
