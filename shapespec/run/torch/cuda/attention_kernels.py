"""Which kernel CUDA picks for `scaled_dot_product_attention`, after torch's `sdp_utils.cpp`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from shapespec.run.torch.engine import calls
from shapespec.run.torch.engine.runtime import current

_HALF = (torch.float16, torch.bfloat16)
_MAX_FLASH_HEAD = 256
_MAX_CUDNN_BATCH = 65_535
# The predicates themselves need a GPU, so these follow the installed release.
_CUDNN_ROUNDS_DROPOUT = torch.__version__ >= "2.12"
_EFFICIENT_CHECKS_OFFSETS = torch.__version__ >= "2.13"
SINCE_2_14 = torch.__version__ >= "2.14"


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

    def batched(self) -> Attention:
        """From 2.14 on, the fused kernels take three axes as a batch of one."""
        if not (SINCE_2_14 and self.query.dim() == self.key.dim() == self.value.dim() == 3):
            return self
        query, key, value, mask = (
            x
            if x is None
            else calls.call(torch.Tensor.__getitem__, (x, (None,) * (4 - x.dim())), {})
            for x in self[:4]
        )
        return self._replace(query=query, key=key, value=value, attn_mask=mask)  # type: ignore[arg-type]


def _capability() -> tuple[int, int]:
    return current.run.session.card.capability


def _fused_refusal(call: Attention, *, groups_heads: bool) -> str | None:
    query, key, value, mask = call[:4]
    if not query.dim() == key.dim() == value.dim() == 4:
        return "needs four axes"
    if not len(query) == len(key) == len(value):
        return "needs one batch size for query, key and value"
    shares_heads = call.enable_gqa or (SINCE_2_14 and key.shape[1] == 1)
    heads = {key.shape[1], value.shape[1], *[query.shape[1]] * (not shares_heads)}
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
    offsets = (int(x.storage_offset()) % alignment for x in call[:3])
    if _EFFICIENT_CHECKS_OFFSETS and not is_old and any(offsets):
        return f"needs tensors that start at a multiple of {alignment} elements"
    return _fused_refusal(call, groups_heads=SINCE_2_14)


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
    if call.key.shape[-2] == 1 or (call.dropout and call.query.shape[-2] == 1):
        return "needs more than one key, and with dropout more than one query"
    if _CUDNN_ROUNDS_DROPOUT and (16.0 * call.dropout) % 1:
        return "takes only a dropout that is a multiple of 1/16"
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    if torch.are_deterministic_algorithms_enabled() and not only_warns:
        return "is not deterministic"
    if SINCE_2_14 and max(call.query.shape[:-2], default=0) > _MAX_CUDNN_BATCH:
        return f"takes up to {_MAX_CUDNN_BATCH:,} samples and heads"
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
    place = 0 if _capability()[0] in (9, 10) else len(order)
    order.insert(place, (cuda.cudnn_sdp_enabled(), "cuDNN", cudnn_refusal))
    return [(name, refusal) for is_enabled, name, refusal in order if is_enabled]
