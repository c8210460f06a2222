"""Which kernel CUDA picks for `scaled_dot_product_attention`, after torch's `sdp_utils.cpp`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from shapespec.run.torch.runtime import current

_HALF = (torch.float16, torch.bfloat16)
_MAX_FLASH_HEAD = 256
_EFFICIENT_GROUPS_HEADS = torch.__version__ >= "2.14"


class Attention(NamedTuple):
    """The fields of `torch.backends.cuda.SDPAParams`."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None
    dropout: float
    is_causal: bool
    enable_gqa: bool

    @property
    def trains(self) -> bool:
        return torch.is_grad_enabled() and any(x.requires_grad for x in self[:3])


def _capability() -> tuple[int, int]:
    return current.run.session.card.capability


def _fused_refusal(call: Attention, *, groups_heads: bool) -> str | None:
    query, key, value, mask = call[:4]
    if not query.dim() == key.dim() == value.dim() == 4:
        return "needs four axes"
    if not len(query) == len(key) == len(value):
        return "needs one batch size for query, key and value"
    heads = {key.shape[1], value.shape[1], *[query.shape[1]] * (not call.enable_gqa)}
    if len(heads) > 1 or not (groups_heads or query.shape[1] == key.shape[1]):
        return "needs as many heads for key and value as for the query"
    if 0 in (*query.shape, *key.shape):
        return "takes no empty tensor"
    strided = [x for x in (query, key, value, mask) if x is not None and x.dim()]
    if any(x.stride(-1) != 1 and x.shape[-1] != 1 for x in strided):
        return "needs a stride of 1 on the last axis"
    return None


def flash_refusal(call: Attention) -> str | None:
    width = call.query.shape[-1]
    has_little_memory = (8, 6) <= _capability() < (9, 0) or _capability() >= (12, 0)
    if _capability() < (8, 0):
        return "needs a card of capability 8.0 or later"
    if call.query.dtype not in _HALF:
        return "takes only half precision"
    if call.attn_mask is not None:
        return "takes no mask"
    if not width == call.value.shape[-1] <= _MAX_FLASH_HEAD:
        return f"needs heads of one width, up to {_MAX_FLASH_HEAD}"
    if has_little_memory and call.trains and width > 192 and (call.dropout or width <= 224):
        return f"can't train heads of {width} on this card"
    if call.is_causal and call.query.shape[-2] != call.key.shape[-2]:
        return "takes is_causal only with as many keys as queries"
    return _fused_refusal(call, groups_heads=True)


def efficient_refusal(call: Attention) -> str | None:
    dtype, is_old = call.query.dtype, _capability() < (8, 0)
    alignment = 8 if dtype in _HALF else 1 if is_old else 4
    if dtype == torch.float64 or (is_old and dtype == torch.bfloat16):
        return f"does not take {dtype} on this card"
    if call.query.shape[-1] % alignment or call.value.shape[-1] % alignment:
        return f"needs heads whose width is a multiple of {alignment}"
    return _fused_refusal(call, groups_heads=_EFFICIENT_GROUPS_HEADS)


def cudnn_refusal(call: Attention) -> str | None:
    widths, mask = (call.query.shape[-1], call.value.shape[-1]), call.attn_mask
    limit = 256 if _capability()[0] in (9, 10) else 128
    if _capability() < (8, 0):
        return "needs a card of capability 8.0 or later"
    if call.query.dtype not in _HALF:
        return "takes only half precision"
    if any(width > limit or width % 8 for width in widths):
        return f"needs heads whose width is a multiple of 8, up to {limit}"
    if mask is not None and (mask.requires_grad or mask.dim() not in (2, 4)):
        return "takes only a mask of two or four axes, without a gradient"
    if call.key.shape[-2] == 1:
        return "needs more than one key"
    return _fused_refusal(call, groups_heads=True)


Refusal = Callable[[Attention], str | None]


def kernels_in_order() -> list[tuple[str, Refusal]]:
    """Those that are enabled. Hopper and Blackwell prefer cuDNN's; on others it comes last."""
    cuda = torch.backends.cuda
    order: list[tuple[bool, str, Refusal]] = [
        (cuda.flash_sdp_enabled(), "flash", flash_refusal),
        (cuda.mem_efficient_sdp_enabled(), "efficient", efficient_refusal),
        (cuda.math_sdp_enabled(), "math", lambda _: None),
    ]
    place = 1 if _capability()[0] in (9, 10) else len(order)
    order.insert(place, (cuda.cudnn_sdp_enabled(), "cuDNN", cudnn_refusal))
    return [(name, refusal) for is_enabled, name, refusal in order if is_enabled]
