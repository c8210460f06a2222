"""Stand-ins for values that a dry run does not know, such as the loss that a script logs.

Backends call `read_scalar`, `read_array`, `read_list` and `guess` when user code asks for a value.
Each records an assumption, or gives up where the value would decide a shape.
"""

from __future__ import annotations

import dis
import operator
import sys
from collections.abc import Callable, Mapping
from itertools import islice
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from shapespec.core.dtypes import is_float
from shapespec.core.errors import InconclusiveError
from shapespec.report.locations import PACKAGE_ROOT, Location, is_user_file
from shapespec.run.session import Session, current_session
from shapespec.run.source.branches import branch_at
from shapespec.run.source.flow import flow_from, takes_from

ValueRange = tuple[int, int]

FLOAT_STAND_IN = 0.5  # valid as a loss, a probability, a divisor and under a logarithm
_COMPARE_OP = dis.opmap["COMPARE_OP"]
_LOOP_PATIENCE = 16  # guesses at one place, with no optimizer step between, before a loop is left
_DISPATCH_FILES = ("torch/_tensor.py", "torch/overrides.py", "torch/utils/_device.py")
_SHAPED_BY_VALUES = {np.nonzero, np.flatnonzero, np.argwhere, np.unique, np.compress, np.extract}
_SIZE_HELP = "derive the size from the shapes or from host data, or pad to a fixed size"


class StandInFloat(float):
    """A float whose comparisons are recorded as guesses, and whose arithmetic stays a stand-in."""

    __slots__ = ()


class StandInInt(int):
    """The same for an int."""

    __slots__ = ()


class StandInArray(np.ndarray[Any, np.dtype[Any]]):
    """A real array of made-up values, which turns unknown again when a framework takes it."""

    shape_is_guessed = False  # as that of `np.where(predictions)`: fine for a metric, and no more

    def __array_finalize__(self, source: Any) -> None:
        self.shape_is_guessed = getattr(source, "shape_is_guessed", False)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """A reduction gives a plain NumPy scalar, which JSON and `round` accept."""
        plain = array.view(np.ndarray)
        return (
            plain[()]
            if return_scalar or not plain.ndim
            else _as_stand_in(plain, self.shape_is_guessed)
        )

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(func, types, args, kwargs)
        selects = func in _SHAPED_BY_VALUES or (func is np.where and len(args) == 1)
        return _as_stand_in(result, selects or self.shape_is_guessed)

    def __bool__(self) -> bool:
        return guess("a stand-in array", default=bool(self.view(np.ndarray)))


STAND_IN_TYPES = (StandInFloat, StandInInt, StandInArray)


def _as_stand_in(value: Any, shape_is_guessed: bool) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_as_stand_in(item, shape_is_guessed) for item in value)
    if type(value) in (np.ndarray, StandInArray) and value.dtype.kind != "O":
        value = value.view(StandInArray)
        value.shape_is_guessed = shape_is_guessed
    return value


def require_known_shape(value: Any) -> None:
    """For a framework that is given a host array."""
    if isinstance(value, StandInArray) and value.shape_is_guessed:
        cannot_know("this array's shape comes from stand-ins for unknown values")


def cannot_know(message: str, help: str | None = _SIZE_HELP) -> NoReturn:
    """Give up on a value that would decide a shape."""
    error = InconclusiveError(message)
    session = current_session()
    if session is None:
        raise error
    session.give_up(error, help)


def read_scalar(
    kind: type, how: str, bounds: ValueRange | None = None, *, plain: bool = False
) -> Any:
    """A stand-in of type `kind` (float, int, bool or complex) for a read such as `.item()`.

    `plain` is for `float(x)` and `int(x)`, whose results can't record their own comparisons.
    """
    if kind is bool:
        return guess(how)
    _note_read(how, plain=plain)
    return _scalar(kind, bounds)


def read_array(
    shape: tuple[int, ...], dtype: np.dtype[Any], how: str, bounds: ValueRange | None = None
) -> StandInArray:
    _note_read(how, plain=True)
    value = FLOAT_STAND_IN if is_float(dtype) or dtype.kind == "c" else _integer(bounds)
    return np.full(shape, value, dtype).view(StandInArray)


def read_list(
    shape: tuple[int, ...], kind: type, how: str, bounds: ValueRange | None = None
) -> Any:
    _note_read(how)
    value = _scalar(kind, bounds)

    def nest(sizes: tuple[int, ...]) -> Any:
        if len(sizes) < 2:
            return [value] * sizes[0] if sizes else value
        return [nest(sizes[1:]) for _ in range(sizes[0])]

    return nest(shape)


def guess(what: str, *, likely: bool | None = None, default: bool = False) -> bool:
    """Pick a side of a branch on an unknown value: the one on which a healthy run goes on.

    `likely` is what the value is in a healthy run, as `isnan(loss)` is False.
    """
    session = _session_for(what)
    frame = _reading_frame()
    branch = branch_at(frame.f_code, frame.f_lasti)
    if likely is not None:
        choice = likely
    elif branch.raises is not None:
        choice = not branch.raises
    elif branch.ends_loop is not None and branch.keeps_best is None:
        site = frame.f_code, frame.f_lasti
        session.guesses[site] += 1
        choice = branch.ends_loop == (session.guesses[site] % _LOOP_PATIENCE == 0)
    elif branch.keeps_best is not None:
        choice = branch.keeps_best
    else:
        choice = default if branch.skips_ahead is None else not branch.skips_ahead
    session.assume(f"a branch on an unknown value ({what}) was taken as {choice}")
    session.guessed_lines.update((frame.f_code.co_filename, line) for line in branch.lines)
    return choice


