"""Where in the user's code an equation of a jaxpr came from."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from shapespec.report.locations import PACKAGE_ROOT, Location, calling_frame, is_user_file
from shapespec.run.jax import private

_PASSING_ON = PACKAGE_ROOT, os.path.dirname(np.__file__) + os.sep


class EquationSite(NamedTuple):
    location: Location
    # Indexing as the caller wrote it: no part of `interp`, say, and with no `mode=` chosen.
    is_plain_indexing: bool


def with_chosen_mode(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """A frame of this marks indexing whose author has said what a bad index does."""
    return function(*args, **kwargs)


def module_of(path: Sequence[Any]) -> str:
    """Libraries of modules give each a named scope."""
    scopes = (scope for eqn in path for scope in eqn.source_info.name_stack.stack)
    names = [scope.name for scope in scopes if not private.is_transform(scope)]
    return ".".join(dict.fromkeys(name for name in names if not name.startswith("shapespec_")))


def site_of(path: Sequence[Any], *, only_inside: bool = False) -> EquationSite:
    """`path` is an equation after those that enclose it, all being run by the current call."""
    indexing, plain, in_jax = False, True, True
    # Only a dynamic slice under vmap clips without having been asked to.
    mode = path[-1].params.get("mode") if path else None
    clips = getattr(mode, "name", None) == "CLIP"
    for code, line in _frames(path, only_inside):
        file = code.co_filename
        if is_user_file(file):
            return EquationSite(Location(file, line), indexing and plain and not clips)
        if code is with_chosen_mode.__code__:
            plain = False
        elif in_jax and file.startswith(private.INTERNALS):
            name = file.removeprefix(private.INTERNALS).replace(os.sep, "/")
            if name in private.INDEXING_FILES or code.co_name in private.SCATTER_FUNCTIONS:
                indexing = True
                clips &= not any(name in code.co_name for name in private.DYNAMIC_SLICE_FUNCTIONS)
            elif name.partition("/")[0] in private.LIBRARY_FOLDERS:
                plain = False
        elif in_jax and file.startswith(private.JAX_ROOT):  # such as jax.experimental.sparse
            plain = False
        elif not file.startswith(PACKAGE_ROOT) and code.co_name != "inner":  # contextlib's
            in_jax = False
    return EquationSite(Location(), indexing and plain and not clips)


def _frames(path: Sequence[Any], only_inside: bool) -> Iterator[tuple[CodeType, int]]:
    for eqn in reversed(path):
        for code, line in private.frames_of(eqn):
            # A jaxpr is cached, so the frames outside it are those of its first call only.
            if code.co_name.startswith(private.TRACING_ENTRY):
                break
            yield code, line
    if not only_inside:
        yield from ((frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe(1)))


def frame_outside_numpy() -> FrameType:
    """The innermost frame outside shapespec and NumPy."""
    return calling_frame(_PASSING_ON)
