"""All that we know about a torch operator: what its schema and tags say, and our own rules.

`describe(op)` is the one way to it. A module that has something to say about an operator does so
with `declare` or `rule`, beside the code and the reason.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from shapespec.run.kernel.events import Bounds, Kind, Work
from shapespec.run.torch import private
from shapespec.run.torch.private import Overload, Packet, aten
from shapespec.run.values.graph import Effect

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
F = TypeVar("F", bound=Callable[..., object])

_ENUMS = ("dtype", "layout", "memory_format")  # a schema gives their defaults as bare numbers
# Such kernels trust the values of some arguments, or exist to check values.
_TRUSTS_VALUES = re.compile("backward|assert|segment|ctc|_check_|nested")


@dataclass(slots=True)
class Rules:
    """Shared by an operator's overloads and by its in-place and multi-tensor variants."""

    kind: Kind | None = None  # as the analyses know it
    check: Callable[[Operator, Kwargs, torch.device], None] | None = None  # raises, given layouts
    cuda_check: Callable[[Operator, Kwargs], None] | None = None  # the same, on a GPU only
    determinism: Callable[[Operator, Kwargs], None] | None = None  # and in deterministic mode only
    cuda_lacks: frozenset[torch.dtype] = frozenset()  # for its first tensor
    lookups: Callable[[Kwargs], None] | None = None  # emits what it uses as indices
    ranges: Callable[[Kwargs], Bounds | tuple[Bounds | None, ...] | None] | None = None
    run: Callable[..., object] | None = None  # in place of a plan
    meta: Callable[[Kwargs], object] | None = None  # where torch has no meta kernel
    for_kernels: Callable[[Kwargs], Kwargs] | None = None  # what the meta kernel is to be given
    autocast: Callable[[Overload, Args, Kwargs], object] | None = None  # float32 if None
    work: Callable[[Kwargs, list[Any]], Work] | None = None  # given layouts, also of its results
    axes: Callable[..., Any] | None = None  # what its results depend on; see `axes.operators`
    effect: Effect | None = None  # what it does with drawn numbers
    is_heavy: bool = False  # its result is drawn afresh, and not computed from its inputs
    is_product: bool = False  # heavy if an operand is a weight
    sign: int = 0  # of its float result, for when it is too large to replay
    trusts_values: bool | None = None  # so made-up ones could crash its kernel; None: by its name
    offset_matters: bool = False  # where in its storage the input starts
    any_float: bool = False  # a float argument changes at every step, and never a shape or an error
    updates_statistics: bool = False  # although its schema doesn't say so
    shape_is_static: bool = False  # although it is tagged as dynamic
    random_if: str | None = None  # the argument without which it draws nothing
    may_mix_devices: bool = False
    refuses_host_scalars: bool = False
    takes_host_indices: bool = False
    may_grow: bool = False  # it can make a huge result out of small tensors
    overwrites: bool = False  # all of its first argument, without reading it
    is_linear: bool = False  # a sum, a product or a copy, as averages of weights are made of
    forbids_overlap: bool = False  # of what it writes with what it reads
    may_write_repeats: bool = False  # into a tensor with a stride of 0


_rules: dict[Packet, Rules] = {}


def declare(*operators: Packet, **facts: object) -> None:
    """State fields of `Rules` for some operators."""
    for packet in operators:
        rules = _rules.setdefault(packet, Rules())
        for name, value in facts.items():
            setattr(rules, name, value)


def rule(field: str, *operators: Packet) -> Callable[[F], F]:
    """Like `declare`, for the decorated function."""

    def register(function: F) -> F:
        declare(*operators, **{field: function})
        return function

    return register


class Operator:
    """One overload."""

    def __init__(self, op: Overload) -> None:
        schema = private.schema_of(op)
        self.op = op
        self.namespace, _, self.name = str(schema.name).partition("::")
        self.overload = f"{self.name}.{schema.overload_name or 'default'}"
        self.is_aten = self.namespace == "aten"
        self.is_foreach = self.name.startswith("_foreach_")
        self.is_multi_tensor = self.is_foreach or self.name.startswith("_fused_")
        # The operator of which this is the in-place or multi-tensor variant, or else its own.
        self.base: Packet = op.overloadpacket
        if self.is_aten and not self.name.endswith("__"):
            plain = self.name.removeprefix("_foreach_").removesuffix("_")
            self.base = getattr(aten, plain, self.base)
        self.rules = _rules.setdefault(self.base, Rules())
        self.arguments = [argument.name for argument in schema.arguments]
        self.integer_arguments = {
            argument.name for argument in schema.arguments if "int" in str(argument.type).lower()
        }
        self.defaults = {
            argument.name: argument.default_value
            for argument in schema.arguments
            if argument.has_default_value() and argument.name not in _ENUMS
        }
        written = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        self.is_composite = private.is_composite(op)
        self.result_count = len(schema.returns)
        self.written = [argument.name for argument in written]
        self.is_view = self.base is aten._unsafe_view or any(
            result.alias_info and not result.alias_info.is_write for result in schema.returns
        )
        self.reshapes_in_place = torch.Tag.inplace_view in op.tags
        self.is_pointwise = torch.Tag.pointwise in op.tags
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.shape_needs_values = torch.Tag.dynamic_output_shape in op.tags
        self.offset_matters = self.rules.offset_matters or op is aten.view.dtype
        self.any_float = self.is_multi_tensor or self.rules.any_float
        self.takes_device = "device" in self.arguments
        self.is_like = self.is_aten and self.name.endswith("_like")
        # Only the shape of its tensor argument matters, as in `zeros_like`.
        self.ignores_values = self.is_like or (self.is_aten and self.name.startswith("new_"))
        self.leaves_uninitialised = self.is_aten and "empty" in self.name
        # With abstract arguments it needs a plan and no more.
        self.is_ordinary = self.is_aten and not (
            self.is_composite or self.takes_device or self.shape_needs_values
        )
        trusts = self.rules.trusts_values
        self.trusts_values = bool(_TRUSTS_VALUES.search(self.name)) if trusts is None else trusts

    def bind(self, args: Args, kwargs: Kwargs) -> Kwargs:
        return {**self.defaults, **dict(zip(self.arguments, args, strict=False)), **kwargs}

    def __str__(self) -> str:
        return f"{self.namespace}.{self.name}"


_described: dict[int, Operator] = {}  # bounded by the number of operators, which each entry holds


def describe(op: Overload) -> Operator:
    found = _described.get(id(op))
    if found is None:
        found = _described[id(op)] = Operator(op)
    return found


declare(aten.as_strided, aten.view_as_real, aten.view_as_complex, offset_matters=True)
declare(aten.add, aten.sub, aten.rsub, aten.mul, aten.div, any_float=True)
declare(aten.addcdiv, aten.addcmul, aten.lerp, any_float=True)
declare(aten.native_batch_norm, aten.cudnn_batch_norm, updates_statistics=True)
declare(aten.linalg_lu_solve, aten.linalg_ldl_solve, aten.lu_unpack, trusts_values=True)
declare(aten.repeat_interleave, trusts_values=True)  # its counts must add up to `output_size`
declare(aten.mse_loss_backward, aten.huber_loss_backward, trusts_values=False)
declare(aten.smooth_l1_loss_backward, trusts_values=False)
