"""Every way to put a tensor on a device. C++ is always told "cpu"."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from shapespec.report.locations import Location
from shapespec.run.kernel.session import Session
from shapespec.run.torch import private
from shapespec.run.torch.engine import factories
from shapespec.run.torch.engine.calls import call
from shapespec.run.torch.engine.layouts import CPU, META, dtype_text, layout_like
from shapespec.run.torch.engine.operators import Args, Kwargs
from shapespec.run.torch.engine.runtime import as_device, current
from shapespec.run.torch.engine.tensor import (
    AbstractTensor,
    device_of,
    is_known,
    map_tensors,
    tensors_in,
    unknown,
)
from shapespec.run.torch.rules.placement import device_error
from shapespec.run.torch.values.drawing import as_drawn, draw
from shapespec.run.torch.values.reads import Handler

LEGACY_DTYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_PINNED = "shapespec_pinned"


def use_device(device: torch.device) -> torch.device:
    """Note that a tensor is put on a device, and return what to tell C++."""
    if device.type in ("cpu", "meta"):
        return device
    run = current.run
    if device.type == "cuda":
        if run.cuda_used_in is None:
            run.cuda_used_in = os.getpid()
            _check_build(run.session)
        if os.getpid() not in (run.cuda_used_in, run.session.owner[0]):
            raise device_error(
                "Cannot re-initialize CUDA in forked subprocess. To use CUDA with "
                "multiprocessing, you must use the 'spawn' start method",
                "return host tensors from datasets and collators, and move them in the loop",
            )
        if device.index >= run.device_count and device not in run.memories:
            require_ordinal(device)
            run.session.assume(f"the machine has at least {device.index + 1} GPUs")
    else:
        run.session.assume(f"CUDA's rules were not applied on {device.type}", Location())
    return CPU


def _check_build(session: Session) -> None:
    """Machine code runs on later cards of its generation, and PTX on any later card."""
    if session.gpu is None or not (names := private.built_for()):
        return
    major, minor = session.gpu.capability
    for kind, digits in (name.rstrip("af").split("_") for name in names):
        built = divmod(int(digits), 10)
        if built <= (major, minor) and (kind == "compute" or built[0] == major):
            return
    session.add(
        "warning",
        "no-kernel-image",
        f"torch {torch.__version__} has no code for {session.gpu.name}, so no kernel would start",
        notes=(f"the card is sm_{major}{minor}, and this build has {', '.join(names)}",),
        help="give the job a build of torch for another release of CUDA",
    )


def require_ordinal(device: torch.device) -> None:
    """On one node the machine may have more GPUs than ranks. On several, a rank is no ordinal."""
    session = current.run.session
    if session.world_size > session.gpus <= device.index == session.rank:
        raise device_error(
            f"CUDA error: invalid device ordinal {device.index}, on a node of {session.gpus} GPUs",
            "start no more ranks on a node than it has GPUs"
            if os.environ.get("LOCAL_RANK") == str(device.index)
            else "pick the GPU by the local rank (LOCAL_RANK), and not by the global one",
        )


def call_placed(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A factory, or any call with `device=`, `generator=` or `pin_memory=`."""
    requested = kwargs.get("device")
    if requested is None and func in private.FACTORIES:
        requested = private.default_device()
    target = None if requested is None else as_device(requested)
    kwargs = dict(kwargs)
    if (generator := kwargs.get("generator")) is not None:
        first = next(tensors_in([args, kwargs.get("out")]), None)
        _check_generator(generator, target or (CPU if first is None else device_of(first)))
    if target is not None:
        kwargs["device"] = use_device(target)
    pinned = kwargs.pop("pin_memory", False)
    if pinned and target not in (None, CPU):
        raise device_error("Only dense CPU tensors can be pinned")
    result = call(func, args, kwargs, target)
    return _marked_pinned(result) if pinned else result


