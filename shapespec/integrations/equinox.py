"""Equinox."""

from __future__ import annotations

import sys

from shapespec.contracts.nodes import Instance, Node


def backend_of(callee: object) -> str | None:
    return "jax" if _is_module(callee) else None


def weights_of(module: object) -> list[object] | None:
    return list(sys.modules["jax"].tree.leaves(module)) if _is_module(module) else None


def annotation_node(annotation: type, read: object) -> Node | None:
    """The specs on the fields of Equinox's own layers are no part of the user's contract.

    They don't even hold for a stack of layers that `vmap` has made.
    """
    return Instance(annotation) if annotation.__module__.startswith("equinox.") else None


def is_jitted(wrapper: object) -> bool | None:
    return type(wrapper).__module__ == "equinox._jit" or None


def _is_module(value: object) -> bool:
    return isinstance(value, getattr(sys.modules["equinox"], "Module", ()))
