"""flash-attn 2 and 3, which need CUDA's compiler: their shapes, checks, gradients and memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shapespec.run.events import Kind
from shapespec.run.torch import private
from shapespec.run.torch.emitting import emit_call
from shapespec.run.torch.placement import device_error
from shapespec.run.torch.runtime import current
from shapespec.run.torch.strictness import dtype_error, shape_error
from shapespec.run.torch.tensor import is_known

Tensor = torch.Tensor

_MAX_HEAD = 256


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: object, wants_more: object) -> Any:
    """On [batch, length, heads, width]."""
    if not current.run.session.card.has_bfloat16:
        raise device_error("FlashAttention only supports Ampere GPUs or newer.")
    if not all(x.is_cuda for x in (q, k, v)):
        raise device_error("q, k and v must be on CUDA")
    if q.dtype not in (torch.float16, torch.bfloat16):
        help = "cast q, k and v; autocast does not do it for this kernel"
        raise dtype_error("FlashAttention only support fp16 and bf16 data type", help)
    if not q.dtype == k.dtype == v.dtype:
        raise dtype_error("query, key and value must have the same dtype")
    if not q.dim() == k.dim() == v.dim() == 4 or k.shape[:3] != v.shape[:3]:
        raise shape_error("q, k and v must have shape (batch, seqlen, heads, head_size)")
    if (len(q), q.shape[3]) != (len(k), k.shape[3]):
        raise shape_error("k must have shape (batch_size, seqlen_k, num_heads_k, head_size)")
    if q.shape[2] % k.shape[2]:
        raise shape_error("Number of heads in key/value must divide number of heads in query")
    if q.shape[3] > _MAX_HEAD:
        raise shape_error(
            f"FlashAttention forward only supports head dimension at most {_MAX_HEAD}"
        )
    emit_call(Kind.ATTENTION, [None], causal=bool(causal))
    padded = (
        v if v.shape[3] >= q.shape[3] else torch.nn.functional.pad(v, (0, q.shape[3] - v.shape[3]))
    )
    out, lse = private.flash_attention(*(x.transpose(1, 2) for x in (q, k, padded)))[:2]
    out = out.transpose(1, 2)[..., : v.shape[3]].contiguous()
    return (out, lse, None) if wants_more else out


def _attend_packed(
    tensors: tuple[Tensor, ...], offsets: tuple[Tensor, Tensor], causal: object, wants_more: object
) -> Any:
    """On [tokens, heads, width], with the offset of each sequence."""
    if any(x.dim() != 3 for x in tensors):
        raise shape_error("q, k and v must have shape (total, heads, head_size)")
    for name, each, tokens in zip(("q", "k"), offsets, tensors, strict=False):
        if each.dtype != torch.int32:
            raise dtype_error(f"cu_seqlens_{name} must have dtype int32")
        if not each.is_cuda:
            raise device_error(f"cu_seqlens_{name} must be on CUDA")
        if each.dim() != 1 or each.shape != offsets[0].shape:
            raise shape_error(f"cu_seqlens_{name} must have shape (batch_size + 1)")
        with private.plain_torch():
            is_exact = is_known(each)
        if is_exact and (last := int(each[-1])) > len(tokens):
            raise shape_error(f"cu_seqlens_{name} ends at {last}, past the {len(tokens)} tokens")
    q, k, v = (x[None] for x in tensors)
    out, lse, _ = _attend(q, k, v, causal, True)
    return (out[0], lse[0], None) if wants_more else out[0]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: object = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    return _attend(q, k, v, causal, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: object = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    return _attend_packed((q, k, v), (cu_seqlens_q, cu_seqlens_k), causal, return_attn_probs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Any:
    return flash_attn_func(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    return flash_attn_func(q, kv[:, :, 0], kv[:, :, 1], *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **options: Any
) -> Any:
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(qkv[:, 0], qkv[:, 1], qkv[:, 2], *lengths, *args, **options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    return flash_attn_varlen_func(q, kv[:, 0], kv[:, 1], *args, **options)


def _third_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: object = None,
    causal: bool = False,
    **options: Any,
) -> Any:
    out, lse, _ = _attend(q, k, v, causal, True)
    return (out, lse) if options.get("return_attn_probs") else out


def _third_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *_: Any,
    **options: Any,
) -> Any:
    out, lse, _ = _attend_packed(
        (q, k, v), (cu_seqlens_q, cu_seqlens_k), options.get("causal"), True
    )
    return (out, lse) if options.get("return_attn_probs") else out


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


_KERNELS: list[Callable[..., Any]] = [flash_attn_func, flash_attn_varlen_func]
_KERNELS += flash_attn_qkvpacked_func, flash_attn_kvpacked_func
_KERNELS += flash_attn_varlen_qkvpacked_func, flash_attn_varlen_kvpacked_func

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"flash_attn.{f.__name__}": f for f in _KERNELS},
    **{f"flash_attn.flash_attn_interface.{f.__name__}": f for f in _KERNELS},
    "flash_attn.bert_padding.index_first_axis": index_first_axis,
    "flash_attn.bert_padding.unpad_input": unpad_input,
    "flash_attn.bert_padding.pad_input": pad_input,
    "flash_attn_interface.flash_attn_func": _third_func,
    "flash_attn_interface.flash_attn_varlen_func": _third_varlen_func,
}
