"""Triton's launches: their arguments are checked, and what they store to becomes unknown."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

from shapespec.run.session import Diagnosis, Session, diagnosed

_READS = ("load", "program_id", "arange")  # their results are no pointers


def install(session: Session) -> None:
    runtime = sys.modules["triton"].runtime

    def launch(kernel: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> None:
        signature = inspect.signature(kernel.fn)
        own = {name: value for name, value in kwargs.items() if name in signature.parameters}
        (bound := signature.bind(*args, **own)).apply_defaults()
        if not warmup:
            _check_grid(grid(bound.arguments) if callable(grid) else grid)
            _run(session, bound.arguments, _stored_to(kernel.src))

    def tune(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuner.best_config = tuner.configs[0]
        return tuner.fn.run(*args, **kwargs, **tuner.best_config.all_kwargs())

    session.patches.replace(runtime.JITFunction, "run", launch)
    session.patches.replace(runtime.Autotuner, "run", tune)


def _check_grid(grid: Any) -> None:
    sizes = [int(size) for size in grid]
    if not 1 <= len(sizes) <= 3 or any(size > 65_535 for size in sizes[1:]):
        error = RuntimeError(f"Triton Error [CUDA]: invalid argument, for a grid of {sizes}")
        help = "a grid has up to three axes, and only the first may exceed 65,535"
        raise diagnosed(error, Diagnosis("shape-mismatch", help=help))


def _run(session: Session, arguments: dict[str, Any], stored: set[str]) -> None:
    from shapespec.run.torch.tensor import AbstractTensor, ensure_block

    session.budget.count_ops()
    session.assume("Triton kernels were not run; what they store is unknown")
    tensor_class = sys.modules["torch"].Tensor
    for position, (name, value) in enumerate(arguments.items()):
        if isinstance(value, tensor_class) and value.is_cpu and not value.is_pinned():
            if value.numel():
                error = ValueError(
                    f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)"
                )
                help = f"move {name} to the GPU"
                raise diagnosed(error, Diagnosis("device-mismatch", help=help))
        elif name in stored and isinstance(value, AbstractTensor):
            ensure_block(value).forget()


@cache
def _stored_to(source: str) -> set[str]:
    """The variables from which a pointer is made that a store, an atomic or a helper gets."""
    nodes, stored = list(ast.walk(ast.parse(source))), set[str]()
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if isinstance(call.func, ast.Name):
            given = [*call.args, *(keyword.value for keyword in call.keywords)]
            stored.update(name for each in given for name in _pointers(each))
        elif isinstance(call.func, ast.Attribute) and call.func.attr.startswith(
            ("store", "atomic")
        ):
            given = [call.func.value, *(call.args or [k.value for k in call.keywords])[:1]]
            stored.update(name for each in given for name in _pointers(each))
    count = 0
    while count < (count := len(stored)):
        for node in nodes:
            if isinstance(node, ast.Assign) and stored & set(_pointers(node.targets[0])):
                stored.update(_pointers(node.value))
    return stored


def _pointers(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _READS):
        for child in ast.iter_child_nodes(node):
            yield from _pointers(child)
