"""Stand-ins for the programs of a cluster: they run here what would be submitted or wrapped.

Each takes the program's arguments and returns its exit status. `search_path` puts them on the PATH
of the programs that a job starts, and each runs as a child of the dry run.
"""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from shapespec.core.errors import UsageError
from shapespec.run.driver.launching import slurm, uv
from shapespec.run.driver.launching.search_path import require_confinement, starter_of
from shapespec.run.isolation import journal
from shapespec.run.isolation.guard import files_of
from shapespec.run.isolation.machine import install_nvidia_smi
from shapespec.run.kernel.mailbox import RANKS_STARTED
from shapespec.run.kernel.session import Session

_MAX_TASKS = 16  # each is an interpreter of its own
_MAX_SCRIPT_BYTES = 4 << 20  # Slurm's own limit
_POLL_SECONDS = 0.05
_QUESTIONS = {"help", "usage", "version", "V"}
_CHAIN = "SHAPESPEC_BATCH_SCRIPTS"  # those that led to this process


def sbatch(session: Session, words: Sequence[str]) -> int:
    """Unlike the real one, it waits for the job, and fails if the job does."""
    given, rest = slurm.read_flags(words, "sbatch")
    if given.keys() & _QUESTIONS:
        return 0
    folder = files_of(session).policy.folder
    if "wrap" in given:
        name, saved = "wrap", f"#!/bin/sh\n{given['wrap']}\n".encode()
    else:
        name, saved = rest[0] if rest else "sbatch", _read(rest[0] if rest else None)
    text = re.sub(r"\r\n?", "\n", saved.decode("utf-8-sig", "surrogateescape"))
    script = os.path.abspath(name)
    if "\0" in text:
        raise UsageError(f"sbatch: {name} is no script; if it is UTF-16, save it as UTF-8")
    if not text.startswith("#!"):
        session.assume(f"{name} does not begin with #!, which Slurm would refuse; bash ran it")
    flags = {"job-name": os.path.basename(name)} | slurm.directives_of(text) | given
    allocation = slurm.SlurmJob.of(flags)
    print(
        slurm.JOB_ID if "parsable" in flags else f"Submitted batch job {slurm.JOB_ID}", flush=True
    )
    chain = os.environ.get(_CHAIN, "").splitlines()
    if script in chain:
        session.assume(f"{name} submits itself again, and was run only once")
        return 0
    if os.fsencode(text) != saved:
        session.assume(f"{name} has a byte order mark or CRLF line ends, which Slurm would refuse")
    if os.fsencode(text) != saved or "wrap" in given or not rest:
        copy = os.path.join(folder, f"batch-{os.getpid()}")
        Path(copy).write_bytes(os.fsencode(text))
    else:
        copy = script
    command = [*starter_of(text.partition("\n")[0]), copy, *rest[1:]]
    tasks = slurm.array_variables(flags["array"]) if "array" in flags else [{}]
    if len(tasks) > 1:
        session.assume(f"of the array in {name}, the first and the last task were run")
    for variable in [each for each in os.environ if each.startswith("SLURM_")]:
        del os.environ[variable]
    variables = slurm.exported(flags) | allocation.job_variables()
    variables[_CHAIN] = "\n".join([*chain, script])
    _show_gpus(session, allocation)
    # Whoever submits a job reads only its number.
    output = None if os.isatty(1) else 2
    runs = (_start(session, command, variables | task, flags, output).wait() for task in tasks)
    return next(filter(None, runs), 0)


def srun(session: Session, words: Sequence[str]) -> int:
    """For a task that is no Python script, such as a shell that goes on to start one.

    A launcher in the first task runs the ranks of all nodes, so then the other tasks never start.
    """
    flags, command = slurm.read_flags(words, "srun")
    if flags.keys() & _QUESTIONS:
        return 0
    if not command:
        raise UsageError("srun: there is no command after the flags")
    step, folder = slurm.SlurmJob.of_step(flags), files_of(session).policy.folder
    world, count = step.world, min(step.world.size, _MAX_TASKS)
    news = journal.Journal(folder)
    news.news()
    _show_gpus(session, step)

    def start(rank: int) -> subprocess.Popen[bytes]:
        own = step.task_variables(world.place_of(rank)) | {RANKS_STARTED: count}
        return _start(session, command, slurm.exported(flags) | own, flags)

    tasks, seen = [start(0)], set[str]()
    while tasks[0].poll() is None and "joined" not in seen:
        time.sleep(_POLL_SECONDS)
        seen.update(kind for kind, *_ in news.news())
    seen.update(kind for kind, *_ in news.news())
    if not ("launched" in seen or tasks[0].returncode):
        tasks += map(start, range(1, count))
        if count < world.size:
            session.assume(f"of srun's {world.size} tasks, only the first {count} were run")
    return max(abs(task.wait()) for task in tasks)


