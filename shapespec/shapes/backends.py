"""What a backend provides, and loading one by name."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol, cast

from shapespec.core.errors import SpecValueError, UsageError
from shapespec.run.kernel.releases import reaching_into

BACKENDS = ("numpy", "jax", "torch")


class Backend(Protocol):
    """The package `shapespec.shapes.<name>` itself."""

    def eval_shape(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call `fn` with each spec in the arguments made abstract; return a tree of specs."""

    def settings(self) -> Hashable | None:
        """The framework's settings that a result may depend on. None forbids remembering it."""


@cache
def load_backend(name: str) -> Backend:
    if name not in BACKENDS:
        raise SpecValueError(f"backend must be one of {', '.join(BACKENDS)}; got {name!r}")
    if find_spec(name) is None:
        raise UsageError(f"{name} is not installed; install it with `pip install {name}`")
    import_module(name)  # a broken install raises its own error
    with reaching_into(name):
        return cast(Backend, import_module(f"shapespec.shapes.{name}"))
