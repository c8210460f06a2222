"""The launch line of `deepspeed`, read without the library, which needs a GPU."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from shapespec.core.errors import UsageError
from shapespec.report.settings import read_text
from shapespec.run.driver.launching.launch import (
    Launch,
    LauncherParser,
    Place,
    World,
    count_of,
    gpus_of_a_node,
    target_of,
)
from shapespec.run.kernel.rank_lists import chosen_ranks

_VALUES = """
    hostfile/H include/i exclude/e num_nodes min_elastic_nodes max_elastic_nodes
    num_gpus/num_accelerators master_port master_addr node_rank launcher launcher_args
    enable_each_rank_log autotuning bind_core_list ssh_port venv_script log_level
"""
_SWITCHES = """
    module no_python no_local_rank no_ssh no_ssh_check force_multi save_pid elastic_training
    bind_cores_to_rank quiet/q
"""
_DEFAULT_HOSTFILE = "/job/hostfile"

Hosts = dict[str, Sequence[int]]  # the GPUs to use on each


def parse(words: Sequence[str], ranks: int | None) -> Launch:
    flags = LauncherParser("deepspeed", _VALUES, _SWITCHES).read(words)
    nodes = None if flags.num_nodes in (None, "-1") else count_of(flags.num_nodes, "--num_nodes")
    gpus = None if flags.num_gpus in (None, "-1") else count_of(flags.num_gpus, "--num_gpus")
    hosts = _read_hostfile(flags.hostfile)
    if not hosts:  # it may exist only on the cluster
        each = range(gpus_of_a_node(ranks and max(ranks // (nodes or 1), 1)))
        hosts = {"localhost": each} | {f"node{n}": each for n in range(1, nodes or 1)}
    if flags.include:
        hosts = {
            name: slots or hosts.get(name, range(gpus_of_a_node(None)))
            for name, slots in _chosen(flags.include).items()
        }
    for name, slots in _chosen(flags.exclude or "").items():
        hosts[name] = [slot for slot in hosts.get(name, ()) if slots and slot not in slots]
    used = [range(gpus) if gpus else slots for slots in hosts.values() if slots][:nodes]
    if not used:
        raise UsageError("deepspeed: the launch line leaves no GPU to run on")
    chosen_ranks("0", sum(map(len, used)))  # it refuses an absurd size

    def variables(place: Place) -> dict[str, object]:
        return {
            "RANK": place.rank,
            "WORLD_SIZE": place.size,
            "LOCAL_RANK": place.local_rank,
            "LOCAL_SIZE": place.local_size,
            "CROSS_RANK": place.node,
            "CROSS_SIZE": place.nodes,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": flags.master_port or 29500,
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, used[place.node])),
        }

    world = World(tuple(map(len, used)), variables, is_given=True)
    target = target_of(
        flags.script, is_module=flags.module, is_program=flags.no_python, launcher="deepspeed"
    )
    return Launch(
        target,
        flags.arguments,
        world,
        local_rank_flag=None if flags.no_local_rank else "--local_rank",
    )


def _read_hostfile(given: str | None) -> Hosts:
    hosts: Hosts = {}
    if not os.path.isfile(path := given or _DEFAULT_HOSTFILE):
        return hosts
    for line in map(str.strip, read_text(Path(path)).splitlines()):
        if line and not line.startswith("#"):
            if (host := re.match(r"(\S+)\s+slots=(\d+)", line, re.IGNORECASE)) is None:
                raise UsageError(
                    f"{path}: a line must look like `worker-0 slots=8`, got {line!r:.80}"
                )
            hosts[host[1]] = range(count_of(host[2], f"{path}: slots"))
    return hosts


def _chosen(text: str) -> Hosts:
    """`worker-0@worker-1:0,2`. A host without slots stands for all of its own."""
    if text and not re.fullmatch(r"([^@:]+(:\d{1,4}(,\d{1,4})*)?(@|$))+", text[:10_000]):
        raise UsageError(
            f"deepspeed: hosts are chosen like worker-0@worker-1:0,2, got {text!r:.80}"
        )
    parts = (part.partition(":") for part in text.split("@") if part)
    return {name: [int(slot) for slot in slots.split(",") if slot] for name, _, slots in parts}
