"""`torch.distributed.checkpoint`: a save is skipped, and a load leaves the weights abstract."""

from __future__ import annotations

import os
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

from shapespec.report.locations import display_path
from shapespec.run.isolation.guard import files_of
from shapespec.run.kernel.patches import Patches
from shapespec.run.torch.distributed.groups import find_group, record
from shapespec.run.torch.engine.runtime import current


def install_sharded_checkpoints(patches: Patches, package: object) -> None:
    patches.replace(package, "save", _save)
    patches.replace(package, "async_save", _save_in_background)
    patches.replace(package, "load", _load)


def _folder(options: dict[str, Any]) -> str:
    storage = options.get("storage_writer") or options.get("storage_reader")
    return os.fspath(options.get("checkpoint_id") or getattr(storage, "path", ""))


def _meet(name: str, options: dict[str, Any]) -> None:
    if dist.is_initialized() and not options.get("no_dist"):
        record(name, find_group(options.get("process_group")))


def _save(state: object, **options: object) -> None:
    _meet("a sharded checkpoint's save", options)
    folder, session = _folder(options), current.run.session
    if folder and "://" not in folder and not os.path.exists(folder):
        os.makedirs(os.path.dirname(os.path.abspath(folder)), exist_ok=True)
        os.makedirs(files_of(session).place_for_unsaved(folder, is_folder=True), exist_ok=True)
    session.assume(f"{display_path(folder)} was not saved: it holds abstract tensors")


def _save_in_background(state: object, **options: object) -> Future[None]:
    _save(state, **options)
    saved: Future[None] = Future()
    saved.set_result(None)
    return saved


def _load(state: object, **options: object) -> None:
    _meet("a sharded checkpoint's load", options)
    folder = _folder(options)
    if folder and "://" not in folder:
        os.stat(folder)
    current.run.session.assume(f"{display_path(folder)} was not read, and taken to fit the model")
