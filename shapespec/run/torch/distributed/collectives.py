"""Collectives, sends and receives: checked on this rank, recorded for the others."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from shapespec.run.job.frames import outside_frames
from shapespec.run.kernel.events import Group, Traffic
from shapespec.run.kernel.patches import Patches
from shapespec.run.torch.distributed import nccl, private
from shapespec.run.torch.distributed.groups import (
    find_group,
    nccl_gpu,
    record,
    require_sparse_support,
    require_supported_device,
    uses_nccl,
    uses_only_nccl,
)
from shapespec.run.torch.distributed.meetings import meet_at_barrier
from shapespec.run.torch.distributed.values import Exchange
from shapespec.run.torch.engine.dispatch import NAMESPACE_HANDLERS, run_planned
from shapespec.run.torch.engine.layouts import dtype_text
from shapespec.run.torch.engine.operators import Operator
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.engine.tensor import device_of, ensure_block, state_of, tensors_in
from shapespec.run.torch.learning.fingerprints import Fingerprints
from shapespec.run.torch.rules.placement import mixed_devices
from shapespec.run.torch.rules.strictness import dtype_error, shape_error
from shapespec.run.torch.sparse.tensor import parts_of

Arguments = dict[str, Any]
Tensors = list[torch.Tensor]

# By the start of an operator's name, longest first.
_KINDS = {
    "all_gather": "all_gather",
    "all_reduce": "all_reduce",
    "all_to_all": "all_to_all",
    "allgather": "all_gather",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "gather": "gather",
    "irecv": "recv",
    "isend": "send",
    "recv": "recv",
    "reduce_scatter": "reduce_scatter",
    "reduce": "reduce",
    "scatter": "scatter",
    "send": "send",
    "shard_dim_alltoall": "all_to_all",
}


def install_collectives(patches: Patches) -> None:
    patches.set_item(NAMESPACE_HANDLERS, "c10d", _run_in_place)
    for namespace in private.FUNCTIONAL_NAMESPACES:
        patches.set_item(NAMESPACE_HANDLERS, namespace, _run_functional)
    patches.set(dist.ProcessGroup, "barrier", _barrier)
    for module in (dist, private.c10d):
        patches.replace(module, "monitored_barrier", _monitored_barrier)
        patches.wrap(module, "recv", _receive)


def _monitored_barrier(group: object = None, *_: object, **__: object) -> None:
    if uses_only_nccl(group):
        raise ValueError("monitored_barrier is only implemented for GLOO backend.")
    _barrier(group)


def _receive(
    original: Callable[..., int],
    tensor: torch.Tensor,
    src: int | None = None,
    group: object = None,
    tag: int = 0,
    group_src: int | None = None,
) -> int:
    """The fake backend can't say who sent to a receive from any rank."""
    if src is not None or group_src is not None or group == dist.GroupMember.NON_GROUP_MEMBER:
        return original(tensor, src, group, tag, group_src)
    if _is_nccl(group, [tensor]):
        raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")
    dist.irecv(tensor, None, group, tag)  # type: ignore[arg-type]
    current.run.session.assume("a receive from any rank was answered by the first other one")
    return next((rank for rank in find_group(group).ranks if rank != dist.get_rank()), -1)


def _barrier(group: object, *_: object, **__: object) -> object:
    record("barrier", find_group(group))
    meet_at_barrier(find_group(group))
    return private.finished_work(boxed=False)


def _kind(operator: Operator) -> str | None:
    name = operator.name.lstrip("_")
    return next((kind for start, kind in _KINDS.items() if name.startswith(start)), None)


