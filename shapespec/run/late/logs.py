"""The files that the steps write to bit by bit. After a jump they lack some of their rows."""

from __future__ import annotations

import builtins
import io
import os
from collections.abc import Callable
from typing import IO, Any
from weakref import WeakKeyDictionary

from shapespec.report.locations import user_location
from shapespec.run.isolation.patches import Patches
from shapespec.run.loaders import frames

Line = tuple[str, int]


class Logs:
    """Adds each line that reads one back to `short_lines`."""

    def __init__(self, short_lines: set[Line]) -> None:
        self._short_lines = short_lines
        self._written: WeakKeyDictionary[IO[Any], str] = WeakKeyDictionary()
        self._appended: set[str] = set()
        self._short: set[str] = set()
        self._training: set[Line] = set()  # as `trainer.fit()`, whose logger may read its own file

    def install(self, patches: Patches) -> None:
        for module in (builtins, io):
            patches.wrap(module, "open", self._open)

    def note_jump(self) -> None:
        still_open = {path for file, path in list(self._written.items()) if not file.closed}
        self._short |= self._appended | still_open
        self._training |= {(f.f_code.co_filename, f.f_lineno) for f in frames.user_frames()}

    def _open(
        self, original: Callable[..., Any], file: Any, mode: Any = "r", *args: Any, **kwargs: Any
    ) -> Any:
        opened = original(file, mode, *args, **kwargs)
        if isinstance(file, str | os.PathLike):
            if "a" in mode:
                self._appended.add(os.path.abspath(file))
            elif "r" not in mode:
                self._written[opened] = os.path.abspath(file)
            elif self._short and os.path.abspath(file) in self._short:
                name, line = user_location()
                self._short_lines |= {(name or "", line or 0)} - self._training
        return opened