def holds_stand_in(value: Any, depth: int = 3) -> bool:
    """Whether a value is a stand-in, or a container or slice with one near its start."""
    if isinstance(value, STAND_IN_TYPES):
        return True
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    elif isinstance(value, Mapping):
        value = tuple(islice(value.values(), 64))
    if depth and isinstance(value, (list, tuple)):
        return any(holds_stand_in(item, depth - 1) for item in value[:64])
    return False


def is_made_up(data: Any) -> bool:
    """Whether host data given to a framework comes from stand-ins, by its type or its source."""
    session = current_session()
    if session is None or not session.stand_ins:
        return False
    frame = _reading_frame()
    return holds_stand_in(data) or takes_from(frame.f_code, frame.f_lasti, session.stand_in_spans)


def _session_for(how: str) -> Session:
    session = current_session()
    if session is None:
        cannot_know(f"{how} needs the values of an abstract array", None)
    return session


def _note_read(how: str, *, plain: bool = False) -> None:
    session = _session_for(how)
    session.stand_ins += 1
    frame: FrameType | None = _reading_frame()
    # What this library reads is what other ranks sent it, such as a pickle in a tensor.
    session.guessed_objects |= bool(frame and "torch/distributed/" in frame.f_code.co_filename)
    is_certain = True
    while frame is not None and is_user_file(file := frame.f_code.co_filename):
        flow = flow_from(frame.f_code, frame.f_lasti)
        if flow.size_line is not None and is_certain:
            message = f"a size depends on the unknown value that {how} read"
            read_at = "" if flow.size_line == frame.f_lineno else f" on line {frame.f_lineno}"
            session.give_up(
                InconclusiveError(message + read_at), _SIZE_HELP, Location(file, flow.size_line)
            )
        session.stand_in_lines.update((file, span[0]) for span in flow.uses)
        session.stand_in_spans.update((file, *span) for span in flow.uses if is_certain)
        for lines in flow.branches:
            session.guessed_lines.update((file, line) for line in lines)
            if plain:
                session.assume("a branch was decided by a stand-in", Location(file, lines.start))
        is_certain &= flow.is_returned_alone
        frame = frame.f_back if flow.is_returned else None
    session.assume(f"{how} read an unknown value and got a stand-in")


def _reading_frame() -> FrameType:
    """The frame that asked for the value, be it the user's or a library's."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        file = frame.f_code.co_filename
        if not file.startswith(PACKAGE_ROOT) and not file.replace("\\", "/").endswith(
            _DISPATCH_FILES
        ):
            break
        frame = frame.f_back
    return frame


def _integer(bounds: ValueRange | None) -> int:
    """One where it is possible, as that is safe both as a count and as a divisor."""
    return 1 if bounds is None else min(max(1, bounds[0]), bounds[1])


def _scalar(kind: type, bounds: ValueRange | None) -> Any:
    if kind is int:
        return StandInInt(_integer(bounds))
    if kind is float:
        return StandInFloat(FLOAT_STAND_IN if bounds is None else _integer(bounds))
    return kind(FLOAT_STAND_IN)


def _arithmetic(plain: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *others: Any) -> Any:
        try:
            result = plain(self, *others)
        except ZeroDivisionError:
            divisor = self if plain.__name__.startswith("__r") else others[0]
            if not isinstance(divisor, STAND_IN_TYPES):
                raise
            result = FLOAT_STAND_IN
        if result is NotImplemented and isinstance(self, int) and isinstance(others[0], float):
            return getattr(StandInFloat(self), plain.__name__)(*others)
        wrapper = {float: StandInFloat, int: StandInInt}.get(type(result))
        return result if wrapper is None else wrapper(result)

    return method


def _plain(number: Any) -> float | int:
    return int.__int__(number) if isinstance(number, int) else float.__float__(number)


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        answer = compare(_plain(self), _plain(other))
        session, frame = current_session(), sys._getframe(1)
        # Lookups and libraries need consistent answers; so does the test for NaN, `x != x`.
        if session is None or other is self or not _is_comparing(frame):
            return answer
        raises = branch_at(frame.f_code, frame.f_lasti).raises
        if raises is None and not is_user_file(frame.f_code.co_filename):
            return answer
        certain = other in (float("inf"), float("-inf")) if type(other) is float else False
        if certain:
            return answer
        # `if token == end: break` must hold if the stand-in is that token, which is used next.
        same = (
            compare in (operator.eq, operator.ne)
            and type(self) is StandInInt
            and _plain(self) == _plain(other)
        )
        return guess(
            "a comparison", likely=answer if same and raises is None else None, default=answer
        )

    return method


def _is_comparing(frame: FrameType) -> bool:
    """Whether a frame runs a comparison of its own, not a lookup, `min` or `sorted`."""
    return frame.f_code.co_code[frame.f_lasti] == _COMPARE_OP


def _truth(self: Any) -> bool:
    answer = _plain(self) != 0
    if current_session() is None or not is_user_file(sys._getframe(1).f_code.co_filename):
        return answer
    return guess("a stand-in number", default=answer)


def _add_operators() -> None:
    binary = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
    names = [*binary, *(f"r{name}" for name in binary), "neg", "pos", "abs", "round"]
    for cls, base in ((StandInFloat, float), (StandInInt, int)):
        for name in names:
            setattr(cls, f"__{name}__", _arithmetic(getattr(base, f"__{name}__")))
        for name in ("lt", "le", "gt", "ge", "eq", "ne"):
            setattr(cls, f"__{name}__", _comparison(getattr(operator, name)))
        for name, method in (("__bool__", _truth), ("__reduce__", _pickle_as_plain)):
            setattr(cls, name, method)


def _pickle_as_plain(self: Any) -> tuple[Any, ...]:
    """A file that a script pickles must open without shapespec."""
    number = _plain(self)
    return type(number), (number,)


_add_operators()
