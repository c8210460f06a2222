"""torch's own factories. Frameworks wrap those on `torch`, to build a model on its device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shapespec.run.kernel.patches import Patches

empty, zeros, ones, full = torch.empty, torch.zeros, torch.ones, torch.full
_REAL = {name: getattr(torch, name) for name in ("empty", "zeros", "ones", "full", "arange", "eye")}


@contextmanager
def unwrapped() -> Iterator[None]:
    """For the meta kernels that torch has written in Python, which call them too."""
    with Patches() as patches:
        for name, real in _REAL.items():
            if getattr(torch, name) is not real:
                patches.set(torch, name, real)
        yield
