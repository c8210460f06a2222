"""Declared specs, checking values against them, and helpers for the authors of frameworks."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shapespec.contracts.errors import ContractError, Mismatch
    from shapespec.contracts.examples import example
    from shapespec.contracts.serial import spec_from_json, spec_to_json
    from shapespec.contracts.strategies import strategy
    from shapespec.contracts.transforms import (
        batch_spec,
        diff_specs,
        join_specs,
        spec_tree,
        unbatch_spec,
    )

__all__ = [
    "ContractError",
    "Mismatch",
    "batch_spec",
    "diff_specs",
    "example",
    "join_specs",
    "spec_from_json",
    "spec_to_json",
    "spec_tree",
    "strategy",
    "unbatch_spec",
]

_HOMES = {
    "ContractError": "errors",
    "Mismatch": "errors",
    "example": "examples",
    "spec_from_json": "serial",
    "spec_to_json": "serial",
    "strategy": "strategies",
}

if not TYPE_CHECKING:  # loaded on first use, so that a `Spec` in an annotation stays cheap

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'transforms')}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
