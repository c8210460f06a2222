"""What Dynamo is shown in place of the job's tensors, and how it guards on them.

It traces on CPU tensors, which need no driver. Each carries the device that the job knows it by.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from shapespec.run.torch import private
from shapespec.run.torch.engine.layouts import CPU, dtype_text
from shapespec.run.torch.engine.operators import Args, Kwargs
from shapespec.run.torch.engine.runtime import as_device
from shapespec.run.torch.engine.tensor import AbstractTensor, map_tensors, tensors_in

DEVICE = "shapespec_device"  # the attribute of a twin, and of each fake tensor
FORMULA = "shapespec_formula"  # of a kernel that we supply: torch's operators with its memory
_DROPOUT = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
_MAX_BACKED = 1 << 26  # a larger twin does not even reserve addresses


class HostTwins:
    """Those of one trace."""

    def __init__(self) -> None:
        self.device = CPU  # the GPU, once a tensor was on one
        self._twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._storages: dict[object, torch.UntypedStorage] = {}

    def of(self, tensor: AbstractTensor) -> torch.Tensor:
        if id(tensor) not in self._twins:
            self._twins[id(tensor)] = tensor, self._make(tensor)
        return self._twins[id(tensor)][1]

    def _make(self, tensor: AbstractTensor) -> torch.Tensor:
        geometry, block, offset = tensor.abstract_state
        if block not in self._storages:
            nbytes = max(block.nbytes, offset * geometry.dtype.itemsize + geometry.nbytes)
            make = torch.UntypedStorage if nbytes < _MAX_BACKED else private.storage_without_memory
            self._storages[block] = make(nbytes)
        with torch.inference_mode(tensor.is_inference()), torch.enable_grad():
            twin = torch.empty(0, dtype=geometry.dtype, device=CPU)
            twin.set_(self._storages[block], offset, geometry.shape, geometry.strides)
            twin = private.as_class(_real_class(tensor), twin, tensor.requires_grad)
            if _is_plain_view(tensor, base := private.base_of(tensor)):
                twin = self.of(base).as_strided(geometry.shape, geometry.strides, offset)  # type: ignore[arg-type]
            elif not tensor.is_leaf:
                twin = private.with_undefined_gradient(twin)
            elif isinstance(tensor.grad, AbstractTensor):
                twin.grad = self.of(tensor.grad)
        vars(twin).update(vars(tensor), **{DEVICE: geometry.device})
        del vars(twin)["abstract_state"]
        if self.device == CPU:
            self.device = geometry.device
        return twin

    def device_of(self, fake: torch.Tensor) -> torch.device:
        device: torch.device = vars(fake).get(DEVICE, self.device)
        return device

    def run(self, call: Callable[..., Any], target: object, args: Args, kwargs: Kwargs) -> Any:
        """Work out a node's result with `call(args, kwargs)`, or in the way that the CPU can."""
        function, moved, keywords, device = on_host(target, args, kwargs)
        if target is getattr and args[1] in ("is_cpu", "is_cuda"):
            return args[1] == f"is_{self.device_of(args[0]).type}"
        if target == "get_device":
            return -1 if (index := self.device_of(args[0]).index) is None else index
        result = call(moved, keywords) if function is target else function(*moved, **keywords)
        operands = list(tensors_in([args, kwargs]))
        if device is not None:
            self.device = device if self.device == CPU else self.device
            if operands and result is operands[0] and self.device_of(result) != device:
                result = result.clone()
        elif target in ("to", "type_as"):
            device = self.device_of(operands[-1])
        else:
            devices = [self.device_of(each) for each in operands]
            device = next((each for each in devices if each != CPU), CPU if devices else None)
        for tensor in tensors_in(result):
            if device is not None or not operands:
                vars(tensor).setdefault(DEVICE, device or CPU)
        return result


def _is_plain_view(tensor: AbstractTensor, base: torch.Tensor | None) -> bool:
    if type(tensor) is not AbstractTensor or not isinstance(base, AbstractTensor):
        return False
    is_alike = (base.dtype, base.requires_grad) == (tensor.dtype, tensor.requires_grad)
    return is_alike and base.abstract_state[1] is tensor.abstract_state[1] and bool(base.numel())


