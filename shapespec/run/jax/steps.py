"""What a step is in JAX: an optax update, or a gradient where there is no optax optimizer."""

from __future__ import annotations

import functools
from typing import Any

import jax

from shapespec.run.jax import private
from shapespec.run.jax.plans import UPDATE_SCOPE, Survey
from shapespec.run.session import Session

# A loop with no step ends after this many calls for each step of the budget, or ten times as
# many where an optimizer waits for its turn.
_CALLS_PER_STEP = 500
_MIN_IDLE_STEPS = 20
_EQUATIONS_PER_CALL = 20  # a smaller call, such as one eager operation, counts in proportion


class Steps:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._has_optimizer = False
        self._inside = 0  # eager gradients and updates that are under way
        self._idle, self._steps_seen = 0.0, 0

    def install(self) -> None:
        private.hook(self._session.patches, "gradient", self._gradient)
        self._session.patches.when_imported("optax", self._watch_optax)

    def note_call(self, survey: Survey) -> None:
        session = self._session
        if not self._inside:
            if survey.has_gradient and not private.is_backward(private.current_scopes()):
                self._count(update=survey.has_update, gradient=True)
            elif survey.has_update:
                self._count(update=True, gradient=False)
        if session.steps != self._steps_seen:
            self._steps_seen, self._idle = session.steps, 0
        self._idle += min(max(survey.equations / _EQUATIONS_PER_CALL, 0.1), 1)
        patience = _CALLS_PER_STEP * max(session.max_steps, _MIN_IDLE_STEPS)
        if self._idle > patience * (10 if self._has_optimizer or session.full else 1):
            session.stop("stopped after a long run of JAX calls without a training step")
        session.ops += survey.equations
        session.extend_op_limit()  # a call costs us little however many operations it holds

    def _count(self, update: bool, gradient: bool) -> None:
        if update or not self._has_optimizer:
            self._session.begin_step()
        if gradient:
            self._session.begin_backward()

    def _eagerly(self, update: bool, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._inside or private.is_staging():
            return function(*args, **kwargs)
        self._count(update, gradient=not update)
        self._inside += 1
        try:
            return function(*args, **kwargs)
        finally:
            self._inside -= 1

    def _gradient(self, vjp: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._eagerly(False, vjp, *args, **kwargs)

    def _watch_optax(self, optax: Any) -> None:
        live = [True]  # an optimizer may outlive the run
        self._session.patches.callback(live.clear)

        def create(new: Any, cls: type, init: Any, update: Any) -> Any:
            @functools.wraps(update)
            def counted(*args: Any, **kwargs: Any) -> Any:
                if not live:
                    return update(*args, **kwargs)
                with jax.named_scope(UPDATE_SCOPE):
                    return self._eagerly(True, update, *args, **kwargs)

            self._has_optimizer = True
            return new(cls, init, counted if callable(update) else update)

        self._session.patches.wrap(optax.GradientTransformation, "__new__", create)
