"""`torchrun`, `python -m torch.distributed.run` and the older `torch.distributed.launch`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import NoReturn

from shapespec.core.errors import UsageError
from shapespec.run.driver.launching.launch import (
    Launch,
    Place,
    World,
    count_of,
    gpus_of_a_node,
    target_of,
)
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.rank_lists import chosen_ranks
from shapespec.run.kernel.session import GPUS_PER_NODE

_ACCELERATORS = ("auto", "gpu", "xpu")


def parse(words: Sequence[str], ranks: int | None, *, is_legacy: bool = False) -> Launch:
    flags = _read(words, is_legacy)
    nodes = count_of(flags.nnodes.rpartition(":")[2], "--nnodes")
    per_node = flags.nproc_per_node
    if per_node in _ACCELERATORS:
        per_node = gpus_of_a_node(ranks and max(ranks // nodes, 1))
    elif per_node == "cpu":
        per_node = (ranks and max(ranks // nodes, 1)) or os.cpu_count()
    world = world_of(nodes, count_of(per_node, "--nproc_per_node"), vars(flags))
    fewest = count_of(flags.nnodes.partition(":")[0], "--nnodes")
    is_static = flags.rdzv_backend == "static" and not flags.standalone
    world = replace(world, fewest_nodes=fewest, node=flags.node_rank, is_node_fixed=is_static)
    target = target_of(
        flags.training_script,
        is_module=flags.module and not flags.run_path,
        is_program=flags.no_python and not flags.run_path,
        launcher="torchrun",
    )
    flag = "--local-rank" if is_legacy and not flags.use_env else None
    return Launch(target, flags.training_script_args, world, local_rank_flag=flag)


def _read(words: Sequence[str], is_legacy: bool) -> argparse.Namespace:
    """With the parser of the installed torch, which also reads the `PET_` variables."""

    def refuse(_: object, message: str) -> NoReturn:
        raise UsageError(f"torchrun: {message}")

    try:
        launcher = import_module(f"torch.distributed.{'launch' if is_legacy else 'run'}")
    except ImportError:
        raise UsageError("torchrun needs torch; install it with `pip install torch`") from None
    with Patches() as patches:
        patches.set(argparse.ArgumentParser, "error", refuse)
        try:
            flags: argparse.Namespace = launcher.parse_args(list(words))
        except ValueError as error:
            raise UsageError(f"torchrun: a PET_ variable has a wrong value: {error}") from None
    return flags


def world_of(nodes: int, per_node: int, flags: Mapping[str, object]) -> World:
    chosen_ranks("0", nodes * per_node)  # it refuses an absurd size
    world = World((per_node,) * nodes, partial(_variables, flags), is_given=True)
    if not flags.get("virtual_local_rank"):
        return world
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")] if visible else range(per_node)
    if len(names) < per_node:
        raise UsageError(f"torchrun: {per_node} ranks exceed CUDA_VISIBLE_DEVICES={visible}")

    def variables(place: Place) -> dict[str, object]:
        own = {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": names[place.local_rank]}
        return _variables(flags, place) | own

    return replace(world, variables=variables, hides_other_gpus=True)


def default_world(ranks: int | None) -> World:
    """What `--ranks` stands for."""
    if ranks is None:
        return World()
    chosen_ranks("0", ranks)  # it refuses an absurd size
    full, rest = divmod(ranks, GPUS_PER_NODE)
    nodes = (GPUS_PER_NODE,) * full + (rest,) * bool(rest)
    return World(nodes, partial(_variables, {}))


def _variables(flags: Mapping[str, object], place: Place) -> dict[str, object]:
    variables: dict[str, object] = {
        "RANK": place.rank,
        "WORLD_SIZE": place.size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_size,
        "GROUP_RANK": place.node,
        "GROUP_WORLD_SIZE": place.nodes,
        "ROLE_NAME": flags.get("role") or "default",
        "ROLE_RANK": place.rank,
        "ROLE_WORLD_SIZE": place.size,
        # Never the real job's host, where a script's own socket would reach a real run.
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": flags.get("master_port") or 29500,
        "TORCHELASTIC_RUN_ID": flags.get("rdzv_id") or "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": flags.get("max_restarts") or 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "TORCHELASTIC_ERROR_FILE": "",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": flags.get("signals_to_handle")
        or "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    if place.local_size > 1:
        variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", 1)
    return variables
