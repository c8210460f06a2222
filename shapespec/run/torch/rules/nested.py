"""Jagged nested tensors. torch writes them in Python, on dense values and offsets that are ours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.nn.attention import SDPBackend

from shapespec.run.kernel.patches import Patches
from shapespec.run.torch import private
from shapespec.run.torch.engine.functions import AbstractFunctions
from shapespec.run.torch.engine.layouts import CPU, contiguous
from shapespec.run.torch.engine.operators import Args, Kwargs, Operator, declare, rule
from shapespec.run.torch.engine.planning import unsupported
from shapespec.run.torch.engine.runtime import thread
from shapespec.run.torch.engine.tensor import device_of, tensors_in, unknown
from shapespec.run.torch.private import aten
from shapespec.run.torch.rules.strictness import shape_error
from shapespec.run.torch.sparse.calls import drawn

declare(aten._jagged_to_padded_dense_forward, trusts_values=True)


def install_nested(patches: Patches) -> None:
    private.wrap_jagged(patches, _in_sight, _choose_attention)


def _in_sight(implementation: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Run torch's code for an operator with the function mode on, since it moves and reads."""
    if kwargs.get("device") == CPU and (first := next(tensors_in(args), None)) is not None:
        kwargs = {**kwargs, "device": thread.target or device_of(first)}  # C++ knows only the CPU
    with private.function_mode_restored(AbstractFunctions):
        return implementation(*args, **kwargs)


@rule("run", aten._nested_tensor_from_tensor_list, aten._nested_view_from_buffer)
@rule("run", aten._nested_tensor_from_mask, aten._nested_from_padded)
def _strided(*_: object) -> NoReturn:
    unsupported(
        "nested tensors of the strided layout have no abstract form", "pass layout=torch.jagged"
    )


@rule("run", aten._padded_dense_to_jagged_forward)
def _unpadded(planned: object, operator: Operator, args: Args, kwargs: Kwargs) -> torch.Tensor:
    given = operator.bind(args, kwargs)
    padded, (offsets, *_), total = given["dense"], given["offsets"], given["total_L"]
    if len(padded) != len(offsets) - 1:
        raise shape_error(f"expected {len(offsets) - 1} padded sequences, got {len(padded)}")
    if total is None:
        total = int(drawn(offsets)[-1])
    return unknown(contiguous((total, *padded.shape[2:]), padded.dtype, padded.device))


def _choose_attention(original: Callable[..., SDPBackend], /, *arguments: Any) -> SDPBackend:
    """The kernel that a GPU would take. The plain formula would need strided nested tensors."""
    query, key = arguments[:2]
    if query.size(-1) != key.size(-1):
        raise shape_error(
            f"query and key must have the same last dimension, got {query.size(-1)} and "
            f"{key.size(-1)}"
        )
    cuda, is_half = torch.backends.cuda, query.dtype in (torch.float16, torch.bfloat16)
    if device_of(query).type == "cuda" and query.dtype != torch.float64:
        if (
            is_half
            and cuda.flash_sdp_enabled()
            and private.jagged_attention_fits("flash", *arguments)
        ):
            return SDPBackend.FLASH_ATTENTION
        if cuda.mem_efficient_sdp_enabled() and private.jagged_attention_fits(
            "efficient", *arguments
        ):
            return SDPBackend.EFFICIENT_ATTENTION
    if cuda.math_sdp_enabled() and private.jagged_attention_fits("math", *arguments):
        return SDPBackend.EFFICIENT_ATTENTION
    return SDPBackend.ERROR
