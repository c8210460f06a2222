"""Whether a file that late code misses may be one that a skipped step would have written."""

from __future__ import annotations

import os
import re
from contextlib import suppress

_DIGITS = re.compile(r"(\d{1,30})")
_OF_A_PATH_THAT_EXISTS = (IsADirectoryError, NotADirectoryError, PermissionError)


def may_be_skipped(error: OSError) -> bool:
    if isinstance(error, _OF_A_PATH_THAT_EXISTS):
        return False
    if not isinstance(error.filename, str | os.PathLike):
        return _has_number(str(error.filename or error))
    path = str(os.fspath(error.filename))
    is_misnamed = isinstance(error, FileNotFoundError) and _has_other_name(path)
    return _has_number(path) and not _lacks_folder(path) and not is_misnamed


def _lacks_folder(path: str) -> bool:
    """Whether it is the folder that is missing, which no visited step has made either."""
    folder = os.path.dirname(path)
    is_fixed = bool(folder) and not _DIGITS.search(os.path.basename(folder))
    return is_fixed and not os.path.isdir(folder)


def _has_number(path: str) -> bool:
    """A name without a number is the same in each step, so a visit would have written it."""
    parts = path.split(os.sep)
    is_in_folder = len(parts) > 1 and not os.path.isdir(os.sep.join(parts[:-1]))
    return bool(_DIGITS.search("".join(parts[-2:] if is_in_folder else parts[-1:])))


def _has_other_name(path: str) -> bool:
    """Whether the step in its name was run and wrote `500.pt`, where `500.pth` is asked for."""
    folder, name = os.path.split(os.path.abspath(path))
    while name and not os.path.isdir(folder):
        folder, name = os.path.split(folder)
    words, numbers = _parts(name)
    with suppress(OSError):
        beside = [_parts(each) for each in os.listdir(folder)]
        # Among names of one pattern, another file with this number says nothing.
        alike = [each for each in beside if each[0] == words]
        return bool(numbers) and any(own == numbers for _, own in alike or beside)
    return False


def _parts(name: str) -> tuple[list[str], list[int]]:
    parts = _DIGITS.split(name)
    return parts[::2], [int(each) for each in parts[1::2]]