def scontrol(session: Session, words: Sequence[str]) -> int:
    if words[:1] == ["show"] and words[1:2] and words[1].startswith("hostname"):
        hosts = words[2] if len(words) > 2 else os.environ.get("SLURM_JOB_NODELIST", "")
        print(hosts.replace(",", "\n"))
    return 0


def conda(session: Session, words: Sequence[str]) -> int:
    if words[:1] == ["run"]:
        rest = list(words[1:])
        while rest and rest[0].startswith("-"):
            del rest[: 1 + (rest[0] in ("-n", "--name", "-p", "--prefix", "--cwd"))]
        return _start(session, rest, {}, {}).wait() if rest else 2
    if list(words[:2]) == ["info", "--base"]:
        print(os.path.join(files_of(session).policy.folder, "conda"))
    elif not {"activate", "install", "create", "update"}.isdisjoint(words):
        _note_skipped(session, "conda", words)
    return 0


def pip(session: Session, words: Sequence[str]) -> int:
    _note_skipped(session, "pip", words)
    return 0


def run_uv(session: Session, words: Sequence[str]) -> int:
    if (run := uv.read(words)) is None:
        _note_skipped(session, "uv", words)
        return 0
    return _start(session, run.command, run.variables, {"chdir": run.folder}).wait()


_PROGRAMS: dict[str, Callable[[Session, Sequence[str]], int]] = {
    "sbatch": sbatch,
    "srun": srun,
    "scontrol": scontrol,
    "uv": run_uv,
    **dict.fromkeys(("conda", "mamba", "micromamba"), conda),
}


def stand_in_for(
    target: str, words: Sequence[str]
) -> Callable[[Session, Sequence[str]], int] | None:
    is_pip = re.fullmatch(r"-m pip|pip[\d.]*", os.path.basename(target))
    # The guard would keep half of what it does: the new files, and not the removal of the old.
    return pip if is_pip and {"install", "uninstall"} & set(words) else _PROGRAMS.get(target)


def _note_skipped(session: Session, program: str, words: Sequence[str]) -> None:
    action = next((word for word in words if not word.startswith("-")), "")
    session.assume(
        f"`{program} {action}` did nothing, and the job ran with the packages of this Python"
    )


def _read(path: str | None) -> bytes:
    try:
        with open(0 if path is None else path, "rb") as file:
            saved = file.read(_MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise UsageError(f"sbatch: can't read {path}: {error.strerror}") from None
    if len(saved) > _MAX_SCRIPT_BYTES:
        raise UsageError(f"sbatch: {path} is larger than {_MAX_SCRIPT_BYTES >> 20} MiB")
    return saved


def _show_gpus(session: Session, allocation: slurm.SlurmJob) -> None:
    session.gpus = allocation.gpus or session.gpus
    install_nvidia_smi(session, files_of(session).policy.folder)


def _start(
    session: Session,
    command: Sequence[str],
    variables: Mapping[str, object],
    flags: slurm.Flags,
    output: int | None = None,
) -> subprocess.Popen[bytes]:
    require_confinement(files_of(session).policy, command[0])
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    # The cluster's own folders may not be on this machine.
    if (folder := flags.get("chdir")) and not os.path.isdir(folder):
        session.assume(f"there is no folder {folder} here, so the job ran in the current one")
        folder = None
    try:
        return subprocess.Popen(command, env=environment, cwd=folder or None, stdout=output)
    except OSError as error:
        print(f"{shlex.quote(command[0])}: {error.strerror}", file=sys.stderr)
        raise SystemExit(127) from None
