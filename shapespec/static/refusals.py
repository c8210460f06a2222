"""Errors that the code raises on purpose, or because of how we set it up or called it."""

from __future__ import annotations

import ast
import inspect
import re
import traceback
from types import FrameType

from shapespec.contracts.signature import as_size
from shapespec.core.trees import is_array, leaves_with_paths
from shapespec.report.findings import Finding
from shapespec.report.locations import PACKAGE_ROOT, Location, error_location, is_user_file
from shapespec.run.job.loops import parse_file
from shapespec.run.job.recipes import name_of
from shapespec.static.failures import finding_for

_OF_SHAPES = ("shape-mismatch", "dtype-mismatch", "index-range")
_PLAIN_ERRORS = (ValueError, TypeError, IndexError, RuntimeError)
_SHAPE_WORDS = re.compile(
    r"\b(shapes?|sizes?|reshape|broadcast\w*|dimensions?|axis|axes|indices)\b"
)


def is_refusal(failure: Finding) -> bool:
    """Whether the user's code rejected the arguments on purpose."""
    return failure.code == "exception" and _guard(failure.file, failure.line) is not None


def is_about_the_setup(error: BaseException) -> bool:
    """Whether no array or size had a part in it, as when a model was given no tokenizer."""
    frames = list(traceback.walk_tb(error.__traceback__))
    if isinstance(error, FileNotFoundError):  # a file or a program that this machine lacks
        return True
    if isinstance(error, AttributeError) and _is_set_elsewhere(error):
        return True
    if isinstance(error, TypeError) and _calls_a_missing_part(error):
        return True
    if not frames or not is_user_file((frame := frames[-1][0]).f_code.co_filename):
        return False
    tests = _guard(frame.f_code.co_filename, frames[-1][1])
    names = [node.id for test in tests or () for node in ast.walk(test) if type(node) is ast.Name]
    return bool(names) and not any(_is_data(frame, name) for name in names)


def is_about_shapes(error: BaseException) -> bool:
    """NumPy and JAX raise plain errors, so go by the words of one that the code did not raise."""
    finding = finding_for(error, Location())
    is_plain = isinstance(error, _PLAIN_ERRORS) and not is_refusal(finding)
    return finding.code in _OF_SHAPES or (is_plain and bool(_SHAPE_WORDS.search(str(error))))


def may_follow_from(error: BaseException, made_up: str) -> bool:
    """Whether the "keys" or the "length" that we made up for an argument may be to blame."""
    if made_up == "length":
        is_about_length = re.search("to unpack|index out of range", str(error)) is not None
        if isinstance(error, AssertionError):
            return _compares_lengths(error)
        return is_about_length and isinstance(error, IndexError | ValueError)
    return isinstance(error, KeyError)


def reads_our_tracer(error: BaseException) -> bool:
    """Whether JAX lacks a value only because we trace the code, outside the user's `jit`."""
    if type(error).__module__ != "jax.errors" or not re.search(
        "Concret|Conversion", repr(type(error))
    ):
        return False
    origin = re.search(r"while tracing the function \S+ at (\S+)", str(error))
    return origin is None or origin[1].startswith(PACKAGE_ROOT)


def _compares_lengths(error: AssertionError) -> bool:
    tests = _guard(*error_location(error)) or ()
    return any(getattr(node, "id", "") == "len" for test in tests for node in ast.walk(test))


def _guard(file: str | None, line: int | None) -> list[ast.expr] | None:
    """The tests that lead to the `raise` or `assert` on a line; None if there is no such one."""
    around = [
        node
        for node in (ast.walk(parse_file(file)) if file and line else ())
        if isinstance(node, ast.stmt) and node.lineno <= (line or 0) <= (node.end_lineno or 0)
    ]
    if not around or not isinstance(last := around[-1], ast.Raise | ast.Assert):
        return None
    if isinstance(last, ast.Assert):
        return [last.test]
    return [node.test for node in around[-2:-1] if isinstance(node, ast.If)]


def _is_data(frame: FrameType, name: str) -> bool:
    value = frame.f_locals.get(name)
    is_container = type(value) in (list, tuple, dict) or hasattr(value, "__dataclass_fields__")
    leaves = [leaf for _, leaf in leaves_with_paths(value)] if is_container else [value]
    return as_size(value) is not None or any(map(is_array, leaves))


def _is_set_elsewhere(error: AttributeError) -> bool:
    """An attribute that the class has only in some configurations, unlike a misspelt one."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    name, holder = error.name, error.obj
    if frames and frames[-1].f_code.co_name == "__getattr__":
        given = inspect.getargvalues(frames[-1])
        holder, name = (given.locals.get(each) for each in [*given.args, "", ""][:2])
    files = {found.file for found in map(name_of, type(holder).__mro__) if found}
    return name is not None and any(
        (type(node) is ast.Attribute and node.attr == name and type(node.ctx) is ast.Store)
        or (type(node) is ast.Constant and node.value == name)
        for file in files
        for node in ast.walk(parse_file(file))
    )


def _calls_a_missing_part(error: TypeError) -> bool:
    """Such as `self.tokenizer(text)`, where that is None."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    if str(error) != "'NoneType' object is not callable" or not frame.f_code.co_varnames:
        return False
    held = getattr(frame.f_locals.get(frame.f_code.co_varnames[0]), "__dict__", {})
    calls = (n for n in ast.walk(parse_file(frame.f_code.co_filename)) if type(n) is ast.Call)
    return any(held.get(getattr(n.func, "attr", ""), n) is None for n in calls if n.lineno == line)
