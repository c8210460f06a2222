"""The only code of ours that Dynamo may trace, in place of what it can't without a GPU.

An object that has a `shapespec_stand_in` is traced as the value of that attribute.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def ignore(*_: object, **__: object) -> None:
    """In place of a hook through which we only observe the job."""


def _result_like(read: list[torch.Tensor], size: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(size, dtype=dtype)


_launch = torch.library.custom_op("shapespec::launch", _result_like, mutates_args=())
_launch.register_fake(_result_like)


class KernelLaunch:
    """A kernel that is launched as `kernel[grid](...)`, and stores to some of its arguments."""

    def __init__(self, names: Sequence[str], stored: set[str]) -> None:
        self.names, self.stored = tuple(names), tuple(stored)

    def __getitem__(self, grid: object) -> KernelLaunch:
        return self

    def __call__(self, *args: object, **kwargs: object) -> None:
        given = [*zip(self.names, args), *kwargs.items()]  # noqa: B905  # it is traced
        tensors = [(name, x.detach()) for name, x in given if isinstance(x, torch.Tensor)]
        read = [tensor for name, tensor in tensors if name not in self.stored]
        for name, tensor in tensors:
            if name in self.stored:
                tensor.copy_(torch.ops.shapespec.launch(read, tensor.shape, tensor.dtype))


class Describing:
    """A class whose instances only describe a tensor to a kernel."""

    def __call__(self, base: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return base

    def from_tensor(self, tensor: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return tensor
