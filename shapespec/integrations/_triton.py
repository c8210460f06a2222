"""Triton's launches: their arguments are checked, and what they store to becomes unknown.

Triton comes with torch's CUDA build. Where it is missing, we supply what defines a kernel.
"""

from __future__ import annotations

import inspect
import math
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from shapespec.integrations._triton_stores import source_of, stored_to
from shapespec.run.kernel.session import Diagnosis, diagnosed
from shapespec.shapes import rules

Arguments = Mapping[str, Any]

_WARP, _MAX_THREADS = 32, 1024
_PROPERTIES = {
    "max_shared_mem": "shared_memory_per_block_optin",
    "max_num_regs": "regs_per_multiprocessor",
    "multiprocessor_count": "multi_processor_count",
    "warpSize": "warp_size",
    "sm_clock_rate": "clock_rate",
    "mem_clock_rate": "memory_clock_rate",
    "mem_bus_width": "memory_bus_width",
}
# The keywords of a launch, for where Triton is not there to say.
_OPTIONS: dict[str, Any] = {"num_warps": 4, "num_stages": 3, "num_ctas": 1} | dict.fromkeys(
    ("maxnreg", "debug", "enable_fp_fusion", "extern_libs", "launch_pdl", "ptx_options"),
)
_OPTIONS |= dict.fromkeys(("launch_cooperative_grid", "sanitize_overflow", "enable_reflect_ftz"))


class Compiled:
    """What a launch returns. The kernel's body is not compiled, so its figures are made up."""

    n_regs, n_spills, n_max_threads = 32, 0, _MAX_THREADS
    function = packed_metadata = None

    def __init__(
        self,
        fn: Callable[..., object],
        source: str,
        options: SimpleNamespace,
        too_large: Callable[..., Exception] = RuntimeError,
    ) -> None:
        self.name, self.asm = fn.__name__, defaultdict[str, str](str)
        self.metadata = SimpleNamespace(**{**vars(options), "shared": 1024, "name": self.name})
        self._names, self._stored = list(inspect.signature(fn).parameters), stored_to(fn, source)
        self._too_large = too_large

    def __getitem__(self, grid: Sequence[Any]) -> Callable[..., None]:
        return lambda *values, stream=None: self.launch(grid, values)

    def _init_handles(self) -> None: ...

    def launch_metadata(self, *_: object) -> None: ...

    def run(self, *given: Any) -> None:
        """Three sizes of the grid, six handles and hooks, and then the kernel's arguments."""
        self.launch(given[:3], given[9:])

    def launch(self, grid: Sequence[Any], values: Sequence[Any]) -> None:
        if (threads := self.metadata.num_warps * _WARP) > _MAX_THREADS:
            raise self._too_large(threads, _MAX_THREADS, "threads")
        _check_grid([operator.index(size) for size in grid[:3]])
        _run(dict(zip(self._names, values, strict=False)), self._stored)


class Driver:
    """Triton's view of the card, which it would ask CUDA's library for."""

    def __init__(self, target: Callable[..., object]) -> None:
        self._target, self.utils = target, self

    def get_device_interface(self) -> Any:
        return import_module("torch").cuda

    def get_current_device(self) -> int:
        return int(self.get_device_interface().current_device())

    def set_current_device(self, device: int) -> None:
        self.get_device_interface().set_device(device)

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> object:
        return import_module("torch").device("cuda", self.get_current_device())

    def get_device_capability(self, device: int | None = None) -> Any:
        return self.get_device_interface().get_device_capability(device)

    def get_current_target(self) -> object:
        major, minor = self.get_device_capability()
        return self._target(backend="cuda", arch=10 * major + minor, warp_size=_WARP)

    def get_device_properties(self, device: int) -> dict[str, int]:
        card = self.get_device_interface().get_device_properties(device)
        return {name: getattr(card, ours) for name, ours in _PROPERTIES.items()}

    def get_benchmarker(self) -> Callable[..., object]:
        return run_once

    def get_empty_cache_for_benchmark(self) -> None: ...

    def clear_cache(self, cache: None) -> None: ...


def run_once(call: Callable[[], object], quantiles: Sequence[float] = (), **_: object) -> object:
    """In place of a benchmark, so that every config is launched and the first one wins."""
    call()
    return [1.0] * len(quantiles) if quantiles else 1.0


def _check_grid(sizes: list[int]) -> None:
    """Triton launches nothing for a grid without a block."""
    if max(sizes) >= 2**31 or (math.prod(sizes) > 0 and any(size > 65_535 for size in sizes[1:])):
        error = RuntimeError(f"Triton Error [CUDA]: invalid argument, for a grid of {sizes}")
        help = "only the first axis of a grid may exceed 65,535"
        raise diagnosed(error, Diagnosis("shape-mismatch", help=help))


