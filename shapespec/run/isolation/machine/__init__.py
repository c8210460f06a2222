"""What a job learns about its GPUs from outside the frameworks."""

from __future__ import annotations

import json
import os
import shlex
import sys
from collections.abc import Callable

from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.session import Session

DRIVER_VERSION = "580.65.06"

_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_PROGRAM = os.path.join(os.path.dirname(os.path.abspath(__file__)), "nvidia_smi.py")


def uuid_of(index: int) -> str:
    return f"00000000-0000-0000-0000-{index:012d}"


def hide_real_gpus(patches: Patches) -> None:
    """From C code, for the rest of the process. The job's `os.environ` shows what it has set."""

    def put(original: Callable[..., None], name: str | bytes, *value: object) -> None:
        if os.fsdecode(name) not in _VISIBLE_DEVICES:
            original(name, *value)

    for name in _VISIBLE_DEVICES:
        os.putenv(name, "")
    for name in ("putenv", "unsetenv"):
        patches.wrap(os, name, put)


def install_nvidia_smi(session: Session, scratch: str) -> None:
    """Put ours first on the PATH. The caller restores the environment."""
    if os.name != "posix":
        return
    card = session.card
    facts = {
        "name": card.name,
        "mebibytes": card.memory >> 20,
        "capability": "{}.{}".format(*card.capability),
        "driver": DRIVER_VERSION,
        "uuids": [f"GPU-{uuid_of(index)}" for index in range(session.gpus)],
    }
    folder = os.path.join(scratch, f"bin-{os.getpid()}")
    os.makedirs(folder, exist_ok=True)
    command = shlex.join([sys.executable, "-I", "-S", _PROGRAM, json.dumps(facts)])
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    with open(os.open(os.path.join(folder, "nvidia-smi"), flags, 0o700), "w") as file:
        file.write(f'#!/bin/sh\nexec {command} "$@"\n')
    os.environ["PATH"] = os.pathsep.join([folder, os.environ.get("PATH", os.defpath)])
