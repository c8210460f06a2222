"""Turning a plan into tensors, with whatever can be known about their values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from shapespec.run.kernel.events import Bounds
from shapespec.run.torch import private
from shapespec.run.torch.engine import emitting, factories, probing, stamps
from shapespec.run.torch.engine.blocks import Block, annotate, may_be_known
from shapespec.run.torch.engine.layouts import CPU, META, Layout, is_integral
from shapespec.run.torch.engine.narrowing import NARROWING, emit_narrowing
from shapespec.run.torch.engine.operators import Operator, declare
from shapespec.run.torch.engine.planning import Fresh, Plan, Same, ViewPlan
from shapespec.run.torch.engine.runtime import GradientWrite, current, thread
from shapespec.run.torch.engine.tensor import (
    AbstractTensor,
    bounds_of,
    ensure_block,
    holding,
    map_tensors,
    state_of,
    tensors_in,
    values_of,
    view_of,
    wrap,
)
from shapespec.run.torch.private import aten
from shapespec.run.torch.rules.overlap import check_overlap
from shapespec.run.torch.values import recording, records
from shapespec.run.torch.values.ranges import fitted, hull, ranges_for

declare(aten.copy, aten.fill, aten.zero, overwrites=True)

_MAX_CONSTANT_LIKE = 1 << 16  # larger float `zeros_like`s are buffers, not masks
_NOT_COMPUTED = object()


def produce(
    operator: Operator,
    plan: Plan,
    tensors: list[torch.Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    in_autograd: bool,
) -> Any:
    blocks = []
    for x in tensors:
        is_ours = type(x) is AbstractTensor or isinstance(x, AbstractTensor)
        blocks.append(x.abstract_state[1] if is_ours else _host_block(x, plan))  # type: ignore[attr-defined]
    if plan.makes_floats and not blocks[0].known:
        if in_autograd or (current.run.is_stepping and _is_update(plan)):
            return _unrecorded(operator, plan, tensors, blocks)
        if not plan.written:
            result = _recorded_floats(operator, plan, tensors, blocks, args, kwargs)
            return _passed_on(operator, plan, tensors, blocks, result, in_autograd)
    if plan.written and not operator.is_multi_tensor:
        check_overlap(operator, plan, tensors, blocks)
    for position, geometry, offset in plan.resized:
        _resize(operator, tensors[position], geometry, offset)
    if operator.reshapes_in_place:
        return tensors[0]
    result = _NOT_COMPUTED
    if plan.computable and _has_all_values(operator, plan, tensors, blocks):
        result = _compute(operator, plan, tensors, blocks, args, kwargs)
    if result is _NOT_COMPUTED:
        is_recorded = not in_autograd or (tensors and is_integral(tensors[0].dtype))
        call = _record(operator, plan, tensors, blocks, args, kwargs) if is_recorded else None
        result = _without_values(operator, plan, tensors, args, kwargs)
        if call is not None:
            recording.note_results(call, tensors, result)
    if plan.written:
        _note_writes(operator, plan, tensors, blocks)
    if operator.base in NARROWING and not in_autograd:
        emit_narrowing(operator, tensors, args, result)
    if plan.written and operator.is_foreach:  # these kernels do it themselves
        torch.autograd.graph.increment_version([tensors[position] for position in plan.written])
    return _passed_on(operator, plan, tensors, blocks, result, in_autograd)


def _recorded_floats(
    operator: Operator,
    plan: Plan,
    tensors: list[torch.Tensor],
    blocks: list[Block],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> object:
    """Most of a forward pass: one new tensor of floats from unknown ones."""
    call, geometry = _record(operator, plan, tensors, blocks, args, kwargs), plan.results.layout
    block = Block(geometry.nbytes, geometry.device)
    block.geometry = geometry
    if call is not None and not operator.is_view:
        recording.attach(block, records.TensorNode(geometry, call))
    return wrap(geometry, block)


def _passed_on(
    operator: Operator,
    plan: Plan,
    tensors: list[torch.Tensor],
    blocks: list[Block],
    result: object,
    in_autograd: bool,
) -> object:
    """A result inherits its operands' batch and pending findings, and the analyses hear of it."""
    if blocks and blocks[0].stamp is not None:
        stamps.pass_on(operator, blocks[0], result)
    origin = pending = None
    for block in blocks:
        origin, pending = origin or block.origin, pending or block.pending
    if origin is not None:
        for tensor in (result,) if type(result) is AbstractTensor else tensors_in(result):
            if not tensor.is_meta and not (block := ensure_block(tensor)).is_weight:
                block.origin = origin
    if pending is not None:
        emitting.follow(pending, operator, tensors, result)
    if (kind := operator.rules.kind) and not operator.is_multi_tensor and not in_autograd:
        emitting.emit_operation(kind, plan, tensors, result)
    return result


