"""The arrays that a function is called with: abstract ones, or real ones with drawn values."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from shapespec.contracts.dtype_sets import integer_limits
from shapespec.contracts.examples import fitting_dtype, real_array
from shapespec.contracts.nodes import ArrayNode
from shapespec.core.dims.expressions import Sizes
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.core.trees import is_array
from shapespec.run.kernel.patches import Patches
from shapespec.shapes.branches import on_every_path
from shapespec.shapes.evaluation import current_evaluation
from shapespec.static.refusals import reads_our_tracer

# "drawn": any values. "ones": other floats, with each int 1 and each mask full.
Values = Literal["unknown", "drawn", "ones"]

_NUMBERS = (bool, int, float, complex)


@dataclass(frozen=True)
class Arrays:
    backend: str
    sizes: Sizes
    values: Values = "unknown"
    end: str | None = None  # integer arrays hold the "low" or "high" end of their range

    @property
    def are_real(self) -> bool:
        """torch's engine draws values for its abstract tensors, so its weights take no memory."""
        return self.values != "unknown" and self.backend != "torch"

    def describe(self, node: ArrayNode, shape: tuple[Any, ...], dtype: str) -> object:
        """A spec, or a real array where the backend has no abstract one or values are wanted."""
        framework = node.framework or self.backend
        end = getattr(node.pattern, self.end) if self.end and integer_limits(dtype) else None
        is_plain = end is None and dtype != "key" and node.cls not in _NUMBERS
        is_drawn_by_torch = self.values == "drawn" and not self.are_real and "int" not in dtype
        if (
            is_plain
            and framework == self.backend
            and (self.values == "unknown" or is_drawn_by_torch)
        ):
            dtype = fitting_dtype(node.pattern, dtype, self.sizes, framework)
            return ShapeDtypeStruct(shape, dtype)
        anywhere = ArrayNode(replace(node.pattern, device=None), node.cls)
        near = 1 if end is None else int(end.evaluate(self.sizes))
        array = real_array(anywhere, shape, dtype, self.sizes, framework, near)
        if is_plain and self.values != "unknown" and not node.pattern.has_range and is_array(array):
            return self._scattered(array, framework)
        return array

    def make(self, node: ArrayNode, shape: tuple[Any, ...], dtype: str) -> object:
        """For an array that is needed once the evaluation has begun."""
        array, evaluation = self.describe(node, shape, dtype), current_evaluation()
        if not isinstance(array, ShapeDtypeStruct):
            return array
        if evaluation is not None and evaluation.make_abstract is not None:
            return evaluation.make_abstract(array)
        return import_module("shapespec.shapes.torch.sampling").abstract_tensor(array)

    def run(self, call: Callable[[], None]) -> None:
        """Inside the evaluation. torch's backend follows each side of a branch by itself."""
        if self.backend == "torch" and self.values != "unknown":
            import_module("shapespec.shapes.torch.sampling").draw_values()
        if self.backend == "jax" and not self.are_real:
            with _deciding_for_tracers() as decider:
                return on_every_path(call, decider)  # type: ignore[no-any-return]
        return call()

    def _scattered(self, ones: Any, framework: str) -> object:
        draws = np.random.default_rng([self.values == "ones", *ones.shape])
        if "float" in str(ones.dtype):
            data = draws.uniform(0.05, 0.95, tuple(ones.shape))
        elif self.values == "drawn" and ("int" in str(ones.dtype) or "bool" in str(ones.dtype)):
            data = draws.permutation(np.arange(math.prod(ones.shape)) % 2).reshape(ones.shape)
        else:
            return ones
        if framework == "torch":
            return sys.modules["torch"].tensor(data, dtype=ones.dtype)
        return sys.modules["jax.numpy" if framework == "jax" else "numpy"].asarray(data, ones.dtype)


@contextlib.contextmanager
def _deciding_for_tracers() -> Iterator[SimpleNamespace]:
    """A branch on a value is a fault only under the user's own `jit`, and not in our trace."""
    decider = SimpleNamespace(decide=None)

    def truth(original: Callable[[object], bool], tracer: Any) -> bool:
        try:
            return original(tracer)
        except TypeError as error:
            if not reads_our_tracer(error) or tracer.size != 1:
                raise
        return bool(decider.decide())

    with Patches() as patches:
        patches.wrap(sys.modules["jax"].core.Tracer, "__bool__", truth)
        yield decider
