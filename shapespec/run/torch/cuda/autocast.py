"""CUDA's autocast rules, for tensors that C++ takes for CPU tensors.

torch itself says which operators it autocasts. Those not named here run in float32.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shapespec.run.kernel.patches import Patches
from shapespec.run.torch import private
from shapespec.run.torch.engine.operators import Args, Kwargs, declare, describe
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.engine.tensor import device_of, map_tensors, tensors_in
from shapespec.run.torch.private import Overload, aten
from shapespec.run.torch.rules.strictness import dtype_error


class WeightCasts(dict[int, tuple[torch.Tensor, torch.Tensor]]):
    """Autocast casts a weight once in each region, which decides how much memory it takes."""

    def __init__(self) -> None:
        # By the id of a module whose call was replayed: what frees the casts that it stands for.
        self.replayed: dict[int, Callable[[], None]] = {}

    def clear(self) -> None:
        super().clear()
        self.replayed.clear()


def install_autocast(patches: Patches) -> None:
    registered = False

    def set_enabled(original: Callable[..., Any], *args: object) -> None:
        nonlocal registered
        original(*args)
        enabled = torch.is_autocast_enabled("cuda")
        if enabled and not registered:
            registered = True
            private.register_above_autograd(current.run.late_patches, _kernels())
        if registered:
            private.enable_spare_kernels(enabled)

    def clear_cache(original: Callable[..., Any]) -> None:
        current.run.extension(WeightCasts).clear()
        original()

    patches.callback(torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda"))
    patches.wrap(torch, "set_autocast_enabled", set_enabled)
    patches.wrap(torch, "clear_autocast_cache", clear_cache)


def to_lower_precision(arguments: object) -> Any:
    return _cast_all(arguments, torch.get_autocast_dtype("cuda"))


def _is_eligible(tensor: torch.Tensor) -> bool:
    dtype = tensor.dtype
    is_on_gpu = thread.is_tracing or device_of(tensor).type == "cuda"
    return dtype.is_floating_point and dtype != torch.float64 and is_on_gpu


def _cast_all(arguments: Any, dtype: torch.dtype) -> Any:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype == dtype or not _is_eligible(tensor):
            return tensor
        is_weight = tensor.requires_grad and tensor.is_leaf and tensor.dtype == torch.float32
        is_weight = is_weight and not thread.is_tracing
        if not (is_weight and torch.is_autocast_cache_enabled() and torch.is_grad_enabled()):
            return tensor.to(dtype)
        casts = current.run.extension(WeightCasts)
        if id(tensor) not in casts or casts[id(tensor)][1].dtype != dtype:
            casts[id(tensor)] = tensor, tensor.to(dtype)
        return casts[id(tensor)][1]

    return map_tensors(cast, arguments)


def _lower_precision(op: Overload, args: Args, kwargs: Kwargs) -> object:
    return op(*to_lower_precision(args), **kwargs)


def _float32(op: Overload, args: Args, kwargs: Kwargs) -> Any:
    return op(*_cast_all(args, torch.float32), **kwargs)


def _float32_result(op: Overload, args: Args, kwargs: Kwargs) -> object:
    arguments = describe(op).bind(args, kwargs)
    if arguments.get("dtype") is None and _is_eligible(args[0]):
        arguments["dtype"] = torch.float32
    return op(**arguments)


def _widest(op: Overload, args: Args, kwargs: Kwargs) -> Any:
    dtypes = {tensor.dtype for tensor in tensors_in(args) if _is_eligible(tensor)}
    return _float32(op, args, kwargs) if torch.float32 in dtypes else op(*args, **kwargs)


def _banned(op: Overload, args: Args, kwargs: Kwargs) -> object:
    if device_of(args[0]).type != "cuda":
        return op(*args, **kwargs)
    raise dtype_error(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.",
        "drop the sigmoid and use binary_cross_entropy_with_logits or BCEWithLogitsLoss",
    )


declare(
    *(aten._convolution, aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d, aten.conv_tbc),
    *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d, aten.prelu),
    *(aten.cudnn_convolution, aten.cudnn_convolution_transpose),
    *(aten.addmm, aten.addmv, aten.addr, aten.addbmm, aten.baddbmm, aten.bmm, aten.mm, aten.mv),
    *(aten.matmul, aten.linear, aten.einsum, aten.chain_matmul, aten.linalg_multi_dot),
    *(aten.linalg_vecdot, aten.lstm_cell, aten.gru_cell, aten.rnn_tanh_cell, aten.rnn_relu_cell),
    *(aten._thnn_fused_lstm_cell, aten._thnn_fused_gru_cell),
    *(aten.scaled_dot_product_attention, aten._scaled_dot_product_flash_attention),
    autocast=_lower_precision,
)
declare(
    *(aten.sum, aten.prod, aten.cumsum, aten.cumprod, aten.softmax, aten.log_softmax),
    *(aten.linalg_vector_norm, aten.linalg_matrix_norm),
    autocast=_float32_result,
)
declare(
    *(aten.addcdiv, aten.addcmul, aten.atan2, aten.bilinear, aten.cross, aten.dot, aten.vdot),
    *(aten.grid_sampler, aten.index_put, aten.tensordot, aten.scatter_add),
    autocast=_widest,
)
declare(aten.binary_cross_entropy, autocast=_banned)


def _kernel(op: Overload, policy: Callable[[Overload, Args, Kwargs], Any]) -> Callable[..., Any]:
    def kernel(*args: object, **kwargs: object) -> Any:
        with private.without_spare_kernels(), private.DisableTorchFunction():
            if torch.is_autocast_enabled("cuda"):
                return policy(op, args, kwargs)
            return op(*args, **kwargs)

    return kernel


def _kernels() -> dict[Any, Callable[..., Any]]:
    kernels = {}
    for qualified in private.cuda_autocast_ops():
        name, _, overload = qualified.partition(".")
        op = getattr(getattr(aten, name), overload or "default")
        if op.overloadpacket not in (aten._cudnn_rnn, aten.miopen_rnn):  # see `recurrent`
            kernels[op] = _kernel(op, describe(op).rules.autocast or _float32)
    return kernels