def _run(arguments: dict[str, Any], stored: set[str]) -> None:
    from shapespec.run.torch.engine.results import write_unknown
    from shapespec.run.torch.engine.runtime import current
    from shapespec.run.torch.engine.tensor import AbstractTensor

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
def traced_launch(function: Callable[..., object]) -> object:
    """What `torch.compile` is shown of a kernel."""
    from shapespec.run.torch.compiling.stand_ins import KernelLaunch

    names = list(inspect.signature(function).parameters)
    return KernelLaunch(names, stored_to(function, source_of(function)))


class TracedDescriptor:
    """What `torch.compile` is shown of the class of tensor descriptors."""

    def __get__(self, *_: object) -> object:
        from shapespec.run.torch.compiling.stand_ins import Describing

        return Describing()


class _Kernel:
    shapespec_stand_in = property(lambda self: traced_launch(self.fn))

    def __init__(self, fn: Callable[..., object]) -> None:
        self.fn, self.__name__ = fn, fn.__name__
        # Tuners and heuristics, which add keywords given the arguments and the keywords so far.
        self.choosers: list[Callable[[Arguments, Arguments], Arguments]] = []

    def __getitem__(self, grid: Any) -> Callable[..., object]:
        return partial(self.run, grid=grid)

    def warmup(self, *args: Any, **kwargs: Any) -> object:
        return self.run(*args, **kwargs, warmup=True)

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> object:
        rule = rules.find_rule(f"{self.fn.__module__}.{self.__name__}")
        if rule and (make := rules.maker_for((args, kwargs))):
            return rules.apply_rule(rule, args, kwargs, make)
        signature = inspect.signature(self.fn)
        named = dict(zip(signature.parameters, args, strict=False))
        for choose in reversed(self.choosers):  # the outermost decorator comes first
            kwargs |= choose(named, kwargs)
        options = {name: kwargs.pop(name) for name in kwargs.keys() - signature.parameters.keys()}
        for name in options.keys() - _OPTIONS.keys():
            error = KeyError(f"Keyword argument {name} was specified but unrecognised")
            raise diagnosed(error, Diagnosis("exception"))
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        compiled = Compiled(self.fn, source_of(self.fn), SimpleNamespace(**_OPTIONS | options))
        if not warmup:
            compiled.launch(grid(bound.arguments) if callable(grid) else grid, bound.args)
        return compiled


def _jit(fn: Callable[..., object] | None = None, **_: object) -> object:
    return _Kernel if fn is None else _Kernel(fn)


def _choosing(choose: Callable[[Arguments, Arguments], Arguments]) -> Callable[..., _Kernel]:
    def decorate(kernel: _Kernel) -> _Kernel:
        kernel.choosers.append(choose)
        return kernel

    return decorate


def _heuristics(values: Mapping[str, Callable[[Arguments], object]]) -> Callable[..., _Kernel]:
    def choose(named: Arguments, kwargs: Arguments) -> Arguments:
        chosen: dict[str, object] = {}
        for name, rule in values.items():
            chosen[name] = rule({**named, **kwargs, **chosen})
        return chosen

    return _choosing(choose)


def _autotune(
    configs: Sequence[Any], key: object = None, prune_configs_by: Any = None, *_: Any, **__: Any
) -> Callable[..., _Kernel]:
    prune = (prune_configs_by or {}).get("early_config_prune") if len(configs) > 1 else None

    def choose(named: Arguments, kwargs: Arguments) -> Arguments:
        left = list(prune(configs, named, **kwargs) if prune else configs)
        return left[0].kwargs if left else {}

    return _choosing(choose)


def _config(kwargs: Arguments, num_warps: int = 4, num_stages: int = 3, **more: object) -> object:
    return SimpleNamespace(kwargs=kwargs, num_warps=num_warps, num_stages=num_stages, **more)


def _descriptor(tensor: Any, block_shape: Sequence[int], *_: object, **__: object) -> object:
    return SimpleNamespace(base=tensor, shape=tensor.shape, block_shape=block_shape)


FUNCTIONS: dict[str, object] = {
    "triton.jit": _jit,
    "triton.autotune": _autotune,
    "triton.heuristics": _heuristics,
    "triton.Config": _config,
    "triton.cdiv": lambda total, part: -(-total // part),
    "triton.next_power_of_2": lambda n: n and 1 << (n - 1).bit_length(),
    "triton.runtime.driver.active": Driver(SimpleNamespace),
    "triton.set_allocator": lambda allocator: None,
    "triton.tools.tensor_descriptor.TensorDescriptor.from_tensor": _descriptor,
}
