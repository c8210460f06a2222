"""grouped_gemm, which needs CUDA's compiler: a mixture of experts' products and shuffles."""

from __future__ import annotations

from collections.abc import Callable

import torch

from shapespec.run.torch.rules.placement import device_error
from shapespec.run.torch.rules.strictness import shape_error

Tensor = torch.Tensor


def gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    """Each row meets one expert's matrix, and which one changes no shape."""
    if batch_sizes.is_cuda:
        raise device_error("batch_sizes must be on the host", "move it with .cpu()")
    if (a.dim(), b.dim()) != (2, 3) or batch_sizes.shape != b.shape[:1]:
        raise shape_error("gmm takes [tokens, in], [experts, in, out] and a count for each expert")
    return a @ (b[0].T if trans_b else b[0])


def permute(input_act: Tensor, indices: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
    """A copy of each token for each of its experts, and where each copy went."""
    if len(indices) != len(input_act):
        raise shape_error("indices must have a row for each token")
    order = indices.flatten().argsort()
    return input_act[order // indices[0].numel()], order.argsort().int()


def unpermute(input_act: Tensor, row_id_map: Tensor, probs: Tensor | None = None) -> Tensor:
    copies = input_act[row_id_map]
    if probs is None:
        return copies
    return (torch.unflatten(copies, 0, probs.shape) * probs[..., None].to(copies.dtype)).sum(1)


FUNCTIONS: dict[str, Callable[..., object]] = {
    f"grouped_gemm.ops.{each.__name__}": each for each in (gmm, permute, unpermute)
}
