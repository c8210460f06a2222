"""The learning-rate schedules of one optimizer, and the rate that each would give at any count."""

from __future__ import annotations

import copy
import warnings
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.optim.lr_scheduler import SequentialLR

from shapespec.core.objects import closure_of, members_of, wrapped_by
from shapespec.core.walking import breadth_first
from shapespec.run.kernel.learning import RateFormula

_MAX_OBJECTS = 200


def formula_of(scheduler: Any) -> RateFormula:
    """It works on a copy, which holds no weights and leaves the job's own rates alone."""
    return partial(_rates_at, _detached(scheduler))


def holds_weights(scheduler: Any) -> bool:
    """Whether its formula does, as through a function that refers to the job's own object."""

    def inside(value: Any) -> list[Any]:
        if type(value) is FunctionType:
            return [*closure_of(value).values()]
        is_shared = isinstance(value, type | ModuleType)
        return [] if is_shared else wrapped_by(value) or [*members_of(value, _MAX_OBJECTS).values()]

    found = breadth_first([_detached(scheduler)], inside, limit=_MAX_OBJECTS)
    return any(isinstance(each, torch.nn.Module | torch.optim.Optimizer) for each in found)


def _detached(scheduler: Any) -> Any:
    twin = object.__new__(type(scheduler))
    vars(twin).update(vars(scheduler))
    groups = [{**group, "params": []} for group in scheduler.optimizer.param_groups]
    twin.optimizer = SimpleNamespace(param_groups=groups, defaults={})
    if "_schedulers" in vars(twin):
        twin._schedulers = [*map(_detached, twin._schedulers)]
    return twin


def _rates_at(scheduler: Any, counts: Sequence[int]) -> list[float]:
    with warnings.catch_warnings(action="ignore"):
        return [_rate_at(scheduler, count) for count in counts]


def _rate_at(scheduler: Any, count: int) -> float:
    if isinstance(scheduler, SequentialLR):
        parts = vars(scheduler)
        index = bisect_right(parts["_milestones"], count)
        return _rate_at(parts["_schedulers"][index], count - [0, *parts["_milestones"]][index])
    twin = copy.copy(scheduler)
    twin.last_epoch = min(count, vars(twin).get("total_steps", count + 1) - 1)
    twin._step_count = count + 1
    return float(max(getattr(twin, "_get_closed_form_lr", twin.get_lr)()))
