"""What flash-attn has beside attention: padding, rotary embeddings, norms and the loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from shapespec.run.torch.engine.planning import unsupported
from shapespec.run.torch.rules.strictness import shape_error

Tensor = torch.Tensor

_MAX_NORMED_BYTES = 1 << 16


def index_first_axis(source: Tensor, indices: Tensor) -> Tensor:
    return source[indices]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    lengths, rows = kept.sum(-1), kept.flatten().nonzero()[:, 0]
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
    used = attention_mask.sum(-1).int()
    return hidden_states.flatten(0, 1)[rows], rows, offsets, int(lengths.max()), used


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    rows = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return rows.index_copy(0, indices, hidden_states).view(batch, seqlen, *rows.shape[1:])


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """On [batch, length, heads, width], or on [tokens, heads, width] with `cu_seqlens`."""
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise shape_error("x must be (batch, seqlen, heads, dim), or (total, heads, dim) if packed")
    length = x.shape[1] if cu_seqlens is None else max_seqlen or 0
    return _rotated(x, cos, sin, length, seqlen_offsets)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, length: int, offsets: int | Tensor) -> Tensor:
    if cos.dim() != 2 or sin.shape != cos.shape:
        raise shape_error("cos and sin must have shape (seqlen_ro, rotary_dim / 2)")
    if 2 * cos.shape[1] > x.shape[-1]:
        raise shape_error("rotary_dim must be <= headdim", cls=AssertionError)
    if len(cos) < length + (offsets if isinstance(offsets, int) else 0):
        raise shape_error("seqlen_ro must be >= seqlen", cls=AssertionError)
    return x * cos[0, :1].to(x.dtype)  # like the kernel, it keeps only the table for backward


class RotaryEmbedding(torch.nn.Module):
    """Its private names are flash-attn's, since subclasses fill the tables themselves."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        pos_idx_in_fp32: bool = True,  # up to release 2.7
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale_base, self.pos_idx_in_fp32 = scale_base, pos_idx_in_fp32
        rates = self._compute_inv_freq(device)
        self.register_buffer("inv_freq", rates, persistent=False)
        self.register_buffer("scale", rates.clone() if scale_base else None, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None

    def _compute_inv_freq(self, device: torch.device | None = None) -> Tensor:
        return torch.pow(self.base, torch.arange(0, self.dim, 2, device=device) / -self.dim)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        angles = torch.arange(seqlen, device=device)[:, None] * self._compute_inv_freq(device)
        self._cos_cached, self._sin_cached = angles.cos().to(dtype), angles.sin().to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if kv is not None and (qkv.dim(), kv.dim(), kv.shape[2:3]) != (4, 5, (2,)):
            raise shape_error("q must be (batch, seqlen, heads, dim), and kv have k and v third")
        length = qkv.shape[1]
        start = seqlen_offset if isinstance(seqlen_offset, int) else 0
        self._update_cos_sin_cache(max_seqlen or start + length, qkv.device, qkv.dtype)
        table = self._cos_cached, self._sin_cached, length, seqlen_offset
        return (
            _rotated(qkv, *table) if kv is None else (_rotated(qkv, *table), _rotated(kv, *table))
        )


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    *,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    out_dtype: torch.dtype | None = None,
    **others: object,
) -> Tensor | tuple[Tensor, Tensor]:
    for name, value in others.items():
        if value is not None and value is not False:
            unsupported(f"flash-attn's norm with {name} is not modelled")
    if residual is not None and residual.shape != x.shape:
        raise shape_error("residual must have the shape of x", cls=AssertionError)
    if x.shape[-1] * x.element_size() > _MAX_NORMED_BYTES:
        raise shape_error("This layer norm doesn't support feature dim >= 64KB.")
    total = F.dropout(x, dropout_p) if residual is None else residual + F.dropout(x, dropout_p)
    scale, shift = (each if each is None else each.to(x.dtype) for each in (weight, bias))
    with torch.autocast("cuda", enabled=False):  # both kinds keep what torch's layer norm keeps
        result = F.layer_norm(total.to(x.dtype), x.shape[-1:], scale, shift, eps)
    result = result.to(out_dtype or x.dtype)
    kept = torch.float32 if residual_in_fp32 else x.dtype
    return (result, total.to(kept if residual is None else residual.dtype)) if prenorm else result


class RMSNorm(torch.nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        **placement: Any,
    ) -> None:
        super().__init__()
        self.eps, self.bias = eps, None
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, **placement))

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        return layer_norm_fn(
            x, self.weight, None, residual, prenorm=prenorm, residual_in_fp32=residual_in_fp32
        )


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    *_: object,
    ignore_index: int = -100,
    process_group: object = None,
    **__: object,
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the part of it that keeps the logits small."""
    if process_group is not None:
        unsupported("flash-attn's loss over a split vocabulary is not modelled")
    losses = F.cross_entropy(logits, labels.long(), ignore_index=ignore_index, reduction="none")
    return losses.float(), torch.zeros_like(losses, dtype=torch.float32)


class CrossEntropyLoss(torch.nn.Module):
    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        *_: object,
        return_z_loss: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self._options = {"ignore_index": ignore_index, **options}
        self._reduce: Any = {"mean": torch.mean, "sum": torch.sum, "none": torch.clone}[reduction]
        self.return_z_loss = return_z_loss

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: object = None) -> Any:
        loss, z_loss = map(self._reduce, cross_entropy_loss(input, target, **self._options))
        return (loss, z_loss) if self.return_z_loss else loss


LAYERS: dict[str, Callable[..., Any]] = {
    "bert_padding.index_first_axis": index_first_axis,
    "bert_padding.unpad_input": unpad_input,
    "bert_padding.pad_input": pad_input,
    "layers.rotary.apply_rotary_emb": apply_rotary_emb,
    "layers.rotary.apply_rotary_emb_func": apply_rotary_emb,
    "layers.rotary.RotaryEmbedding": RotaryEmbedding,
    "ops.triton.layer_norm.layer_norm_fn": layer_norm_fn,
    "ops.triton.layer_norm.rms_norm_fn": layer_norm_fn,
    "ops.triton.layer_norm.RMSNorm": RMSNorm,
    "ops.triton.cross_entropy.cross_entropy_loss": cross_entropy_loss,
    "losses.cross_entropy.CrossEntropyLoss": CrossEntropyLoss,
}
