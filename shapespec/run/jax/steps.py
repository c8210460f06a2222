"""What a step is in JAX: an optimizer's update, or a gradient where there is no optimizer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

from shapespec.run.jax import private
from shapespec.run.jax.flow import STATE_IN, STATE_OUT
from shapespec.run.jax.plans import UPDATE_SCOPE, Survey
from shapespec.run.kernel.learning import Carried
from shapespec.run.kernel.session import Session, current_session

T = TypeVar("T")

# What one call costs us, in torch operations: little, however many equations it holds.
_LEAST_EFFORT, _MOST_EFFORT = 2, 20


class _Eager:
    """Gradients and updates that are under way outside `jit`, whose many calls count once."""

    depth = 0


def install(session: Session) -> None:
    private.hook(session.patches, "gradient", functools.partial(_eagerly, session, False))


def is_eager() -> bool:
    """Whether a gradient or an update is under way outside `jit`."""
    return _Eager.depth > 0


def note_call(session: Session, survey: Survey) -> None:
    if not _Eager.depth:
        gradient = survey.has_gradient and not private.is_backward(private.current_scopes())
        if gradient or survey.has_update:
            _count(session, survey.has_update, gradient)
    effort = min(max(survey.equations, _LEAST_EFFORT), _MOST_EFFORT)
    session.budget.count_ops(survey.equations, effort)


def as_update(session: Session, update: Callable[..., T]) -> Callable[..., T]:
    """For an optimizer library: each run of the function that this returns is a step."""

    @functools.wraps(update)
    def counted(*args: object, **kwargs: object) -> T:
        if current_session() is not session:  # an optimizer may outlive the run
            return update(*args, **kwargs)
        if any(scope.name == UPDATE_SCOPE for scope in private.current_scopes()):  # of a chain
            return update(*args, **kwargs)
        with jax.named_scope(UPDATE_SCOPE):
            result = _eagerly(session, True, update, *args, **kwargs)
        if isinstance(result, tuple) and len(result) == 2:
            _note_state(session, args[1] if args[1:] else kwargs.get("state"), result[1])
        return result

    return counted


def _note_state(session: Session, before: object, after: object) -> None:
    """One moment stands for the whole state. Under `jit` it is named, for `flow` to find."""
    old, new = (
        next((x for x in jax.tree.leaves(state) if _is_moment(x)), None)
        for state in (before, after)
    )
    if isinstance(new, jax.core.Tracer) and old is not None:
        checkpoint_name(old, STATE_IN)
        checkpoint_name(new, STATE_OUT)
    elif getattr(new, "is_learnt", False):
        session.events.emit(Carried("state", getattr(old, "is_learnt", False)))


def _is_moment(leaf: object) -> bool:
    is_array = isinstance(leaf, jax.Array) and leaf.ndim > 0
    return is_array and bool(jax.numpy.issubdtype(leaf.dtype, jax.numpy.floating))  # type: ignore[attr-defined]


def _count(session: Session, update: bool, gradient: bool) -> None:
    if update or not session.budget.has_optimizer:
        session.budget.begin_step()
    if gradient:
        session.budget.begin_backward()


def _eagerly(
    session: Session, update: bool, function: Callable[..., T], /, *args: object, **kwargs: object
) -> T:
    if _Eager.depth or private.is_staging():
        return function(*args, **kwargs)
    _count(session, update, gradient=not update)
    _Eager.depth += 1
    try:
        return function(*args, **kwargs)
    finally:
        _Eager.depth -= 1
