"""optax: a call of an optimizer's `update` is a step."""

from __future__ import annotations

import sys
from collections.abc import Callable

from shapespec.run.session import Session


def install(session: Session) -> None:
    def create(new: Callable[..., object], cls: type, init: object, update: object) -> object:
        from shapespec.run.jax.steps import as_update

        session.budget.has_optimizer = True
        return new(cls, init, as_update(session, update) if callable(update) else update)

    session.patches.wrap(sys.modules["optax"].GradientTransformation, "__new__", create)
