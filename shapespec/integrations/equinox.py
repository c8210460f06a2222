"""Equinox."""

from __future__ import annotations

import sys


def backend_of(callee: object) -> str | None:
    return "jax" if _is_module(callee) else None


def weights_of(module: object) -> list[object] | None:
    return list(sys.modules["jax"].tree.leaves(module)) if _is_module(module) else None


def _is_module(value: object) -> bool:
    return isinstance(value, getattr(sys.modules["equinox"], "Module", ()))
