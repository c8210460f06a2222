"""flash-attn 2 and 3, which need CUDA's compiler: their shapes, checks, gradients and memory.

The checks are those of `flash_api.cpp` in release 2.8.3.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shapespec.integrations._flash_attn_layers import LAYERS
from shapespec.run.kernel.events import Kind
from shapespec.run.torch import private
from shapespec.run.torch.engine.emitting import emit_call
from shapespec.run.torch.engine.planning import unsupported
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import is_known, values_of
from shapespec.run.torch.rules.placement import device_error
from shapespec.run.torch.rules.strictness import dtype_error, shape_error

Tensor = torch.Tensor

_MAX_HEAD = 256
_THIRD_KEYWORDS = frozenset(
    {"qv", "q_descale", "k_descale", "v_descale", "window_size", "attention_chunk", "softcap"}
    | {"num_splits", "pack_gqa", "deterministic", "sm_margin", "return_attn_probs"}
)


@dataclass(frozen=True)
class _Request:
    release: int
    causal: object
    slopes: Tensor | None = None


def _second(dropout: float, causal: bool, softcap: float, slopes: Tensor | None) -> _Request:
    if softcap > 0 and dropout:
        raise RuntimeError("Softcapping does not support dropout for now")
    return _Request(2, causal, slopes)


def _third(causal: bool, options: dict[str, Any]) -> _Request:
    for name in options.keys() - _THIRD_KEYWORDS:  # such as `dropout_p`, which the second has
        raise TypeError(f"flash-attn 3 got an unexpected keyword argument {name!r}")
    return _Request(3, causal)


def _check_dtypes(q: Tensor, k: Tensor, v: Tensor, release: int) -> None:
    card = current.run.session.gpu
    if card is not None and not card.has_bfloat16:
        raise device_error("FlashAttention only supports Ampere GPUs or newer.")
    if release == 3 and card is not None and card.capability >= (10, 0):
        message = "CUDA error: no kernel image is available for execution on the device"
        raise device_error(message, f"flash-attn 3 has no kernels for {card.name}; use release 2")
    takes_float8 = release == 3 and (card is None or card.capability >= (9, 0))
    if q.dtype not in (torch.float16, torch.bfloat16, *[torch.float8_e4m3fn] * takes_float8):
        help = "cast q, k and v; autocast does not do it for this kernel"
        raise dtype_error("FlashAttention only support fp16 and bf16 data type", help)
    if not q.dtype == k.dtype == v.dtype:
        raise dtype_error("query, key and value must have the same dtype")
    if not all(x.is_cuda for x in (q, k, v)):
        raise device_error("q, k and v must be on CUDA")


def _check_heads(q: Tensor, k: Tensor, v: Tensor, release: int) -> None:
    width, of_values = q.shape[-1], v.shape[-1]
    if width != k.shape[-1] or k.shape[:-1] != v.shape[:-1]:
        raise shape_error("k and v must have the same length and heads, and k the head size of q")
    if q.shape[-2] % k.shape[-2]:
        raise shape_error("Number of heads in key/value must divide number of heads in query")
    if width > _MAX_HEAD:
        raise shape_error(
            f"FlashAttention forward only supports head dimension at most {_MAX_HEAD}"
        )
    may_differ = (128 < width <= 192 and 96 < of_values <= 128) or (
        width <= 64 and of_values <= 512
    )
    if of_values != width and not (release == 3 and may_differ):
        help = "pad v to the head size of q, and cut the result"
        raise shape_error(f"v has a head size of {of_values}, and q one of {width}", help)
    alignment = 16 // q.element_size()
    if release == 3 and (width % alignment or of_values % alignment):  # the second pads
        raise shape_error(f"head_size should be a multiple of {alignment}")


def _check_slopes(slopes: Tensor | None, batch: int, heads: int) -> None:
    if slopes is None:
        return
    if slopes.dtype != torch.float32:
        raise dtype_error("ALiBi slopes must have dtype fp32")
    if not slopes.is_cuda:
        raise device_error("alibi_slopes must be on CUDA")
    if slopes.shape not in ((heads,), (batch, heads)):
        raise shape_error("alibi_slopes must have shape (heads) or (batch, heads)")


def _kernel(q: Tensor, k: Tensor, v: Tensor, request: _Request) -> tuple[Tensor, Tensor]:
    """The result and the log of each row's sum, on [batch, length, heads, width]."""
    _check_dtypes(q, k, v, request.release)
    _check_heads(q, k, v, request.release)
    emit_call(Kind.ATTENTION, [None], causal=bool(request.causal))
    width = max(q.shape[3], v.shape[3])
    given = [x.bfloat16() if x.element_size() == 1 else x for x in (q, k, v)]
    given = [
        x if x.shape[3] == width else torch.nn.functional.pad(x, (0, width - x.shape[3]))
        for x in given
    ]
    out, lse = private.flash_attention(*(x.transpose(1, 2) for x in given))[:2]
    return out.transpose(1, 2)[..., : v.shape[3]].contiguous(), lse


