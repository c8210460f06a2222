"""Finding the variables that hold more after every turn, and the lines that make them grow."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import reduce
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from shapespec.core.objects import has_array_class, members_of
from shapespec.core.walking import breadth_first
from shapespec.report.locations import Location, is_user_file
from shapespec.run.job import frames
from shapespec.run.job.probes import probes_in
from shapespec.run.job.user_code import is_user_class
from shapespec.run.keeping.weights import size_of
from shapespec.run.kernel.tracing import trace_user_code

_MAX_OBJECTS, _MAX_DEPTH, _MAX_ITEMS = 20_000, 5, 256
_DICTS = dict, OrderedDict  # a module has a dozen empty ones for its hooks
_OPAQUE = str, bytes, int, float, type, type(None), ModuleType, FunctionType


class Holder(NamedTuple):
    """The way to a place where the job may keep arrays. It keeps none of them alive itself."""

    code: CodeType
    keys: tuple[str | int, ...]  # a variable of that code, then attributes, keys and indices

    def reader(self) -> Callable[[], Any]:
        """It reads from the frame that runs the code now, and gives None if the way is gone."""
        running = [frame for frame in frames.outside_frames() if frame.f_code is self.code]
        return lambda: reduce(_member, self.keys, frames.variables(running[-1]) if running else {})


_Step = tuple[Holder, Any, bool]  # with its value, and whether a size there counts


def sizes() -> dict[Holder, int]:
    """Of the containers and arrays within reach of the running frames.

    A library's own are left out, as it may bound them unseen, but not those in a loop of its that
    we follow, nor those of a module such as a metric.
    """
    roots: list[_Step] = []
    running = [(is_user_file(f.f_code.co_filename), f) for f in frames.outside_frames()][::-1]
    for is_users, frame in sorted(running, key=lambda pair: not pair[0]):
        is_followed = is_users or probes_in(frame.f_code) is not None
        for name, value in (frames.variables if is_users else frames.locals_of)(frame).items():
            if (is_followed or name == "self") and not name.startswith("__"):
                roots.append((Holder(frame.f_code, (name,)), value, is_followed))
    steps = breadth_first(roots, _further, key=lambda step: id(step[1]), limit=_MAX_OBJECTS)
    return {
        holder: size
        for holder, value, counts in steps
        if counts and ((size := size_of(value)) or type(value) in (list, deque, dict))
    }


def _further(step: _Step) -> Iterator[_Step]:
    holder, value, counts = step
    kind = type(value)
    if len(holder.keys) > _MAX_DEPTH or issubclass(kind, _OPAQUE) or has_array_class(value):
        return
    if not issubclass(kind, (dict, list, tuple)):
        is_local = len(holder.keys) == 1 and not is_user_file(holder.code.co_filename)
        counts = (counts and is_local) or _is_open(kind)
    for key, part in members_of(value, _MAX_ITEMS).items():
        if type(key) in (str, int) and not (type(part) in _DICTS and not part):
            yield Holder(holder.code, (*holder.keys, key)), part, counts


def _member(owner: Any, key: str | int) -> Any:
    return (owner if issubclass(type(owner), dict) else members_of(owner, _MAX_ITEMS)).get(key)


def _is_open(cls: type) -> bool:
    is_record = cls.__module__ in ("types", "argparse")
    return is_record or hasattr(cls, "forward") or is_user_class(cls)


class GrowthTrace:
    """While open, notes in `lines` the first line of the user's that adds to each holder."""

    def __init__(self, holders: list[Holder], lines: dict[Holder, Location]) -> None:
        self._readers, self._found = {holder: holder.reader() for holder in holders}, lines
        self._sizes = {holder: size_of(read()) for holder, read in self._readers.items()}
        self._lines = {frame: frame.f_lineno for frame in frames.user_frames()}
        self._tracing = ExitStack()
        trace_user_code(self._tracing, lambda _: self._on_line, self._lines)

    def close(self) -> None:
        self._tracing.close()
        self._lines, self._readers = {}, {}

    def _on_line(self, frame: FrameType, event: str, _: object) -> None:
        for holder, read in list(self._readers.items()):
            before, self._sizes[holder] = self._sizes[holder], size_of(read())
            if self._sizes[holder] > before and frame in self._lines:
                self._found[holder] = Location(frame.f_code.co_filename, self._lines[frame])
                del self._readers[holder]
        if not self._readers:
            self.close()
        elif event == "return":
            self._lines.pop(frame, None)
        else:
            self._lines[frame] = frame.f_lineno
