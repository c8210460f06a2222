"""Which device an operator runs on, and the mixes of devices that CUDA refuses."""

from __future__ import annotations

from typing import Any

import torch

from shapespec.run.kernel.session import Diagnosis, diagnosed
from shapespec.run.torch.engine.layouts import CPU, Layout
from shapespec.run.torch.engine.operators import Operator, declare
from shapespec.run.torch.private import aten

declare(aten.copy, aten._to_copy, aten.is_same_size, aten.bernoulli, may_mix_devices=True)
declare(aten._ctc_loss, aten.resize_as, aten.set, may_mix_devices=True)
declare(aten.index, aten.index_put, aten._index_put_impl, takes_host_indices=True)
declare(aten._unsafe_index, aten._unsafe_index_put, takes_host_indices=True)


def device_error(message: str, help: str | None = None, cls: type = RuntimeError) -> Exception:
    error: Exception = cls(message)
    return diagnosed(error, Diagnosis("device-mismatch", help=help))


def mixed_devices(first: torch.device, second: torch.device) -> Exception:
    device, other = (second, first) if first.type in ("cpu", "meta") else (first, second)
    return device_error(
        "Expected all tensors to be on the same device, "
        f"but found at least two devices, {device} and {other}!",
        f'move the tensor on {other} with .to("{device}"); '
        "Tensor.to returns a copy, and Module.to moves only parameters and buffers",
    )


def device_for(operator: Operator, arguments: dict[str, Any], *, strict: bool) -> torch.device:
    """The device of the results. Autograd's own operators are not held to the rules."""
    operands = [(name, x) for name, value in arguments.items() for x in _layouts(value)]
    if not operands:
        return CPU
    first = operands[0][1].device
    if (
        operator.base is aten.copy
        and first.type != "meta"
        and operands[-1][1].device.type == "meta"
    ):
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if operator.rules.may_mix_devices or not operator.is_aten:
        return first
    if not strict:
        return next((x.device for _, x in operands if not x.on_host), CPU)
    if operator.is_multi_tensor:
        return _device_of_columns(operator, arguments)
    if operator.rules.takes_host_indices:
        for name, index in operands:
            if name == "indices" and not index.on_host and index.device != first:
                raise device_error(
                    "indices should be either on cpu or on the same device as the indexed tensor "
                    f"({first})",
                    "move the indices with .cpu(), or the tensor to their device",
                )
        operands = [(name, x) for name, x in operands if name != "indices"]
    if operator.rules.refuses_host_scalars:
        return _common([x for _, x in operands])
    return _common([x for name, x in operands if name in operator.written or not _is_scalar(x)])


def _device_of_columns(operator: Operator, arguments: dict[str, Any]) -> torch.device:
    lists = [found for value in arguments.values() if (found := _layouts(value))]
    columns = zip(*(tensors for tensors in lists if len(tensors) == len(lists[0])), strict=True)
    devices = [_common([x for x in column if not _is_scalar(x)]) for column in columns]
    return devices[0]


def _common(operands: list[Layout]) -> torch.device:
    for operand in operands:
        if operand.device != operands[0].device:
            raise mixed_devices(operands[0].device, operand.device)
    return operands[0].device if operands else CPU


def _is_scalar(operand: Layout) -> bool:
    """A 0-d host tensor goes with any device."""
    return operand.on_host and not operand.shape


def _layouts(value: Any) -> list[Layout]:
    items = value if isinstance(value, (list, tuple)) else [value]
    return [item for item in items if isinstance(item, Layout)]
