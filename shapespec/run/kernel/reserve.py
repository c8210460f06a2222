"""The memory that a real process takes on a card, beyond its arrays. See docs/planning.md."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

from shapespec.report.gpus import Gpu

_CONTEXT = 1 << 30  # with the kernels and workspaces of cuBLAS and cuDNN
_NCCL = 1 << 30
_FRAGMENTATION = 0.04  # of the peak
_POOL_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_POOL_SHARE = 0.75


class Reserve(NamedTuple):
    parts: dict[str, int]  # by purpose
    help: str = ""

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def for_torch(peak: int, idle_in_streams: int, *, communicates: bool) -> Reserve:
    parts = {"context and workspaces": _CONTEXT, "fragmentation": int(peak * _FRAGMENTATION)}
    parts |= {"other streams": idle_in_streams} if idle_in_streams else {}
    return Reserve(parts | {"NCCL": _NCCL} if communicates else parts)


def for_jax(card: Gpu) -> Reserve:
    """XLA allocates from a pool, which is a fixed share of the card."""
    share = _POOL_SHARE
    if os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() == "platform":
        share = 1.0
    for name in _POOL_VARIABLES:
        with suppress(KeyError, ValueError):
            share = given if 0 < (given := float(os.environ[name])) <= 1 else share
    outside = int(card.memory * (1 - share))
    if outside <= _CONTEXT:
        return Reserve({"context and workspaces": _CONTEXT})
    help = f"XLA takes {share:.0%} of the card, which {_POOL_VARIABLES[1]}=.95 raises"
    return Reserve({"outside XLA's pool": outside}, help)
