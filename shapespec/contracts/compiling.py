"""Support for `torch.compile`, which traces our checks along with the user's code."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling() is True


def run_when_compiling(fn: F) -> F:
    """`torch.compiler.assume_constant_result` without importing torch. A test pins the mark."""
    vars(fn)["_dynamo_marked_constant"] = True
    return fn
