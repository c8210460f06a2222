"""Transformer Engine's attention, rotary embeddings and whole layer, as in release 2.9."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shapespec.integrations._transformer_engine_layers import (
    Init,
    Layer,
    LayerNorm,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    RMSNorm,
    divide,
    one_or_all,
    refuse_others,
)
from shapespec.run.torch.engine.runtime import unrecorded
from shapespec.run.torch.rules.placement import device_error
from shapespec.run.torch.rules.strictness import dtype_error, shape_error

Tensor = torch.Tensor

_CAUSAL = "causal", "padding_causal", "causal_bottom_right", "padding_causal_bottom_right"
_MASK_TYPES = "no_mask", "padding", "arbitrary", *_CAUSAL
_TO_BHSD = {"sbhd": (1, 2, 0, 3), "bshd": (0, 2, 1, 3), "thd": (0, 2, 1, 3)}


def _require(holds: object, message: str) -> None:
    if not holds:
        raise shape_error(message, cls=AssertionError)


class DotProductAttention(Layer):
    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        *rest: object,
        attention_type: str = "self",
        **options: Any,
    ) -> None:
        super().__init__(*rest, **options)
        self.num_attention_heads, self.attention_dropout = num_attention_heads, attention_dropout
        self.qkv_format, self.attn_mask_type = qkv_format, attn_mask_type
        self.num_gqa_groups = num_gqa_groups or num_attention_heads
        self.attention_type = attention_type
        self._widths = (kv_channels,) * 2 if isinstance(kv_channels, int) else tuple(kv_channels)
        divide(num_attention_heads, self.num_gqa_groups)

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Any = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        *,
        attn_mask_type: str | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        **options: object,
    ) -> Tensor:
        refuse_others((), options)
        form, masking = qkv_format or self.qkv_format, attn_mask_type or self.attn_mask_type
        masking = masking.replace(",", "_").replace("causal_padding", "padding_causal")
        tensors = query_layer, key_layer, value_layer
        self._check(*tensors, form, masking)
        if form == "thd":
            _check_offsets(masking, cu_seqlens_q, cu_seqlens_kv)
        q, k, v = ((x[None] if form == "thd" else x).permute(_TO_BHSD[form]) for x in tensors)
        if "padding" in masking and (cu_seqlens_q is None or cu_seqlens_kv is None):
            _check_padding(attention_mask, q, k)
        added = None if core_attention_bias is None else core_attention_bias.to(q.dtype)
        if masking == "arbitrary" and attention_mask is not None:
            added = ~attention_mask
        dropout, is_causal = self.attention_dropout * self.training, masking in _CAUSAL
        k, v = (
            x.repeat_interleave(q.shape[1] // k.shape[1], 1) if _is_unfused(q, k, added) else x
            for x in (k, v)
        )
        with unrecorded():  # the lengths and the padding are left out
            out = F.scaled_dot_product_attention(
                q,
                k,
                v,
                added,
                dropout,
                is_causal and added is None,
                enable_gqa=q.shape[1] != k.shape[1],
            )
        out = out.permute((2, 0, 1, 3) if form == "sbhd" else (0, 2, 1, 3)).contiguous().flatten(2)
        return out[0] if form == "thd" else out

    def _check(self, q: Tensor, k: Tensor, v: Tensor, form: str, masking: str) -> None:
        if not (q.is_cuda and k.is_cuda and v.is_cuda):
            raise device_error("DotProductAttention only supports CUDA tensors.")
        if not q.dtype == k.dtype == v.dtype:
            raise dtype_error("Queries, keys and values must have the same data type!")
        if masking not in _MASK_TYPES or form not in _TO_BHSD:
            raise ValueError(f"Attention mask type {masking} with format {form} is not supported!")
        _require(
            q.dim() == k.dim() == v.dim() == len(form), f"q, k and v must be laid out as {form}"
        )
        _require(k.shape[:-1] == v.shape[:-1], "Keys and values must differ in head_dim only!")
        found = q.shape[-1], k.shape[-1], v.shape[-1]
        wanted = self._widths[0], *self._widths
        _require(found == wanted, f"q, k and v have the head_dims {found}, but expected {wanted}!")
        groups = self.num_gqa_groups // self.tp_size
        _require(
            k.shape[-2] == groups, f"Keys and values must have {groups} heads, not {k.shape[-2]}"
        )
        divide(q.shape[-2], groups)


def _is_unfused(q: Tensor, k: Tensor, added: Tensor | None) -> bool:
    """The kernel of torch that takes a mask or float32 needs a key for each head."""
    return q.shape[1] != k.shape[1] and (added is not None or q.dtype == torch.float32)


def _check_offsets(masking: str, of_q: Tensor | None, of_kv: Tensor | None) -> None:
    _require("padding" in masking, "The mask type must be padding or padding_causal for thd!")
    if of_q is None or of_kv is None or of_q.shape != of_kv.shape or of_q.dim() != 1:
        raise shape_error("cu_seqlens_q and cu_seqlens_kv must both have shape [batch_size + 1]!")
    if not of_q.dtype == of_kv.dtype == torch.int32:
        raise dtype_error("cu_seqlens_q and cu_seqlens_kv must both be in dtype torch.int32!")


def _check_padding(mask: Any, q: Tensor, k: Tensor) -> None:
    _require(mask is not None, "Please provide attention_mask or cu_seqlens for padding!")
    for each, x in zip(mask if isinstance(mask, (tuple, list)) else [mask], (q, k), strict=False):
        wanted = len(x), 1, 1, x.shape[2]
        _require(len(each) == len(x), f"A padding mask must have shape {list(wanted)}")


class RotaryPositionEmbedding(nn.Module):
    inv_freq: Tensor

    def __init__(self, dim: int, rotary_percent: float = 1.0, *_: object, **__: object) -> None:
        super().__init__()
        steps = torch.arange(0, int(dim * min(rotary_percent, 1)), 2, device="cuda")
        self.register_buffer("inv_freq", 1e4 ** (-steps / dim))

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        places = torch.arange(offset, offset + max_seq_len, device=self.inv_freq.device)
        return (places[:, None] * self.inv_freq).repeat(1, 2)[:, None, None]


def apply_rotary_pos_emb(
    t: Tensor, freqs: Tensor, tensor_format: str = "sbhd", *_: object, **options: Any
) -> Tensor:
    _require(t.dim() == len(tensor_format), f"t must be laid out as {tensor_format}")
    _require(freqs.shape[-1] <= t.shape[-1], "freqs must be no wider than a head")
    if tensor_format == "thd":
        _require(options.get("cu_seqlens") is not None, "cu_seqlens must be given for thd")
    else:
        length = t.shape[tensor_format.index("s")]
        _require(
            length <= len(freqs), f"Rotary Embeddings only supported up to {len(freqs)} tokens"
        )
    return t * freqs.flatten()[:1].to(t.dtype)  # like the kernel, it keeps only the table


class MultiheadAttention(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        *rest: object,
        init_method: Init = None,
        output_layer_init_method: Init = None,
        attn_mask_type: str = "causal",
        num_gqa_groups: int | None = None,
        bias: bool = True,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        normalization: str = "LayerNorm",
        qkv_format: str = "sbhd",
        **shared: Any,
    ) -> None:
        super().__init__()
        refuse_others(rest, {})
        self._width = width = kv_channels or hidden_size // num_attention_heads
        groups = num_gqa_groups or num_attention_heads
        sizes = {
            "query": width * num_attention_heads,
            "key": width * groups,
            "value": width * groups,
        }
        column, row = ("column", "row") if set_parallel_mode else (None, None)
        norm = {"eps": layernorm_epsilon, "normalization": normalization}
        norm["return_layernorm_output"] = return_layernorm_output

        def projection(*names: str, has_norm: bool = False, is_split: bool = True) -> Layer:
            parts = {name: sizes[name] for name in names}
            options = {"init_method": init_method, "bias": bias, "parallel_mode": column, **shared}
            options["parameters_split"] = parts if is_split and not fuse_qkv_params else None
            if has_norm:
                return LayerNormLinear(hidden_size, sum(parts.values()), **norm, **options)  # type: ignore[arg-type]
            return Linear(hidden_size, sum(parts.values()), **options)

        self._is_cross = attention_type == "cross"
        if self._is_cross:
            self._first = "layernorm_query" if input_layernorm else "query_layer"
            first = projection("query", has_norm=input_layernorm, is_split=input_layernorm)
            self.add_module(self._first, first)
            self.key_value = projection("key", "value")
        else:
            self._first = "layernorm_qkv" if input_layernorm else "qkv"
            self.add_module(self._first, projection(*sizes, has_norm=input_layernorm))
        self.core_attention = DotProductAttention(
            num_attention_heads,
            width,
            groups,
            attention_dropout,
            qkv_format,
            attn_mask_type,
            **shared,
        )
        self._groups = divide(groups, self.core_attention.tp_size)
        shared |= {"bias": bias, "return_bias": return_bias, "parallel_mode": row}
        self.proj = Linear(
            sizes["query"], hidden_size, init_method=output_layer_init_method, **shared
        )

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        _hand_down_group(self, tp_group)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        encoder_output: Tensor | None = None,
        *,
        rotary_pos_emb: Tensor | tuple[Tensor, Tensor] | None = None,
        **options: Any,
    ) -> Any:
        q, *normed = _as_tuple(self.get_submodule(self._first)(hidden_states))
        shared = self._groups * self._width
        if self._is_cross:
            k, v = self.key_value(encoder_output).chunk(2, -1)
        else:
            q, k, v = q.split([q.shape[-1] - 2 * shared, shared, shared], -1)
        q, k, v = (x.unflatten(-1, (-1, self._width)) for x in (q, k, v))
        if rotary_pos_emb is not None:
            form, offsets = self.core_attention.qkv_format, options.get("cu_seqlens_q")
            pairs = zip((q, k), _as_tuple(rotary_pos_emb) * 2, strict=False)
            q, k = (apply_rotary_pos_emb(x, table, form, cu_seqlens=offsets) for x, table in pairs)
        out = self.proj(self.core_attention(q, k, v, attention_mask, **options))
        return one_or_all([*_as_tuple(out), *normed])


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _hand_down_group(module: nn.Module, tp_group: Any) -> None:
    for each in module.modules():
        if isinstance(each, Layer):
            each.set_tensor_parallel_group(tp_group)


class TransformerLayer(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        *rest: object,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        enc_dec_attn_mask_type: str = "no_mask",
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        fuse_qkv_params: bool = False,
        activation: str = "gelu",
        attn_input_format: str = "sbhd",
        **shared: Any,
    ) -> None:
        super().__init__()
        refuse_others(rest, {})
        if shared.get("fuse_wgrad_accumulation") and not fuse_qkv_params:
            raise ValueError("Gradient accumulation fusion requires single QKV parameter.")
        self.hidden_dropout, self.layer_type = hidden_dropout, layer_type
        self.output_layernorm = output_layernorm

        def attention(masking: str, **options: Any) -> MultiheadAttention:
            sizes = hidden_size, num_attention_heads, kv_channels
            options |= {"num_gqa_groups": num_gqa_groups, "fuse_qkv_params": fuse_qkv_params}
            options |= {"attn_mask_type": masking, "qkv_format": attn_input_format, **shared}
            return MultiheadAttention(*sizes, attention_dropout, layernorm_epsilon, **options)

        self.self_attention = attention(self_attn_mask_type, input_layernorm=not output_layernorm)
        if layer_type == "decoder":
            self.inter_attention = attention(
                enc_dec_attn_mask_type, input_layernorm=True, attention_type="cross"
            )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size, ffn_hidden_size, layernorm_epsilon, activation=activation, **shared
        )
        if output_layernorm:
            norm = RMSNorm if shared.get("normalization") == "RMSNorm" else LayerNorm
            like = self.layernorm_mlp.layer_norm_weight
            self.layernorm = norm(hidden_size, dtype=like.dtype, device=like.device)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        _hand_down_group(self, tp_group)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        self_attn_mask_type: str | None = None,
        *,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Any = None,
        enc_dec_attn_mask_type: str | None = None,
        **options: Any,
    ) -> Tensor:
        """Which of its inputs a residual connection takes changes no shape."""
        x = hidden_states
        masking = self_attn_mask_type or self.self_attention.core_attention.attn_mask_type
        is_read = ("padding" in masking or masking == "arbitrary") and attention_mask is not None
        if is_read and any(each.dtype != torch.bool for each in attention_mask):
            raise dtype_error("Attention mask must be a boolean tensor or a list/tuple of two")
        if torch.is_autocast_enabled("cuda"):
            x = x.to(torch.get_autocast_dtype("cuda"))
        x = self._added(
            x, self.self_attention(x, attention_mask, attn_mask_type=masking, **options)
        )
        if self.layer_type == "decoder":
            options = {"encoder_output": encoder_output, "attn_mask_type": enc_dec_attn_mask_type}
            x = self._added(x, self.inter_attention(x, enc_dec_attn_mask, **options))
        x = self._added(x, self.layernorm_mlp(x))
        return self.layernorm(x) if self.output_layernorm else x

    def _added(self, residual: Tensor, out: Tensor) -> Tensor:
        return residual + F.dropout(out, self.hidden_dropout, self.training)
