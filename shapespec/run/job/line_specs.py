"""The spec of each array that a line of the user's assigns or returns, for `shapespec shapes`."""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType
from typing import Any

from shapespec.contracts.dtype_sets import name_of_dtype
from shapespec.core.trees import format_path, is_array, split_node
from shapespec.run.job.statements import Progress, assigned
from shapespec.run.kernel.events import Finish
from shapespec.run.kernel.session import Session
from shapespec.run.kernel.tracing import Listener, trace_user_code

_MAX_ITEMS, _MAX_DEPTH = 8, 2  # of a container
_MAX_SHAPES = 64  # of one name on one line
_MAX_LISTED = 3
_SCALARS = (int, float, bool, str, type(None))

_Form = tuple[str, int]  # a dtype and a rank
_Seen = dict[_Form, dict[tuple[Any, ...], None]]


def install(session: Session) -> None:
    seen: dict[tuple[str, int, str], _Seen] = {}

    def note(frame: FrameType, line: int, name: str, value: object) -> None:
        for path, array in _arrays(value, name, 0):
            forms = seen.setdefault((frame.f_code.co_filename, line, path), {})
            shapes = forms.setdefault((name_of_dtype(array.dtype), len(array.shape)), {})
            if len(shapes) < _MAX_SHAPES:
                shapes[tuple(array.shape)] = None

    def begin(frame: FrameType) -> Listener | None:
        if frame.f_code.co_name.endswith("comp>"):
            return None
        progress = Progress(frame)

        def on_event(frame: FrameType, event: str, value: object) -> None:
            if (statement := progress.ended(frame, event)) is not None:
                for name, each in assigned(statement, frame):
                    note(frame, statement.lineno, name, each)
            is_result = event == "return" and type(value) not in _SCALARS
            if is_result and frame.f_code.co_name not in ("<lambda>", "<genexpr>"):
                note(frame, _first_line(frame), "return", value)

        return on_event

    def report() -> None:
        session.report.details["shapes"] = [
            {"file": file, "line": line, "name": name, **_described(forms)}
            for (file, line, name), forms in sorted(seen.items(), key=lambda item: item[0][:2])
        ]

    trace_user_code(session.patches, begin)
    session.events.at(Finish, report)


def _first_line(frame: FrameType) -> int:
    positions = frame.f_code.co_positions()
    line = next((p[0] for n, p in enumerate(positions) if n == frame.f_lasti // 2), None)
    return line or frame.f_lineno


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


def _described(forms: _Seen) -> dict[str, Any]:
    """An axis that varies is named after its position, and axes that vary together alike."""
    texts, varying = [], dict[str, str]()
    for (dtype, _), shapes in forms.items():
        names: dict[tuple[Any, ...], str] = {}
        for axis, sizes in enumerate(columns := list(zip(*shapes, strict=True))):
            distinct = sorted(
                set(sizes), key=lambda size: (type(size) is not int, str(size).zfill(20))
            )
            if len(distinct) == 1:
                names[sizes] = str(sizes[0])
            elif sizes not in names:
                names[sizes] = f"d{axis}" + "_" * sum(n.startswith(f"d{axis}") for n in varying)
                is_few = len(distinct) <= _MAX_LISTED
                listed = " or ".join(map(str, distinct))
                varying[names[sizes]] = listed if is_few else f"{distinct[0]}..{distinct[-1]}"
        texts.append(f"{dtype}[{', '.join(names[sizes] for sizes in columns)}]")
    return {"spec": " | ".join(texts), "varying": varying}
