"""`jit(f).lower(...).compile()` without lowering or compiling."""

from __future__ import annotations

from typing import Any

import jax

from shapespec.core.errors import UnsupportedError
from shapespec.run.jax import private
from shapespec.run.kernel.session import Session


class Uncompiled:
    """Stands for both the lowered and the compiled function, and runs the jaxpr."""

    def __init__(self, session: Session, traced: Any) -> None:
        self._session, self._traced = session, traced
        self._params, self._consts, self.in_tree = private.traced_call(traced)

    def __getattr__(self, name: str) -> Any:
        if name in ("args_info", "out_info", "out_tree"):
            return getattr(self._traced, name)
        if name.startswith("__"):
            raise AttributeError(name)
        message = f"this needs a really compiled function (`{name}`), and a dry run has none"
        self._session.give_up(UnsupportedError(message))

    def compile(self, *args: Any, **kwargs: Any) -> Uncompiled:
        return self

    def as_text(self, *args: Any, **kwargs: Any) -> str:
        return str(self._traced.jaxpr)

    def cost_analysis(self) -> dict[str, float]:
        self._session.assume("nothing was compiled, so cost_analysis() gave 1 for each figure")
        return dict.fromkeys(("flops", "transcendentals", "bytes accessed"), 1.0)

    def memory_analysis(self) -> Any:
        self._session.assume("nothing was compiled, so memory_analysis() gave 1 for each figure")
        return _MemoryStatistics()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        if tree != self.in_tree:
            raise TypeError(
                f"Function compiled with input pytree {self.in_tree} was called with {tree}"
            )
        jaxpr = self._params["jaxpr"]
        for leaf, expected in zip(leaves, jaxpr.in_avals[len(self._consts) :], strict=True):
            given = jax.typeof(leaf)
            if (given.shape, given.dtype) != (expected.shape, expected.dtype):
                raise TypeError(
                    "Argument types differ from the types for which this computation was "
                    f"compiled: compiled with {expected.str_short()} and called with "
                    f"{given.str_short()}"
                )
        results = private.run_traced(self._params, [*self._consts, *leaves])
        return jax.tree.unflatten(self._traced.out_tree, results)


class _MemoryStatistics:
    def __getattr__(self, name: str) -> Any:
        if not name.endswith("_in_bytes"):
            raise AttributeError(name)
        return 1
