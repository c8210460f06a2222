"""What to dry-run, and how."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from shapespec.core.errors import SpecValueError, UsageError
from shapespec.report.gpus import Gpu
from shapespec.report.locations import Location
from shapespec.run.driver.launching.launch import World
from shapespec.run.isolation.data.entries import Entry
from shapespec.run.isolation.network.hosts import Host
from shapespec.run.kernel.session import GPUS_PER_NODE, Session
from shapespec.run.ranks.choosing import Choice
from shapespec.run.values.draws import Outlook


@dataclass(frozen=True)
class RunOptions:
    steps: int = 20
    ranks: int | None = None  # None: as the launch line says, or one
    only_ranks: str | Iterable[int] | None = None
    full: bool = False
    max_memory: int | None = None
    stubs: tuple[str, ...] = ()
    protect_files: bool = True
    keep_files: bool = False
    timeout: float | None = None
    late: bool = True
    restart_with: tuple[str, ...] | None = None  # the arguments with which the job resumes
    gpus: int | None = None  # of the machine, for a command that starts its own ranks
    allowed: tuple[Host, ...] = ()
    unreachable: tuple[Host, ...] = ()  # see `Policy`
    data: tuple[Entry, ...] = ()
    all_ranks: bool = False
    # For `reruns`: the work that a run may take, what it must not skip, and the errors to pass.
    work_limit: int | None = None
    keeps_steps: bool = False
    keeps_evaluations: bool = False
    passed_errors: frozenset[Location] = frozenset()
    library_loops: frozenset[str] = frozenset()  # the modules to follow; see `library_loops`
    choice: Choice | None = None  # of a large world, once an attempt has shown which ranks matter
    rules: str | None = None  # a Python file to run first, which registers shape rules
    gpu: str | None = None  # None: as the settings say, or no card in particular
    card: Gpu | None = None  # the one that `gpu` names
    outlook: Outlook = field(default_factory=Outlook)
    started: float = field(default_factory=time.monotonic)  # the timeout is for all attempts
    notes_shapes: bool = False  # see `line_specs`
    notes_recipes: bool = False  # see `recipes`
    repeats: bool = False  # more runs of the job follow, so its libraries are imported for all
    owns_process: bool = False  # the caller is our own command, which has loaded no framework

    def __post_init__(self) -> None:
        for name, value in (
            ("steps", self.steps),
            ("ranks", 1 if self.ranks is None else self.ranks),
        ):
            if not isinstance(value, int) or isinstance(value, bool) or value < 1:
                raise SpecValueError(f"{name} must be a whole number of at least 1, got {value!r}")
        if self.all_ranks and self.only_ranks is not None:
            raise UsageError("--all-ranks runs every rank, so it can't go with --only-ranks")
        if self.restart_with is not None and not self.late:
            raise UsageError("a restart is late code, so --restart-with can't go with --no-late")
        seconds = 1 if self.timeout is None else self.timeout
        if (
            not isinstance(seconds, int | float)
            or isinstance(seconds, bool)
            or not 0 < seconds < math.inf
        ):
            raise SpecValueError(f"timeout must be a number of seconds above 0, got {seconds!r}")

    def new_session(self, rank: int, world: World) -> Session:
        session = Session(self.steps, self.full, world.size, rank, self.max_memory)
        session.gpu, session.budget.work_limit = self.card, self.work_limit
        # Ranks must end these steps together, and their work may differ.
        session.budget.may_end_early = (
            self.late and self.steps == RunOptions.steps and world.size == 1
        )
        session.budget.keeps_steps = self.keeps_steps
        session.budget.keeps_evaluations = self.keeps_evaluations
        session.gpus = (
            world.place_of(rank).local_size if world.is_given else min(world.size, GPUS_PER_NODE)
        )
        session.gpus = world.gpus or session.gpus
        if world.hides_other_gpus:
            session.gpus, session.sees_own_gpu_only = 1, True
        return session


@dataclass(frozen=True)
class Job:
    start: Callable[[], object]
    world: World = field(default_factory=World)
    imports: Callable[[], set[str]] = set  # the libraries that it uses, for ranks to share
    files: Callable[[], list[str]] = list  # the user's modules that it is sure to import
    # Before it first runs: returns what undoes its changes to the caller's objects, if that can be.
    remember: Callable[[], Callable[[], object] | None] = lambda: bool
    is_command: bool = False  # it is inconclusive if nothing was traced
    is_launched: bool = False  # it is inconclusive if its ranks train and never meet
