"""Giving the errors that JAX and its libraries raise a code."""

from __future__ import annotations

import os
import re
import traceback

from shapespec.core.errors import ShapeSpecError
from shapespec.integrations import catalog
from shapespec.run.jax import private
from shapespec.run.kernel.session import Diagnosis, Session, diagnosis_of

_LIBRARIES = tuple(f"{os.sep}{name}{os.sep}" for name in catalog.BUILT_ON_JAX)
_TOO_FEW_DEVICES = re.compile(
    r"Number of devices \d+ must|requires \d+ (logical )?devices|only \d+ (XLA )?devices"
    r"|must be <= the number of (local )?devices|Sharding .* implies .* number of devices",
    re.IGNORECASE,
)
_NEEDS_HARDWARE = re.compile(
    r"cuDNN is not detected|[Uu]nsupported TPU|only supported on (GPU|TPU)"
)
_DTYPES = re.compile(r"dtypes?\b|integer or boolean type|must have an integer type", re.IGNORECASE)
_SHAPES = re.compile(
    r"shape(?!spec)|dimension|divisible|divide|broadcast|inconsistent sizes|axis sizes|\brank\b"
    r"|too many indices|axis \S+ is out of bounds",
    re.IGNORECASE,
)
_TYPED_ARRAY = re.compile(r"\b([a-z]+\d*)\[([\d,]*)\]")
_OUR_CLASS = re.compile(r"[\w.]*AbstractArray")
_MAX_LENGTH = 600


def explain(session: Session, started_before: bool, error: BaseException) -> Diagnosis | None:
    if diagnosis_of(error) is not None:
        return None
    if isinstance(error, ShapeSpecError) or not _came_through_jax(error):
        return None
    text = _OUR_CLASS.sub("jax.Array", str(error).strip())
    first = " ".join(text.partition("\n\n")[0].split())
    if first.endswith(":"):
        first = " ".join(text.split())
    message = f"{type(error).__name__}: {first[:_MAX_LENGTH]}"
    if _TOO_FEW_DEVICES.search(text):
        help = "pass --ranks with the number of devices that the job has"
        code = "unsupported" if session.world_size == 1 else "device-mismatch"
        return Diagnosis(code, message, help=help)
    if "before backends are initialized" in text and started_before:
        help = "pass --ranks, or run the script in a process of its own with `shapespec run`"
        return Diagnosis("unsupported", "JAX had started before the dry run did", help=help)
    if _NEEDS_HARDWARE.search(text):
        return Diagnosis("unsupported", message)
    if "Array has been deleted" in text:
        help = "it was donated to a jitted call; use that call's result in its place"
        return Diagnosis("exception", message, help=help)
    if "incompatible devices" in text or "Sharding passed to jit does not match" in text:
        return Diagnosis("device-mismatch", message)
    kind = _code_for(error, first)
    return None if kind is None else Diagnosis(kind, message)


def _code_for(error: BaseException, text: str) -> str | None:
    name = type(error).__name__
    if "Tracer" in name or "Concret" in name or "concrete" in text:
        return "exception"
    if "must have equal types" in text or "Argument types differ" in text:
        shapes = {shape for _, shape in _TYPED_ARRAY.findall(text)}
        return "shape-mismatch" if len(shapes) > 1 else "dtype-mismatch"
    if isinstance(error, IndexError) and "out of bounds" in text and "index" in text:
        return "index-range"
    if _DTYPES.search(text) and not re.search("shapes?\\b", text):
        return "dtype-mismatch"
    return "shape-mismatch" if _SHAPES.search(text) else None


def _came_through_jax(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    innermost = frames[-1].f_code.co_filename if frames else ""
    ours = innermost.startswith((private.JAX_ROOT, os.path.dirname(__file__)))
    return ours or any(library in innermost for library in _LIBRARIES)