def move(tensor: torch.Tensor, device: torch.device, *args: Any, **kwargs: Any) -> Any:
    """`tensor.to(device, ...)`."""
    source = device_of(tensor)
    if source == device:
        return call(private.TensorBase.to, (tensor, use_device(device), *args), kwargs)
    if source == META:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    options = dict(zip(("dtype", "non_blocking", "copy"), args, strict=False))
    if args and isinstance(args[0], bool):
        options = dict(zip(("non_blocking", "copy"), args, strict=False))
    options |= {**kwargs, "copy": True}
    moved = call(private.TensorBase.to, (tensor, use_device(device)), options, device)
    if (node := moved.grad_fn) is not None:
        node.register_hook(lambda gradients, _: _moved_back(gradients, source))
    return moved


def _moved_back(gradients: tuple[Any, ...], device: torch.device) -> Any:
    with private.DisableTorchFunction():
        return map_tensors(lambda gradient: move(gradient, device), gradients)


def _check_generator(generator: Any, device: torch.device) -> None:
    found = generator.device.type
    if found != device.type and device != META:
        raise device_error(
            f"Expected a '{device.type}' device type for generator but found '{found}'",
            f'create it with torch.Generator(device="{device.type}")',
        )


def _to(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    tensor, *rest = args
    kwargs = dict(kwargs)
    other = kwargs.pop("tensor", None) if not rest else rest[0]
    if isinstance(other, torch.Tensor):
        return move(tensor, device_of(other), other.dtype, *rest[1:], **kwargs)
    if isinstance(other, (str, int, torch.device)):
        return move(tensor, as_device(other), *rest[1:], **kwargs)
    if kwargs.get("device") is not None:
        return move(tensor, as_device(kwargs.pop("device")), *rest, **kwargs)
    return call(func, args, kwargs)


def _cuda(func: Any, args: Args, kwargs: Kwargs) -> Any:
    options = dict(zip(("device", "non_blocking"), args[1:], strict=False)) | kwargs
    requested = options.pop("device", None)
    device = as_device("cuda" if requested is None else requested)
    if device.type != "cuda":
        raise device_error("Invalid device, must be cuda device")
    return move(args[0], device, **options)


def _type_as(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
    other = args[1] if args[1:] else kwargs["other"]
    return move(args[0], device_of(other), other.dtype)


def _type(func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, wanted = args[0], args[1] if args[1:] else kwargs.get("dtype")
    on_gpu = device_of(tensor).type == "cuda"
    if wanted is None:
        return func(tensor).replace("torch.", "torch.cuda." if on_gpu else "torch.")
    if isinstance(wanted, torch.dtype):
        return call(func, args, kwargs)
    name = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
    kind = name.rpartition(".")[2].removesuffix("Tensor")
    if kind and kind not in LEGACY_DTYPES:
        return call(func, args, kwargs)
    device = (device_of(tensor) if on_gpu else as_device("cuda")) if ".cuda." in name else CPU
    return move(tensor, device, LEGACY_DTYPES.get(kind, torch.get_default_dtype()))


def _from_data(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`torch.tensor` and its like: build on the host, then move."""
    kwargs = dict(kwargs)
    requested = kwargs.pop("device", None)
    if func is torch.Tensor.new_tensor:
        requested = device_of(args[0]) if requested is None else requested
        kwargs["dtype"] = kwargs.get("dtype") or args[0].dtype
        func, args = torch.tensor, args[1:]
    if not args:
        args = (kwargs.pop("obj" if "obj" in kwargs else "data"),)
    data = args[0]
    requested = private.default_device() if requested is None else requested
    if isinstance(data, torch.Tensor):
        requires_grad, copies = kwargs.get("requires_grad"), func is torch.tensor
        device = device_of(data) if requested is None else as_device(requested)
        source = call(torch.Tensor.detach, (data,), {}) if copies else data
        dtype = kwargs.get("dtype") or (args[1] if args[1:] else data.dtype)
        result = move(source, device, dtype, copy=copies or bool(kwargs.get("copy")))
    else:
        requires_grad = kwargs.pop("requires_grad", False)
        kwargs.pop("pin_memory", None)
        is_drawn = _may_hold_tensors(data) and not all(map(is_known, tensors_in(data)))
        if _may_hold_tensors(data):
            data = map_tensors(_readable, data)
        result = func(data, *args[1:], **kwargs, device=CPU)
        if is_drawn:
            with private.plain_torch():
                result = (
                    as_drawn(result, CPU)
                    if current.run.reads_values
                    else unknown(layout_like(result, CPU))
                )
        result = result if requested is None else move(result, as_device(requested))
    return result.requires_grad_() if requires_grad else result


def _may_hold_tensors(data: torch.Tensor) -> bool:
    """By the ends of each list only, because a list of a million ids is common."""
    while isinstance(data, (list, tuple)) and data:
        if len(data) <= 16 and any(isinstance(item, torch.Tensor) for item in data):
            return True
        if isinstance(data[-1], torch.Tensor):
            return True
        data = data[0]
    return isinstance(data, torch.Tensor)


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    with private.plain_torch():
        if is_known(tensor) or current.run.reads_values:
            return draw(tensor, "torch.tensor()").detach()
        return factories.zeros((), dtype=tensor.dtype).expand(tensor.shape)


def _legacy_new(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
    tensor, *rest = args
    if not isinstance(tensor, AbstractTensor):
        return call(func, args, kwargs)
    if rest and isinstance(rest[0], torch.Tensor):
        return rest[0].view_as(rest[0])
    return move(func(factories.empty(0, dtype=tensor.dtype, device=CPU), *rest), tensor.device)


def _pin_memory(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
    tensor = args[0]
    if device_of(tensor) != CPU:
        raise device_error(
            f"cannot pin a {dtype_text(tensor.dtype)} tensor on {device_of(tensor)}: "
            "only dense CPU tensors can be pinned",
            "leave the batch on the host, or turn pin_memory off",
        )
    return _marked_pinned(call(torch.Tensor.clone, (tensor,), {}))


def _marked_pinned(tensor: torch.Tensor) -> torch.Tensor:
    vars(tensor)[_PINNED] = True
    return tensor


def _parse_to(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
    """`Module.to` asks C++ which device and dtype its arguments mean."""
    if args and isinstance(args[0], torch.Tensor):
        args = device_of(args[0]), args[0].dtype, *args[1:]
    elif args and type(args[0]) is int:
        args = as_device(args[0]), *args[1:]
    elif type(kwargs.get("device")) is int:
        kwargs = {**kwargs, "device": as_device(kwargs["device"])}
    return func(*args, **kwargs)


def _device(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
    is_index = len(args) == 1 and type(args[0]) is int
    return as_device(args[0]) if is_index else func(*args, **kwargs)


_Tensor: Any = torch.Tensor
MOVES: dict[Any, Handler] = {
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray, _Tensor.new_tensor), _from_data),
    torch.device: _device,
    private.parse_to: _parse_to,
    _Tensor.to: _to,
    _Tensor.cuda: _cuda,
    _Tensor.cpu: lambda func, args, kwargs: move(args[0], CPU, **kwargs),
    _Tensor.type: _type,
    _Tensor.type_as: _type_as,
    _Tensor.new: _legacy_new,
    _Tensor.pin_memory: _pin_memory,
    _Tensor.is_pinned: lambda func, args, kwargs: _PINNED in vars(args[0]),
    # These three matter for wrappers such as DTensor, which C++ takes for CPU tensors too.
    _Tensor.device.__get__: lambda func, args, kwargs: device_of(args[0]),
    _Tensor.is_cuda.__get__: lambda func, args, kwargs: device_of(args[0]).type == "cuda",
    _Tensor.is_cpu.__get__: lambda func, args, kwargs: device_of(args[0]).type == "cpu",
}
