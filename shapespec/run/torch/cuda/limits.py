"""What CUDA's kernels refuse beyond dtypes: sizes, host arguments and deterministic mode."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch

from shapespec.run.kernel.session import Diagnosis, diagnosed
from shapespec.run.torch.engine.layouts import Layout
from shapespec.run.torch.engine.operators import Kwargs, Operator, declare, rule
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.private import Packet, aten
from shapespec.run.torch.rules.strictness import dtype_error, shape_error

_MAX_INDEX = 2**31 - 1
_BLACKWELL_TAKES_ANY_LAYOUT = torch.__version__ >= "2.11"

# Only elementwise kernels take a host tensor without axes as a number.
declare(aten.cat, aten.stack, aten.nll_loss_forward, aten.embedding, refuses_host_scalars=True)
declare(aten.gather, aten.index_select, aten.index_add, aten.index_copy, refuses_host_scalars=True)
declare(aten.binary_cross_entropy, aten.take, aten.scatter_add, refuses_host_scalars=True)
declare(aten.fill, may_mix_devices=True)


@rule("cuda_check", aten._scaled_mm, getattr(aten, "_scaled_mm_v2", aten._scaled_mm))
def _check_scaled_product(_: Operator, arguments: Kwargs) -> None:
    left, right, card = arguments["self"], arguments["mat2"], current.run.session.gpu
    if card is not None and not card.has_float8:
        raise dtype_error(
            "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 "
            f"or 8.9, and {card.name} has {card.capability[0]}.{card.capability[1]}",
            "FP8 needs an Ada, Hopper or Blackwell card",
        )
    if left.ndim == right.ndim == 2:
        if left.shape[1] % 16 or right.shape[0] % 16 or right.shape[1] % 16:
            raise shape_error(
                f"the inner and the last size must be divisible by 16, got {left} and {right}"
            )
        is_tensorwise = all(getattr(arguments[f"scale_{x}"], "numel", 0) == 1 for x in "ab")
        if card and card.capability >= (10, 0) and _BLACKWELL_TAKES_ANY_LAYOUT and is_tensorwise:
            return
        if (left.strides[1], right.strides[0]) != (1, 1) and 1 not in (*left.shape, *right.shape):
            raise shape_error(
                "Only multiplication of row-major and column-major matrices is supported by "
                "cuBLASLt",
                "pass the second as w.t(), where w is contiguous",
            )


@rule("for_kernels", aten._scaled_mm)
def _as_hopper_takes_them(inputs: Kwargs) -> Kwargs:
    """The meta kernel refuses other layouts on any card."""
    left, right = inputs["self"], inputs["mat2"]
    if left.ndim != 2 or right.ndim != 2:
        return inputs
    return inputs | {"self": left.contiguous(), "mat2": right.t().contiguous().t()}


@rule("cuda_check", aten._int_mm)
def _check_integer_product(_: Operator, arguments: Kwargs) -> None:
    left, right = arguments["self"], arguments["mat2"]
    if left.ndim == right.ndim == 2 and (left.shape[0] <= 16 or any(n % 8 for n in right.shape)):
        raise shape_error(
            "CUDA's int8 product needs more than 16 rows, and other sizes that are multiples of "
            f"8, got {left} and {right}"
        )


@rule(
    "cuda_check",
    aten.replication_pad2d,
    aten.replication_pad3d_backward,
    aten.reflection_pad2d,
    aten.reflection_pad3d,
)
def _check_index_width(_: Operator, arguments: Kwargs) -> None:
    if arguments["self"].numel > _MAX_INDEX:
        raise shape_error(
            "input tensor must fit into 32-bit index math", "pad the batch in smaller parts"
        )


@rule("cuda_check", aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution)
def _check_bfloat16(_: Operator, arguments: Kwargs) -> None:
    session = current.run.session
    dtypes = {x.dtype for x in arguments.values() if isinstance(x, Layout)}
    if session.gpu is None or session.gpu.has_bfloat16 or torch.bfloat16 not in dtypes:
        return
    if not any(found.code == "emulated-dtype" for found in session.report.findings):
        message = f"{session.gpu.name} has no bfloat16, so this runs without tensor cores"
        help = "use float16 with a GradScaler on this card"
        session.add("warning", "emulated-dtype", message, help=help)


@cache
def _listed_as_nondeterministic() -> str:
    """The list changes with each release, and this torch's manual has it."""
    manual = torch.use_deterministic_algorithms.__doc__ or ""
    return manual.partition("operations will throw a")[2].partition("In addition")[0]


def _nondeterministic(
    name: str, *operators: Packet, when: Callable[[Kwargs], object] = lambda _: True
) -> None:
    @rule("determinism", *operators)
    def check(operator: Operator, arguments: Kwargs) -> None:
        if name in _listed_as_nondeterministic() and when(arguments):
            error = RuntimeError(
                f"{operator.name} does not have a deterministic implementation on CUDA, but you "
                "set 'torch.use_deterministic_algorithms(True)'"
            )
            raise diagnosed(error, Diagnosis("exception", help="pass warn_only=True there"))


# The manual also lists `cumsum` and `ReflectionPad2d`, which have had such kernels since 2.7.
_nondeterministic("nn.AvgPool3d", aten.avg_pool3d_backward)
_nondeterministic("nn.MaxPool3d", aten.max_pool3d_with_indices_backward)
_nondeterministic("AdaptiveAvgPool2d", aten._adaptive_avg_pool2d_backward)
_nondeterministic("AdaptiveAvgPool3d", aten._adaptive_avg_pool3d_backward)
_nondeterministic("AdaptiveMaxPool2d", aten.adaptive_max_pool2d_backward)
_nondeterministic("FractionalMaxPool2d", aten.fractional_max_pool2d_backward)
_nondeterministic("FractionalMaxPool3d", aten.fractional_max_pool3d_backward)
_nondeterministic("MaxUnpool2d", aten.max_unpool2d, aten.max_unpool3d)
_nondeterministic("``linear``", aten.upsample_linear1d_backward)
_nondeterministic("``bicubic``", aten.upsample_bicubic2d_backward)
_nondeterministic("``trilinear``", aten.upsample_trilinear3d_backward)
_nondeterministic("ReflectionPad1d", aten.reflection_pad1d_backward)
_nondeterministic("ReflectionPad3d", aten.reflection_pad3d_backward)
_nondeterministic("NLLLoss", aten.nll_loss2d_forward, when=lambda given: given["reduction"])
_nondeterministic("CTCLoss", aten._ctc_loss_backward)
_nondeterministic("EmbeddingBag", aten._embedding_bag_backward, when=lambda x: x["mode"] == 2)
_nondeterministic("Tensor.put_", aten.put)
_nondeterministic("torch.histc", aten.histc, when=lambda x: x["self"].dtype.is_floating_point)
_nondeterministic("torch.median", aten.median, when=lambda given: "dim" in given)
_nondeterministic("grid_sample", aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
_nondeterministic("scatter_reduce", aten.scatter_reduce, when=lambda x: x["reduce"] == "prod")
