"""`scaled_dot_product_attention` with the kernel, the strides and the memory that CUDA has."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from shapespec.run.kernel.events import Kind
from shapespec.run.kernel.patches import Patches
from shapespec.run.torch import private
from shapespec.run.torch.cuda.attention_kernels import (
    SINCE_2_14,
    Attention,
    Refusal,
    cudnn_refusal,
    efficient_refusal,
    flash_refusal,
    kernels_in_order,
)
from shapespec.run.torch.cuda.autocast import to_lower_precision
from shapespec.run.torch.engine import factories
from shapespec.run.torch.engine.calls import call
from shapespec.run.torch.engine.emitting import emit_call
from shapespec.run.torch.engine.layouts import dtype_text
from shapespec.run.torch.engine.runtime import current, unrecorded
from shapespec.run.torch.engine.tensor import device_of
from shapespec.run.torch.rules.placement import mixed_devices
from shapespec.run.torch.rules.strictness import dtype_error, shape_error

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def attention(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    query, key, value, mask = tensors = [given.get(name) for name in _ARGUMENTS[:4]]
    if not all(isinstance(x, torch.Tensor) and not x.is_nested for x in tensors[:3]):
        return call(func, args, kwargs)
    assert query is not None and key is not None and value is not None
    if isinstance(mask, private.causal_bias_class()):
        mask = tensors[3] = None  # the kernels apply it without making a tensor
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
    request = Attention(query, key, value, mask, given.get("dropout_p", 0.0), causal, grouped)
    kernel = _kernel_for(batched := request.batched())
    if kernel == "math" or batched is request:
        return _run(kernel, request, given.get("scale"))
    return call(torch.squeeze, (_run(kernel, batched, given.get("scale")), 0), {})


def install_attention(patches: Patches) -> None:
    """Questions about the kernels, which C++ would answer for a machine without a GPU."""
    cuda = torch.backends.cuda

    def can_use(
        refusal: Refusal, is_on: Callable[[], bool], params: Any, debug: bool = False
    ) -> bool:
        request = Attention(*(getattr(params, name) for name in Attention._fields))
        return is_on() and request.query.is_cuda and refusal(request.batched()) is None

    for name, refusal, is_on in (
        ("flash", flash_refusal, cuda.flash_sdp_enabled),
        ("efficient", efficient_refusal, cuda.mem_efficient_sdp_enabled),
        ("cudnn", cudnn_refusal, cuda.cudnn_sdp_enabled),
    ):
        patches.replace(cuda, f"can_use_{name}_attention", partial(can_use, refusal, is_on))
    patches.replace(cuda, "is_flash_attention_available", lambda: True)
    if hasattr(torch.nn.attention, "activate_flash_attention_impl"):  # all have the same shapes
        patches.replace(torch.nn.attention, "activate_flash_attention_impl", lambda *_, **__: None)
    patches.when_imported(
        "torch.nn.attention.flex_attention",
        lambda flex: patches.replace(flex, "flex_attention", partial(_flex_attention, flex)),
    )
    patches.when_imported("torch.nn.attention.bias", partial(private.plain_causal_bias, patches))


def _flex_attention(
    flex: ModuleType,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: object = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    *,
    return_aux: Any = None,
) -> Any:
    """As it is when compiled: one kernel, whose score and mask functions change no shape."""
    current.run.session.assume("flex_attention's score and mask functions were not checked")
    if not query.dim() == key.dim() == value.dim() == 4:
        raise shape_error("query, key and value must have four axes", cls=NotImplementedError)
    if not enable_gqa and query.shape[1] != key.shape[1]:
        help = "pass enable_gqa=True"
        raise shape_error(
            "Expect query and key/value to have the same number of heads", help, ValueError
        )
    lengths = query.shape[-2], key.shape[-2]
    if block_mask is not None and tuple(block_mask.shape[-2:]) != lengths:
        message = f"block_mask was created for {tuple(block_mask.shape[-2:])} but got {lengths}"
        raise shape_error(message, "create the mask for these lengths", ValueError)
    key, value = (x.expand(len(query), -1, -1, -1) if len(x) == 1 else x for x in (key, value))
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(kernels), unrecorded():
        result = F.scaled_dot_product_attention(
            query, key, value, scale=scale, enable_gqa=enable_gqa
        )
    if return_aux is None and not return_lse:
        return result
    per_row = result[..., 0].float()
    if return_aux is None:
        return result, per_row
    wanted = return_aux._asdict()
    return result, flex.AuxOutput(
        **{name: per_row if is_on else None for name, is_on in wanted.items()}
    )


def _kernel_for(request: Attention) -> str:
    reasons = []
    for name, refusal in kernels_in_order():
        if (reason := refusal(request)) is None:
            return name
        reasons.append(f"{name} attention {reason}")
    raise dtype_error(
        f"No available kernel: {'; '.join(reasons) or 'all are turned off'}",
        "enable another backend in sdpa_kernel",
    )


def _run(kernel: str, request: Attention, scale: float | None) -> Any:
    query, key, value, mask, dropout, causal, grouped = request
    options = {"scale": scale}
    if mask is not None and causal and (SINCE_2_14 or kernel == "math"):
        raise RuntimeError("Explicit attn_mask should not be set when is_causal=True")
    if kernel == "math":
        bias = call(_as_floats, (mask, query), {})
        arguments = query, key, value, bias, dropout, causal
        with torch.autocast("cuda", enabled=False):
            return call(private.math_attention, arguments, {**options, "enable_gqa": grouped})[0]
    if kernel != "efficient" and mask is None and query.shape[-1] == value.shape[-1]:
        return call(private.flash_attention, (query, key, value, dropout, causal), options)[0]
    if kernel == "efficient" and mask is not None and mask.dtype not in (torch.bool, query.dtype):
        raise dtype_error(
            "invalid dtype for bias - should match query's dtype",
            f"cast the mask with .to({query.dtype}), or use a boolean one",
        )
    if (copies := query.shape[1] // key.shape[1]) > 1:
        key, value = (call(torch.repeat_interleave, (x, copies, 1), {}) for x in (key, value))
    if mask is not None:
        mask = call(_as_bias, (mask, query, key), {})
    given = query, key, value, mask, request.trains, dropout, causal
    return call(private.efficient_attention, given, options)[0]


def _as_floats(mask: torch.Tensor | None, query: torch.Tensor) -> torch.Tensor | None:
    return query.new_empty(mask.shape) if mask is not None and mask.dtype == torch.bool else mask


def _as_bias(mask: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    if mask.dtype == torch.bool:
        mask = query.new_empty(mask.shape)
    return mask.to(query.dtype).expand(*query.shape[:-1], key.shape[-2])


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
        q, k, v = (factories.empty(shape, device="meta") for shape in (query, key, value))
        m = None if mask is None else factories.empty(mask, device="meta")
        try:
            result = F.scaled_dot_product_attention(q, k, v, m, enable_gqa=grouped)
            if m is not None:
                m.expand(*result.shape[:-1], key[-2])
        except (RuntimeError, IndexError) as error:
            return str(error)
    return None
