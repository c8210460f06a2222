"""What the running frames say about a loader: its name, and how its batches are asked for."""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from shapespec import integrations
from shapespec.report.locations import PACKAGE_ROOT, is_user_file
from shapespec.run.kernel.session import current_session

Stack = tuple[tuple[CodeType, int], ...]  # innermost first

_GENERIC_NAMES = {"loader", "dataloader", "data_loader", "dl", "data", "it", "iterable", "_"}
_MAX_MEMBERS = 64
_OWN_REFERENCES = 3  # the frame's, a variable's and that of the argument


def outside_frames() -> Iterator[FrameType]:
    """The running frames that aren't ours, innermost first, as far as the dry run's start."""
    session = current_session()
    entry = session and session.entry_frame
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not entry:
        if not frame.f_code.co_filename.startswith(PACKAGE_ROOT):
            yield frame
        frame = frame.f_back


def user_frames() -> list[FrameType]:
    return [frame for frame in outside_frames() if is_user_file(frame.f_code.co_filename)]


def current_stack() -> Stack:
    return tuple((frame.f_code, frame.f_lineno) for frame in outside_frames())


def user_stack() -> Stack:
    return tuple((frame.f_code, frame.f_lineno) for frame in user_frames())


def is_generator(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR)


def variables(frame: FrameType) -> dict[str, Any]:
    """A frame's globals and locals."""
    return {**frame.f_globals, **locals_of(frame)}


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame keeps the dict that it gave, which would keep tensors alive."""
    local, code = frame.f_locals, frame.f_code
    found = dict(local)
    is_snapshot = type(local) is dict and code.co_flags & inspect.CO_OPTIMIZED
    # A further reference is the job's, from `locals()`. A trace function's edits are written back.
    if is_snapshot and sys.getrefcount(local) <= _OWN_REFERENCES and not sys.gettrace():
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            local.pop(name, None)
    return found


def name_of(loader: object) -> str | None:
    """The user's most telling variable that holds a loader or a wrapper of it."""
    names = [name for frame in user_frames() for name in _names_in(variables(frame), loader)]
    telling = (name for name in names if name.rpartition(".")[2].lower() not in _GENERIC_NAMES)
    return next(telling, names[0] if names else None)


def _names_in(found: dict[str, Any], loader: object) -> Iterator[str]:
    members = dict(_attributes(found.get("self"), "self."))
    for name, value in (found | members).items():
        if type(value) is dict and len(value) <= _MAX_MEMBERS:
            yield from (f"{name}[{key!r}]" for key, item in value.items() if _holds(item, loader))
        elif _holds(value, loader) and name != "self" and not name.startswith("."):
            yield name


def _attributes(owner: object, prefix: str) -> Iterator[tuple[str, Any]]:
    yield from ((prefix + name, value) for name, value in getattr(owner, "__dict__", {}).items())


def _holds(value: object, loader: object) -> bool:
    return value is loader or integrations.first_answer("wrapped_loader", value) is loader


def asking_frame() -> FrameType | None:
    """The user's frame that asks for a batch, through nothing but iterators. None in a trainer."""
    frame = next((frame for frame in outside_frames() if not _passes_on(frame.f_code)), None)
    return frame if frame is not None and is_user_file(frame.f_code.co_filename) else None


def _passes_on(code: CodeType) -> bool:
    return is_generator(code) or code.co_name == "__next__"


def is_comprehension(code: CodeType) -> bool:
    return code.co_name in ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")


def is_in_for(frame: FrameType) -> bool:
    """Whether a `for` statement is fetching its next item."""
    code = frame.f_code
    return dis.opname[code.co_code[frame.f_lasti]] == "FOR_ITER" and not is_comprehension(code)


def is_calling_next(frame: FrameType) -> bool:
    return frame.f_lasti in _next_calls(frame.f_code)


def expects_an_end() -> bool:
    """Whether the code that is asking for a batch would cope with there being no more."""
    for frame in outside_frames():
        code = frame.f_code
        if "StopIteration" in code.co_names:
            if not is_generator(code):
                return True
        elif code.co_name != "__next__" and _next_calls(code).get(frame.f_lasti) is False:
            return False
        if not _passes_on(code):
            return True
    return True


@lru_cache(maxsize=256)
def _next_calls(code: CodeType) -> dict[int, bool]:
    """The offsets of the instructions that call `next`, and whether each gives a default."""
    steps = list(dis.get_instructions(code))
    calls: dict[int, bool] = {}
    loads = [s for s in steps if s.opname.startswith("LOAD") and s.argval in ("next", "__next__")]
    for step, following in pairwise(steps):
        if step.opname in ("PRECALL", "CALL") and any(_is_callee(load, step) for load in loads):
            calls |= dict.fromkeys(range(step.offset, following.offset), step.arg == 2)
    return calls


def _is_callee(load: dis.Instruction, call: dis.Instruction) -> bool:
    if load.positions is None or call.positions is None:
        return False
    return load.positions[::2] == call.positions[::2]  # they start at the same line and column
