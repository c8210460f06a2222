"""`np.save`, `np.savez` and `np.load` of arrays whose values a dry run does not know.

NumPy itself writes the file, so the job finds it again, and gets NumPy's own errors and types.
A stand-in goes into it as an empty array that tells its shape, and is a stand-in again when loaded.
"""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from shapespec.report.locations import display_path
from shapespec.run.isolation.guard import files_of
from shapespec.run.kernel.session import Session
from shapespec.run.values.stand_ins import pages_of, restored

_FIELD = "shapespec_stand_in"  # followed by its look


class NumpyFiles:
    """As `session.extension(NumpyFiles)`."""

    def __init__(self, session: Session) -> None:
        # From an engine: it readies the arrays of a save, and says if any has unknown values.
        self.prepare: Callable[[list[Any]], bool] = lambda _: False
        self._session = session
        for name in ("save", "savez", "savez_compressed"):
            session.patches.wrap(np, name, self.save)
        session.patches.wrap(np, "load", _load)
        session.patches.wrap(np.lib.npyio.NpzFile, "__getitem__", _load)

    def save(self, real: Callable[..., None], /, file: Any, *args: Any, **kwargs: Any) -> None:
        given = [*args, *kwargs.values()]
        is_made_up = self.prepare(given)
        given = [_as_written(each) for each in given]
        args, kwargs = (*given[: len(args)],), dict(zip(kwargs, given[len(args) :], strict=True))
        if not is_made_up and not any(map(_field_of, given)):
            return real(file, *args, **kwargs)
        real(buffer := io.BytesIO(), *args, **kwargs)
        files, name = files_of(self._session), "a checkpoint"
        if hasattr(file, "write"):
            files.notice_unsaved(buffer.getvalue(), getattr(file, "name", None))
            file.write(buffer.getvalue())
        else:
            suffix = ".npy" if real.__name__ == "save" else ".npz"
            path = os.fspath(file).removesuffix(suffix) + suffix
            has_folder, name = os.path.isdir(os.path.dirname(path) or "."), display_path(path)
            with open(files.place_for_unsaved(path) if has_folder else path, "wb") as opened:
                opened.write(buffer.getvalue())
        return self._session.assume(f"{name} was not saved: it holds abstract arrays")


def _as_array(value: Any) -> Any:
    """Arrays of other libraries are converted as NumPy would, to see if they give stand-ins."""
    is_foreign = hasattr(value, "__array__") and not hasattr(value, "__array_function__")
    return np.asanyarray(value) if is_foreign else value


def _as_written(value: Any) -> Any:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    first = _as_array(value[0] if is_list else value)
    pages = pages_of(first)
    if pages is None or (is_list and any(np.shape(row) != first.shape for row in value)):
        return value if is_list else first
    shape = (len(value), *first.shape) if is_list else first.shape
    return np.empty((0, *shape), [("{} {:d} {}".format(_FIELD, *pages.look), first.dtype)])


def _field_of(value: object) -> str | None:
    names = value.dtype.names if isinstance(value, np.ndarray) else None
    return names[0] if names and names[0].startswith(_FIELD) else None


def _load(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    loaded = real(*args, **kwargs)
    if (field := _field_of(loaded)) is None:
        return loaded
    return restored(loaded.shape[1:], loaded.dtype[field], *map(int, field.split()[1:]))
