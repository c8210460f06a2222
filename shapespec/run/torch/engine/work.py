"""The FLOPs and the memory traffic of each operator, worked out once for each plan.

FLOPs are those of `torch.utils.flop_counter`, but for two formulas. Its gradient of a convolution's
weight ignores `groups`. And it adds the scores that fused attention computes again in its backward
pass, which the plain formula does not have; here they only take time.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from shapespec.run.kernel.events import Kernel, Work
from shapespec.run.kernel.session import Session
from shapespec.run.kernel.speeds import padding_of
from shapespec.run.torch.engine.layouts import Layout, dtype_text
from shapespec.run.torch.engine.operators import Args, Kwargs, Operator, declare, rule
from shapespec.run.torch.engine.planning import Fresh, Plan
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.sites import Sites
from shapespec.run.torch.engine.tensor import map_tensors, state_of
from shapespec.run.torch.private import aten

_MAX_CACHED = 100_000
_TENSORS_PER_LAUNCH = 32  # about what fits the arguments of a multi-tensor kernel


def install_work(session: Session) -> None:
    if session.events.wants(Work):
        current.run.meter = _Meter(session).emit


def emit_fused(touched: Sequence[Layout], flops: int = 0) -> None:
    """For a kernel that has no operator here. It computes in the dtype of the first layout."""
    run = current.run
    if run.meter is not None:
        module = run.extension(Sites).module()
        work = _product(touched[0], touched, flops) if flops else _moving(touched)
        run.session.events.emit(replace(work, device=str(touched[0].device), module=module))


class _Meter:
    def __init__(self, session: Session) -> None:
        self._listeners = session.events.listeners_of(Work)
        self._module = current.run.extension(Sites).module
        self._known: dict[object, Work | None] = {}

    def emit(
        self,
        operator: Operator,
        plan: Plan,
        tensors: list[torch.Tensor],
        args: Args,
        kwargs: Kwargs,
    ) -> None:
        if not self._listeners:
            return
        key = (plan, self._module()) if operator.rules.work else plan
        try:
            work = self._known[key]
        except KeyError:
            if len(self._known) >= _MAX_CACHED:
                self._known.clear()
            work = self._known[key] = _work_of(operator, plan, tensors, args, kwargs)
            if work is not None and work.flops:
                work = self._known[key] = replace(work, module=self._module())
        if work is not None:
            is_fused = current.run.is_fused
            if is_fused is not None and work.kernel is Kernel.MEMORY_BOUND and is_fused(None):
                return
            for listener in self._listeners:
                listener(work)


def _work_of(
    operator: Operator, plan: Plan, tensors: list[torch.Tensor], args: Args, kwargs: Kwargs
) -> Work | None:
    is_idle = operator.is_view or operator.reshapes_in_place or operator.leaves_uninitialised
    if is_idle or plan.device.type == "meta":
        return None
    inputs = [state_of(tensor)[0] for tensor in tensors]
    results = [recipe.layout for recipe in _recipes(plan.results)]
    device = str(plan.device)
    if operator.rules.work is not None and not operator.is_multi_tensor:
        given = map_tensors(lambda x: state_of(x)[0], operator.bind(args, kwargs))
        return replace(operator.rules.work(given, results), device=device)
    if operator.base in (aten.copy, aten._to_copy):
        source, target = inputs[-1], (results or inputs)[0]
        if source.on_host != target.on_host:
            away = target if source.on_host else source
            return Work(str(away.device), Kernel.TRANSFER, _size(target))
    read = inputs[int(operator.ignores_values or operator.rules.overwrites) :]
    written = [inputs[position] for position in plan.written]
    launches = math.ceil(len(inputs) / _TENSORS_PER_LAUNCH) if operator.is_multi_tensor else 1
    return replace(_moving([*read, *written, *results]), device=device, launches=launches)


def _recipes(results: object) -> Iterable[Fresh]:
    if isinstance(results, list | tuple):
        return [recipe for part in results for recipe in _recipes(part)]
    return [results] if isinstance(results, Fresh) else []


def _size(layout: Layout) -> int:
    """A broadcast axis is read once."""
    return min(layout.nbytes, layout.numel * layout.dtype.itemsize)


def _layouts(given: Kwargs) -> list[Layout]:
    values = (x for v in given.values() for x in (v if isinstance(v, list | tuple) else [v]))
    return [value for value in values if isinstance(value, Layout)]


def _moving(touched: Iterable[Layout]) -> Work:
    return Work("", Kernel.MEMORY_BOUND, sum(map(_size, touched)))


def _product(operand: Layout, touched: Iterable[Layout], flops: int) -> Work:
    dtype = _precision(operand, _has_tf32(torch.backends.cuda.matmul))
    return Work("", Kernel.MATMUL, sum(map(_size, touched)), flops, dtype=dtype)


def _precision(operand: Layout, has_tf32: bool) -> str:
    if operand.dtype.itemsize == 1:
        return "float8"  # int8 is as fast
    if operand.dtype in (torch.float16, torch.bfloat16):
        return dtype_text(operand.dtype)
    return "tf32" if has_tf32 and operand.dtype == torch.float32 else "float32"


def _has_tf32(backend: Any) -> bool:
    """The older `allow_tf32` sets this too, and refuses to be read once both have been used."""
    return bool(backend.fp32_precision == "tf32")


@rule("work", aten.embedding, aten.index_select, aten.index, aten.gather, aten.nll_loss_forward)
def _lookup(given: Kwargs, results: list[Layout]) -> Work:
    """It reads only what it picks."""
    return _moving([*_layouts(given)[1:], *results, *results])


def _matmul(left: str, right: str, given: Kwargs, results: list[Layout]) -> Work:
    columns = given[right].shape[-1] if given[right].ndim > 1 else 1
    return _product(given[left], [*_layouts(given), *results], 2 * given[left].numel * columns)


declare(aten.mm, aten.bmm, aten._scaled_mm, aten._int_mm, work=partial(_matmul, "self", "mat2"))
declare(aten.addmm, aten._addmm_activation, work=partial(_matmul, "mat1", "mat2"))
declare(aten.baddbmm, aten.addbmm, work=partial(_matmul, "batch1", "batch2"))
declare(aten.mv, work=partial(_matmul, "self", "vec"))
declare(aten.addmv, work=partial(_matmul, "mat", "vec"))


@rule("work", aten.convolution, aten.convolution_backward)
def _convolution(given: Kwargs, results: list[Layout]) -> Work:
    source, weight = given["input"], given["weight"]
    output = given.get("grad_output") or (results or [given["out"]])[0]
    passes = sum(given["output_mask"][:2]) if "output_mask" in given else 1
    flops = 2 * passes * (source if given["transposed"] else output).numel
    flops *= math.prod(weight.shape[1:])
    nbytes = passes * sum(map(_size, (source, weight, output)))
    dtype = _precision(source, _has_tf32(torch.backends.cudnn.conv))  # type: ignore[attr-defined]
    if given["groups"] > 1 and weight.shape[1] == 1:
        return Work("", Kernel.DEPTHWISE_CONVOLUTION, nbytes, flops, launches=passes)
    transposes = dtype != "float32" and output.strides[1] != 1
    kernel = Kernel.TRANSPOSING_CONVOLUTION if transposes else Kernel.CONVOLUTION
    channels = weight.shape[0] // given["groups"], weight.shape[1]
    return Work("", kernel, nbytes, flops, padding_of(channels), dtype, launches=passes)


@rule(
    "work",
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_backward,
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_efficient_attention_backward,
    aten._scaled_dot_product_cudnn_attention,
    aten._scaled_dot_product_cudnn_attention_backward,
)
def _attention(given: Kwargs, results: list[Layout]) -> Work:
    query, key, value = given["query"], given["key"], given["value"]
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    flops = 2 * scores * (query.shape[-1] + value.shape[-1])
    executed = 0.5 if given.get("is_causal") else 1.0
    if "logsumexp" in given:  # the backward pass
        flops, executed = 2 * flops, 1.25 * executed
    nbytes = sum(map(_size, [*_layouts(given), *results]))
    return Work("", Kernel.ATTENTION, nbytes, flops, executed, _precision(query, True))
