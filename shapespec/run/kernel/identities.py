"""Numbers for objects that, unlike `id`, are never used again, and keep nothing alive."""

from __future__ import annotations

import itertools
import weakref
from contextlib import suppress

_numbers = itertools.count(1)
_given: dict[int, int] = {}


def token_of(value: object) -> int:
    """An object that can't be weakly referenced, such as a list, gets its `id`."""
    key = id(value)
    if key not in _given:
        with suppress(TypeError):
            weakref.finalize(value, _given.pop, key, None).atexit = False
            _given[key] = next(_numbers)
    return _given.get(key, key)
