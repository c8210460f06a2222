"""Jitted and compiled functions that a real run would compile again and again."""

from __future__ import annotations

import ast
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from shapespec.core.struct import ShapeDtypeStruct
from shapespec.report.locations import Location, is_user_file, user_location
from shapespec.run.job.loops import UNREADABLE, parse_file
from shapespec.run.kernel.events import Compilation, Conclude, JitCall
from shapespec.run.kernel.session import Session

# A short last batch, an evaluation size and a weak type in step one each cost one honest compile.
_TOO_MANY = 5
_TOO_MANY_IN_A_ROW = 4
_MAX_KEPT = 17
_BUCKET = 8  # recurring multiples of this, like powers of two, were padded on purpose
_MAX_SITES = 4096
_PHASE = 10  # so many steps after the last compile, a trial or a phase of its own has begun
_SIZES = re.compile(r"size mismatch at index \d+\. expected \d+, actual (\d+)")
_NAME = re.compile(r"\W*(?:tensor ')?(?:\w+\()*(?:[\w\[\]']+\.)*([A-Za-z_]\w*)")


def listen(session: Session) -> None:
    recompiles = _Recompiles(session)
    session.events.on(JitCall, recompiles.note_call)
    session.events.on(Compilation, recompiles.note_compilation)
    session.events.at(Conclude, recompiles.report)


@dataclass
class _Compile:
    program: object
    tree: Hashable
    arrays: Mapping[str, Any]
    statics: dict[str, str]
    function: int  # the same number for the same object
    step: int


@dataclass
class _CallSite:
    name: str
    calls: int = 0
    compiles: list[_Compile] = field(default_factory=list)
    in_training: bool = False
    last_function: Callable[[], object] = lambda: None


class _Recompiles:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._sites: dict[tuple[str, Location], _CallSite] = {}
        # By the function and the guard without its numbers: the text of each step's failure.
        self._failures: dict[Hashable, dict[int, str]] = defaultdict(dict)
        self._warnings: dict[Hashable, tuple[Compilation, str]] = {}

    def note_call(self, call: JitCall) -> None:
        key = call.source, user_location()
        if key not in self._sites and len(self._sites) >= _MAX_SITES:
            return
        site = self._sites.setdefault(key, _CallSite(call.name))
        site.calls += 1
        site.in_training |= self._session.budget.steps > 0
        is_new = all(earlier.program is not call.program for earlier in site.compiles)
        if is_new and len(site.compiles) < _MAX_KEPT:
            statics = {name: _short(value) for name, value in call.statics().items()}
            is_same = site.compiles and site.last_function() is call.function
            function = site.compiles[-1].function if is_same else len(site.compiles)
            with suppress(TypeError):
                site.last_function = weakref.ref(call.function)
            facts = call.structure, call.arrays(), statics, function, self._session.budget.position
            site.compiles.append(_Compile(call.program, *facts))

    def note_compilation(self, event: Compilation) -> None:
        """Dynamo knows its limit. Below that, the same guard has to fail step after step."""
        if (guard := event.failed_guard) is None:
            return
        failures = self._failures[event.source, re.sub(r"(?<![\w\[])[\d.e-]*\d", "", guard)]
        failures[self._session.budget.position] = guard
        sizes = [int(size) for text in failures.values() for size in _SIZES.findall(text)]
        is_padded = bool(sizes) and sum(size % _BUCKET > 0 for size in sizes) <= 1
        # A guard with few values, as on the grad mode, fails beside whatever has really changed.
        keeps_changing = len(set(failures.values())) >= _TOO_MANY
        if event.passed_limit is not None:
            outcome = f"passes the limit of {event.passed_limit} compiles, and then runs uncompiled"
        elif keeps_changing and not is_padded and not _are_phases([*failures]):
            outcome = "compiles again and again"
        else:
            return
        self._warnings[event.source] = event, f"`{event.name}` {outcome}: {guard}"

    def report(self) -> None:
        for event, message in self._warnings.values():
            is_size = " mismatch at index " in str(event.failed_guard)
            help = "pad to a few sizes, or let that size be dynamic"
            help = help if is_size else "keep that the same, or pass a number as a tensor"
            notes, where = _changed_at(event), event.called_at
            self._session.add(
                "warning", "recompile", message, notes=notes, help=help, location=where
            )
        for (_, where), site in self._sites.items():
            count = len(site.compiles)
            if count < (_TOO_MANY_IN_A_ROW if count == site.calls else _TOO_MANY):
                continue
            if (
                self._session.budget.steps and not site.in_training
            ):  # such as one initialiser a layer
                continue
            starts = {each.function: each.step for each in reversed(site.compiles)}
            if len(starts) > 1 and _are_phases(sorted(starts.values())):
                site.compiles = [x for x in site.compiles if x.function == max(starts)]
                if len(site.compiles) < _TOO_MANY:
                    continue
            cause = _cause(site.compiles, site.calls)
            if cause is not None:
                times = f"{'at least ' if count == _MAX_KEPT else ''}{count} times"
                message = f"`{site.name}` compiles {times} in {site.calls} calls: {cause[0]}"
                self._session.add("warning", "recompile", message, help=cause[1], location=where)


