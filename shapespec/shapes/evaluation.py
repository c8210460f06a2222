"""What a backend has to say about one `eval_shape` call, besides its result."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shapespec.report.locations import Location, user_location


class ShapeSpecWarning(UserWarning):
    """Base of our warnings. `code` is the finding's code."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class SampledShapeWarning(ShapeSpecWarning):
    """A result was checked at some sizes only, and not derived for all."""


class Sampled(NamedTuple):
    sizes: list[dict[str, int]]
    reason: str

    def __str__(self) -> str:
        points = "; ".join(", ".join(f"{k}={n}" for k, n in at.items()) for at in self.sizes)
        return f"the result was checked only at {points}, not derived for all sizes: {self.reason}"


class Note(NamedTuple):
    code: str
    message: str
    location: Location


@dataclass
class Evaluation:
    result: Any = None
    sampled: list[Sampled] = field(default_factory=list)
    warnings: list[Note] = field(default_factory=list)
    # Set by a backend: makes its abstract array for a spec, for the results of registered rules.
    make_abstract: Callable[[Any], Any] | None = None


_current: ContextVar[Evaluation | None] = ContextVar("shapespec_evaluation", default=None)


def current_evaluation() -> Evaluation | None:
    return _current.get()


@contextmanager
def evaluating() -> Iterator[Evaluation]:
    evaluation = Evaluation()
    token = _current.set(evaluation)
    try:
        yield evaluation
    finally:
        _current.reset(token)


def note_sampled(sizes: list[dict[str, int]], reason: str) -> None:
    """Record that the result was checked at these sizes only."""
    evaluation, note = _current.get(), Sampled(sizes, reason)
    if evaluation is None:
        warnings.warn(SampledShapeWarning(str(note), "sampled"), stacklevel=2)
    elif note not in evaluation.sampled:
        evaluation.sampled.append(note)


def note_warning(code: str, message: str, location: Location | None = None) -> None:
    evaluation, note = _current.get(), Note(code, message, location or user_location())
    if evaluation is None:
        warnings.warn(ShapeSpecWarning(message, code), stacklevel=2)
    elif note not in evaluation.warnings:
        evaluation.warnings.append(note)
