"""Telling an error that a shortened pass may have caused from a fault of the user's."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator
from types import FrameType

from shapespec.report.locations import user_frames_of
from shapespec.run.attribution import library_s_message
from shapespec.run.loaders import frames, loops
from shapespec.run.loaders.dependence import Dependents, goes_by_count, read_on
from shapespec.run.loaders.records import Cut, Records
from shapespec.run.session import diagnosis_of

_MAY_COME_FROM_A_COUNT = (None, "exception", "shape-mismatch", "index-range", "contract")
_DIVISIONS = (ast.Div, ast.FloorDiv, ast.Mod)
_TOO_FEW = re.compile(
    r"empty|at least|zero-size|only one class|n_samples|too (big|few)|larger (than|sample)"
    r"|(index|k) (\S+ )?(is )?out of|by zero",
    re.IGNORECASE,
)
_RESHAPES = (
    re.compile(r"shape '\[(?P<shape>[-\d, ]+)\]' is invalid for input of size (?P<size>\d+)"),
    re.compile(r"\bsize (?P<size>\d+)\)? into shape \((?P<shape>[-\w, ]+)\)"),
)


def cut_short(records: Records, error: BaseException) -> str | None:
    """The reason to doubt an error."""
    known = diagnosis_of(error)
    if (known and known.code) not in _MAY_COME_FROM_A_COUNT:
        return None
    text = f"{library_s_message(error)} {known.message if known and known.message else ''}"
    for cut in reversed(records.cuts):
        if _is_suspect(cut, records, error, text):
            record = cut.record
            extent = "its batches" if record.length is None else f"its {record.length:,} batches"
            return f"the loop over {record.name} got only {cut.given:,} of {extent}"
    return None


def _is_suspect(cut: Cut, records: Records, error: BaseException, text: str) -> bool:
    if isinstance(error, StopIteration) or isinstance(error.__cause__, StopIteration):
        return cut.ended
    if _shows_both_counts(cut, {int(digits) for digits in re.findall(r"\d{1,18}", text)}):
        return True
    stack = [e for e in user_frames_of(error) if not frames.is_comprehension(e[0].f_code)]
    if not stack:
        return False
    found = Dependents(cut.site.loop if cut.site else None)
    rare = any(found.reach(frame, at, cut.stack)[1] for frame, at in stack)
    if isinstance(error, NameError):
        name = error.name or "".join(re.findall(r"'(\w+)'", text)[:1])
        return name in found.rare or name in found.rare_at(*stack[-1], cut.stack)
    if rare and (isinstance(error, (KeyError, AttributeError)) or "NoneType" in text):
        return isinstance(error, KeyError) or "NoneType" in text or _names_attribute(found, error)
    for frame, at in stack:
        if cut.site is not None and cut.site.holds(frame, at):
            return goes_by_count(cut.site.loop, frame, at)
    if not rare and records.current and any(records.current.holds(*entry) for entry in stack):
        # A later loop fails on a batch of its own, unless it reads what the cut one gathered.
        return bool(_TOO_FEW.search(text)) and _holds_a_count({cut.rows}, *stack[-1])
    if isinstance(error, FileNotFoundError):
        return found.writes_rarely
    frame, at = stack[-1]
    statement = loops.statements_around(frame.f_code.co_filename, at)[-1]
    deliberate = isinstance(statement, (ast.Assert, ast.Raise)) or isinstance(error, AssertionError)
    deliberate |= isinstance(error, SystemExit)
    by_index = isinstance(error, KeyError) and [*map(type, error.args)] == [int]
    too_few = _TOO_FEW.search(text) or _whole_epoch_would_reshape(cut, text)
    if not cut.ended or not (deliberate or by_index or too_few):
        return False
    dependent = found.reach(frame, at, cut.stack)[0]
    if isinstance(error, ZeroDivisionError) and not rare:
        return not _divides_by_other(frame, at, dependent) and bool(dependent)
    counts = {count for pair in _counts(cut) for count in pair}
    counts |= {cut.given, cut.rows, cut.record.given, cut.record.given_rows}
    return rare or bool(dependent) or _holds_a_count(counts, frame, at)


def _divides_by_other(frame: FrameType, line: int, dependent: set[str]) -> bool:
    """Whether a line's division by zero is by something that no count has a say in."""
    parts = [part for node in read_on(frame, line) for part in ast.walk(node)]
    for part in parts:
        if isinstance(part, ast.comprehension) and loops.names_in(part.iter) & dependent:
            dependent = dependent | loops.names_in(part.target)
    divisions = (part for part in parts if isinstance(part, ast.BinOp))
    divisors = [part.right for part in divisions if isinstance(part.op, _DIVISIONS)]
    return bool(divisors) and not loops.names_in(*divisors) & dependent


def _names_attribute(found: Dependents, error: BaseException) -> bool:
    return any(f"'{name.rpartition('.')[2]}'" in str(error) for name in found.rare)


def _counts(cut: Cut) -> Iterator[tuple[int, int]]:
    """Each count as the loop saw it and as it really is."""
    length, size = cut.record.length, cut.record.batch_size
    if length:
        yield cut.given, length
        per_batch = size or cut.rows // max(cut.given, 1)
        last = cut.rows - (cut.given - 1) * per_batch
        yield cut.rows, (length - 1) * per_batch + last
    if cut.samples:
        yield cut.rows, cut.samples


def _shows_both_counts(cut: Cut, numbers: set[int]) -> bool:
    """As in "size 56 must match size 1000", also where both are times a width."""
    return any(
        (number // short) * full in numbers or (full in numbers and short > cut.given)
        for short, full in _counts(cut)
        if 0 < short < full
        for number in numbers
        if number and number % short == 0 and (number == short or short > cut.given)
    )


def _whole_epoch_would_reshape(cut: Cut, text: str) -> bool:
    """As when the scores of all samples are put in groups, or on a grid."""
    match = next(filter(None, (pattern.search(text) for pattern in _RESHAPES)), None)
    if match is None:
        return False
    axes = re.findall(r"-?\w+", match["shape"])
    known = [int(axis) for axis in axes if axis.isdigit()]  # NumPy prints -1 as "newaxis"
    size, wanted = int(match["size"]), math.prod(known)
    # NumPy leaves a leading -1 out, so any multiple may have fitted.
    return wanted > 0 and any(
        size % short == 0 and (size // short * full) % wanted == 0
        for short, full in _counts(cut)
        if 0 < short < full
    )


def _holds_a_count(counts: set[int], frame: FrameType, line: int) -> bool:
    """Whether a line reads a number, or something of a length, that is among `counts`."""
    known = frames.variables(frame)
    for part in (part for node in read_on(frame, line) for part in ast.walk(node)):
        if isinstance(part, (ast.Name, ast.Attribute, ast.BinOp, ast.Constant)):
            size = loops.value_of(ast.Call(ast.Name("len"), [part], []), known)
            value = loops.value_of(part, known) if size is None else size
            if type(value) is int and value > 3 and value in counts:
                return True
    return False
