"""Working out what an operator returns for given layouts. The dispatcher caches the answer."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import count
from typing import Any, NoReturn

import torch

from shapespec.core.dtypes import to_torch_dtype
from shapespec.core.errors import UnsupportedError
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.run.torch.engine import factories, probing
from shapespec.run.torch.engine.blocks import may_be_known
from shapespec.run.torch.engine.layouts import META, Layout, contiguous, layout_like
from shapespec.run.torch.engine.messages import asks_for_values
from shapespec.run.torch.engine.operators import Operator
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import AbstractTensor, map_tensors, state_of, tensors_in
from shapespec.run.torch.private import aten
from shapespec.run.torch.rules.placement import device_for
from shapespec.run.torch.rules.strictness import check_call
from shapespec.shapes.rules import find_rule

# Up to this many elements in all, the real kernel is asked too, and has the last word.
MAX_PROBED = 1 << 16
# Up to this many, it is asked to confirm and word an error, which it raises before computing.
MAX_CONFIRMED = 1 << 22


@dataclass(frozen=True, slots=True)
class Fresh:
    layout: Layout


@dataclass(frozen=True, slots=True)
class ViewPlan:
    """Of the first tensor argument."""

    layout: Layout
    offset: int


@dataclass(frozen=True, slots=True)
class Same:
    """A tensor argument itself."""

    position: int


@dataclass(slots=True, eq=False)
class Plan:
    device: torch.device
    results: Any  # shaped like the operator's result, with a recipe in place of each tensor
    written: tuple[int, ...] = ()  # positions among the tensor arguments
    resized: tuple[tuple[int, Layout, int], ...] = ()  # position, new layout, new offset
    # How many, if it reads floats and only makes one new tensor of them or writes to its first.
    makes_floats: int = 0
    computable: bool = False  # small enough to run for real when the arguments are known
    serial: int = field(default_factory=count().__next__)
    on_meta: bool = field(init=False)

    def __post_init__(self) -> None:
        self.on_meta = self.device.type == "meta"


def make_plan(
    operator: Operator, given: dict[str, Any], target: torch.device | None, *, strict: bool
) -> Plan:
    """`given` holds the arguments by name, in the order in which the dispatcher met them."""
    tensors = list(tensors_in(given))
    arguments = map_tensors(lambda tensor: state_of(tensor)[0], given)
    bound = operator.bind((), arguments)
    device = device_for(operator, bound, strict=strict)
    if target is not None and operator.takes_device:
        device = target
    check_call(operator, bound, device)
    if not operator.is_aten and (rule := find_rule(f"torch.ops.{operator}")):
        return _plan_from_rule(rule, arguments, device)
    with factories.unwrapped():
        inputs, result = _consult_kernels(operator, given, arguments, device)
    positions = {id(tensor): position for position, tensor in enumerate(tensors_in(inputs))}
    fresh: list[Layout] = []

    def recipe(tensor: torch.Tensor) -> Fresh | ViewPlan | Same:
        if tensor.layout is not torch.strided:
            unsupported(f"{operator} returns a sparse tensor, which has no abstract form")
        if id(tensor) in positions and operator.written:
            return Same(positions[id(tensor)])
        geometry = layout_like(tensor, device)
        if operator.is_view and not (tensor.is_conj() or tensor.is_neg()):
            return ViewPlan(geometry, int(tensor.storage_offset()))
        fresh.append(geometry)
        return Fresh(geometry)

    plan = Plan(device, map_tensors(recipe, result))
    names = list(operator.written)
    if operator.rules.updates_statistics and bound["training"]:
        names += ["running_mean", "running_var"]
    changed = list(tensors_in([inputs.get(name) for name in names]))
    plan.written = tuple(positions[id(tensor)] for tensor in changed)
    for position, after in zip(plan.written, changed, strict=True):
        before = state_of(tensors[position])[0]
        geometry = layout_like(after, before.device)
        if (geometry.shape, geometry.strides) != (before.shape, before.strides):
            plan.resized += ((position, geometry, int(after.storage_offset())),)
        if isinstance(tensors[position], AbstractTensor):
            fresh.append(geometry)
    in_place = plan.written == (0,) and plan.results == Same(0) and not plan.resized
    is_fresh = type(plan.results) is Fresh and not plan.written
    is_plain = not (
        operator.ignores_values or operator.rules.overwrites or operator.reshapes_in_place
    )
    if (in_place or is_fresh) and is_plain and fresh and tensors and device != META:
        floats = tensors[0].is_floating_point() and fresh[0].dtype.is_floating_point
        plan.makes_floats = fresh[0].numel * floats
    on_host = device.type == "cpu" and not operator.takes_device
    plan.computable = (
        operator.is_aten
        and (bool(fresh) or not operator.is_view)
        and all(
            may_be_known(x.numel, x.dtype) or (on_host and operator.base in (aten.cat, aten.stack))
            for x in fresh
        )
    )
    return plan


def unsupported(message: str, help: str | None = None) -> NoReturn:
    error = UnsupportedError(message)
    if not current.run.reads_values:
        raise error
    current.run.session.give_up(error, help)


def _consult_kernels(
    operator: Operator, given: dict[str, Any], arguments: dict[str, Any], device: torch.device
) -> tuple[dict[str, Any], Any]:
    """The arguments as a kernel left them, and its result."""
    inputs = map_tensors(lambda tensor: _on_meta(tensor, operator), given)
    if operator.takes_device:
        inputs["device"] = META
    if inputs.get("generator") is not None:
        inputs["generator"] = None
    size = sum(max(x.numel(), x.untyped_storage().nbytes() // 8) for x in tensors_in(inputs))
    try:
        result = _call_on_meta(operator, inputs)
    except Exception as error:
        if not operator.is_aten and asks_for_values(error):
            raise
        lacks_kernel = isinstance(error, NotImplementedError) or "meta tensor" in str(error).lower()
        if probing.can_probe(operator) and size <= MAX_CONFIRMED:
            try:
                return probing.probe(operator, arguments, device)  # type: ignore[no-any-return]
            except probing.NoAnswer:
                pass
            except Exception as real_error:
                raise real_error from None
        if lacks_kernel and operator.rules.meta is not None:
            return inputs, operator.rules.meta(inputs)
        if lacks_kernel or "no fake impl" in str(error):
            help = f'give it one with shapespec.register_rule("torch.ops.{operator}", rule)'
            unsupported(f"{operator} has no shape rule", None if operator.is_aten else help)
        raise
    if probing.can_probe(operator) and not operator.reshapes_in_place:
        if size + sum(x.numel() for x in tensors_in(result)) > MAX_PROBED:
            probing.probe_dtypes(operator, arguments, device)
        else:
            try:
                return probing.probe(operator, arguments, device)  # type: ignore[no-any-return]
            except probing.NoAnswer:
                pass
    return inputs, result


def _call_on_meta(operator: Operator, inputs: dict[str, Any]) -> Any:
    if operator.overload.endswith("mm.dtype"):  # older releases have no meta kernel for these
        plain = {name: value for name, value in inputs.items() if name != "out_dtype"}
        return operator.base(**plain).to(inputs["out_dtype"])
    adapt = operator.rules.for_kernels
    return operator.op(**(inputs if adapt is None else adapt(inputs)))


def _on_meta(tensor: torch.Tensor, operator: Operator) -> torch.Tensor:
    geometry, block, offset = state_of(tensor)
    if not operator.offset_matters:
        return torch.empty_strided(
            geometry.shape, geometry.strides, dtype=geometry.dtype, device=META
        )
    flat = factories.empty(
        block.nbytes // geometry.dtype.itemsize, dtype=geometry.dtype, device=META
    )
    return flat.as_strided(geometry.shape, geometry.strides, offset)


def _plan_from_rule(rule: Any, arguments: dict[str, Any], device: torch.device) -> Plan:
    specs = map_tensors(lambda x: ShapeDtypeStruct(x.shape, x.dtype), arguments, Layout)

    def recipe(spec: Any) -> Fresh:
        return Fresh(contiguous(spec.shape, to_torch_dtype(spec.dtype), device))

    return Plan(device, map_tensors(recipe, rule(*specs.values()), ShapeDtypeStruct))
