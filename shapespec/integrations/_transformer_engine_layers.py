"""Transformer Engine's linear layers and norms, with the checks and collectives of release 2.9.

Weights and attributes have the library's names, since checkpoints and subclasses use them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from shapespec.integrations._transformer_engine_fp8 import Fp8State
from shapespec.run.torch.engine.planning import unsupported
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.rules.placement import device_error
from shapespec.run.torch.rules.strictness import dtype_error, shape_error

Tensor = torch.Tensor
Init = Callable[[Tensor], object] | None

# They change the speed or the numbers, and no shape.
_IGNORED = (
    *("ub_", "name", "symmetric_ar_type", "save_original_input", "micro_batch_size", "seq_length"),
    *(
        "sm_margin",
        "is_first_microbatch",
        "fp8_grad",
        "layer_number",
        "softmax_scale",
        "max_seqlen",
    ),
    *("window_size", "enc_dec_window_size", "fast_zero_fill", "pad_between_seqs", "cp_comm_type"),
    *("checkpoint_core_attention", "alibi_slopes", "cu_seqlens_q_padded", "cu_seqlens_kv_padded"),
    *("drop_path_rate", "qkv_weight_interleaved", "rotary_pos_interleaved"),
)
_ACTIVATIONS = {"gelu": F.gelu, "qgelu": F.gelu, "relu": F.relu, "srelu": F.relu, "silu": F.silu}
_GATED = {"geglu": F.gelu, "qgeglu": F.gelu, "reglu": F.relu, "sreglu": F.relu, "swiglu": F.silu}


def refuse_others(rest: Sequence[object], options: Mapping[str, object]) -> None:
    """Give up on an argument that is switched on, and that we don't model."""
    if rest:
        unsupported("Transformer Engine's optional arguments are only modelled by keyword")
    for name, value in options.items():
        if value is not None and value is not False and not name.startswith(_IGNORED):
            unsupported(f"Transformer Engine's {name} is not modelled")


def divide(total: int, parts: int) -> int:
    if total % parts:
        raise shape_error(f"{total} is not divisible by {parts}", cls=AssertionError)
    return total // parts


