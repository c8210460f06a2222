"""Transformer Engine's recipes for FP8, and the regions in which one is in force.

The layers compute in their usual dtype here. A region adds FP8's limits on shapes and cards.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any

import torch
import torch.distributed as dist

from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.rules.placement import device_error

Format = Enum("Format", ["E2M1", "E4M3", "E5M2", "HYBRID"])


class Recipe:
    least_capability = 8, 9

    def __init__(self, *_: object, fp8_format: Format = Format.HYBRID, **options: object) -> None:
        if fp8_format is Format.E5M2:
            raise ValueError("Pure E5M2 training is not supported.")
        vars(self).update(options, fp8_format=fp8_format)

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def mxfp8(self) -> bool:
        return isinstance(self, MXFP8BlockScaling)


class DelayedScaling(Recipe):
    reduce_amax = True


class Float8CurrentScaling(Recipe):
    pass


class Float8BlockScaling(Recipe):
    least_capability = 9, 0


class MXFP8BlockScaling(Recipe):
    least_capability = 10, 0


class Fp8State:
    """One run's, as `current.run.extension(Fp8State)`."""

    def __init__(self) -> None:
        self.enabled, self.depth = False, 0
        self.has_scales = False  # whether a layer has run in FP8


def is_fp8_enabled() -> bool:
    return current.run.extension(Fp8State).enabled


def is_fp8_available(return_reason: bool = False) -> Any:
    reason = _why_not(Recipe())
    return (not reason, reason) if return_reason else not reason


def _why_not(recipe: Recipe) -> str:
    card, (major, minor) = current.run.session.gpu, recipe.least_capability
    if card is None or card.capability >= (major, minor):
        return ""
    return f"Device compute capability {major}.{minor} or higher required for FP8 execution."


@contextmanager
def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
) -> Iterator[None]:
    state, recipe = current.run.extension(Fp8State), recipe or DelayedScaling()
    if enabled and (reason := _why_not(recipe)):
        raise device_error(reason, "train in bfloat16 on this card", AssertionError)
    outer, state.enabled = state.enabled, enabled
    state.depth += 1
    try:
        yield
    finally:
        state.enabled = outer
        state.depth -= 1
    # Ranks agree on their scales as they leave the region, so all of the group have to enter it.
    reduces = isinstance(recipe, DelayedScaling) and recipe.reduce_amax and dist.is_initialized()
    is_due = enabled and state.has_scales and not state.depth and torch.is_grad_enabled()
    if reduces and is_due and dist.get_world_size(amax_reduction_group) > 1:
        dist.all_reduce(torch.zeros(1, device="cuda"), dist.ReduceOp.MAX, amax_reduction_group)


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
) -> Any:
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)
