"""`scaled_dot_product_attention` with the kernel, the strides and the memory that CUDA has."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F

from shapespec.run.events import Kind
from shapespec.run.torch import private
from shapespec.run.torch.autocast import to_lower_precision
from shapespec.run.torch.calls import call
from shapespec.run.torch.emitting import emit_call
from shapespec.run.torch.layouts import dtype_text
from shapespec.run.torch.placement import mixed_devices
from shapespec.run.torch.strictness import dtype_error, shape_error
from shapespec.run.torch.tensor import device_of

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_HALF = (torch.float16, torch.bfloat16)
_MAX_FLASH_HEAD = 256


def attention(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    query, key, value, mask = tensors = [given.get(name) for name in _ARGUMENTS[:4]]
    if not all(isinstance(x, torch.Tensor) and not x.is_nested for x in tensors[:3]):
        return call(func, args, kwargs)
    assert query is not None and key is not None and value is not None
    causal, grouped = bool(given.get("is_causal")), bool(given.get("enable_gqa"))
    emit_call(Kind.ATTENTION, [mask], causal=causal)
    device = device_of(query)
    for other in tensors[1:]:
        if other is not None and device_of(other) != device:
            raise mixed_devices(device, device_of(other))
    if problem := _shape_problem(*(None if x is None else x.shape for x in tensors), grouped):
        raise shape_error(problem)
    if device.type != "cuda":
        return call(func, args, kwargs)
    if torch.is_autocast_enabled("cuda"):
        query, key, value, mask = to_lower_precision(tensors)
    _check_dtypes(query, key, value, mask)
    if not _kernel_is_enabled(query, mask):
        raise dtype_error(
            "No available kernel: flash attention takes half precision and no mask",
            "use autocast, or enable another backend in sdpa_kernel",
        )
    if not _can_fuse(query, key, value, grouped):
        return call(func, args, kwargs)
    options = given.get("dropout_p", 0.0), causal
    scale = {"scale": given.get("scale")}
    fits_flash = query.shape[-1] == value.shape[-1] <= _MAX_FLASH_HEAD
    if mask is None and query.dtype in _HALF and fits_flash:
        return call(private.flash_attention, (query, key, value, *options), scale)[0]
    if (copies := query.shape[1] // key.shape[1]) > 1:
        key, value = (call(torch.repeat_interleave, (x, copies, 1), {}) for x in (key, value))
    if mask is not None:
        mask = call(_as_bias, (mask, query, key), {})
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    return call(private.efficient_attention, (query, key, value, mask, trains, *options), scale)[0]


def _kernel_is_enabled(query: torch.Tensor, mask: Any) -> bool:
    cuda = torch.backends.cuda
    if cuda.math_sdp_enabled() or cuda.mem_efficient_sdp_enabled():
        return True
    return query.dtype in _HALF and (mask is None or cuda.cudnn_sdp_enabled())


def _as_bias(mask: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    if mask.dtype == torch.bool:
        mask = query.new_empty(mask.shape)
    return mask.to(query.dtype).expand(*query.shape[:-1], key.shape[-2])


def _can_fuse(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, grouped: bool) -> bool:
    if not query.dim() == key.dim() == value.dim() == 4 or query.dtype == torch.float64:
        return False
    same_heads = key.shape[1] == value.shape[1] and (grouped or query.shape[1] == key.shape[1])
    return (
        same_heads and len(query) == len(key) == len(value) and 0 not in (*query.shape, *key.shape)
    )


def _check_dtypes(query: Any, key: Any, value: Any, mask: Any) -> None:
    if not query.dtype == key.dtype == value.dtype or not query.is_floating_point():
        names = ", ".join(dtype_text(x.dtype) for x in (query, key, value))
        raise dtype_error(
            f"Expected query, key, and value to have the same float dtype, got {names}"
        )
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise dtype_error(
            "Expected attn_mask dtype to be bool or float or to match query dtype, but got "
            f"{dtype_text(mask.dtype)} and {dtype_text(query.dtype)}",
            "cast the mask with .bool()",
        )


@lru_cache(maxsize=1024)
def _shape_problem(query: Any, key: Any, value: Any, mask: Any, grouped: bool) -> str | None:
    """The fused kernels' meta functions check nothing, so ask the plain formula."""
    with private.plain_torch():
        q, k, v = (torch.empty(shape, device="meta") for shape in (query, key, value))
        m = None if mask is None else torch.empty(mask, device="meta")
        try:
            result = F.scaled_dot_product_attention(q, k, v, m, enable_gqa=grouped)
            if m is not None:
                m.expand(*result.shape[:-1], key[-2])
        except (RuntimeError, IndexError) as error:
            return str(error)
    return None
