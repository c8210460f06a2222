"""The one patch of `open` through which a run hears of the files that the job opens."""

from __future__ import annotations

import builtins
import io
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from shapespec.run.kernel.session import Session


class Opened(NamedTuple):
    """An event: the job has called `open`."""

    file: Any  # a path or a descriptor
    mode: str
    stream: IO[Any] | None  # None if there is no such file


def on_open(session: Session, listener: Callable[[Opened], None]) -> None:
    session.extension(_Patch)
    session.events.on(Opened, listener)


class _Patch:
    def __init__(self, session: Session) -> None:
        self._emit = session.events.emit
        for module in (builtins, io):
            session.patches.wrap(module, "open", self._open)

    def _open(
        self, original: Callable[..., Any], file: Any, mode: Any = "r", *args: Any, **kwargs: Any
    ) -> Any:
        try:
            stream = original(file, mode, *args, **kwargs)
        except FileNotFoundError:
            self._emit(Opened(file, mode, None))
            raise
        self._emit(Opened(file, mode, stream))
        return stream
