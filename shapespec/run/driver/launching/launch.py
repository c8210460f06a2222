"""What a launcher would start: which program, on how many ranks, with which variables."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from shapespec.core.errors import UsageError
from shapespec.run.driver.launching.search_path import find_program, interpreter_of, is_python
from shapespec.run.kernel.session import GPUS_PER_NODE


class LaunchFault(UsageError):
    """A line that would fail or hang on the cluster too."""


class StartsNoJob(UsageError):
    """Another command of a launcher's program, such as one that prints its settings."""


@dataclass(frozen=True)
class Place:
    """Where one rank is in its job."""

    rank: int
    local_rank: int
    node: int
    local_size: int
    nodes: int
    size: int


Variables = Callable[[Place], Mapping[str, object]]


@dataclass(frozen=True)
class World:
    nodes: tuple[int, ...] = (1,)  # how many ranks each has
    variables: Variables | None = None  # None: the job is started without a launcher
    is_given: bool = False  # by a launch line, which also says how many GPUs a node has
    hides_other_gpus: bool = False  # each rank sees only its own, as number 0
    gpus: int | None = None  # of each node, where that is not one for each rank
    fewest_nodes: int | None = None  # with which an elastic launcher would start
    node: int = 0  # the one that the launch line was written for
    is_node_fixed: bool = False  # no rendezvous gives the nodes their numbers
    copies: int = 1  # how many tasks would each start this world by themselves

    @property
    def size(self) -> int:
        return sum(self.nodes)

    def place_of(self, rank: int) -> Place:
        node, local_rank = 0, rank
        while local_rank >= self.nodes[node]:
            node, local_rank = node + 1, local_rank - self.nodes[node]
        return Place(rank, local_rank, node, self.nodes[node], len(self.nodes), self.size)


@dataclass(frozen=True)
class Launch:
    target: str  # `train.py`, `train.py:main`, `-m package.module` or `-c code`
    arguments: Sequence[str] = ()
    world: World | None = None  # None where the line leaves it to `--ranks`
    environment: Mapping[str, str] = field(default_factory=dict)  # the same for every rank
    local_rank_flag: str | None = None  # the launcher passes it first, as `--local_rank=3`
    is_command: bool = False  # it starts its own ranks, so `--ranks` gives the machine's GPUs
    is_program: bool = False  # a command that runs as a child, since it is not for this Python


class LauncherParser(argparse.ArgumentParser):
    """Takes a launcher's flags with either dashes or underscores, and raises on wrong ones."""

    def __init__(self, name: str, values: str, switches: str) -> None:
        """Flags are given without their dashes; `name/n` also has a short form."""
        super().__init__(name, add_help=False)
        self._actions_by_flag: dict[str, argparse.Action] = {}
        for flags, action in ((values, "store"), (switches, "store_true")):
            for flag in flags.split():
                long, *others = flag.split("/")
                names = [f"-{n}" if len(n) == 1 else f"--{n}" for n in (long, *others)]
                names = list(dict.fromkeys([*names, names[0].replace("_", "-")]))
                self._actions_by_flag |= dict.fromkeys(
                    names, self.add_argument(*names, action=action)
                )
        self.add_argument("script")

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        """The script's own arguments are taken as they are, even if one abbreviates a flag."""
        own, rest = list[str](), list(words)
        while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
            flag, equals, value = word.partition("=")
            known = [name for name in self._actions_by_flag if name == flag]
            known = known or [name for name in self._actions_by_flag if name.startswith(flag)]
            actions = {self._actions_by_flag[name] for name in known}
            if len(actions) != 1:
                self.error(f"{flag} is {'ambiguous' if actions else 'not one of its flags'}")
            if actions.pop().nargs != 0 and not equals and rest:
                equals, value = "=", rest.pop(0)
            own.append(known[0] + equals + value)
        flags = self.parse_args([*own, *rest[:1]])
        flags.arguments = rest[1:]
        return flags

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message}")


def count_of(text: object, flag: str) -> int:
    word = str(text).strip()
    if not (word.isascii() and word.isdigit() and len(word) < 8 and int(word) > 0):
        raise UsageError(f"{flag} must be a whole number from 1 to 9,999,999, got {word!r:.80}")
    return int(word)


def gpus_of_a_node(ranks: int | None) -> int:
    """For a launcher that would count the machine's GPUs."""
    visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    return ranks or len(visible) or GPUS_PER_NODE


def target_of(script: str, *, is_module: bool, is_program: bool, launcher: str) -> str:
    found = find_program(script) if is_program else script
    if found is None or (is_program and not is_python(interpreter_of(found) or "")):
        raise UsageError(f"{launcher} with --no_python can be dry-run only on a Python program")
    return f"-m {script}" if is_module else found
