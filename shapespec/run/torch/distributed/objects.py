"""Python objects sent between ranks. Those from a rank that is not run are guessed."""

from __future__ import annotations

import pickle
from typing import Any

import torch.distributed as dist

from shapespec.run.isolation.trials import Trials
from shapespec.run.kernel.events import Group
from shapespec.run.kernel.patches import Patches
from shapespec.run.torch.distributed import private
from shapespec.run.torch.distributed.groups import find_group, nccl_gpu, record, uses_only_nccl
from shapespec.run.torch.distributed.meetings import Rounds
from shapespec.run.torch.engine.runtime import as_device, current
from shapespec.run.torch.values.drawing import cannot_know


def install_object_collectives(patches: Patches) -> None:
    substitutes: dict[str, Any] = {
        "all_gather_object": _all_gather,
        "gather_object": _gather,
        "broadcast_object_list": _broadcast,
        "scatter_object_list": _scatter,
        "send_object_list": _send,
        "recv_object_list": _receive,
    }
    for name, substitute in substitutes.items():
        for module in (dist, private.c10d):
            patches.replace(module, name, substitute)


def _share(name: str, group: Group, value: Any, *, post: bool = True) -> str:
    key, data = current.run.extension(Rounds).next_key(name, group), pickle.dumps(value)
    if post and (mailbox := current.run.session.mailbox) is not None:
        mailbox.post(key, data)
    return key


def _from_rank(rank: int, key: str, own: Any, *, none_will_do: bool = False) -> Any:
    """What a rank sent, or else our own object."""
    session = current.run.session
    if rank == dist.get_rank():
        return own
    session.extension(Trials).note_answer_of_ranks()
    for data in session.mailbox.collect(rank, key) if session.mailbox else ():
        return pickle.loads(data)  # another process of this run pickled it a moment ago
    is_blank = own is None or (isinstance(own, list) and own and all(item is None for item in own))
    if is_blank and not none_will_do:
        cannot_know(f"the object that rank {rank} sends is not known", None)
    session.assume("objects from other ranks were taken to be like this rank's own")
    session.note_guess()
    return own


def _join(name: str, group: Any, root: int | None = None, is_placed: bool = False) -> Group | None:
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        return None
    dist.get_rank(group)  # raises as torch does before there is a process group
    members = find_group(group)
    # Their bytes travel through the current GPU, unless the group can use the host.
    gpu = nccl_gpu(group, as_device("cuda")) if uses_only_nccl(group) and not is_placed else None
    text, source = "" if root is None else f"with root {root}", None if "gather" in name else root
    record(name, members, (root,), text, gpu=gpu, root=source)
    return members


def _root(rank: int | None, position: int | None, group: object) -> int:
    return find_group(group).ranks[position] if position is not None else rank or 0


def _all_gather(object_list: list[Any], obj: Any, group: object = None, **_: object) -> None:
    if members := _join("all_gather_object", group):
        _fill(object_list, members, _share("gather", members, obj), obj)


def _fill(object_list: list[Any], members: Group, key: str, own: object) -> None:
    for position, rank in enumerate(members.ranks):
        object_list[position] = _from_rank(rank, key, own, none_will_do=True)


def _gather(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: object = None,
    group_dst: int | None = None,
    **_: object,
) -> None:
    root = _root(dst, group_dst, group)
    if members := _join("gather_object", group, root):
        key = _share("gather", members, obj)
        if object_gather_list is not None and root == dist.get_rank():
            _fill(object_gather_list, members, key, obj)


def _broadcast(
    object_list: list[Any],
    src: int | None = None,
    group: Any = None,
    device: Any = None,
    group_src: int | None = None,
    **_: Any,
) -> None:
    root = _root(src, group_src, group)
    if members := _join("broadcast_object_list", group, root, is_placed=device is not None):
        key = _share("broadcast", members, object_list, post=root == dist.get_rank())
        object_list[:] = _from_rank(root, key, object_list)


def _scatter(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None = None,
    src: int | None = None,
    group: Any = None,
    group_src: int | None = None,
    **_: Any,
) -> None:
    root = _root(src, group_src, group)
    if members := _join("scatter_object_list", group, root):
        key = _share("scatter", members, scatter_object_input_list, post=root == dist.get_rank())
        shares = _from_rank(root, key, scatter_object_input_list)
        scatter_object_output_list[0] = shares[members.ranks.index(dist.get_rank())]


def _send(
    object_list: list[Any],
    dst: int | None = None,
    group: Any = None,
    device: object = None,
    group_dst: int | None = None,
    **_: object,
) -> None:
    peer = _root(dst, group_dst, group)
    record("send", find_group(group), ("objects",), "objects", peer=peer)
    _share(f"to-{peer}-from-{dist.get_rank()}", find_group(group), object_list)


def _receive(
    object_list: list[Any],
    src: int | None = None,
    group: Any = None,
    device: Any = None,
    group_src: int | None = None,
    **_: Any,
) -> int:
    if src is None and group_src is None:
        cannot_know("objects are received from whichever rank sends first", None)
    peer = _root(src, group_src, group)
    record("recv", find_group(group), ("objects",), "objects", peer=peer)
    key = _share(f"to-{dist.get_rank()}-from-{peer}", find_group(group), None, post=False)
    object_list[:] = _from_rank(peer, key, object_list)
    return peer
