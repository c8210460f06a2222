"""`torchrun`, `python -m torch.distributed.run` and the older `torch.distributed.launch`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial

from shapespec.run.launching.launch import (
    Launch,
    LauncherParser,
    Place,
    World,
    count_of,
    gpus_of_a_node,
    target_of,
)
from shapespec.run.ranks.selection import chosen_ranks
from shapespec.run.session import GPUS_PER_NODE

_VALUES = """
    nnodes nproc_per_node rdzv_backend rdzv_endpoint rdzv_id rdzv_conf max_restarts
    monitor_interval start_method event_log_handler role log_dir redirects/r tee/t
    local_ranks_filter duplicate_stdout_filters duplicate_stderr_filters node_rank master_addr
    master_port local_addr logs_specs numa_binding signals_to_handle shutdown_timeout
"""
_SWITCHES = "standalone module/m no_python run_path virtual_local_rank use_env"
_ALL_DEVICES = ("auto", "gpu", "cpu", "xpu")


def parse(words: Sequence[str], ranks: int | None, *, is_legacy: bool = False) -> Launch:
    flags = LauncherParser("torchrun", _VALUES, _SWITCHES).read(words)
    given = {
        name: value or os.environ.get(f"PET_{name.upper()}")
        for name, value in vars(flags).items()
        if name != "arguments"
    }
    nodes = count_of((given["nnodes"] or "1").rpartition(":")[2], "--nnodes")
    per_node = given["nproc_per_node"] or "1"
    if per_node in _ALL_DEVICES:
        per_node = gpus_of_a_node(ranks and max(ranks // nodes, 1))
    world = world_of(nodes, count_of(per_node, "--nproc_per_node"), given)
    target = target_of(
        flags.script, is_module=flags.module, is_program=flags.no_python, launcher="torchrun"
    )
    flag = "--local-rank" if is_legacy and not flags.use_env else None
    return Launch(target, flags.arguments, world, local_rank_flag=flag)


def world_of(nodes: int, per_node: int, flags: Mapping[str, object]) -> World:
    chosen_ranks("0", nodes * per_node)  # it refuses an absurd size
    return World((per_node,) * nodes, partial(_variables, flags), is_given=True)


def default_world(ranks: int) -> World:
    """What `--ranks` stands for."""
    chosen_ranks("0", ranks)  # it refuses an absurd size
    full, rest = divmod(ranks, GPUS_PER_NODE)
    nodes = (GPUS_PER_NODE,) * full + (rest,) * bool(rest)
    return World(nodes, partial(_variables, {}) if ranks > 1 else None)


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
        "TORCHELASTIC_RUN_ID": flags.get("rdzv_id") or "shapespec",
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
