"""What Slurm would give a job: its nodes, tasks and GPUs, and the variables that say so."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from shapespec.core.errors import UsageError
from shapespec.run.driver.launching.launch import LaunchFault, Place, World, count_of
from shapespec.run.kernel.rank_lists import chosen_ranks

Flags = dict[str, str]  # by their long names

JOB_ID = 4242424  # a job may build a port from its last four digits

_IS_OPEN = "SHAPESPEC_ANY_NODES"
_SHORT = {"a": "array", "c": "cpus-per-task", "D": "chdir", "G": "gpus", "J": "job-name"}
_SHORT |= {"n": "ntasks", "N": "nodes", "p": "partition"}
_SHORT_SWITCHES = "EhHIkKlOQsuvVXZ"
# They take no value, or take one only after `=`. All other flags take one.
_SWITCHES = re.compile(
    r"contiguous|exact|exclusive|hold|immediate|kill-on-bad-exit|label|mpi-combine|multi-prog|nice"
    r"|no-.*|overcommit|overlap|oversubscribe|parsable|preserve-env|propagate|pty|quiet|reboot"
    r"|requeue|spread-job|test-only|unbuffered|use-min-nodes|verbose|wait|whole|x11|get-user-env"
    r"|container-(mount-home|remap-root|writable|readonly|entrypoint)|disable-status|ignore-pbs"
    r"|help|usage|version"
)
# The flags that a step inherits from its job, and the variables that carry them.
_INHERITED = {
    "nodes": "SLURM_JOB_NUM_NODES",
    "ntasks": "SLURM_NTASKS",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
    "gpus-per-node": "SLURM_GPUS_PER_NODE",
    "gpus": "SLURM_GPUS",
    "cpus-per-task": "SLURM_CPUS_PER_TASK",
    "job-name": "SLURM_JOB_NAME",
    "partition": "SLURM_JOB_PARTITION",
}


def read_flags(words: Sequence[str], program: str) -> tuple[Flags, list[str]]:
    """The flags of `sbatch` or `srun`, and the words after them."""
    flags, rest = Flags(), list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            takes_value = not equals and not _SWITCHES.fullmatch(name)
            takes_value |= (program, word) == ("srun", "--wait")
        else:
            name, value = _SHORT.get(word[1:2], word[1:2]), word[2:].removeprefix("=")
            switches = _SHORT_SWITCHES + "W" * (program == "sbatch")
            takes_value = not value and word[1:2] not in switches
        if takes_value and not rest:
            raise UsageError(f"{program}: {word} needs a value")
        name = "ntasks-per-node" if name == "tasks-per-node" else name
        flags[name] = rest.pop(0) if takes_value else value
    return flags, rest


def header_of(script: str) -> list[str]:
    """The lines before the first command. Only there does an `#SBATCH` line count."""
    return list(takewhile(lambda line: line.lstrip()[:1] in ("", "#"), script.split("\n")))


def directives_of(script: str) -> Flags:
    """The flags in the `#SBATCH` lines."""
    flags = Flags()
    for number, line in enumerate(header_of(script), 1):
        if line.startswith("#SBATCH"):
            try:
                found, rest = read_flags(shlex.split(line[7:], comments=True), "sbatch")
            except ValueError as error:
                raise UsageError(f"sbatch: line {number}: {error}") from None
            if rest:
                raise UsageError(f"sbatch: line {number} has {rest[0]!r}, which is no flag")
            flags |= found
    return flags


@dataclass(frozen=True)
class SlurmJob:
    flags: Flags
    tasks: tuple[int, ...]  # of each node
    gpus: int  # of each node; 0 if none were asked for
    is_open: bool = False  # nothing says how many nodes its job has

    @classmethod
    def of(cls, flags: Flags, gpus: int = 0) -> SlurmJob:
        """`gpus` is for flags that don't say how many a node has."""

        def count(name: str) -> int:
            text = flags.get(name)
            # Of `a100:8` the number counts, and of `2-4` the greater.
            number = None if text is None else re.split("[:-]", text)[-1]
            is_none = number is None or (number == "0" and name.startswith("gpus"))
            return 0 if is_none else count_of(number, f"--{name}")

        nodes, tasks, per_node = count("nodes"), count("ntasks"), count("ntasks-per-node")
        nodes = nodes or (math.ceil(tasks / per_node) if tasks and per_node else 1)
        asked = count("gpus-per-node") or math.ceil(count("gpus") / nodes)
        for resource in flags.get("gres", "").split(","):
            if re.fullmatch(r"(gres[:/])?gpu(:.*)?", resource):
                asked = gpus = int(last) if (last := resource.rpartition(":")[2]).isdecimal() else 1
                break
        tasks = tasks or nodes * (per_node or count("ntasks-per-gpu") * asked or 1)
        chosen_ranks("0", tasks)  # it refuses an absurd size
        if per_node and tasks > nodes * per_node:
            raise LaunchFault(f"Slurm can't put {tasks} tasks on {nodes} nodes of {per_node} each")
        nodes = min(nodes, tasks)
        spread = tuple(tasks // nodes + (node < tasks % nodes) for node in range(nodes))
        gpus = asked or count("gpus-per-task") * spread[0] or gpus
        return cls(flags, spread, gpus)

    @classmethod
    def of_step(cls, flags: Flags) -> SlurmJob:
        """Of an `srun`, within the job whose variables are set."""
        job = {name: os.environ[v] for name, v in _INHERITED.items() if v in os.environ}
        nodes = job.get("nodes")
        job.pop("gpus", None)  # these are spread over all of the job's nodes
        if "nodes" in flags or "ntasks-per-node" in flags:
            job.pop("ntasks", None)
        if "ntasks" in flags:
            job.pop("ntasks-per-node", None)
        step = cls.of(job | flags, gpus_of_this_node() or 0)
        if nodes is None and {"nodes", "ntasks"}.isdisjoint(flags):
            step = replace(step, is_open=True)
        if nodes is not None and len(step.tasks) > int(nodes):
            raise LaunchFault(f"srun asks for {len(step.tasks)} nodes, and its job has {nodes}")
        return step

    @property
    def world(self) -> World:
        is_bound = self._gpus_of_a_task == 1 < self.gpus
        return World(self.tasks, self.task_variables, True, is_bound, self.gpus or None)

    @property
    def _gpus_of_a_task(self) -> int:
        """How many a task sees, if that is only its own."""
        is_bound = "gpus-per-task" in self.flags and "none" not in self.flags.get("gpu-bind", "")
        return int(self.flags["gpus-per-task"].rpartition(":")[2]) if is_bound else 0

    def job_variables(self) -> dict[str, object]:
        nodes, flags = len(self.tasks), self.flags
        cpus = count_of(flags.get("cpus-per-task", 1), "--cpus-per-task") * self.tasks[0]
        # Names that need no name server, and that lead to no other machine.
        hosts = ",".join(f"127.0.{n // 250}.{n % 250 + 1}" for n in range(nodes))
        variables: dict[str, object] = {v: flags[n] for n, v in _INHERITED.items() if n in flags}
        for name, value in {"ID": JOB_ID, "NODELIST": hosts, "NUM_NODES": nodes}.items():
            variables[f"SLURM_JOB_{name}"] = value
        variables |= {
            "SLURM_JOBID": JOB_ID,
            "SLURM_NODELIST": hosts,
            "SLURM_NNODES": nodes,
            "SLURM_TASKS_PER_NODE": self._tasks_per_node,
            "SLURM_CPUS_ON_NODE": cpus,
            "SLURM_JOB_CPUS_PER_NODE": f"{cpus}(x{nodes})" if nodes > 1 else cpus,
            "SLURM_JOB_PARTITION": flags.get("partition", "dry-run"),
            "SLURM_SUBMIT_DIR": os.getcwd(),
            "SLURM_SUBMIT_HOST": "127.0.0.1",
            "SLURM_CLUSTER_NAME": "dry-run",
            "SLURMD_NODENAME": "127.0.0.1",
            **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), 0),
        }
        if flags.keys() & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}:
            variables |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), sum(self.tasks))
        if self.gpus:
            variables["SLURM_GPUS_ON_NODE"] = self.gpus
            variables |= dict.fromkeys(
                ("SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES"), _numbers(self.gpus)
            )
        return variables

    def task_variables(self, place: Place) -> dict[str, object]:
        own = self.job_variables()
        # What the job's script has set stays, apart from that which describes this step.
        variables = {name: os.environ.get(name, value) for name, value in own.items()}
        variables |= {
            "SLURM_PROCID": place.rank,
            "SLURM_LOCALID": place.local_rank,
            "SLURM_NODEID": place.node,
            "SLURMD_NODENAME": str(own["SLURM_NODELIST"]).split(",")[place.node],
            "SLURM_STEP_NODELIST": own["SLURM_NODELIST"],
            "SLURM_LAUNCH_NODE_IPADDR": "127.0.0.1",
            "SLURM_SRUN_COMM_HOST": "127.0.0.1",
            **dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), 0),
            **dict.fromkeys(("SLURM_NNODES", "SLURM_STEP_NUM_NODES"), place.nodes),
            **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), place.size),
            **dict.fromkeys(
                ("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), self._tasks_per_node
            ),
        }
        if self.is_open:
            variables[_IS_OPEN] = 1
        if visible := self._gpus_of_a_task or self.gpus:
            variables["SLURM_GPUS_ON_NODE"] = visible
            variables["SLURM_STEP_GPUS"] = _numbers(self.gpus)
        if self._gpus_of_a_task or self.gpus != (gpus_of_this_node() or self.gpus):
            variables["CUDA_VISIBLE_DEVICES"] = _numbers(visible)
        return variables

    def on_nodes(self, world: World) -> World:
        """The world of a launcher that each task would start, with its task's variables."""
        if self.is_open:
            step = self.of(self.flags | {"nodes": str(len(world.nodes))})
            return step.on_nodes(replace(world, is_node_fixed=False))
        require_nodes(world, int(os.environ.get("SLURM_JOB_NUM_NODES", len(self.tasks))))
        tasks, own = self.world, world.variables
        if tasks.size > len(world.nodes) > 1:
            raise LaunchFault(
                f"srun starts the launcher {tasks.size} times, and its job has only "
                f"{len(world.nodes)} nodes; give srun one task for each node"
            )
        if world.is_node_fixed and tasks.size > 1 and len(world.nodes) > 1:
            raise LaunchFault(
                f"srun gives the launcher of each node the same --node_rank {world.node}, so they "
                "would never meet; use --rdzv_backend c10d, or let a shell in each task fill it in"
            )

        def variables(place: Place) -> Mapping[str, object]:
            task = self.task_variables(tasks.place_of(min(place.node, tasks.size - 1)))
            return {**task, **(own(place) if own else {})}

        copies = tasks.size // len(world.nodes) or 1
        world = with_gpus(world, self._gpus_of_a_task or self.gpus)
        return replace(world, variables=variables, copies=copies)

    @property
    def _tasks_per_node(self) -> str:
        counts = {tasks: self.tasks.count(tasks) for tasks in self.tasks}
        return ",".join(f"{tasks}(x{n})" if n > 1 else str(tasks) for tasks, n in counts.items())


