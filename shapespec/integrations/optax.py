"""optax: a call of an optimizer's `update` is a step."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial

from shapespec.run.session import Session


def install(session: Session) -> None:
    def initialise(init: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        session.budget.note_optimizer()  # only now is it one for some weights
        return init(*args, **kwargs)

    def create(new: Callable[..., object], cls: type, init: object, update: object) -> object:
        from shapespec.run.jax.steps import as_update

        session.budget.has_optimizer = True
        init = partial(initialise, init) if callable(init) else init
        return new(cls, init, as_update(session, update) if callable(update) else update)

    session.patches.wrap(sys.modules["optax"].GradientTransformation, "__new__", create)
