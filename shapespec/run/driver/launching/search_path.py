"""What the programs of a job find on their PATH, and what a name on it stands for."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
import sysconfig
from contextlib import suppress
from importlib.metadata import entry_points
from importlib.util import find_spec

from shapespec.core.errors import UsageError
from shapespec.integrations import catalog
from shapespec.report.locations import INSTALL_FOLDERS
from shapespec.run.isolation.policy import Policy

STARTUP = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "startup")
FOLDER_VARIABLE = "SHAPESPEC_PROGRAMS"
# The module `cluster` has these.
STAND_INS = ("sbatch", "srun", "scontrol", "uv", "conda", "mamba", "micromamba")

_SILENT = ("module", "ml", "squeue", "sinfo", "sacct", "sstat", "scancel", "sattach")
_SCRIPTS = sysconfig.get_path("scripts")
# A script's first line, or the second one that pip writes where the path is too long for that.
_SHEBANG = re.compile(rb"#!\s*(?:/bin/sh\n'''exec' ['\"]?|\S*/env\s+(?:-S\s*)?)?([^\s'\"]+)")
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?(\.exe)?", re.IGNORECASE)


def is_python(program: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(program)))


def with_stand_ins(variables: dict[str, str], scratch: str, *, is_command: bool) -> dict[str, str]:
    """The environment for a program. A command's `python` is ours, until it activates another."""
    folder, path = os.path.join(scratch, "programs"), variables.get("PATH", os.defpath)
    if os.name != "posix":
        return variables
    if FOLDER_VARIABLE not in variables:
        _fill(folder)
        path = os.pathsep.join([_SCRIPTS] * is_command + [path])
        variables = variables | {
            FOLDER_VARIABLE: folder,
            "SHAPESPEC_PYTHON": sys.executable,
            "SHAPESPEC_STARTUP": STARTUP,
            "SHAPESPEC_SCRIPTS": _SCRIPTS * is_command,
            "SHAPESPEC_BASH_ENV": variables.get("BASH_ENV", ""),
            "BASH_ENV": os.path.join(STARTUP, "bash_env.sh"),
        }
    others = (each for each in path.split(os.pathsep) if each != folder)
    return variables | {"PATH": os.pathsep.join([folder, *others])}


def _fill(folder: str) -> None:
    with suppress(FileExistsError):
        os.mkdir(folder)
    launchers = [name for name in ("torchrun", *catalog.LAUNCHERS) if not name.startswith("-")]
    for names, kind in (
        (_SILENT, "silent"),
        (STAND_INS, "stand-in"),
        (("python", "python3", "pip", "pip3", *launchers), "python"),
    ):
        script = shlex.quote(os.path.join(STARTUP, "program.sh"))
        for name in names:
            draft = os.path.join(folder, f".{name}-{os.getpid()}")  # other ranks do the same
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o700), "w") as file:
                file.write(f"#!/bin/sh\nkind={kind} name={name}\n. {script}\n")
            os.replace(draft, os.path.join(folder, name))


def find_program(name: str) -> str | None:
    """The real one. Outside a command, those that were installed with this Python come first."""
    ours = os.environ.get(FOLDER_VARIABLE)
    folders = [each for each in os.get_exec_path() if each != ours]
    return shutil.which(name, path=os.pathsep.join([_SCRIPTS] * (ours is None) + folders))


def interpreter_of(path: str) -> str | None:
    with suppress(OSError), open(path, "rb") as file:
        if found := _SHEBANG.match(file.read(1024).removeprefix(b"\xef\xbb\xbf")):
            return os.fsdecode(found[1])
    return None


def starter_of(first_line: str) -> list[str]:
    """The program that a script's `#!` line names, with its options. Without one it is bash."""
    words = first_line[2:].split() if first_line.startswith("#!") else []
    if words and os.path.basename(words[0]) == "env":
        del words[: 1 + (words[1:2] == ["-S"])]
    program, *options = words or ["bash"]
    return [shell_for(program if os.path.exists(program) else os.path.basename(program)), *options]


def shell_for(program: str) -> str:
    """`sh` is bash on most clusters, and only bash reads `startup/bash_env.sh`."""
    return "bash" if os.path.basename(program) == "sh" else program


def is_our_python(program: str) -> bool:
    """A bare name stands for whichever Python is in use."""
    folders = "", _SCRIPTS, os.path.dirname(sys.executable)
    return is_python(program) and os.path.dirname(program) in folders


def code_of(script: str) -> list[str]:
    """The files and folders that are the job's own code, although they may be installed.

    They are the script, the package that it is a part of, or the package of a console command.
    """
    script = os.path.abspath(script)
    folder, name = os.path.split(script)
    if folder == _SCRIPTS:
        points = entry_points(group="console_scripts", name=name)
        packages = {point.module.partition(".")[0] for point in points} - {"torch", "shapespec"}
        specs = filter(None, map(find_spec, packages))
        found = [p + os.sep for spec in specs for p in spec.submodule_search_locations or ()]
        return found or [script]
    package = None
    while os.path.exists(os.path.join(folder, "__init__.py")) and folder != package:
        package, folder = folder, os.path.dirname(folder)
    is_installed = os.path.basename(folder) in INSTALL_FOLDERS
    is_job = package is not None and os.path.basename(package) not in ("torch", "jax", "numpy")
    return [f"{package}{os.sep}" if is_installed and is_job else script]


def require_confinement(policy: Policy, program: str) -> None:
    """A shell that nothing holds back would really delete, overwrite and upload."""
    is_followed = is_python(interpreter_of(find_program(program) or "") or program)
    if policy.network == "python" and not (is_followed or program in STAND_INS):
        raise UsageError(
            f"only Linux can keep `{program}` from changing your files or reaching your servers, "
            "and here it can't; dry-run the Python line that it starts"
        )
