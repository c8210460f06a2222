"""DistributedDataParallel without its C++ reducer: the same collectives, checks and memory."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from shapespec.core.trees import map_leaves
from shapespec.report.locations import Location, user_location
from shapespec.run.isolation.trials import Trials
from shapespec.run.kernel.events import Traffic
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.session import Diagnosis, diagnosed
from shapespec.run.torch.distributed import private
from shapespec.run.torch.distributed.groups import (
    find_group,
    nccl_gpu,
    record,
    require_sparse_support,
    require_supported_device,
)
from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.functions import AbstractFunctions
from shapespec.run.torch.engine.layouts import contiguous
from shapespec.run.torch.engine.runtime import as_device, current
from shapespec.run.torch.engine.tensor import wrap
from shapespec.run.torch.learning.fingerprints import Fingerprints
from shapespec.run.torch.private import function_mode_restored, plain_torch
from shapespec.run.torch.replay.backward import GradientListener
from shapespec.run.torch.rules.placement import device_error
from shapespec.run.torch.training.leaves import leaves_behind
from shapespec.run.torch.training.steps import AfterBackward

_OPTIONS: dict[str, Any] = {
    "device_ids": None,
    "output_device": None,
    "dim": 0,
    "broadcast_buffers": True,
    "init_sync": True,
    "process_group": None,
    "bucket_cap_mb": None,
    "find_unused_parameters": False,
    "check_reduction": False,
    "gradient_as_bucket_view": False,
    "static_graph": False,
}
_TABLES = torch.nn.Embedding, torch.nn.EmbeddingBag


class _Joining:
    """Inside `Join`, a rank that has run out of batches answers the others' collectives."""

    depth = 0


class _Bucket:
    """What a communication hook is given. All gradients are in this one."""

    def __init__(self, parameters: list[Any]) -> None:
        self._parameters = parameters
        first, count = parameters[0].grad, sum(parameter.numel() for parameter in parameters)
        flat = contiguous((count,), first.dtype, first.device)
        self._buffer: torch.Tensor = wrap(flat, Block(flat.nbytes, None))  # DDP has counted it

    def parameters(self) -> list[Any]:
        return self._parameters

    def gradients(self) -> list[torch.Tensor]:
        parts = self._buffer.split([parameter.numel() for parameter in self._parameters])
        return [part.view_as(p) for part, p in zip(parts, self._parameters, strict=True)]

    def buffer(self) -> torch.Tensor:
        return self._buffer

    def set_buffer(self, buffer: torch.Tensor) -> None:
        self._buffer = buffer

    def index(self) -> int:
        return 0

    def is_last(self) -> bool:
        return True


