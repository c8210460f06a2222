"""Reading a launch line, such as `torchrun --nproc_per_node 8 train.py --lr 3e-4`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import takewhile

from shapespec.core.errors import UsageError
from shapespec.integrations import catalog
from shapespec.run.driver.launching import slurm, torchrun, uv
from shapespec.run.driver.launching.launch import Launch
from shapespec.run.driver.launching.search_path import (
    STAND_INS,
    find_program,
    interpreter_of,
    is_our_python,
    is_python,
    shell_for,
    starter_of,
)
from shapespec.run.kernel.patches import Patches

Parser = Callable[[Sequence[str], int | None], Launch]

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PYTHON_SWITCHES = re.compile(r"-[bBdEiIOPqsSuvx]*")
_OPTIONS_WITH_VALUE = ("-W", "-X", "--check-hash-based-pycs")
_SHELLS = ("bash", "sh", "dash", "zsh", "ksh")
_SHELL_SWITCHES = re.compile(r"-[elvux]+|--login")
_SHELL_FILES = (".sh", ".bash", ".slurm", ".sbatch")
_TORCH: dict[str, Parser] = {
    "torchrun": torchrun.parse,
    "-m torch.distributed.run": torchrun.parse,
    "-m torch.distributed.launch": partial(torchrun.parse, is_legacy=True),
}


def is_launcher(target: str) -> bool:
    return _name_of(target) in (*_TORCH, *catalog.LAUNCHERS)


def launch_of(target: str, arguments: Sequence[str], ranks: int | None = None) -> Launch:
    """`target` is a script, a module, or the first word of a launch line.

    `ranks` stands for the machine's GPUs, where the launcher would count them.
    """
    assignment = None if os.path.isfile(target) else _ASSIGNMENT.fullmatch(target)
    if assignment or (target == "env" and not "".join(arguments[:1]).startswith("-")):
        if not arguments:
            raise UsageError(f"there is no command after {target}")
        return _within({assignment[1]: assignment[2]} if assignment else {}, arguments, ranks)
    if is_python(target):
        target, arguments = program_of(arguments)
        if not is_launcher(target):
            return Launch(target, arguments)
    name = _name_of(target)
    if name == "uv" and (run := uv.read(arguments)) is not None and run.is_here:
        return _within(run.variables, run.command, ranks)
    if name == "srun" and (launch := _step(arguments)) is not None:
        return launch
    if name in STAND_INS:
        return Launch(name, arguments, is_command=True, is_program=True)
    if name in _TORCH:
        return _TORCH[name](list(arguments), ranks)
    if name in catalog.LAUNCHERS:
        module, parser = catalog.LAUNCHERS[name]
        launch = getattr(import_module(f"shapespec.integrations.{module}"), parser)(
            list(arguments), ranks
        )
        assert isinstance(launch, Launch)
        return launch
    return _command(target, arguments) or Launch(target, arguments)


def _within(variables: Mapping[str, object], words: Sequence[str], ranks: int | None) -> Launch:
    texts = {name: str(value) for name, value in variables.items()}
    with Patches() as patches:
        for name, value in texts.items():
            patches.set_item(os.environ, name, value)
        launch = launch_of(words[0], words[1:], ranks)
    return replace(launch, environment={**texts, **launch.environment})


def _step(words: Sequence[str]) -> Launch | None:
    """Of an `srun` whose tasks are Python scripts or launchers. `cluster.srun` has the others."""
    flags, command = slurm.read_flags(words, "srun")
    if not command:
        return None
    step = slurm.SlurmJob.of_step(flags)
    first = slurm.exported(flags) | step.task_variables(step.world.place_of(0))
    launch = _within(first, command, None)
    if launch.is_program or launch.target.startswith("-c ") or "chdir" in flags:
        return None
    is_launched = launch.world is not None and launch.world.variables is not None
    return replace(
        launch, world=step.on_nodes(launch.world) if launch.world and is_launched else step.world
    )


def _command(word: str, arguments: Sequence[str]) -> Launch | None:
    """None for a Python script, a module, or a file that is not there."""
    if word.startswith("-") or re.search(r"\.(py|ipynb)(:\w+)?$", word, re.IGNORECASE):
        return None
    path = word if os.path.isfile(word) else find_program(word)
    if path is None and word.replace("-", "_").isidentifier() and not os.path.exists(word):
        raise UsageError(f"can't read {word}: there is no such file, and no such command here")
    if path is None:
        return None
    interpreter = interpreter_of(path)
    if interpreter is not None and is_python(interpreter):
        if is_our_python(interpreter) or not os.path.exists(interpreter) or path == word:
            return Launch(path, arguments, is_command=path != word)
    elif interpreter is None and path == word and not word.lower().endswith(_SHELL_FILES):
        with open(path, "rb") as file:
            if b"\0" not in file.read(1024):  # a Python script under any other name
                return None
    if os.path.basename(path) in _SHELLS:
        starter = [shell_for(path), *takewhile(_SHELL_SWITCHES.fullmatch, arguments)]
        line = list(arguments[len(starter) - 1 :])
    elif path == word and (interpreter is not None or word.lower().endswith(_SHELL_FILES)):
        starter, line = starter_of(_start_of(path).partition("\n")[0]), [path, *arguments]
    else:
        starter, line = [], [os.path.abspath(path), *arguments]
    line = ["sbatch", *line] if line and _is_batch_script(line[0]) else [*starter, *line]
    return Launch(line[0], line[1:], is_command=True, is_program=True)


def _is_batch_script(path: str) -> bool:
    """Its `#SBATCH` lines count, unless the job that they ask for is running already."""
    if "SLURM_JOB_ID" in os.environ or not os.path.isfile(path):
        return False
    return any(line.startswith("#SBATCH") for line in slurm.header_of(_start_of(path)))


def _start_of(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            return file.read(1 << 16)
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None


def program_of(words: Sequence[str]) -> tuple[str, Sequence[str]]:
    """The target and the arguments in what follows `python`."""
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word in _OPTIONS_WITH_VALUE:
            rest = rest[1:]
        elif word[1] not in "WX" and not _PYTHON_SWITCHES.fullmatch(word):
            found = re.fullmatch(rf"{_PYTHON_SWITCHES.pattern}([cm])(.*)", word, re.DOTALL)
            if found is None or not (found[2] or rest):
                raise UsageError(f"python's option {word} can't be used in a dry run")
            return f"-{found[1]} {found[2] or rest.pop(0)}", rest
    if not rest:
        raise UsageError("the launch line names no script after python")
    return rest[0], rest[1:]


def _name_of(target: str) -> str:
    return target if target.startswith(("-m ", "-c ")) else os.path.basename(target)
