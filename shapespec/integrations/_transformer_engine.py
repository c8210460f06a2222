"""Transformer Engine, which needs CUDA's compiler: its optimizer, and all that we supply by name.

Megatron-LM also takes one kernel from apex, which is at the end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.utils.checkpoint

from shapespec.integrations import _transformer_engine_attention as attention
from shapespec.integrations import _transformer_engine_fp8 as fp8
from shapespec.integrations import _transformer_engine_layers as layers
from shapespec.run.torch.engine.results import write_unknown
from shapespec.run.torch.rules.placement import device_error

Tensor = torch.Tensor
Lists = Sequence[Sequence[Tensor]]


class FusedAdam(torch.optim.Optimizer):
    """Unlike torch's Adam, it counts steps in each group, and keeps its state in float32."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        master_weights: bool = False,
        set_grad_none: bool | None = None,
        **options: object,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam does not support the AMSGrad variant.")
        layers.refuse_others((), options)
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**settings, "bias_correction": bias_correction})
        self.adam_w_mode, self.master_weights = adam_w_mode, master_weights

    def initialize_state(self, param: Tensor, store_param_remainders: bool = False) -> None:
        has_master = self.master_weights and param.dtype != torch.float32
        for name in ("exp_avg", "exp_avg_sq", *["master_param"] * has_master):
            self.state[param][name] = torch.zeros_like(param, dtype=torch.float32)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss, written = closure and closure(), list[Tensor]()
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for weight in (each for each in group["params"] if each.grad is not None):
                if not weight.is_cuda:
                    raise device_error("FusedAdam takes only weights on a GPU")
                if not self.state[weight]:
                    self.initialize_state(weight)
                written += weight, self.state[weight]["exp_avg"], self.state[weight]["exp_avg_sq"]
        write_unknown(written)
        return loss


def multi_tensor_applier(kernel: Callable[..., Any], flag: Tensor, lists: Lists, *args: Any) -> Any:
    return kernel(0, flag, lists, *args)


def multi_tensor_l2norm(
    chunk: int, flag: Tensor, lists: Lists, per_tensor: bool = False
) -> tuple[Tensor, Tensor]:
    norms = torch.stack([torch.linalg.vector_norm(x, dtype=torch.float32) for x in lists[0]])
    return torch.linalg.vector_norm(norms).view(1), norms if per_tensor else norms[:0]


@torch.no_grad()
def multi_tensor_scale(chunk: int, flag: Tensor, lists: Lists, scale: float | Tensor) -> None:
    factor = scale.reshape(()) if isinstance(scale, Tensor) else scale
    for source, target in zip(*lists, strict=True):
        (target if source is target else target.copy_(source)).mul_(factor)


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: object = None,
    tp_group: object = None,
    use_reentrant: bool = True,
    **kwargs: Any,
) -> Any:
    return torch.utils.checkpoint.checkpoint(
        lambda *given: function(*given, **kwargs), *args, use_reentrant=use_reentrant
    )


def get_cpu_offload_context(enabled: bool = False, *_: object, **__: object) -> tuple[Any, Any]:
    layers.refuse_others((), {"offloading to the CPU": enabled})
    return nullcontext(), lambda tensor: tensor


def fp8_model_init(enabled: bool = True, *_: object, **__: object) -> nullcontext[None]:
    layers.refuse_others((), {"storage of weights in FP8": enabled})
    return nullcontext()


def get_dummy_wgrad(shape: Sequence[int], dtype: torch.dtype, zero: bool = False) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda")


def _split_along(x: Tensor, axis: int, sizes: int | list[int], squeeze: bool = False) -> Any:
    parts = x.chunk(sizes, axis) if isinstance(sizes, int) else x.split(sizes, axis)
    return [part.squeeze(axis) for part in parts] if squeeze else parts


def _accumulate_gradient(x: Tensor, given: Tensor, total: Tensor) -> None:
    total.add_(given.flatten(0, -2).T @ x.flatten(0, -2))


_LAYERS = (
    layers.Linear,
    layers.LayerNormLinear,
    layers.LayerNormMLP,
    layers.LayerNorm,
    layers.RMSNorm,
)
_ATTENTIONS = attention.DotProductAttention, attention.MultiheadAttention
_ROTARY = attention.RotaryPositionEmbedding, attention.apply_rotary_pos_emb
_REGIONS = fp8.autocast, fp8.fp8_autocast, fp8_model_init, fp8.is_fp8_available
_RECIPES = (
    fp8.DelayedScaling,
    fp8.Float8CurrentScaling,
    fp8.Float8BlockScaling,
    fp8.MXFP8BlockScaling,
)
_BY_MODULE: dict[str, Sequence[Any]] = {
    "common.recipe": (*_RECIPES, fp8.Recipe, fp8.Format),
    "pytorch": (
        *(*_LAYERS, *_ATTENTIONS, *_ROTARY, *_REGIONS),
        *(attention.TransformerLayer, checkpoint, get_cpu_offload_context),
    ),
    "pytorch.module": _LAYERS,
    "pytorch.module.base": [get_dummy_wgrad],
    "pytorch.attention": (*_ATTENTIONS, *_ROTARY),
    "pytorch.attention.rope": _ROTARY,
    "pytorch.transformer": [attention.TransformerLayer],
    "pytorch.fp8": _REGIONS,
    "pytorch.fp8.FP8GlobalStateManager": [fp8.is_fp8_enabled],
    "pytorch.distributed": [checkpoint],
    "pytorch.cpu_offload": [get_cpu_offload_context],
    "pytorch.optimizers": (
        FusedAdam,
        multi_tensor_applier,
        multi_tensor_l2norm,
        multi_tensor_scale,
    ),
}
FUNCTIONS: dict[str, Any] = {
    **{
        f"transformer_engine.{module}.{each.__name__}": each
        for module, members in _BY_MODULE.items()
        for each in members
    },
    "transformer_engine.pytorch.attention._SplitAlongDim.apply": _split_along,
    "transformer_engine.pytorch.module.base.TransformerEngineBaseModule": layers.Layer,
    "transformer_engine.pytorch.optimizers.multi_tensor_scale_tensor": multi_tensor_scale,
    "fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp16": _accumulate_gradient,
    "fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp32": _accumulate_gradient,
}