class _Reducer:
    def __init__(self, ddp: Any, parameters: dict[str, Any]) -> None:
        self.group = find_group(ddp.process_group)
        self.is_due = False
        self.called_at: Location | None = None
        self.hook: Callable[[_Bucket], object] | None = None
        self._parameters, self._used = parameters, set[str]()
        self._unreached: set[str] = set()  # taken to be ready, since no output depends on them
        self._is_in_pass = False
        sizes = [(tuple(p.shape), str(p.dtype)) for p in parameters.values()]
        count = sum(p.numel() for p in parameters.values())
        self.model = (zlib.crc32(repr(sizes).encode()),), f"for {count:,} parameters"
        tables = [m for m in ddp.module.modules() if isinstance(m, _TABLES) and m.sparse]
        self._sparse, self._process_group = {id(m.weight) for m in tables}, ddp.process_group
        self._buckets = None
        self._ddp = weakref.ref(ddp)
        check = weakref.WeakMethod(self.check_all_used)
        current.run.session.extension(Trials).last_checks.append(lambda: (check() or int)())
        if not ddp.gradient_as_bucket_view:
            dense = [p for p in parameters.values() if id(p) not in self._sparse]
            self._buckets = Block(sum(p.nbytes for p in dense), ddp.device)
            self._buckets.assign_role("gradients")
        for name, parameter in parameters.items():
            parameter.register_post_accumulate_grad_hook(GradientListener(self._notice, name))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def prepare_for_forward(self) -> None: ...

    def _rebuild_buckets(self) -> bool:
        self.check_all_used()
        return False

    def prepare_for_backward(self, outputs: object) -> None:
        self.is_due, self._unreached = True, set()
        if self._has("find_unused_parameters") and not self._has("static_graph"):
            tensors = _tensors_in(outputs)
            reached = {*map(id, tensors), *(id(leaf) for leaf, _ in leaves_behind(tensors))}
            # Outputs that we can't see into may lead to any of them.
            named = self._parameters.items() if tensors else ()
            self._unreached = {name for name, each in named if id(each) not in reached}

    def check_all_used(self) -> None:
        if self._used:
            unused = [name for name in self._parameters if name not in self._used]
            raise _unused_parameters(unused, self.called_at)

    def _has(self, option: str) -> bool:
        return bool(getattr(self._ddp(), option, True))

    def _notice(self, name: str, _: object) -> None:
        if not self.is_due:
            return
        if not self._is_in_pass:
            self._is_in_pass = True
            current.run.extension(AfterBackward).append(self._end_pass)
        if (name in self._used or name in self._unreached) and not self._has("static_graph"):
            raise _ready_twice(name, self.called_at, is_unreached=name in self._unreached)
        self._used.add(name)
        self._check_layout(name, self._parameters[name])

    def _end_pass(self) -> None:
        """The reduction ends with the last gradient, which may come in a later pass."""
        self._is_in_pass = False
        is_whole = len(self._used) == len(self._parameters)
        if is_whole or self._has("find_unused_parameters") or self._has("static_graph"):
            self._reduce(is_whole)

    def _check_layout(self, name: str, parameter: Any) -> None:
        """DDP decides by a parameter's module whether its gradient is sparse."""
        is_sparse = parameter.grad is not None and parameter.grad.is_sparse
        if is_sparse and id(parameter) not in self._sparse:
            raise RuntimeError(
                f"{name} got a sparse gradient, which DDP takes only from an nn.Embedding or "
                "nn.EmbeddingBag with sparse=True"
            )
        if is_sparse:
            require_sparse_support(self._process_group, parameter.device)
        elif id(parameter) in self._sparse:
            raise RuntimeError(f"Expected variable to have sparse gradient: {name} got a dense one")

    def _reduce(self, is_whole: bool) -> None:
        self.is_due = False
        self._used.clear()
        prints = current.run.session.extension(Fingerprints)
        if not is_whole or current.run.extension(_Joining).depth:
            prints.switch_off()  # other ranks would fill in what this one lacks
        with plain_torch():
            gradients = [p.grad for p in self._parameters.values() if p.grad is not None]
            prints.note_collective("all_reduce", self.group, gradients)
            nbytes = sum(x.nbytes for x in gradients if not x.is_sparse)
        reached = [p for p in self._parameters.values() if p.grad is not None]
        if self.hook is not None and reached:
            prints.switch_off()  # what it leaves in the gradients is not followed
            with torch.no_grad(), function_mode_restored(AbstractFunctions):
                self.hook(_Bucket(reached))
        elif len(self.group.ranks) > 1:
            current.run.session.events.emit(Traffic(nbytes, self.group.ranks, 2, overlaps=True))
        _record_unless_joining("DDP's gradient all_reduce", self.group, *self.model)


def install_ddp(patches: Patches) -> None:
    patches.replace(DistributedDataParallel, "__init__", _initialise)
    patches.replace(DistributedDataParallel, "forward", _forward)
    patches.replace(DistributedDataParallel, "join", lambda self, *_, **options: _join(**options))
    patches.replace(DistributedDataParallel, "register_comm_hook", _register_hook)
    patches.replace(Join, "__init__", _prepare_join)
    patches.replace(Join, "__enter__", lambda self: self.shapespec_context.__enter__())
    patches.replace(Join, "__exit__", lambda self, *error: self.shapespec_context.__exit__(*error))
    private.neutralise_ddp(patches)
    private.replace_sync_batch_norm(patches, _sync_batch_norm)


