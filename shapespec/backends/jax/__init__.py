"""JAX: `eval_shape` on symbolic shapes, and a dry run in which nothing is compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shapespec.backends.session import Session


def eval_shape(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from shapespec.backends.jax.symbolic import evaluate

    return evaluate(fn, args, kwargs)


def install(session: Session) -> None:
    from shapespec.backends.jax.runtime import Runtime

    Runtime(session).install()
