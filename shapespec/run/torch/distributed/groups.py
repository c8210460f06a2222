"""Process groups that need no network, and starting ranks from inside a script."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlparse

import torch
import torch.distributed as dist

from shapespec.core.errors import UsageError
from shapespec.report.locations import Location, user_location
from shapespec.run.kernel.events import Collective, Group
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.session import Diagnosis, diagnosed
from shapespec.run.torch.distributed import private
from shapespec.run.torch.distributed.meetings import meet_at_first_gradients
from shapespec.run.torch.distributed.siblings import join_siblings
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.rules.placement import device_error

_HASH_DIGITS = 8
_STORE_PATIENCE = timedelta(seconds=1)  # no other rank will ever set the key


class Groups:
    """The groups of this run, by torch's name for them."""

    def __init__(self) -> None:
        self._groups: dict[str, tuple[Group, str]] = {}
        self.visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._serials: Counter[tuple[int, ...]] = Counter()
        self._worlds = 0
        self.store_keys: dict[Group, str] = {}

    def add(self, name: str, ranks: list[int], backend: str) -> None:
        members = tuple(ranks)
        # With no backend named, torch takes only the accelerator's.
        backend = "nccl" if backend.lower() == "undefined" else backend.lower()
        self._groups[name] = (group := Group(members, self._serials[members])), backend
        self._worlds += name == "0"
        if name.isdigit() and len(name) < _HASH_DIGITS:  # torch counts the calls of `new_group`
            self.store_keys[group] = f"{self._worlds}/{name}"
        self._serials[members] += 1

    def find(self, group: object) -> tuple[Group, str]:
        """A group's identity on every rank, and the backend that the script asked for."""
        name = private.group_name_of(dist.group.WORLD if group is None else group)
        return self._groups.get(name) or (Group((dist.get_rank(),)), "fake")


def find_group(group: object) -> Group:
    return current.run.extension(Groups).find(group)[0]


def uses_nccl(group: object) -> bool:
    """For tensors on a GPU."""
    return "nccl" in current.run.extension(Groups).find(group)[1]


def uses_only_nccl(group: object) -> bool:
    return current.run.extension(Groups).find(group)[1] in ("nccl", "cuda:nccl")


def require_supported_device(group: object, device: torch.device) -> None:
    if device.type == "cpu" and uses_only_nccl(group):
        raise device_error(
            "No backend type associated with device type cpu",
            "NCCL takes only GPU tensors; move this one to the rank's device",
        )


def require_sparse_support(group: object, device: torch.device) -> None:
    backend = current.run.extension(Groups).find(group)[1]
    if device.type == "cuda" and backend != "gloo" and "cuda:gloo" not in backend:
        error = RuntimeError("NCCL does not support all_reduce with sparse tensors.")
        help = "use dense gradients (sparse=False), or the gloo backend"
        raise diagnosed(error, Diagnosis("exception", help=help))


def nccl_gpu(group: object, device: torch.device) -> int | None:
    """The GPU's number, unless the script picks its GPU by hiding the others."""
    groups = current.run.extension(Groups)
    renumbered = os.environ.get("CUDA_VISIBLE_DEVICES") != groups.visible_devices
    renumbered |= current.run.session.sees_own_gpu_only
    return device.index if uses_nccl(group) and not renumbered else None


def record(
    name: str,
    group: Group,
    signature: tuple[Any, ...] = (),
    text: str = "",
    location: Location | None = None,
    **details: Any,
) -> None:
    session = current.run.session
    if session.events.wants(Collective) and len(group.ranks) > 1:
        where = location or user_location()
        details["store_key"] = current.run.extension(Groups).store_keys.get(group)
        session.events.emit(
            Collective(name, group, signature, text, where, session.budget.position, **details)
        )
    if name not in ("send", "recv"):
        meet_at_first_gradients(group)


def install_groups(patches: Patches) -> None:
    current.run.extension(Groups)
    private.keep_world(patches)
    patches.set(sys, "excepthook", sys.excepthook)  # init_process_group puts its own there
    private.make_groups_fake(patches, lambda *facts: current.run.extension(Groups).add(*facts))
    patches.replace(private.c10d, "rendezvous", _rendezvous)
    for module in (dist, private.c10d):
        patches.replace(module, "is_nccl_available", lambda: True)
        patches.wrap(module, "init_process_group", _init_process_group)
        if not hasattr(module, "ProcessGroupNCCL"):
            patches.set(module, "ProcessGroupNCCL", _AbsentNccl)
    patches.set(dist, "TCPStore", _LocalStore)
    patches.when_imported(
        "torch.distributed.pipelining.stage", partial(private.infer_pipeline_shapes, patches)
    )
    patches.when_imported(
        "torch.distributed.tensor", partial(private.skip_dtensor_seeding, patches)
    )
    for name in ("spawn", "start_processes"):
        patches.replace(torch.multiprocessing, name, _spawn)


class _AbsentNccl:
    """For a build without NCCL. Scripts fill in its options, and torch tests backends for it."""

    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)
    NCCLConfig = SimpleNamespace

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream, self.config = is_high_priority_stream, SimpleNamespace()


class _LocalStore(dist.HashStore):  # type: ignore[misc,name-defined]
    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()
        super().set_timeout(_STORE_PATIENCE)

    def set_timeout(self, timeout: timedelta) -> None: ...


def _init_process_group(original: Callable[..., Any], *args: object, **kwargs: object) -> None:
    for name in ("device_id", "pg_options"):  # they would connect to the GPU at once
        kwargs.pop(name, None)
    original(*args, **kwargs)


def _rendezvous(url: str, rank: int = -1, world_size: int = -1, **_: object) -> Iterator[Any]:
    session = current.run.session
    if rank < 0:
        rank = int(os.environ.get("RANK", session.rank))
    if world_size < 0:
        world_size = int(os.environ.get("WORLD_SIZE", session.world_size))
    if urlparse(url).scheme == "env" and world_size == 1 and "RANK" not in os.environ:
        session.assume("the job was run as a single rank; --ranks N runs more")
    if session.world_size == 1 < world_size:
        if not join_siblings(session, rank, world_size):
            session.assume(
                f"only rank {rank} of {world_size} was run; --ranks {world_size} runs all"
            )
    elif (rank, world_size) != (session.rank, session.world_size):
        raise UsageError(
            f"rank {session.rank} of {session.world_size} joins as rank {rank} of {world_size}; "
            "pass --ranks with the script's own world size"
        )
    session.has_joined |= world_size > 1
    yield _LocalStore(), rank, world_size


def _spawn(
    fn: Callable[..., Any], args: tuple[Any, ...] = (), nprocs: int = 1, *_: object, **__: object
) -> object:
    """Each rank already has a process, so it only calls its own share."""
    session = current.run.session
    if session.world_size == 1 < nprocs:
        session.assume(f"only the first of {nprocs} processes was run; --ranks {nprocs} runs all")
    elif nprocs not in (session.world_size, current.run.device_count):
        raise UsageError(f"the script starts {nprocs} processes; pass --ranks {nprocs}")
    fn(session.rank % nprocs, *args)
    return SimpleNamespace(join=lambda *_, **__: True, pids=list, processes=[])
