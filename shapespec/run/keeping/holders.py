"""Finding the variable that holds more after every step, and the line that makes it grow."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

from shapespec.report.locations import is_user_file
from shapespec.run.loaders import frames

_MAX_OBJECTS, _MAX_DEPTH, _MAX_ITEMS, _MAX_NODES = 20_000, 5, 256, 100_000
_CONTAINERS = list, deque, dict, set
_OPAQUE = str, bytes, int, float, type, type(None), ModuleType, FunctionType


@dataclass(eq=False)
class Holder:
    """A place where the job may keep arrays. `names` lead to it, as `("self", "outputs")` do."""

    names: tuple[str, ...]
    read: Callable[[], Any]

    def size(self) -> int:
        """Its items, or else an array's bytes and the nodes of the graph behind it."""
        value = self.read()
        if isinstance(value, (*_CONTAINERS, tuple)):
            return len(value)
        return _bytes_of(value) + _graph_size(value) if _is_array(value) else 0

    def newest_bytes(self, growth: int) -> tuple[int, bool]:
        """The device memory in what it has just gained, and whether that holds a graph too."""
        value = self.read()
        if _is_array(value):
            return (growth if _bytes_of(value) else 0), _graph_size(value) > 0
        items = value.values() if isinstance(value, dict) else value
        newest = items if isinstance(items, set) else reversed(items)
        arrays = [array for item in islice(newest, growth) for array in _arrays_in(item)]
        return sum(map(_bytes_of, arrays)), any(getattr(x, "grad_fn", None) for x in arrays)


def holders() -> dict[tuple[int, str], Holder]:
    """The containers and arrays within reach of the running frames, by their owner and name."""
    found: dict[tuple[int, str], Holder] = {}
    pending: deque[tuple[Any, tuple[str, ...], bool, int]] = deque()
    seen: set[int] = set()

    def meet(
        owner: object, name: str, value: Any, holder: Holder, is_users: bool, depth: int
    ) -> None:
        if isinstance(value, _OPAQUE) or id(value) in seen:
            return
        if is_users and (isinstance(value, (*_CONTAINERS, tuple)) or _is_array(value)):
            found[id(owner), name] = holder
        if not _is_array(value) and depth < _MAX_DEPTH:
            seen.add(id(value))
            pending.append((value, holder.names, is_users, depth + 1))

    running = [(is_user_file(f.f_code.co_filename), f) for f in frames.outside_frames()]
    for is_users, frame in sorted(running, key=lambda pair: not pair[0]):
        for name, value in frames.variables(frame).items():
            if (is_users or name == "self") and not name.startswith("__"):
                meet(frame, name, value, Holder((name,), _variable(frame, name)), is_users, 0)
    while pending and len(seen) < _MAX_OBJECTS:
        owner, names, is_users, depth = pending.popleft()
        if isinstance(owner, (dict, list, tuple)):
            parts = owner.items() if isinstance(owner, dict) else enumerate(owner)
            for key, value in islice(parts, _MAX_ITEMS):
                meet(owner, str(id(key)), value, Holder(names, _item(owner, key)), is_users, depth)
        elif isinstance(members := getattr(owner, "__dict__", None), dict):
            is_users = _is_users_class(type(owner))
            for name, value in list(members.items()):
                holder = Holder((*names[-1:], name), _item(members, name))
                meet(owner, name, value, holder, is_users, depth)
    return found


class GrowthTrace:
    """Watches the user's lines until one of them makes a holder grow, and then calls `found`."""

    def __init__(
        self, holder: Holder, found: Callable[[list[tuple[FrameType, int]]], None]
    ) -> None:
        self._holder, self._found = holder, found
        self._size = holder.size()
        self._lines: dict[FrameType, int] = {}
        self._outer = sys.gettrace()
        self._traced = [(frame, frame.f_trace) for frame in frames.user_frames()]
        self.is_on = True
        for frame, _ in self._traced:
            frame.f_trace, self._lines[frame] = self._on_line, frame.f_lineno
        sys.settrace(self._on_call)

    def close(self) -> None:
        if self.is_on:
            self.is_on = False
            if sys.gettrace() == self._on_call:
                sys.settrace(self._outer)
            for frame, trace in self._traced:
                if frame.f_trace == self._on_line:
                    frame.f_trace = trace
            self._traced, self._lines = [], {}

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        return self._on_line if is_user_file(frame.f_code.co_filename) else None

    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        if not self.is_on:
            return None
        before, self._size = self._size, self._holder.size()
        if self._size > before and frame in self._lines:
            stack = [(f, self._lines.get(f, f.f_lineno)) for f in frames.user_frames()]
            self._found(stack)  # before closing: `frames.variables` must know that we are tracing
            self.close()
            return frame.f_trace
        self._lines[frame] = frame.f_lineno
        if event == "return":
            del self._lines[frame]
        return self._on_line


def _variable(frame: FrameType, name: str) -> Callable[[], Any]:
    return lambda: frames.variables(frame).get(name)


def _item(owner: Any, key: Any) -> Callable[[], Any]:
    def read() -> Any:
        if isinstance(owner, dict):
            return owner.get(key)
        return owner[key] if key < len(owner) else None

    return read


def _is_users_class(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    is_record = cls.__module__ in ("types", "argparse", "__main__")
    return is_record or cls.__module__ not in sys.modules or (bool(file) and is_user_file(file))


def _is_array(value: object) -> bool:
    return hasattr(type(value), "shape") and hasattr(type(value), "nbytes")


def _bytes_of(array: Any) -> int:
    try:
        return 0 if str(getattr(array, "device", "cpu")) == "cpu" else int(array.nbytes)
    except (RuntimeError, TypeError):  # a sparse tensor, or an array that was donated
        return 0


def _graph_size(array: object) -> int:
    nodes = [node] if (node := getattr(array, "grad_fn", None)) else []
    seen = set(nodes)
    while nodes and len(seen) < _MAX_NODES:
        fresh = {earlier for earlier, _ in nodes.pop().next_functions if earlier} - seen
        seen |= fresh
        nodes += fresh
    return len(seen)


def _arrays_in(value: Any, depth: int = 0) -> Iterator[Any]:
    if _is_array(value):
        yield value
    elif depth < _MAX_DEPTH and not isinstance(value, _OPAQUE):
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        parts = value if isinstance(value, (list, tuple)) else fields.values()
        for part in islice(parts, 16 * _MAX_ITEMS):
            yield from _arrays_in(part, depth + 1)
