"""CUDA's autocast rules, for tensors that C++ takes for CPU tensors.

torch itself says which operators it autocasts. Those not named here run in float32.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shapespec.run.isolation.patches import Patches
from shapespec.run.torch import private
from shapespec.run.torch.operators import Args, Kwargs, describe
from shapespec.run.torch.runtime import current
from shapespec.run.torch.strictness import dtype_error
from shapespec.run.torch.tensor import device_of, map_tensors, tensors_in

_LOWER_PRECISION = {
    *("_convolution", "convolution", "conv1d", "conv2d", "conv3d", "conv_tbc", "prelu"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("cudnn_convolution", "cudnn_convolution_transpose"),
    *("addmm", "addmv", "addr", "addbmm", "baddbmm", "bmm", "mm", "mv", "matmul", "linear"),
    *("einsum", "chain_matmul", "linalg_multi_dot", "linalg_vecdot"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
    *("_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"),
    *("scaled_dot_product_attention", "_scaled_dot_product_flash_attention"),
}
_FLOAT32_RESULT = {"sum", "prod", "cumsum", "cumprod", "softmax", "log_softmax"}
_FLOAT32_RESULT |= {"linalg_vector_norm", "linalg_matrix_norm"}
_WIDEST = {"addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "grid_sampler"}
_WIDEST |= {"index_put", "tensordot", "scatter_add"}


class _WeightCasts(dict[int, tuple[torch.Tensor, torch.Tensor]]):
    """Autocast casts a weight once in each region, which decides how much memory it takes."""


def install_autocast(patches: Patches) -> None:
    registered = False

    def set_enabled(original: Any, *args: Any) -> None:
        nonlocal registered
        original(*args)
        enabled = torch.is_autocast_enabled("cuda")
        if enabled and not registered:
            registered = True
            private.register_above_autograd(current.run.late_patches, _kernels())
        if registered:
            private.enable_spare_kernels(enabled)

    def clear_cache(original: Any) -> None:
        current.run.extension(_WeightCasts).clear()
        original()

    patches.callback(torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda"))
    patches.wrap(torch, "set_autocast_enabled", set_enabled)
    patches.wrap(torch, "clear_autocast_cache", clear_cache)


def to_lower_precision(arguments: Any) -> Any:
    return _cast_all(arguments, torch.get_autocast_dtype("cuda"))


def _is_eligible(tensor: torch.Tensor) -> bool:
    dtype = tensor.dtype
    return dtype.is_floating_point and dtype != torch.float64 and device_of(tensor).type == "cuda"


def _cast_all(arguments: Any, dtype: torch.dtype) -> Any:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype == dtype or not _is_eligible(tensor):
            return tensor
        is_weight = tensor.requires_grad and tensor.is_leaf and tensor.dtype == torch.float32
        if not (is_weight and torch.is_autocast_cache_enabled() and torch.is_grad_enabled()):
            return tensor.to(dtype)
        casts = current.run.extension(_WeightCasts)
        if id(tensor) not in casts or casts[id(tensor)][1].dtype != dtype:
            casts[id(tensor)] = tensor, tensor.to(dtype)
        return casts[id(tensor)][1]

    return map_tensors(cast, arguments)


def _lower_precision(op: Any, args: Args, kwargs: Kwargs) -> Any:
    return op(*to_lower_precision(args), **kwargs)


def _float32(op: Any, args: Args, kwargs: Kwargs) -> Any:
    return op(*_cast_all(args, torch.float32), **kwargs)


def _float32_result(op: Any, args: Args, kwargs: Kwargs) -> Any:
    arguments = describe(op).bind(args, kwargs)
    if arguments.get("dtype") is None and _is_eligible(args[0]):
        arguments["dtype"] = torch.float32
    return op(**arguments)


def _widest(op: Any, args: Args, kwargs: Kwargs) -> Any:
    dtypes = {tensor.dtype for tensor in tensors_in(args) if _is_eligible(tensor)}
    return _float32(op, args, kwargs) if torch.float32 in dtypes else op(*args, **kwargs)


def _banned(op: Any, args: Args, kwargs: Kwargs) -> Any:
    if device_of(args[0]).type != "cuda":
        return op(*args, **kwargs)
    raise dtype_error(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.",
        "drop the sigmoid and use binary_cross_entropy_with_logits or BCEWithLogitsLoss",
    )


def _policy(name: str) -> Callable[[Any, Args, Kwargs], Any]:
    tables = (_LOWER_PRECISION, _lower_precision), (_FLOAT32_RESULT, _float32_result)
    for names, policy in (*tables, (_WIDEST, _widest), ({"binary_cross_entropy"}, _banned)):
        if name in names:
            return policy
    return _float32


def _kernel(op: Any, policy: Callable[[Any, Args, Kwargs], Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with private.without_spare_kernels(), private.DisableTorchFunction():
            if torch.is_autocast_enabled("cuda"):
                return policy(op, args, kwargs)
            return op(*args, **kwargs)

    return kernel


def _kernels() -> dict[Any, Callable[..., Any]]:
    kernels = {}
    for qualified in private.cuda_autocast_ops():
        name, _, overload = qualified.partition(".")
        if name not in ("_cudnn_rnn", "miopen_rnn"):  # `recurrent` stands in for them
            op = getattr(getattr(private.aten, name), overload or "default")
            kernels[op] = _kernel(op, _policy(name))
    return kernels