def _run_in_place(operator: Operator, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    arguments, kind = operator.bind(args, kwargs), _kind(operator)
    if kind is not None:
        outputs = list(tensors_in(args[0]))
        inputs = list(tensors_in(args[1])) if isinstance(args[1], (list, torch.Tensor)) else outputs
        for tensor in (*outputs, *inputs):
            require_supported_device(arguments["process_group"], device_of(tensor))
        group = find_group(arguments["process_group"])
        if any(tensor.is_sparse for tensor in (*outputs, *inputs)):
            if kind != "all_reduce":
                raise NotImplementedError(f"{kind} does not take sparse tensors")
            require_sparse_support(arguments["process_group"], device_of(outputs[0]))
            _record(kind, operator, group, outputs, inputs, arguments)
            ensure_block(parts_of(outputs[0]).values).forget()
            return args[0], private.finished_work(boxed=True)
        _check_buffers(kind, operator, outputs, inputs, len(group.ranks))
        is_nccl = _is_nccl(arguments["process_group"], [*outputs, *inputs])
        if kind in ("gather", "scatter") or (operator.name == "allgather_" and not is_nccl):
            _check_list(kind, outputs, inputs, len(group.ranks), is_nccl)
        if is_nccl:
            nccl.check_values(inputs, private.reduction_name(arguments.get("reduce_op")))
            if "coalesced" not in operator.name:
                nccl.check_strides(kind, outputs, inputs)
            if "tag" in arguments:
                arguments["tag"] = 0  # NCCL pairs transfers by their order alone
        _record(kind, operator, group, outputs, inputs, arguments)
        if kind in ("all_reduce", "broadcast"):
            meet_at_barrier(group, is_barrier=False)
        if len(group.ranks) > 1 or inputs is not outputs:
            current.run.session.extension(Fingerprints).note_sent(group, inputs)
            _exchange(kind, group, inputs, arguments).run(inputs, outputs)
            current.run.session.extension(Fingerprints).note_collective(kind, group, outputs)
    work = private.finished_work(boxed=True)
    return (None, work, (args[0], work))[operator.result_count]


def _run_functional(operator: Operator, args: tuple[Any, ...], kwargs: Arguments) -> object:
    kind = _kind(operator)
    if kind is None:
        return args[0] if operator.name == "wait_tensor" else run_planned(operator, args, kwargs)
    arguments = operator.bind(args, kwargs)
    inputs, group = list(tensors_in(args[0])), find_group(arguments["group_name"])
    for tensor in inputs:
        require_supported_device(arguments["group_name"], device_of(tensor))
    if _is_nccl(arguments["group_name"], inputs):
        nccl.check_values(inputs, private.reduction_name(arguments.get("reduce_op")))
    current.run.session.extension(Fingerprints).note_sent(group, inputs)
    # Those that write in place would lose what they are to send.
    result = (
        args[0]
        if operator.written == operator.arguments[:1]
        else run_planned(operator, args, kwargs)
    )
    outputs = list(tensors_in(result))
    _record(kind, operator, group, outputs, inputs, arguments)
    if operator.namespace != "_dtensor":
        _exchange(kind, group, inputs, arguments).run(inputs, outputs)
    current.run.session.extension(Fingerprints).note_collective(kind, group, outputs)
    return result


def _is_nccl(group: object, tensors: Tensors) -> bool:
    return bool(tensors) and device_of(tensors[0]).type == "cuda" and uses_nccl(group)


def _exchange(kind: str, group: Group, inputs: Tensors, given: Arguments) -> Exchange:
    position = next((given[name] for name in ("root_rank", "src", "dst") if name in given), None)
    root = None if position is None else group.ranks[position]
    splits: tuple[int, ...] = ()
    if kind == "all_to_all":
        splits = _splits(inputs, given.get("input_split_sizes"), len(group.ranks))
    reduction = private.reduction_name(given.get("reduce_op"))
    return Exchange(kind, group, reduction, root, given.get("tag", 0), splits)


def _check_buffers(
    kind: str, operator: Operator, outputs: Tensors, inputs: Tensors, size: int
) -> None:
    if not outputs or not inputs:
        return
    if (
        len({tensor.dtype for tensor in (*outputs, *inputs)}) > 1
        and "coalesced" not in operator.name
    ):
        raise dtype_error(f"{kind}: the output must have the same dtype as the input")
    strict = kind in ("send", "recv") or (
        kind in ("all_reduce", "broadcast", "reduce") and outputs[0].is_cuda
    )
    if strict and not state_of(outputs[0])[0].is_dense:
        raise shape_error(f"{kind}: tensors must be contiguous", "pass tensor.contiguous()")
    if kind not in ("all_gather", "reduce_scatter") or "coalesced" in operator.name:
        return
    whole, part = (outputs, inputs) if kind == "all_gather" else (inputs, outputs)
    if "base" in operator.name and whole[0].numel() != size * part[0].numel():
        raise shape_error(
            f"{kind}: {_text(whole)} must hold {size} times the elements of {_text(part)}"
        )
    if "base" not in operator.name and len(whole) != size:
        raise shape_error(f"{kind}: the list has {len(whole)} tensors for a group of {size} ranks")
    if "base" not in operator.name and part[0].numel() not in {x.numel() for x in whole}:
        raise shape_error(f"{kind}: {_text(part)} does not fit the list of {_text(whole)}")


def _check_list(kind: str, outputs: Tensors, inputs: Tensors, size: int, is_nccl: bool) -> None:
    """Only the root has the list, and each buffer in it must be just like the root's own."""
    listed, own = (inputs, outputs) if kind == "scatter" else (outputs, inputs)
    if listed and len(listed) != size:
        raise shape_error(f"{kind}: the list has {len(listed)} tensors for a group of {size} ranks")
    for index, tensor in enumerate(listed):
        if tensor.shape != own[0].shape:
            raise shape_error(
                f"{kind}: invalid tensor size at index {index} (expected {_text(own)}, got "
                f"{_text([tensor])})",
                "pad to one shape, or send objects",
            )
        if is_nccl and device_of(tensor).type != device_of(own[0]).type:
            raise mixed_devices(device_of(own[0]), device_of(tensor))


def _record(
    kind: str, operator: Operator, group: Group, outputs: Tensors, inputs: Tensors, given: Arguments
) -> None:
    _emit_traffic(kind, group, outputs, inputs, given)
    if kind in ("send", "recv"):
        position = given.get("dst", given.get("src"))
        peer = None if position is None else _member(group, position)
        details = {"peer": peer, "tag": given["tag"], "blocks": _is_within("send", "recv")}
        is_batched = _is_within("batch_isend_irecv") or private.is_coalescing()
        if (
            _is_nccl(given.get("process_group", given.get("group_name")), outputs)
            and not is_batched
        ):
            details["waits_in_line"] = sum(x.numel() * x.element_size() for x in outputs)
        record(kind, group, _sizes(outputs), _text(outputs), **details)
        return
    blocks = not given.get("async_op", True)
    if kind == "all_to_all":
        sent = _splits(inputs, given.get("input_split_sizes"), len(group.ranks))
        due = _splits(outputs, given.get("output_split_sizes"), len(group.ranks))
        splits = () if operator.name == "shard_dim_alltoall" else (sent, due)
        record(
            kind, group, (dtype_text(inputs[0].dtype),), _text(inputs), blocks=blocks, splits=splits
        )
        return
    # A list of buffers names every rank's size, which may differ from rank to rank.
    shown = outputs if kind == "scatter" or operator.name == "allgather_" else inputs
    signature = _sizes(shown, with_shape=kind == "all_reduce")
    text = _text(shown)
    if (how := private.reduction_name(given.get("reduce_op"))) is not None:
        signature, text = (*signature, how), f"{text} ({how})"
    if (root := given.get("root_rank", given.get("src"))) is not None:
        signature, text = (*signature, root), f"{text} with root {_member(group, root)}"
    gpu = nccl_gpu(given.get("process_group", given.get("group_name")), device_of(shown[0]))
    source = _member(group, root) if root is not None and kind in ("broadcast", "scatter") else None
    record(kind, group, signature, text, blocks=blocks, gpu=gpu, root=source)


def _emit_traffic(
    kind: str, group: Group, outputs: Tensors, inputs: Tensors, given: Arguments
) -> None:
    nbytes = max(sum(x.numel() * x.element_size() for x in side) for side in (outputs, inputs))
    overlaps = bool(thread.streams[-1] or given.get("async_op"))
    if len(group.ranks) > 1 and kind != "recv" and not any(x.is_sparse for x in inputs):
        passes = 1 + (kind == "all_reduce")
        current.run.session.events.emit(Traffic(nbytes, group.ranks, passes, overlaps))


def _member(group: Group, position: int) -> int:
    if not 0 <= position < len(group.ranks):
        raise ValueError(f"there is no rank {position} in a group of {len(group.ranks)} ranks")
    return group.ranks[position]


def _is_within(*functions: str) -> bool:
    """C++ does not show us that `send` is `isend` with a wait, or that transfers are batched."""
    inside = (frame for frame in outside_frames() if frame.f_globals is vars(private.c10d))
    return any(frame.f_code.co_name in functions for frame in inside)


def _sizes(tensors: Tensors, *, with_shape: bool = False) -> tuple[Any, ...]:
    """Only bytes travel, so a reshaped buffer is fine unless elements are combined by position."""
    return tuple(
        (dtype_text(x.dtype), tuple(n for n in x.shape if n != 1) if with_shape else x.numel())
        for x in tensors
    )


def _splits(tensors: Tensors, rows: list[int] | None, size: int) -> tuple[int, ...]:
    if len(tensors) > 1:
        return tuple(tensor.numel() for tensor in tensors)
    (tensor,) = tensors
    if (rows and (sum(rows) != len(tensor) or len(rows) != size)) or (
        not rows and len(tensor) % size
    ):
        raise shape_error(f"all_to_all: {_text(tensors)} can't be split as {rows or size}")
    return tuple(n * math.prod(tensor.shape[1:]) for n in rows or [len(tensor) // size] * size)


def _text(tensors: Tensors) -> str:
    return ", ".join(
        list(dict.fromkeys(f"{dtype_text(x.dtype)}{list(x.shape)}" for x in tensors))[:4]
    )