def _initialise(self: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    torch.nn.Module.__init__(self)
    options = _OPTIONS | dict(zip(_OPTIONS, args, strict=False)) | kwargs
    if options.get("device_mesh") is not None:
        options["process_group"] = options["device_mesh"].get_group()
    dist.get_rank(options["process_group"])  # raises as torch does before there is a group
    if options.get("forward_sync_buffers") is None:  # the newer name of `broadcast_buffers`
        options["forward_sync_buffers"] = options["broadcast_buffers"] is not False
    vars(self).update(options)
    self.module, self.process_group = module, options["process_group"] or dist.group.WORLD
    self.parameters_to_ignore = private.ignored_by_ddp(module)
    self.require_backward_grad_sync = self.require_forward_param_sync = True
    named = [(n, p) for n, p in module.named_parameters() if n not in self.parameters_to_ignore]
    trained = {name: parameter for name, parameter in named if parameter.requires_grad}
    if not trained:
        raise RuntimeError(
            "DistributedDataParallel is not needed when a module doesn't have any parameter that "
            "requires a gradient."
        )
    devices = {parameter.device for _, parameter in named}
    self.device = named[0][1].device
    self.device_type = self.device.type
    if len({d.type for d in devices}) > 1 or (self.device_ids and devices == {torch.device("cpu")}):
        raise device_error(
            f"DistributedDataParallel got device_ids={self.device_ids} and parameters on "
            f"{', '.join(sorted(map(str, devices)))}",
            "move the whole model to this rank's GPU before wrapping it",
            ValueError,
        )
    require_supported_device(self.process_group, self.device)
    self.reducer = _Reducer(self, trained)
    prints = current.run.session.extension(Fingerprints)
    prints.declared |= {id(parameter): self.reducer.group for parameter in trained.values()}
    if self.init_sync:
        with plain_torch():
            prints.note_collective("broadcast", self.reducer.group, [p for _, p in named])
        buffers = module.named_buffers() if self.forward_sync_buffers else ()
        for name, tensor in (*named, *buffers):
            if tensor.is_sparse and name not in self.parameters_to_ignore:
                raise RuntimeError(f"No support for sparse tensors: DDP can't broadcast {name}")
        record(
            "DDP's parameter broadcast",
            self.reducer.group,
            *self.reducer.model,
            gpu=nccl_gpu(self.process_group, self.device),
        )


def _register_hook(self: Any, state: object, hook: Callable[..., object]) -> None:
    """torch's own only compress what they reduce, which changes nothing that we check."""
    if not str(getattr(hook, "__module__", "")).startswith("torch."):
        self.reducer.hook = partial(hook, state)


def _forward(self: Any, *inputs: Any, **kwargs: Any) -> Any:
    reducer: _Reducer = self.reducer
    trains = torch.is_grad_enabled()
    if trains:
        reducer.called_at = user_location()
        reducer.check_all_used()
    buffers = {name for name, _ in self.module.named_buffers()} - self.parameters_to_ignore
    if buffers and self.forward_sync_buffers and self.require_forward_param_sync:
        _record_unless_joining("DDP's buffer broadcast", reducer.group)
    if self.device_ids:
        device = as_device(self.device_ids[0])
        inputs, kwargs = map_leaves(
            lambda leaf: leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf,
            (inputs, kwargs),
        )
    output = self.module(*inputs, **kwargs)
    self.require_forward_param_sync = trains and self.require_backward_grad_sync
    if self.require_forward_param_sync:
        reducer.prepare_for_backward(output)
    return output


def _unused_parameters(names: list[str], where: Location | None) -> Exception:
    message = (
        "Expected to have finished reduction in the prior iteration before starting a new one: "
        f"{', '.join(names[:5])}{' and others' * (len(names) > 5)} got no gradient"
    )
    help = "use or freeze these parameters, or pass find_unused_parameters=True"
    return diagnosed(
        RuntimeError(message), Diagnosis("collective-mismatch", help=help, location=where)
    )


def _tensors_in(output: object) -> list[torch.Tensor]:
    found: list[object] = []
    map_leaves(found.append, output)
    return [leaf for leaf in found if isinstance(leaf, torch.Tensor)]


def _ready_twice(name: str, where: Location | None, *, is_unreached: bool) -> Exception:
    why = "was found unused and then got a gradient" if is_unreached else "got two gradients"
    message = f"Expected to mark a variable ready only once, but {name} {why}"
    help = "checkpoint with use_reentrant=False, or pass static_graph=True"
    return diagnosed(
        RuntimeError(message), Diagnosis("collective-mismatch", help=help, location=where)
    )


def _record_unless_joining(*event: Any) -> None:
    if not current.run.extension(_Joining).depth:
        record(*event)


@contextmanager
def _join(enable: bool = True, **_: object) -> Iterator[None]:
    joining = current.run.extension(_Joining)
    joining.depth += enable
    try:
        yield
    finally:
        joining.depth -= enable


def _prepare_join(
    self: Any, joinables: object, enable: bool = True, *_: object, **__: object
) -> None:
    self.shapespec_context = _join(enable)


def _sync_batch_norm(
    source: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    mean: torch.Tensor,
    var: torch.Tensor,
    eps: float,
    momentum: float,
    group: object,
    size: int,
) -> torch.Tensor:
    _record_unless_joining("SyncBatchNorm's all_gather", find_group(group), (source.shape[1],))
    # One value a channel is enough here, since the other ranks bring more.
    return torch.batch_norm(source, weight, bias, mean, var, True, momentum, eps, False)