def write_unknown(tensors: list[torch.Tensor]) -> None:
    """For a kernel that has no operator here, and writes to these."""
    current.run.session.budget.count_ops()
    with private.DisableTorchFunction():
        for block in map(ensure_block, tensors):
            block.write_unknown(None)


def _is_update(plan: Plan) -> bool:
    """Whether an optimizer is at work on whole tensors. It may still read one number of its own."""
    return plan.makes_floats > 1 and not torch.is_grad_enabled()


def _unrecorded(
    operator: Operator, plan: Plan, tensors: list[torch.Tensor], blocks: list[Block]
) -> torch.Tensor:
    """Gradients and updates are most of a step, so they get no record and are drawn afresh."""
    if plan.written:
        if blocks.count(blocks[0]) > 1:
            check_overlap(operator, plan, tensors, blocks)
        blocks[0].forget()
        _note_writes(operator, plan, tensors, blocks)
        return tensors[0]
    geometry = plan.results.layout
    block = Block(geometry.nbytes, geometry.device)
    block.geometry, block.origin = geometry, blocks[0].origin
    return wrap(geometry, block)


def _note_writes(
    operator: Operator, plan: Plan, tensors: list[torch.Tensor], blocks: list[Block]
) -> None:
    for position in plan.written:
        block = blocks[position]
        block.writes += 1
        block.written_by = operator.base
        if (note_write := current.run.on_write) is not None:
            note_write(block)
    if not (current.run.is_stepping or thread.in_autograd):
        stamps.note_writes(operator, plan, tensors, blocks)
    first = blocks[plan.written[0]].allocation
    if first is not None and first.role == "gradients" and not thread.in_autograd:
        current.run.session.events.emit(GradientWrite(operator, tensors))