def _real_class(tensor: torch.Tensor) -> type:
    return type(tensor).__bases__[-1] if isinstance(tensor, AbstractTensor) else type(tensor)


class HostCall(NamedTuple):
    function: Any
    args: Args
    kwargs: Kwargs
    device: torch.device | None  # that of the result, if the call names one


def on_host(target: Any, args: Args, kwargs: Kwargs) -> HostCall:
    """A call for the CPU that has the shapes and the memory of this one on a GPU."""
    kwargs, device = dict(kwargs), None
    if target in ("cuda", "cpu", "pin_memory"):
        named = (args[1:] or [kwargs.get("device")])[0] if target == "cuda" else CPU
        return HostCall(_same, args[:1], {}, as_device("cuda" if named is None else named))
    if target == "to" and args[1:] and type(args[1]) in (str, int, torch.device):
        args, device = (args[0], CPU, *args[2:]), as_device(args[1])
    elif type(kwargs.get("device")) in (str, int, torch.device):
        device = as_device(kwargs["device"])
        kwargs["device"] = device if device.type == "meta" else CPU
    kwargs.pop("pin_memory", None)
    if (place := _DROPOUT.get(target)) is not None:  # with it, the CPU has no fused kernel
        kwargs |= {"dropout_p": 0.0} if "dropout_p" in kwargs else {}
        args = (*args[:place], 0.0, *args[place + 1 :]) if len(args) > place else args
    return HostCall(getattr(target, "__dict__", {}).get(FORMULA, target), args, kwargs, device)


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def move_to_host(module: torch.fx.GraphModule) -> None:
    for each in module.modules():
        if isinstance(each, torch.fx.GraphModule):
            for node in each.graph.nodes:
                if node.op in ("call_function", "call_method"):
                    target, node.args, node.kwargs, _ = on_host(node.target, node.args, node.kwargs)
                    if target is not node.target:
                        node.op, node.target = "call_function", target
            each.recompile()


class TensorGuard:
    """Dynamo's own would tell our tensors from real ones, and would not see their devices."""

    def __init__(
        self,
        tensor: torch.Tensor,
        sizes: Sequence[int | None],
        strides: Sequence[int | None],
        name: str,
    ) -> None:
        self._facts, self._name = _facts_of(tensor), name
        self._sizes, self._strides = tuple(sizes), tuple(strides)  # None where one is dynamic
        self._last_passed: object = None
        self.failure = ""

    def __call__(self, value: object) -> bool:
        if not isinstance(value, torch.Tensor):
            self.failure = f"expected type of '{self._name}' to be a tensor"
            return False
        with private.DisableTorchFunction():
            seen = _facts_of(value), tuple(value.shape), value.stride()
        if seen != self._last_passed:
            if mismatch := self._mismatch(*seen):
                self.failure = f"tensor '{self._name}' {mismatch}"
                return False
            self._last_passed = seen
        return True

    def _mismatch(self, facts: Any, sizes: Sequence[int], strides: Sequence[int]) -> str | None:
        for name, old, new in zip(_FACTS, self._facts, facts, strict=True):
            if old != new:
                old, new = map_tensors(dtype_text, [old, new], torch.dtype)
                return f"{name} mismatch. expected {old}, actual {new}"
        for name, wanted, given in ("size", self._sizes, sizes), ("stride", self._strides, strides):
            for axis, (old, new) in enumerate(zip(wanted, given, strict=True)):
                if old is not None and old != new:
                    return f"{name} mismatch at index {axis}. expected {old}, actual {new}"
        return None


_FACTS = "type", "device", "dtype", "requires_grad", "inference mode", "rank"


def _facts_of(tensor: torch.Tensor) -> tuple[object, ...]:
    device = vars(tensor).get(DEVICE) or tensor.device
    kind = _real_class(tensor).__name__, device, tensor.dtype
    return *kind, tensor.requires_grad, tensor.is_inference(), tensor.dim()
