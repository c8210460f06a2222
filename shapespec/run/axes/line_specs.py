"""The spec of each array that a line of the user's assigns or returns, for `shapespec shapes`."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from shapespec.core.trees import format_path, is_array, split_node
from shapespec.report.locations import Location
from shapespec.run.axes.graph import WantsVertices
from shapespec.run.axes.safety import never_failing
from shapespec.run.axes.sightings import Sighting, Sightings
from shapespec.run.axes.signatures import (
    RESULT,
    Constructions,
    SeenCall,
    SeenFunction,
    declared_names,
)
from shapespec.run.job.array_probes import ASSIGN, CALL, RETURN
from shapespec.run.job.frames import locals_of
from shapespec.run.job.statements import assigned, assignments_in
from shapespec.run.kernel.events import Backward, Batch, Finish
from shapespec.run.kernel.session import Session

_MAX_ITEMS, _MAX_DEPTH = 8, 2  # of a container
_MAX_SHAPES = 64  # of one name on one line
_MAX_NAMED = 3  # sightings of one shape, before the first backward pass and again after it
_MAX_LOOKS = 128  # at one line; after that only one in as many, until a batch has new sizes
_MAX_LISTED = 3
_MAX_LOADERS = 32
_SCALARS = (int, float, bool, str, type(None))


@dataclass
class _Form:
    """The arrays of one dtype and rank under one name on one line."""

    shapes: dict[tuple[Any, ...], list[Sighting]] = field(default_factory=dict)
    doubtful: set[int] = field(default_factory=set)  # axes whose size may come from a skip


class LineSpecs:
    def __init__(self, session: Session) -> None:
        self._session, self._sightings = session, Sightings(session.events)
        self._lines: dict[tuple[str, int, str], dict[tuple[object, int], _Form]] = {}
        self._functions: dict[CodeType, SeenFunction] = {}
        self._constructions: Constructions = {}
        self._calls: dict[int, SeenCall | None] = {}  # by the id of a running frame
        self._counts: dict[object, int] = {}
        self._sure_sizes: set[object] = {0, 1}
        self._looks: dict[object, int] = {}
        self._batch_shapes: set[object] = set()
        self._loaders = 0
        session.events.answer(WantsVertices, self._wants_vertices)
        session.events.on(Batch, self._note_batch)
        session.events.at(Backward, self._name_again)
        session.events.at(Finish, self._report)

    def note(self, event: str, line: int, value: object) -> None:
        """The listener of `array_probes`."""
        if threading.get_ident() != self._session.owner[1]:
            return
        frame = sys._getframe(2)
        key = id(frame.f_code), line, event
        looks = self._looks[key] = self._looks.get(key, 0) + 1
        if looks > _MAX_LOOKS and looks % _MAX_LOOKS:
            if event != ASSIGN:
                self._calls.pop(id(frame), None)
            return
        with never_failing():
            if event == CALL:
                self._enter(frame, line)
            elif event != ASSIGN:
                self._leave(frame, event, line, value)
            elif statement := assignments_in(frame.f_code.co_filename).get(line):
                for name, each in assigned(statement, frame):
                    self._add(frame, line, name, each)
                locals_of(frame)  # which lets go of the frame's copy of its variables

    def _enter(self, frame: FrameType, line: int) -> None:
        if (function := self._functions.get(code := frame.f_code)) is None:
            is_in_script = frame.f_globals.get("__name__") == "__main__"
            function = SeenFunction(code, line, {}, self._constructions, is_in_script)
            self._functions[code] = function
            function.declared = declared_names(code, frame.f_globals)
        self._calls[id(frame)] = function.enter(locals_of(frame), frame.f_globals, self._sightings)

    def _leave(self, frame: FrameType, event: str, line: int, value: object) -> None:
        function = self._functions.get(frame.f_code)
        for seen in self._add(frame, line, event, value):
            declared = function.declared.get(RESULT, ()) if function and is_array(value) else ()
            seen.declared = declared if len(declared) == len(seen.shape) else ()
        if function and event == RETURN and (call := self._calls.pop(id(frame), None)):
            function.leave(call, value, self._sightings)

    def _add(self, frame: FrameType, line: int, name: str, value: object) -> list[Sighting]:
        file, added = frame.f_code.co_filename, []
        for path, array in _arrays(value, name, 0):
            shape, forms = tuple(array.shape), self._lines.setdefault((file, line, path), {})
            form = forms.setdefault((array.dtype, len(shape)), _Form())
            if self._session.budget.first_skip is None or self._has_sure_arguments(frame):
                self._sure_sizes.update(shape)
            form.doubtful.update(n for n, size in enumerate(shape) if size not in self._sure_sizes)
            key = id(form), shape
            is_kept = shape in form.shapes or len(form.shapes) < _MAX_SHAPES
            if is_kept and self._counts.get(key, 0) < _MAX_NAMED:
                self._counts[key] = self._counts.get(key, 0) + 1
                added.append(self._sightings.of(array, Location(file, line)))
                form.shapes.setdefault(shape, []).append(added[-1])
        return added

    def _has_sure_arguments(self, frame: FrameType) -> bool:
        """A function that was only given arrays of sure sizes has skipped nothing."""
        call = self._calls.get(id(frame))
        shapes = [seen.shape for _, seen in call.arrays()] if call else []
        return bool(shapes) and all(self._sure_sizes.issuperset(shape) for shape in shapes)

    def _note_batch(self, event: Batch) -> None:
        for _, array in _arrays(event.batch, "batch", 0):
            self._sure_sizes.update(shape := tuple(array.shape))
            if shape not in self._batch_shapes and len(self._batch_shapes) < _MAX_SHAPES:
                self._batch_shapes.add(shape)
                self._looks.clear()

    def _name_again(self) -> None:
        if not self._session.budget.backwards:
            self._counts.clear()
            self._looks.clear()

    def _wants_vertices(self, _: object) -> bool:
        self._loaders += 1
        return self._loaders < _MAX_LOADERS

    def _report(self) -> None:
        details = self._session.report.details
        with never_failing():
            self._sightings.name_waiting()
        details["shapes"] = [
            {"file": file, "line": line, "name": name, **_described(list(forms.values()))}
            for (file, line, name), forms in sorted(self._lines.items(), key=lambda x: x[0][:2])
        ]
        with never_failing():
            functions = (function.described() for function in self._functions.values())
            details["functions"] = list(filter(None, functions))


def _arrays(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if type(value) in _SCALARS:
        return
    try:
        if is_array(value):
            yield name, value
            return
        is_long = isinstance(value, list | tuple | dict) and len(value) > _MAX_ITEMS
        is_walked = isinstance(value, list | tuple | dict) or hasattr(value, "__dataclass_fields__")
        parts = split_node(value) if is_walked and not is_long and depth < _MAX_DEPTH else None
    except Exception:  # such as a lazy or a nested tensor, which has no shape to give
        return
    if parts is not None and len(parts[0]) <= _MAX_ITEMS and not callable(value):
        for key, item in zip(parts[0], parts[1], strict=True):
            yield from _arrays(item, format_path((key,), name), depth + 1)


def _described(forms: list[_Form]) -> dict[str, Any]:
    """An axis without a name that varies is named after its position."""
    texts, varying = [], dict[str, str]()
    for form in forms:
        sightings = [seen for same in form.shapes.values() for seen in same]
        if not sightings:
            continue
        named = [
            seen.declared or seen.names for seen in sightings if seen.is_named or seen.declared
        ]
        places: dict[tuple[Any, ...], str] = {}
        axes = []
        for axis, sizes in enumerate(zip(*form.shapes, strict=True)):
            distinct = sorted(set(sizes), key=lambda n: (type(n) is not int, str(n).zfill(20)))
            told = {names[axis] for names in named}
            name = told.pop() if len(told) == 1 else None
            is_doubtful = name is None and axis in form.doubtful
            if len(distinct) > 1 or is_doubtful:
                unused = f"d{axis}" + "_" * sum(n.startswith(f"d{axis}") for n in varying)
                name = name or places.setdefault(sizes, unused)
                is_few = len(distinct) <= _MAX_LISTED
                listed = (
                    " or ".join(map(str, distinct)) if is_few else f"{distinct[0]}..{distinct[-1]}"
                )
                varying[name] = listed + " after a shortened loop" * is_doubtful
            axes.append(name or str(sizes[0]))
        texts.append(f"{sightings[0].dtype}[{', '.join(axes)}]")
    return {"spec": " | ".join(dict.fromkeys(texts)), "varying": varying}