def _attend(q: Tensor, k: Tensor, v: Tensor, request: _Request) -> tuple[Tensor, Tensor]:
    if not q.dim() == k.dim() == v.dim() == 4 or len(q) != len(k):
        raise shape_error("q, k and v must have shape (batch, seqlen, heads, head_size)")
    _check_slopes(request.slopes, len(q), q.shape[2])
    return _kernel(q, k, v, request)


def _attend_packed(
    tensors: tuple[Tensor, Tensor, Tensor], offsets: tuple[Tensor, Tensor], request: _Request
) -> tuple[Tensor, Tensor]:
    """On [tokens, heads, width], with the offset of each sequence."""
    if any(x.dim() != 3 for x in tensors):
        raise shape_error("q, k and v must have shape (total, heads, head_size)")
    for name, each, tokens in zip(("q", "k"), offsets, tensors, strict=False):
        if each.dtype != torch.int32:
            raise dtype_error(f"cu_seqlens_{name} must have dtype int32")
        if not each.is_cuda:
            raise device_error(f"cu_seqlens_{name} must be on CUDA")
        if each.dim() != 1 or each.shape != offsets[0].shape or len(each) < 2:
            raise shape_error(f"cu_seqlens_{name} must have shape (batch_size + 1)")
        if not each.is_contiguous():
            raise shape_error(f"cu_seqlens_{name} must be contiguous")
        with private.plain_torch():
            last = int(values_of(each)[-1]) if is_known(each) else 0
        if last > len(tokens):  # the kernel would read beyond them
            raise shape_error(f"cu_seqlens_{name} ends at {last}, past the {len(tokens)} tokens")
    q, k, v = (x[None] for x in tensors)
    _check_slopes(request.slopes, len(offsets[0]) - 1, q.shape[2])
    out, lse = _kernel(q, k, v, request)
    return out.squeeze(0), lse.squeeze(0)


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
    out, lse = _attend(q, k, v, _second(dropout_p, causal, softcap, alibi_slopes))
    return (out, lse, None) if return_attn_probs else out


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
    if block_table is not None:
        unsupported("flash-attn's paged cache is not modelled")
    request = _second(dropout_p, causal, softcap, alibi_slopes)
    out, lse = _attend_packed((q, k, v), (cu_seqlens_q, cu_seqlens_k), request)
    return (out, lse, None) if return_attn_probs else out


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Any:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **options: Any
) -> Any:
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *lengths, *args, **options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **options)


def _third_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: object = None,
    causal: bool = False,
    *_: object,
    **options: Any,
) -> Any:
    out, lse = _attend(q, k, v, _third(causal, options))
    return (out, lse) if options.get("return_attn_probs") else out


def _third_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: object = None,
    seqused_k: object = None,
    softmax_scale: object = None,
    causal: bool = False,
    *_: object,
    **options: Any,
) -> Any:
    out, lse = _attend_packed((q, k, v), (cu_seqlens_q, cu_seqlens_k), _third(causal, options))
    return (out, lse) if options.get("return_attn_probs") else out


def _third_qkvpacked_func(qkv: Tensor, *args: Any, num_heads_q: int = 0, **options: Any) -> Any:
    shared = (qkv.shape[2] - num_heads_q) // 2
    q, k, v = qkv.unbind(2) if qkv.dim() == 5 else qkv.split([num_heads_q, shared, shared], 2)
    return _third_func(q, k, v, *args, **options)


def _as_torch_attention(q: Tensor, k: Tensor, v: Tensor, *_: object, **options: object) -> Tensor:
    """What `torch.compile` is shown, which saves the same tensors."""
    if options.get("return_attn_probs"):
        raise NotImplementedError("flash-attn's return_attn_probs is not traced")
    query, key, value = (x.reshape(-1, *x.shape[-3:]).transpose(1, 2) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)
    return out.transpose(1, 2).contiguous().view(*q.shape[:-1], -1)


for _each in flash_attn_func, flash_attn_varlen_func, _third_func, _third_varlen_func:
    vars(_each)["shapespec_formula"] = _as_torch_attention

_KERNELS: list[Callable[..., Any]] = [flash_attn_func, flash_attn_varlen_func]
_KERNELS += flash_attn_qkvpacked_func, flash_attn_kvpacked_func
_KERNELS += flash_attn_varlen_qkvpacked_func, flash_attn_varlen_kvpacked_func

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"flash_attn.{f.__name__}": f for f in _KERNELS},
    **{f"flash_attn.flash_attn_interface.{f.__name__}": f for f in _KERNELS},
    **{f"flash_attn.modules.mha.{f.__name__}": f for f in _KERNELS[2:]},
    **{f"flash_attn.{name}": each for name, each in LAYERS.items()},
    "flash_attn_interface.flash_attn_func": _third_func,
    "flash_attn_interface.flash_attn_varlen_func": _third_varlen_func,
    "flash_attn_interface.flash_attn_qkvpacked_func": _third_qkvpacked_func,
}