def _gathered(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    whole = x.new_empty(len(x) * group.size(), *x.shape[1:])
    dist.all_gather_into_tensor(whole, x.contiguous(), group)
    return whole


def _summed(x: Tensor, group: dist.ProcessGroup, *, scatters: bool) -> Tensor:
    if not scatters:
        dist.all_reduce(x, group=group)
        return x
    if len(x) % group.size():
        message = "First dimension of the tensor should be divisible by tensor parallel size"
        raise shape_error(message, cls=AssertionError)
    part = x.new_empty(len(x) // group.size(), *x.shape[1:])
    dist.reduce_scatter_tensor(part, x, group=group)
    return part


class _Product(torch.autograd.Function):
    """One node, as in the library: it keeps only this rank's share of a split sequence."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: Layer, mode: str | None) -> Tensor:
        ctx.mode, ctx.group, ctx.is_split = mode, layer.tp_group, layer.sequence_parallel
        ctx.fused_into = weight if layer.fuse_wgrad_accumulation else None
        ctx.save_for_backward(x, cast := weight.to(x.dtype))
        out = F.linear(_gathered(x, ctx.group) if mode == "column" and ctx.is_split else x, cast)
        return _summed(out, ctx.group, scatters=ctx.is_split) if mode == "row" else out

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> Any:
        (x, weight), of_input, of_weight = ctx.saved_tensors, None, None
        if ctx.is_split and ctx.mode == "row":
            given = _gathered(given, ctx.group)
        if ctx.is_split and ctx.mode == "column" and ctx.needs_input_grad[1]:
            x = _gathered(x, ctx.group)
        if ctx.needs_input_grad[0]:
            of_input = given @ weight
            if ctx.mode == "column":
                of_input = _summed(of_input, ctx.group, scatters=ctx.is_split)
        if ctx.needs_input_grad[1]:
            of_weight = given.reshape(-1, len(weight)).T @ x.reshape(-1, weight.shape[1])
        if of_weight is not None and (owner := ctx.fused_into) is not None:
            if not hasattr(owner, "main_grad"):
                raise RuntimeError("fuse_wgrad_accumulation needs a main_grad on each weight")
            owner.main_grad.add_(of_weight)
            if not hasattr(owner, "grad_added_to_main_grad"):
                return of_input, None, None, None
            owner.grad_added_to_main_grad = True  # the gradient below only sets off hooks
        return of_input, of_weight, None, None


class Layer(nn.Module):
    """What the layers share: their group of ranks, their dtype, and their state for FP8."""

    def __init__(
        self,
        *rest: object,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        params_dtype: torch.dtype | None = None,
        device: Any = "cuda",
        **options: object,
    ) -> None:
        super().__init__()
        refuse_others(rest, options)
        self.tp_group, self.tp_size = tp_group, tp_size if tp_group is None else tp_group.size()
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self._made_like: dict[str, Any] = {"dtype": params_dtype, "device": device}

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        self.tp_group = tp_group

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: object) -> None:
        """The scales for FP8 that it holds change no shape."""

    def _add_linear(
        self, prefix: str, shape: tuple[int, int], bias: bool, mode: str | None, init: Init
    ) -> None:
        weight = nn.Parameter(torch.empty(shape, **self._made_like))
        tracker, name = self.get_rng_state_tracker, self.rng_tracker_name
        with tracker().fork(*filter(None, [name])) if tracker else nullcontext(), torch.no_grad():
            (init or nn.init.normal_)(weight)
        _mark_as_split(weight, axis=int(mode == "row"))
        self.register_parameter(f"{prefix}weight", weight)
        zeros = torch.zeros(shape[0] if bias else 0, **self._made_like)
        setattr(self, f"{prefix}bias", added := nn.Parameter(zeros) if bias else zeros)
        if bias and mode == "column":
            _mark_as_split(added, axis=0)
        elif bias and mode == "row":
            vars(added)["sequence_parallel"] = self.sequence_parallel

    def _add_norm(self, prefix: str, shape: Any, normalization: str, is_shared: bool) -> None:
        if normalization not in ("LayerNorm", "RMSNorm"):
            raise ValueError(f"Unsupported normalization type {normalization}")
        setattr(self, f"{prefix}bias", None)
        for name, fill in [("weight", 1.0), ("bias", 0.0)][: 1 + (normalization == "LayerNorm")]:
            made = nn.Parameter(torch.full(shape, fill, **self._made_like))
            vars(made)["sequence_parallel"] = is_shared
            setattr(self, prefix + name, made)

    def _prepared(self, x: Tensor, *, casts_weights: bool = False) -> Tensor:
        if not x.is_cuda:
            raise device_error("TransformerEngine needs CUDA.", cls=AssertionError)
        if self.tp_size > 1 and self.tp_group is None:
            raise RuntimeError("TP group not initialized.")
        if torch.is_autocast_enabled("cuda"):
            return x.to(torch.get_autocast_dtype("cuda"))
        for name, each in () if casts_weights else self.named_parameters():
            if each.dtype != x.dtype:
                raise dtype_error(
                    "Data types for parameters must match when outside of autocasted region. "
                    f"Found input dtype: {x.dtype} and {name!r} dtype: {each.dtype}",
                    "pass params_dtype, or cast the input",
                )
        return x

    def _product(self, x: Tensor, weight: Tensor, mode: str | None) -> Tensor:
        if x.shape[-1] != weight.shape[1]:
            raise shape_error(
                f"GEMM not possible: the input has {x.shape[-1]} features, and the layer takes "
                f"{weight.shape[1]}",
                cls=AssertionError,
            )
        if (fp8 := current.run.extension(Fp8State)).enabled:
            fp8.has_scales = True
            for shape in (x.shape, weight.shape):
                if math.prod(shape[:-1]) % 8 or shape[-1] % 16:
                    raise shape_error(
                        "FP8 execution requires the product of all dimensions except the last to "
                        f"be divisible by 8 and the last by 16, but got {list(shape)}",
                        "pad the batch or the layer, or call it outside fp8_autocast",
                        cls=AssertionError,
                    )
        with torch.autocast("cuda", enabled=False):
            out: Tensor = _Product.apply(x, weight, self, mode if self.tp_size > 1 else None)  # type: ignore[no-untyped-call]
        return out


def _mark_as_split(weight: Tensor, axis: int) -> None:
    vars(weight).update(tensor_model_parallel=True, partition_dim=axis, partition_stride=1)


def _normed(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    with torch.autocast("cuda", enabled=False):
        if bias is None:
            return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)
        return F.layer_norm(x, weight.shape, weight.to(x.dtype), bias.to(x.dtype), eps)


def _with_bias(out: Tensor, bias: Tensor, is_returned: bool) -> list[Tensor]:
    bias = bias.to(out.dtype)
    return [out, bias] if is_returned else [out + bias if bias.numel() else out]


def one_or_all(results: Sequence[Tensor | None]) -> Any:
    return tuple(results) if results[1:] else results[0]


class LayerNorm(Layer):
    normalization = "LayerNorm"
    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        normalized_shape: int | Iterable[int] | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(params_dtype=params_dtype or dtype, **options)
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        shape = normalized_shape or hidden_size
        shape = tuple(shape) if isinstance(shape, Iterable) else (shape,)  # type: ignore[assignment]
        self._add_norm("", shape, self.normalization, sequence_parallel)

    def forward(self, x: Tensor) -> Tensor:
        x = self._prepared(x, casts_weights=True)
        is_cast = torch.is_autocast_enabled("cuda")
        return _normed(x if is_cast else x.to(self.weight.dtype), self.weight, self.bias, self.eps)


class RMSNorm(LayerNorm):
    normalization = "RMSNorm"


class _Projection(Layer):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        *rest: object,
        init_method: Init = None,
        bias: bool = True,
        return_bias: bool = False,
        parallel_mode: str | None = None,
        parameters_split: Mapping[str, int] | Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*rest, **options)
        if parallel_mode not in ("row", "column", None):
            raise ValueError(f"parallel_mode {parallel_mode} not supported")
        self.use_bias, self.return_bias, self.parallel_mode = bias, return_bias, parallel_mode
        self.in_features = divide(in_features, self.tp_size if parallel_mode == "row" else 1)
        shares = self.tp_size if parallel_mode == "column" else 1
        self.out_features = divide(out_features, shares)
        sizes = parameters_split or [""]
        if not isinstance(sizes, Mapping):
            sizes = dict.fromkeys(sizes, out_features // len(sizes))
        if sum(sizes.values()) != out_features:
            raise shape_error(f"can't split {out_features} features as {sizes}", cls=ValueError)
        self._prefixes = [name and f"{name.rstrip('_')}_" for name in sizes]
        self._add_first_weights()
        for prefix, size in zip(self._prefixes, sizes.values(), strict=True):
            shape = divide(size, shares), self.in_features
            self._add_linear(prefix, shape, bias, parallel_mode, init_method)

    def _add_first_weights(self) -> None:
        """The order of the parameters is that of an optimizer's saved state."""

    def _projected(self, x: Tensor) -> list[Tensor]:
        weight, bias = (
            [getattr(self, prefix + name) for prefix in self._prefixes]
            for name in ("weight", "bias")
        )
        joined = [torch.cat(parts) if parts[1:] else parts[0] for parts in (weight, bias)]
        out = self._product(x, joined[0], self.parallel_mode)
        return _with_bias(out, joined[1], self.return_bias)


class Linear(_Projection):
    def forward(self, inp: Tensor, is_first_microbatch: object = None, **options: object) -> Any:
        refuse_others((), options)
        return one_or_all(self._projected(self._prepared(inp)))


class _StartsWithNorm(Layer):
    layer_norm_weight: Tensor
    layer_norm_bias: Tensor | None

    def __init__(
        self,
        *args: Any,
        eps: float,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
        **options: Any,
    ) -> None:
        self.eps, self.normalization = eps, normalization
        self.zero_centered_gamma = zero_centered_gamma
        self.return_layernorm_output = return_layernorm_output
        super().__init__(*args, **options)

    def _projected(self, x: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def forward(self, inp: Tensor, is_first_microbatch: object = None, **options: object) -> Any:
        refuse_others((), options)
        normed = _normed(
            self._prepared(inp), self.layer_norm_weight, self.layer_norm_bias, self.eps
        )
        return one_or_all(self._projected(normed) + [normed] * self.return_layernorm_output)


class LayerNormLinear(_StartsWithNorm, _Projection):
    _projected = _Projection._projected

    def __init__(
        self, in_features: int, out_features: int, eps: float = 1e-5, *rest: object, **options: Any
    ) -> None:
        super().__init__(in_features, out_features, *rest, eps=eps, **options)

    def _add_first_weights(self) -> None:
        self._add_norm(
            "layer_norm_", [self.in_features], self.normalization, self.sequence_parallel
        )


class LayerNormMLP(_StartsWithNorm):
    fc1_weight: Tensor
    fc1_bias: Tensor
    fc2_weight: Tensor
    fc2_bias: Tensor

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        *rest: object,
        bias: bool = True,
        return_bias: bool = False,
        activation: str = "gelu",
        init_method: Init = None,
        output_layer_init_method: Init = None,
        set_parallel_mode: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(*rest, eps=eps, **options)
        if activation not in _ACTIVATIONS | _GATED:
            raise RuntimeError(f"{activation} activation is not supported!")
        self.use_bias, self.return_bias, self.activation = bias, return_bias, activation
        self._modes = ("column", "row") if set_parallel_mode else (None, None)
        inner = divide(ffn_hidden_size, self.tp_size)
        first = inner * (2 if activation in _GATED else 1), hidden_size
        self._add_norm("layer_norm_", [hidden_size], self.normalization, self.sequence_parallel)
        self._add_linear("fc1_", first, bias, "column", init_method)
        self._add_linear("fc2_", (hidden_size, inner), bias, "row", output_layer_init_method)

    def _projected(self, x: Tensor) -> list[Tensor]:
        (x,) = _with_bias(self._product(x, self.fc1_weight, self._modes[0]), self.fc1_bias, False)
        if self.activation in _GATED:
            gate, x = x.chunk(2, -1)
            x = _GATED[self.activation](gate) * x  # type: ignore[operator]
        else:
            x = _ACTIVATIONS[self.activation](x)  # type: ignore[operator]
        out = self._product(x, self.fc2_weight, self._modes[1])
        return _with_bias(out, self.fc2_bias, self.return_bias)
