"""Jitted functions that a real run would compile again and again."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shapespec.core.struct import ShapeDtypeStruct
from shapespec.report.locations import Location, user_location
from shapespec.run.kernel.events import Conclude, JitCall
from shapespec.run.kernel.session import Session

# A short last batch, an evaluation size and a weak type in step one each cost one honest compile.
_TOO_MANY = 5
_TOO_MANY_IN_A_ROW = 4
_MAX_KEPT = 17
_BUCKET = 8  # recurring multiples of this, like powers of two, were padded on purpose
_MAX_SITES = 4096


def listen(session: Session) -> None:
    recompiles = _Recompiles(session)
    session.events.on(JitCall, recompiles.note_call)
    session.events.at(Conclude, recompiles.report)


@dataclass
class _Compile:
    program: object
    tree: Hashable
    arrays: Mapping[str, Any]
    statics: dict[str, str]


@dataclass
class _CallSite:
    name: str
    calls: int = 0
    compiles: list[_Compile] = field(default_factory=list)
    in_training: bool = False


class _Recompiles:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._sites: dict[tuple[str, Location], _CallSite] = {}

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
            site.compiles.append(_Compile(call.program, call.structure, call.arrays(), statics))

    def report(self) -> None:
        for (_, where), site in self._sites.items():
            count = len(site.compiles)
            if count < (_TOO_MANY_IN_A_ROW if count == site.calls else _TOO_MANY):
                continue
            if (
                self._session.budget.steps and not site.in_training
            ):  # such as one initialiser a layer
                continue
            cause = _cause(site.compiles, site.calls)
            if cause is not None:
                times = f"{'at least ' if count == _MAX_KEPT else ''}{count} times"
                message = f"`{site.name}` compiles {times} in {site.calls} calls: {cause[0]}"
                self._session.add("warning", "recompile", message, help=cause[1], location=where)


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