def _are_phases(steps: Sequence[int]) -> bool:
    """Whether each compile is followed by enough training to be worth it."""
    return all(later - earlier >= _PHASE for earlier, later in pairwise(steps))


def _changed_at(event: Compilation) -> tuple[str, ...]:
    """The statements that assign, again and again, to the name that a guard reads."""
    name, places = _NAME.match(event.failed_guard or ""), list[Location]()
    for file in dict.fromkeys(filter(None, [event.called_at.file, event.file])):
        with suppress(*UNREADABLE):
            nodes = ast.walk(parse_file(file)) if name and is_user_file(file) else ()
            repeating = (x for x in nodes if isinstance(x, ast.For | ast.While | ast.FunctionDef))
            outer = (x for x in repeating if getattr(x, "name", None) != "__init__")
            places += (
                Location(file, node.lineno)
                for each in outer
                for node in ast.walk(each)
                if isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store)
                if name and getattr(node, "attr", getattr(node, "id", None)) == name[1]
                if isinstance(node, ast.Attribute) == (f".{name[1]}" in name[0])
            )
    briefs = [place.brief for place in sorted(set(places))]
    return (f"`{name[1]}` is set at {_listed(briefs)}",) if name and briefs else ()


def _short(value: object) -> str:
    plain = isinstance(value, (int, float, str, tuple, type(None)))
    return repr(value)[:40] if plain else f"<{type(value).__name__} at {id(value):#x}>"


def _listed(values: Sequence[object]) -> str:
    return ", ".join(map(str, values[:4])) + (", ..." if len(values) > 4 else "")


def _cause(compiles: list[_Compile], calls: int) -> tuple[str, str] | None:
    """What varies and what to do about it; None for a few padded sizes."""
    specs = {
        name: [ShapeDtypeStruct(c.arrays[name].shape, c.arrays[name].dtype) for c in compiles]
        for name in compiles[0].arrays
        if all(name in c.arrays for c in compiles)
    }
    varied = {name: [*dict.fromkeys(seen)] for name, seen in specs.items()}
    statics = {
        name: [*dict.fromkeys(c.statics.get(name) for c in compiles)]
        for name in compiles[0].statics
    }
    array = max(varied, key=lambda name: len(varied[name]), default=None)
    static = max(statics, key=lambda name: len(statics[name]), default=None)
    shapes = varied[array] if array is not None else []
    if static is not None and len(statics[static]) > max(len(shapes), 2):
        message = f"the static argument `{static}` varies: {_listed(statics[static])}"
        return message, "pass it as an ordinary argument, or keep it the same"
    if len(shapes) > 2:
        recur = len(compiles) < max(calls, _TOO_MANY)
        if len(compiles) < _MAX_KEPT and _is_bucketed(shapes, _BUCKET if recur else None):
            return None
        message = f"`{array}` varies: {_listed(shapes)}"
        return message, "pad to a fixed size, or to a few bucket sizes, and mask the padding"
    if len({c.tree for c in compiles}) > 2:
        message = "the structure of its arguments varies, or a static field in them"
        return message, "keep keys, lengths and static fields the same from call to call"
    if len({(*c.arrays.values(), *c.statics.values()) for c in compiles}) > len(compiles) // 2:
        return None  # a few honest causes have added up
    return "it is a new function each time", "call jax.jit once, outside the loop"


def _is_bucketed(specs: list[ShapeDtypeStruct], multiple: int | None) -> bool:
    if len({spec.ndim for spec in specs}) > 1:
        return False
    axes = (set(sizes) for sizes in zip(*(spec.shape for spec in specs), strict=True))
    uneven = [
        size
        for sizes in axes
        if len(sizes) > 2
        for size in map(int, sizes)
        if size.bit_count() > 1 and (multiple is None or size % multiple)
    ]
    return len(uneven) <= 1  # the last batch may be short
