"""CUDA source that a job compiles as it runs. A launch makes what the kernel may write unknown."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch

from shapespec.run.torch.engine.results import write_unknown
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import AbstractTensor
from shapespec.run.torch.rules.placement import device_error

_COMMENTS = re.compile(r"//.*?$|/\*.*?\*/", re.DOTALL | re.MULTILINE)
_READ_ONLY = re.compile(r"\bconst\b.*\*", re.DOTALL)
_SHARED_BY_DEFAULT = 48 << 10  # bytes
_MAX_THREADS = 1024  # of a block


class CompiledKernel:
    def __init__(self, kernel_source: str, kernel_name: str, *_: object, **__: object) -> None:
        signature = rf"\b{re.escape(kernel_name)}\s*\(([^()]*)\)"
        found = re.search(signature, _COMMENTS.sub("", kernel_source))
        parameters = found[1].split(",") if found else []
        self._read_only = {n for n, text in enumerate(parameters) if _READ_ONLY.search(text)}
        self._shared_bytes = 0

    def set_shared_memory_config(self, shared_mem_bytes: int) -> None:
        self._shared_bytes = shared_mem_bytes

    def __call__(
        self,
        grid: Sequence[int] = (1, 1, 1),
        block: Sequence[int] = (1, 1, 1),
        args: Sequence[object] | None = None,
        shared_mem: int = 0,
        stream: object = None,
    ) -> None:
        current.run.session.assume("CUDA source was not compiled; what it may write is unknown")
        for given in args or ():
            if not isinstance(given, torch.Tensor | int | float):
                raise TypeError(f"a CUDA kernel takes tensors and numbers, not {type(given)}")
            if isinstance(given, torch.Tensor) and not given.is_cuda and not given.is_pinned():
                raise device_error("a CUDA kernel takes tensors on the GPU or in pinned memory")
        if shared_mem >= _SHARED_BY_DEFAULT and shared_mem > self._shared_bytes:
            raise RuntimeError(f"{shared_mem} bytes of shared memory need set_shared_memory_config")
        if min(*grid, *block) < 1 or block[0] * block[1] * block[2] > _MAX_THREADS:
            raise RuntimeError(f"CUDA error: invalid argument, for {grid} blocks of {block}")
        written = [x for n, x in enumerate(args or ()) if n not in self._read_only]
        write_unknown([x for x in written if isinstance(x, AbstractTensor)])
