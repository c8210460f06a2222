"""optax: a call of an optimizer's `update` is a step, and its losses want certain scores."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from shapespec.run.kernel.learning import Form, Rate
from shapespec.run.kernel.session import Session

# What each wants, and whether its last axis holds classes.
_LOSSES = {
    "softmax_cross_entropy": (Form.RAW, True),
    "softmax_cross_entropy_with_integer_labels": (Form.RAW, True),
    "safe_softmax_cross_entropy": (Form.RAW, True),
    "sigmoid_binary_cross_entropy": (Form.RAW, False),
    "sigmoid_focal_loss": (Form.RAW, False),
    "kl_divergence": (Form.LOG_PROBABILITIES, False),
}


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
    session.patches.when_imported("jax", lambda _: _watch_losses(session))
    for module in ("optax", "optax._src.transform"):
        for name in ("scale", "scale_by_schedule"):
            session.patches.wrap(sys.modules[module], name, partial(_scale, session))


def _scale(
    session: Session, original: Callable[..., object], /, *args: Any, **named: Any
) -> object:
    """Every optimizer ends in one of these, which get its learning rate."""
    rate = next(iter((*args, *named.values())), None)
    if callable(rate):
        state = sys.modules["optax"].ScaleByScheduleState
        session.events.emit(Rate(partial(_rates_at, rate), state))
    elif isinstance(rate, int | float):
        session.events.emit(Rate(lambda counts: [abs(rate)] * len(counts)))
    else:
        session.events.emit(Rate(None))
    return original(*args, **named)


def _rates_at(schedule: Callable[[Any], Any], counts: Sequence[int]) -> list[float]:
    rates = sys.modules["jax"].vmap(schedule)(np.asarray(counts, np.int32))
    return [abs(rate) for rate in np.asarray(rates, float).tolist()]


def _watch_losses(session: Session) -> None:
    from shapespec.run.jax.losses import Losses

    for module in map(sys.modules.get, ("optax", "optax.losses")):
        for name, (wants, has_classes) in _LOSSES.items():
            session.extension(Losses).watch_loss(module, name, wants, has_classes=has_classes)


def counts_updates(family: object) -> bool | None:
    return str(getattr(family, "__module__", "")).startswith("optax.") or None
