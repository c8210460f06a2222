"""The backend, if any, that is running user code on dims."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol

from shapespec.core.errors import InconclusiveError


class Tracer(Protocol):
    def as_value(self, dim: Any) -> Any:
        """The dim as an abstract number, for arithmetic that yields no size."""

    def gave_up(self, error: InconclusiveError) -> None:
        """Hear of an error before the user's code can swallow it."""


TRACER: ContextVar[Tracer | None] = ContextVar("shapespec_dim_tracer", default=None)


@contextmanager
def deciding(tracer: Tracer | None) -> Iterator[None]:
    """With a tracer, `==` on dims asks about their sizes; with None, about their spelling."""
    token = TRACER.set(tracer)
    try:
        yield
    finally:
        TRACER.reset(token)


def give_up(error: InconclusiveError) -> NoReturn:
    tracer = TRACER.get()
    if tracer is not None:
        tracer.gave_up(error)
    raise error
