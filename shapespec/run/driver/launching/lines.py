"""Reading a launch line, such as `torchrun --nproc_per_node 8 train.py --lr 3e-4`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module

from shapespec.core.errors import UsageError
from shapespec.integrations import catalog
from shapespec.run.driver.launching import torchrun
from shapespec.run.driver.launching.launch import Launch
from shapespec.run.kernel.patches import Patches

Parser = Callable[[Sequence[str], int | None], Launch]

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?(\.exe)?", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PYTHON_SWITCHES = re.compile(r"-[bBdEiIOPqsSuvx]*")
_OPTIONS_WITH_VALUE = ("-W", "-X", "--check-hash-based-pycs")
_TORCH: dict[str, Parser] = {
    "torchrun": torchrun.parse,
    "-m torch.distributed.run": torchrun.parse,
    "-m torch.distributed.launch": partial(torchrun.parse, is_legacy=True),
}


def is_python(program: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(program)))


def is_launcher(target: str) -> bool:
    return _name_of(target) in (*_TORCH, *catalog.LAUNCHERS)


def launch_of(target: str, arguments: Sequence[str], ranks: int | None = None) -> Launch:
    """`target` is a script, a module, or the first word of a launch line.

    `ranks` stands for the machine's GPUs, where the launcher would count them.
    """
    assignment = None if os.path.isfile(target) else _ASSIGNMENT.fullmatch(target)
    if assignment or target == "env":
        if not arguments:
            raise UsageError(f"there is no command after {target}")
        variables = {assignment[1]: assignment[2]} if assignment else {}
        with Patches() as patches:
            for name, value in variables.items():
                patches.set_item(os.environ, name, value)
            launch = launch_of(arguments[0], arguments[1:], ranks)
        return replace(launch, environment={**variables, **launch.environment})
    if is_python(target):
        return launch_of(*program_of(arguments), ranks)
    name = _name_of(target)
    if name in _TORCH:
        return _TORCH[name](list(arguments), ranks)
    if name in catalog.LAUNCHERS:
        module, parser = catalog.LAUNCHERS[name]
        launch = getattr(import_module(f"shapespec.integrations.{module}"), parser)(
            list(arguments), ranks
        )
        assert isinstance(launch, Launch)
        return launch
    return Launch(target, arguments)


def require_known_start(word: str) -> None:
    """Another program, such as a scheduler's, might really submit the job."""
    is_script = os.path.isfile(
        word.partition(".py:")[0] + ".py" * (".py:" in word)
    ) and not word.endswith(".sh")
    if not (
        is_python(word)
        or is_launcher(word)
        or _ASSIGNMENT.fullmatch(word)
        or word == "env"
        or is_script
    ):
        known = ", ".join(n for n in ("python", *_TORCH, *catalog.LAUNCHERS) if n[0] != "-")
        raise UsageError(
            f"a launch line starts with a Python script or one of {known}, not {word!r}"
        )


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
