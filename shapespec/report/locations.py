"""Telling the user's own code from libraries, and finding its innermost line."""

from __future__ import annotations

import glob
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

from shapespec.report.notebooks import place_of

PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_LAUNCHERS = sysconfig.get_path("scripts") + os.sep
INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})
_INTERACTIVE = ("<stdin>", "<ipython-input", "<python-input", "<doctest")

_user_roots: list[str] = []
_generated: list[str] = []


class Location(NamedTuple):
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"{display_path(self.file)}:{self._in_file}" if self.file else "an unknown line"

    @property
    def brief(self) -> str:
        """Without the file's folder."""
        return f"{os.path.basename(self.file or '')}:{self._in_file}"

    def up_to(self, last: int) -> str:
        """The lines from this one to another, as `train.py:3-9`."""
        first, end = place_of(self.file, self.line), place_of(self.file, last)
        is_one_cell = first and end and first.cell is end.cell
        return (
            f"{self}-{end.line if end and is_one_cell else end or last}"
            if last != self.line
            else str(self)
        )

    @property
    def _in_file(self) -> object:
        return place_of(self.file, self.line) or self.line


def display_path(file: str) -> str:
    """Relative to the working directory where the file is inside it."""
    try:
        return file.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
    except OSError:  # the script deleted its own working directory
        return file


@lru_cache(maxsize=8192)
def is_user_file(file: str) -> bool:
    if file.startswith("<"):
        return file.startswith(_INTERACTIVE)
    if file in _generated or file.startswith(tuple(_user_roots)):
        return file not in _generated
    if file.startswith((PACKAGE_ROOT, _STANDARD_LIBRARY, _LAUNCHERS)) or file.endswith(".pyx"):
        return False
    if not INSTALL_FOLDERS.isdisjoint(file.split(os.sep)):
        return False
    return not any(
        file.startswith(root + os.sep) and _holds_installs(root) for root in sys.path[1:] if root
    )


@lru_cache(maxsize=256)
def _holds_installs(folder: str) -> bool:
    """As a folder that `pip install --target` has filled does."""
    return folder != os.getcwd() and bool(
        glob.glob(os.path.join(glob.escape(folder), "*.dist-info"))
    )


def counting_as_user_code(root: str) -> AbstractContextManager[None]:
    """Treat a file or folder as the user's own although it is installed."""
    return _listed(root, _user_roots)


def counting_as_library_code(file: str) -> AbstractContextManager[None]:
    """Treat a file that a library has generated as that library's."""
    return _listed(file, _generated)


@contextmanager
def _listed(path: str, paths: list[str]) -> Iterator[None]:
    paths.append(path)
    is_user_file.cache_clear()
    try:
        yield
    finally:
        paths.remove(path)
        is_user_file.cache_clear()


def calling_frame(passing_on: str | tuple[str, ...] = PACKAGE_ROOT) -> FrameType:
    """The innermost running frame whose file is outside shapespec, or outside the given folders."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(passing_on):
        frame = frame.f_back
    return frame


def user_frame(start: FrameType | None = None) -> FrameType | None:
    """The innermost running frame of the user's code, in this thread or from `start` outwards."""
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def location_of(frame: FrameType | None) -> Location:
    return Location() if frame is None else Location(frame.f_code.co_filename, frame.f_lineno)


def user_location() -> Location:
    return location_of(user_frame())


def user_frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """The user's frames and lines in an error's traceback, outermost first."""
    frames = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in frames if is_user_file(frame.f_code.co_filename)]


def error_location(error: BaseException) -> Location:
    """The innermost line of the user's code that an error passed through."""
    frames = user_frames_of(error)
    return Location(frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else Location()