def _record(
    operator: Operator,
    plan: Plan,
    tensors: list[torch.Tensor],
    blocks: list[Block],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> records.Call | None:
    run = current.run
    if not run.reads_values or plan.on_meta:
        return None
    if run.session.world_size > 1 and (operator.rules.is_heavy or operator.rules.may_grow):
        for tensor, block in zip(tensors, blocks, strict=True):
            if block.known:
                run.inputs.append(recording.view_of_contents(tensor))
    if not operator.is_aten or operator.is_multi_tensor:
        return None
    return recording.note_call(operator, args, kwargs, plan.written)


def _host_block(tensor: torch.Tensor, plan: Plan) -> Block:
    """A batch that a CPU model reads counts towards the CPU's peak; a whole dataset does not."""
    block = annotate(tensor)
    uncounted = block.allocation is None and plan.device.type == "cpu" and not tensor.is_meta
    if uncounted and block.nbytes <= 2 * tensor.nbytes:
        block.count_on(CPU)
        block.assign_role("parameters" if block.is_weight else "activations")
    return block


def _has_all_values(
    operator: Operator, plan: Plan, tensors: list[torch.Tensor], blocks: list[Block]
) -> bool:
    if plan.on_meta:
        return False
    if operator.ignores_values:
        geometry = plan.results.layout
        if is_integral(geometry.dtype):
            return True
        # Optimizer state and the seed of a backward pass are made "like" a trained tensor.
        if blocks[0].is_weight or (tensors[0].requires_grad and operator.is_like):
            return False
        is_mask = geometry.numel <= _MAX_CONSTANT_LIKE or not operator.is_like
        return blocks[0].known or (is_mask and not thread.in_autograd)
    if not blocks:
        return not thread.in_autograd or is_integral(plan.results.layout.dtype)
    start = int(operator.rules.overwrites and _covers_block(tensors[0], blocks[0]))
    for position in range(start, len(blocks)):
        if not blocks[position].known or tensors[position].requires_grad:
            return False
    return True


def _covers_block(tensor: torch.Tensor, block: Block) -> bool:
    """Whether writing all of a tensor replaces all that was unknown about its block."""
    geometry = state_of(tensor)[0]
    is_state = block.allocation is not None and block.allocation.role != "activations"
    return (
        geometry.is_dense and geometry.nbytes == block.nbytes and not (block.is_weight or is_state)
    )


def _compute(
    operator: Operator,
    plan: Plan,
    tensors: list[torch.Tensor],
    blocks: list[Block],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    for position in plan.written:
        recording.before_real_write(blocks[position])
    if operator.ignores_values:
        geometry = state_of(tensors[0])[0]
        template = torch.empty_strided(
            geometry.shape, geometry.strides, dtype=geometry.dtype, device=META
        )
        args = (template, *args[1:])
    elif blocks and not blocks[0].known:  # it is about to be overwritten
        if isinstance(tensors[0], AbstractTensor):
            blocks[0].values = torch.UntypedStorage(blocks[0].nbytes)
        blocks[0].known, blocks[0].bounds = True, None
    if operator.takes_device:
        kwargs = {**kwargs, "device": CPU}
    try:
        real = operator.op(*map_tensors(values_of, args), **map_tensors(values_of, kwargs))
    except Exception as error:
        if probing.says_nothing_about(plan.device, error):
            return _NOT_COMPUTED
        raise
    if operator.leaves_uninitialised:
        real.zero_()  # or what malloc left there would decide branches
    return _from_real(plan.results, real, plan.device, tensors)


# This and `_build` are no closures: a recursive one is a cycle, which would keep tensors alive.
def _from_real(
    recipe: object, value: torch.Tensor, device: torch.device, tensors: list[torch.Tensor]
) -> object:
    if isinstance(recipe, (list, tuple)):
        pairs = zip(recipe, value, strict=True)
        return type(recipe)(_from_real(part, real, device, tensors) for part, real in pairs)
    if isinstance(recipe, Same):
        return tensors[recipe.position]
    is_real = not isinstance(value, torch.Tensor) or device.type == "cpu"
    return value if is_real else holding(value, device)


def _without_values(
    operator: Operator,
    plan: Plan,
    tensors: list[torch.Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> object:
    recipe = plan.results
    if type(recipe) is Fresh and recipe.layout.dtype.is_floating_point and not plan.written:
        return _fresh(recipe.layout, None)
    ranges: tuple[Bounds | None, ...] = ()
    if operator.rules.ranges and _returns_integers(recipe, tensors):
        ranges = ranges_for(operator, operator.bind(args, kwargs))
    written: dict[int, Bounds | None] = {}
    result = _build(recipe, tensors, iter(ranges), written)
    for position in plan.written:
        _overwrite(tensors[position], written.get(position))
    return result


def _build(
    recipe: object,
    tensors: list[torch.Tensor],
    ranges: Iterator[Bounds | None],
    written: dict[int, Bounds | None],
) -> object:
    if isinstance(recipe, Fresh):
        bounds = next(ranges, None)
        return _fresh(recipe.layout, bounds and fitted(bounds, recipe.layout.dtype))
    if isinstance(recipe, ViewPlan):
        _, block, offset = state_of(tensors[0])
        return view_of(tensors[0], recipe.layout, block, offset + recipe.offset)
    if isinstance(recipe, Same):
        written[recipe.position] = next(ranges, None)
        return tensors[recipe.position]
    if isinstance(recipe, (list, tuple)):
        return type(recipe)([_build(part, tensors, ranges, written) for part in recipe])
    return recipe


def _returns_integers(recipe: object, tensors: list[torch.Tensor]) -> bool:
    return not isinstance(recipe, Same) or is_integral(tensors[recipe.position].dtype)


def _fresh(geometry: Layout, bounds: Bounds | None) -> torch.Tensor:
    if geometry.on_meta:
        return torch.empty_strided(
            geometry.shape, geometry.strides, dtype=geometry.dtype, device=META
        )
    if (
        bounds is not None
        and bounds.low == bounds.high
        and may_be_known(geometry.numel, geometry.dtype)
    ):
        real = torch.empty_strided(geometry.shape, geometry.strides, dtype=geometry.dtype)
        real.fill_(bounds.low)
        return real if geometry.on_host else holding(real, geometry.device)
    block = Block(geometry.nbytes, geometry.device)
    block.bounds, block.geometry = bounds, geometry
    return wrap(geometry, block)


def _overwrite(tensor: torch.Tensor, bounds: Bounds | None) -> None:
    block = ensure_block(tensor)
    if bounds is not None:
        bounds = fitted(bounds, tensor.dtype)
        geometry = state_of(tensor)[0]
        if geometry.nbytes != block.nbytes or not geometry.is_dense:
            bounds = hull([bounds, _bounds_of_whole(tensor, block)])
    block.forget()
    block.bounds = bounds


def _bounds_of_whole(tensor: torch.Tensor, block: Block) -> Bounds | None:
    if not block.known:
        return block.bounds
    return bounds_of(
        factories.empty(0, dtype=tensor.dtype).set_(values_of(tensor).untyped_storage())
    )


def _resize(operator: Operator, tensor: torch.Tensor, geometry: Layout, offset: int) -> None:
    _, block, start = state_of(tensor)
    offset += 0 if operator.offset_matters else start
    needed = offset * geometry.dtype.itemsize + geometry.nbytes
    if not isinstance(tensor, AbstractTensor):
        with private.no_python_dispatch():
            tensor.set_(tensor.untyped_storage(), offset, geometry.shape, geometry.strides)
        block.nbytes = max(block.nbytes, needed)
        return
    if needed > block.nbytes:
        block.resize(needed)
        if block.values is not None and may_be_known(geometry.numel, geometry.dtype):
            block.values.resize_(needed)
        else:
            block.forget()
    private.set_geometry(tensor, geometry.shape, geometry.strides, offset, block.nbytes)
    tensor.abstract_state = geometry, block, offset
