"""What an operator's schema and tags say about it."""

from __future__ import annotations

from typing import Any

import torch

from shapespec.run.torch import private

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Their result depends on where in its storage the input starts.
_OFFSET_MATTERS = {"as_strided", "as_strided_", "view_as_real", "view_as_complex", "view.dtype"}
# A float argument of theirs changes at every step, and never changes a shape or an error.
_ANY_FLOAT = {"add", "sub", "mul", "div", "addcdiv", "addcmul", "lerp", "rsub"}
# They write to their running statistics, although their schemas don't say so.
_UPDATES_STATISTICS = {"native_batch_norm", "cudnn_batch_norm"}
_ENUMS = ("dtype", "layout", "memory_format")  # a schema gives their defaults as bare numbers


class Operator:
    def __init__(self, op: Any) -> None:
        schema = private.schema_of(op)
        self.op = op
        self.namespace, _, self.name = str(schema.name).partition("::")
        self.overload = f"{self.name}.{schema.overload_name or 'default'}"
        self.is_aten = self.namespace == "aten"
        # The name without the marks of an in-place or multi-tensor variant.
        self.family = self.name.removeprefix("_foreach_").removesuffix("_") if self.is_aten else ""
        self.is_multi_tensor = self.name.startswith(("_foreach_", "_fused_"))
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
        self.updates_statistics = self.name in _UPDATES_STATISTICS
        self.is_view = self.name == "_unsafe_view" or any(
            result.alias_info and not result.alias_info.is_write for result in schema.returns
        )
        self.reshapes_in_place = torch.Tag.inplace_view in op.tags
        self.is_pointwise = torch.Tag.pointwise in op.tags
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.shape_needs_values = torch.Tag.dynamic_output_shape in op.tags
        self.offset_matters = bool({self.name, self.overload} & _OFFSET_MATTERS)
        self.any_float = self.is_multi_tensor or self.family in _ANY_FLOAT
        self.takes_device = "device" in self.arguments
        # Only the shape of its tensor argument matters, as in `zeros_like`.
        self.ignores_values = self.is_aten and (
            self.name.endswith("_like") or self.name.startswith("new_")
        )

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.arguments, args, strict=False)), **kwargs}

    def __str__(self) -> str:
        return f"{self.namespace}.{self.name}"


_described: dict[int, Operator] = {}  # bounded by the number of operators, which each entry holds


def describe(op: Any) -> Operator:
    found = _described.get(id(op))
    if found is None:
        found = _described[id(op)] = Operator(op)
    return found
