"""The results of operators that training uses, and for which torch has no meta kernel.

A small call is answered by the real kernel, so these serve the large ones.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from shapespec.run.torch.engine.operators import Kwargs, declare, rule
from shapespec.run.torch.private import aten


def _like(*names: str) -> Callable[[Kwargs], object]:
    def results(arguments: Kwargs) -> object:
        made = tuple(torch.empty_like(arguments[name]) for name in names)
        return made if len(made) > 1 else made[0]

    return results


declare(aten._fused_sgd, aten._fused_adagrad, meta=lambda _: None)
declare(aten._fused_adam, aten._fused_adamw, meta=lambda _: None)  # with a tensor for `lr`

declare(aten._standard_gamma, aten._standard_gamma_grad, aten._sample_dirichlet, meta=_like("self"))
declare(aten._dirichlet_grad, meta=_like("x"))
declare(aten.binomial, meta=_like("count"))

declare(aten.multi_margin_loss_backward, aten.fractional_max_pool3d_backward, meta=_like("self"))

declare(
    aten._fake_quantize_learnable_per_tensor_affine,
    aten._fake_quantize_learnable_per_channel_affine,
    meta=_like("self"),
)
declare(
    aten._fake_quantize_learnable_per_tensor_affine_backward,
    aten._fake_quantize_learnable_per_channel_affine_backward,
    meta=_like("self", "scale", "zero_point"),
)


@rule(
    "meta",
    aten.fake_quantize_per_tensor_affine_cachemask,
    aten.fake_quantize_per_channel_affine_cachemask,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams,
)
def _with_mask(arguments: Kwargs) -> object:
    source = arguments["self"]
    return torch.empty_like(source), torch.empty_like(source, dtype=torch.bool)
