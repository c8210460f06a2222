"""HDF5 opens its files in C, past the file hooks."""

from __future__ import annotations

import sys
from collections.abc import Callable

from shapespec.run.isolation.guard import files_of
from shapespec.run.kernel.session import Session


def install(session: Session) -> None:
    def construct(
        original: Callable[..., None],
        file: object,
        name: object,
        mode: str = "r",
        *args: object,
        **kwargs: object,
    ) -> None:
        path = files_of(session).path_for(name, "x" if mode == "w-" else f"{mode or 'r'}b")
        original(file, path, mode, *args, **kwargs)

    session.patches.wrap(sys.modules["h5py"].File, "__init__", construct)
