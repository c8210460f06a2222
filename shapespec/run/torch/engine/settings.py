"""torch's process-wide settings. Scripts change them, and the next run should not feel it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from shapespec.run.kernel.patches import Patches
from shapespec.run.torch import private


def keep_global_settings(patches: Patches) -> None:
    def keep(read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        # torch refuses some writes in its own tests, and some reads after old and new switches mix.
        def restore(before: object) -> None:
            with suppress(RuntimeError):
                if read() != before:
                    write(before)

        with suppress(RuntimeError):
            patches.callback(restore, read())

    cudnn, attention = torch.backends.cudnn, torch.backends.mha
    patches.callback(torch.set_rng_state, torch.get_rng_state())
    keep(torch.get_default_dtype, torch.set_default_dtype)
    keep(torch.is_grad_enabled, torch.set_grad_enabled)
    keep(torch.is_anomaly_enabled, torch.set_anomaly_enabled)
    keep(torch.get_num_threads, torch.set_num_threads)
    with warnings.catch_warnings(action="ignore"):  # torch 2.9 calls this switch deprecated
        keep(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
    for flag in ("benchmark", "deterministic", "enabled"):
        keep(partial(getattr, cudnn, flag), partial(setattr, cudnn, flag))
    private.keep_determinism(patches)
    # The fast path of attention layers works on nested tensors, and gives the same shapes.
    keep(attention.get_fastpath_enabled, attention.set_fastpath_enabled)
    attention.set_fastpath_enabled(False)
