"""Triton's launches: their arguments are checked, and what they store to becomes unknown.

Triton comes with torch's CUDA build. Where it is missing, we supply what defines a kernel.
"""

from __future__ import annotations

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from shapespec.run.session import Diagnosis, diagnosed
from shapespec.shapes import rules

Arguments = Mapping[str, Any]

_READS = ("load", "program_id", "arange")  # their results are no pointers


def launch(
    function: Callable[..., object], source: str, grid: Any, args: Sequence[Any], kwargs: Arguments
) -> None:
    signature = inspect.signature(function)
    own = {name: value for name, value in kwargs.items() if name in signature.parameters}
    (bound := signature.bind(*args, **own)).apply_defaults()
    _check_grid(grid(bound.arguments) if callable(grid) else grid)
    _run(bound.arguments, _stored_to(source))


def _check_grid(grid: Any) -> None:
    sizes = [int(size) for size in grid]
    if not 1 <= len(sizes) <= 3 or any(size > 65_535 for size in sizes[1:]):
        error = RuntimeError(f"Triton Error [CUDA]: invalid argument, for a grid of {sizes}")
        help = "a grid has up to three axes, and only the first may exceed 65,535"
        raise diagnosed(error, Diagnosis("shape-mismatch", help=help))


def _run(arguments: dict[str, Any], stored: set[str]) -> None:
    from shapespec.run.torch.results import write_unknown
    from shapespec.run.torch.runtime import current
    from shapespec.run.torch.tensor import AbstractTensor

    written: list[Any] = []
    current.run.session.assume("Triton kernels were not run; what they store is unknown")
    tensor_class = sys.modules["torch"].Tensor
    for position, (name, given) in enumerate(arguments.items()):
        value = given.base if hasattr(given, "block_shape") else given  # of a tensor descriptor
        if isinstance(value, tensor_class) and value.is_cpu and not value.is_pinned():
            if value.numel():
                error = ValueError(
                    f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)"
                )
                help = f"move {name} to the GPU"
                raise diagnosed(error, Diagnosis("device-mismatch", help=help))
        elif name in stored and isinstance(value, AbstractTensor):
            written.append(value)
    write_unknown(written)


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


class _Kernel:
    def __init__(self, fn: Callable[..., object]) -> None:
        self.fn, self.__name__ = fn, fn.__name__
        self.chosen: dict[str, Callable[[Arguments], object]] = {}  # by tuners and heuristics

    def __getitem__(self, grid: Any) -> Callable[..., object]:
        return partial(self.run, grid=grid)

    def run(self, *args: Any, grid: Any, **kwargs: Any) -> object:
        rule = rules.find_rule(f"{self.fn.__module__}.{self.__name__}")
        if rule and (make := rules.maker_for((args, kwargs))):
            return rules.apply_rule(rule, args, kwargs, make)
        named = dict(zip(inspect.signature(self.fn).parameters, args, strict=False))
        for name, choose in reversed(self.chosen.items()):  # the outermost decorator comes first
            kwargs[name] = choose(named | kwargs)
        launch(self.fn, _source_of(self.fn), grid, args, kwargs)
        return None


@cache
def _source_of(function: Callable[..., object]) -> str:
    return textwrap.dedent(inspect.getsource(function))


def _jit(fn: Callable[..., object] | None = None, **_: object) -> object:
    return _Kernel if fn is None else _Kernel(fn)


def _heuristics(values: Mapping[str, Callable[[Arguments], object]]) -> Callable[..., _Kernel]:
    def decorate(kernel: _Kernel) -> _Kernel:
        kernel.chosen.update(values)
        return kernel

    return decorate


def _autotune(configs: Sequence[Any], *_: object, **__: object) -> Callable[..., _Kernel]:
    first = configs[0].kwargs if configs else {}
    return _heuristics({name: partial(lambda name, _: first[name], name) for name in first})


def _config(kwargs: Arguments, num_warps: int = 4, num_stages: int = 3, **more: object) -> object:
    return SimpleNamespace(kwargs=kwargs, num_warps=num_warps, num_stages=num_stages, **more)


def _descriptor(tensor: Any, block_shape: Sequence[int], *_: object, **__: object) -> object:
    return SimpleNamespace(base=tensor, shape=tensor.shape, block_shape=block_shape)


FUNCTIONS: dict[str, Callable[..., object]] = {
    "triton.jit": _jit,
    "triton.autotune": _autotune,
    "triton.heuristics": _heuristics,
    "triton.Config": _config,
    "triton.cdiv": lambda total, part: -(-total // part),
    "triton.next_power_of_2": lambda n: n and 1 << (n - 1).bit_length(),
    "triton.set_allocator": lambda allocator: None,
    "triton.tools.tensor_descriptor.TensorDescriptor.from_tensor": _descriptor,
}