def require_nodes(world: World, available: int) -> None:
    needed = world.fewest_nodes or len(world.nodes)
    if needed > available and _IS_OPEN not in os.environ:
        raise LaunchFault(
            f"the launcher would wait for {needed} nodes, and Slurm gives the job {available}"
        )


def with_gpus(world: World, gpus: int | None) -> World:
    """A launcher may start more ranks on a node than Slurm has given it GPUs."""
    return replace(world, gpus=gpus) if gpus and gpus < max(world.nodes) else world


def gpus_of_this_node() -> int | None:
    text = os.environ.get("SLURM_GPUS_ON_NODE", "")
    return int(text) if text.isdecimal() else None


def array_variables(array: str) -> list[dict[str, object]]:
    """Those of the first and the last task of `--array 0-15:2%4`."""
    numbers: list[int] = []
    for part in array.partition("%")[0].split(","):
        if not (found := re.fullmatch(r"(\d{1,7})(?:-(\d{1,7})(?::([1-9]\d*))?)?", part)):
            raise UsageError(f"sbatch: --array must be as in 0-15 or 1,3,5, got {array!r:.80}")
        numbers += range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1))
    if not numbers:
        raise UsageError(f"sbatch: --array {array} has no task")
    shared = {"JOB_ID": JOB_ID, "TASK_COUNT": len(numbers)}
    shared |= {"TASK_MIN": min(numbers), "TASK_MAX": max(numbers)}
    return [
        {f"SLURM_ARRAY_{name}": value for name, value in (shared | {"TASK_ID": number}).items()}
        for number in sorted({min(numbers), max(numbers)})
    ]


def exported(flags: Flags) -> dict[str, str]:
    """The variables that `--export ALL,NAME=VALUE` sets."""
    parts = (part.partition("=") for part in flags.get("export", "").split(","))
    return {name: value for name, equals, value in parts if equals}


def _numbers(count: int) -> str:
    return ",".join(map(str, range(count)))
