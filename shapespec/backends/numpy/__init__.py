"""`eval_shape` for NumPy code, on an abstract array of our own."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shapespec.backends.session import Session


def eval_shape(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from shapespec.backends.numpy.running import evaluate  # a dry run has no use for the table

    return evaluate(fn, args, kwargs)


def install(session: Session) -> None:
    """In a dry run, host data is real, so NumPy stays as it is."""
