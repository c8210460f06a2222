"""Values that the job's running code holds, found by their type and size and never by name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from types import ModuleType

from shapespec.run.job import frames

_MAX_MEMBERS = 256


def nearby_values(depth: int = 2) -> Iterator[object]:
    """The constants and variables of the running frames, innermost first, and what they hold."""
    running = frames.user_frames()[:4]
    level: list[object] = [c for frame in running for c in frame.f_code.co_consts]
    for frame in running:
        level += reversed(frames.variables(frame).values())
    for _ in range(depth):
        yield from level
        level = [member for value in level for member in islice(_members(value), _MAX_MEMBERS)]
    yield from level


def _members(value: object) -> Iterator[object]:
    if isinstance(value, Mapping):
        return iter(dict.values(value) if isinstance(value, dict) else ())
    if isinstance(value, (list, tuple, set, frozenset)):
        return iter(value)
    if isinstance(value, (ModuleType, type)):
        return iter(())
    return iter(getattr(value, "__dict__", {}).values())
