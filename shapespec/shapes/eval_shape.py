"""`eval_shape`: what a function returns, for every size, without any data."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any

from shapespec import integrations
from shapespec.core.dims import Dim, deciding, pool_bounds
from shapespec.core.errors import SpecTypeError
from shapespec.core.objects import is_instance_of
from shapespec.core.struct import ShapeDtypeStruct, jax_attributes
from shapespec.core.trees import leaves_with_paths, map_leaves
from shapespec.run.kernel.releases import naming_unsupported_releases
from shapespec.shapes.backends import load_backend
from shapespec.shapes.evaluation import (
    Evaluation,
    SampledShapeWarning,
    ShapeSpecWarning,
    evaluating,
)
from shapespec.shapes.memory import remembered
from shapespec.shapes.rules import rules_in_force


def eval_shape(
    fn: Callable[..., Any], /, *args: object, backend: str | None = None, **kwargs: object
) -> Any:
    """Call `fn` with each spec in the arguments made abstract, and return a tree of specs.

    A spec is a `ShapeDtypeStruct`, a `Spec`, or a TypedDict or dataclass that declares some.
    `backend` is "numpy", "jax" or "torch". By default it is "torch" for an `nn.Module`, "jax"
    for a jitted function and "numpy" for anything else.

    >>> eval_shape(lambda ids: ids[:, 1:] > 0, ShapeDtypeStruct(("B", "T"), "int32"))
    bool[B, T - 1]
    """
    name = default_backend(fn) if backend is None else str(backend)
    evaluation = remembered((fn, args, kwargs), name, lambda: evaluate(fn, args, kwargs, name))
    for sampled in evaluation.sampled:
        warnings.warn(SampledShapeWarning(str(sampled), "sampled"), stacklevel=2)
    for note in evaluation.warnings:
        warnings.warn(ShapeSpecWarning(note.message, note.code), stacklevel=2)
    return evaluation.result


def evaluate(
    fn: Callable[..., Any],
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    backend: str | None = None,
) -> Evaluation:
    """Like `eval_shape`, but what it would warn of comes back as data beside the result."""
    if not callable(fn):
        raise SpecTypeError(f"eval_shape needs a function first, got a {type(fn).__name__}")
    backend = default_backend(fn) if backend is None else backend
    module = load_backend(backend)
    with (
        naming_unsupported_releases(),
        deciding(None),
        evaluating() as evaluation,
        rules_in_force(fn) as call,
    ):
        evaluation.result = module.eval_shape(call, *_prepared((args, kwargs or {}), backend))
    return evaluation


def default_backend(fn: Callable[..., object]) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    owner = getattr(fn, "__self__", fn)
    if is_instance_of(owner, "torch.nn", "Module"):
        return "torch"
    if type(fn).__name__ == "PjitFunction":
        return "jax"
    named: str | None = None
    if type(owner) is not FunctionType:
        named = integrations.first_answer("backend_of", owner)
    return named or "numpy"


def _prepared(arguments: object, backend: str) -> Any:
    leaves = [leaf for _, leaf in leaves_with_paths(arguments)]
    if any(map(_may_declare_specs, leaves)):
        from shapespec.contracts.structs import as_structs

        arguments = as_structs(arguments, backend).tree
        leaves = [leaf for _, leaf in leaves_with_paths(arguments)]
    return _with_pooled_bounds(arguments, leaves)


def _may_declare_specs(leaf: object) -> bool:
    kind = type(leaf)
    return isinstance(leaf, type) or kind.__name__ == "Spec" or kind.__module__ == "typing"


def _with_pooled_bounds(arguments: object, leaves: list[Any]) -> Any:
    """A bound declared on one `T` holds for every `T` of the call, also one in a string."""
    sizes: list[Any] = []
    for leaf in leaves:
        sizes.extend(leaf.shape if isinstance(leaf, ShapeDtypeStruct) else (leaf,))
    informed = pool_bounds(size for size in sizes if isinstance(size, Dim))
    if informed is None:
        return arguments

    def inform(leaf: object) -> object:
        if isinstance(leaf, ShapeDtypeStruct):
            return ShapeDtypeStruct(map(informed, leaf.shape), leaf.dtype, **jax_attributes(leaf))
        return informed(leaf) if isinstance(leaf, Dim) else leaf

    return map_leaves(inform, arguments)
