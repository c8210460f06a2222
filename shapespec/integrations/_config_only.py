"""Model folders that have a config and no weights, so that the shapes come from the config.

A folder that the job has written while it trained is a checkpoint. Weights that are missing there
are the job's fault.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from shapespec.report.locations import display_path
from shapespec.run.isolation import journal
from shapespec.run.isolation.guard import files_of
from shapespec.run.kernel.events import Step
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.session import Session, current_session

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".flashpack", ".distcp")
_LFS_POINTER = b"version https://git-lfs"
_TRAINING = "training"  # in the journal: from when on the job trains, or starts again
_CLOCK_TICK = 0.02  # file times are no finer than the kernel's tick


class ConfigOnly:
    def __init__(self, session: Session) -> None:
        self._session, self._folder = session, files_of(session).policy.folder
        self._is_training = False
        session.events.on(Step, lambda _: self.note_training(True))

    def note_training(self, is_training: bool) -> None:
        if is_training != self._is_training:
            self._is_training = is_training
            journal.Journal(self._folder).add(_TRAINING, time.time() - _CLOCK_TICK, is_training)

    def lacks_weights(self, folder: str, config: str = "config.json") -> bool:
        """A clone that was made without Git LFS has only pointers, which are no weights."""
        if not os.path.isfile(path := os.path.join(folder, config)):
            return False
        if any(map(_holds_weights, Path(folder).iterdir())):
            return False
        written = os.stat(path).st_mtime
        phases = sorted(journal.entries_of(self._folder, _TRAINING))
        is_new = written <= time.time()  # a copy from another machine may bear a later time
        return not (is_new and next((on for at, on in reversed(phases) if at <= written), False))

    def note(self, name: str) -> None:
        self._session.assume(
            f"the weights of {display_path(name)} are not here: their names, shapes and dtypes "
            "came from its config"
        )


def forget_job() -> None:
    if (session := current_session()) and (folders := session.find(ConfigOnly)):
        folders.note_training(False)


def weights_of_model(model: Any) -> Mapping[str, Any]:
    """Integer buffers are left out, so that they keep the values that the model gives them."""
    return {name: each for name, each in model.state_dict().items() if each.is_floating_point()}


def wrap_class_method(patches: Patches, cls: type, name: str, around: Callable[..., Any]) -> None:
    """Like `Patches.wrap`, for a class method or a static one."""
    method = vars(cls)[name]
    patches.wrap(holder := SimpleNamespace(function=method.__func__), "function", around)
    patches.set(cls, name, type(method)(holder.function))


def _holds_weights(file: Path) -> bool:
    if not file.name.endswith(_WEIGHTS) or file.name == "training_args.bin" or not file.is_file():
        return False
    with open(file, "rb") as stream:
        return stream.read(len(_LFS_POINTER)) != _LFS_POINTER
