"""`torch.distributed.checkpoint`: a save is skipped, and a load leaves the weights abstract.

A checkpoint that is really there, as one that the job wrote with a writer of its own, is checked
against the model, and its objects and small tensors are read.
"""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from shapespec.report.locations import display_path
from shapespec.run.isolation.guard import files_of
from shapespec.run.kernel.patches import Patches
from shapespec.run.torch.distributed.groups import find_group, record
from shapespec.run.torch.engine.runtime import current

_MAX_READ = 64  # elements, as of counters


def install_sharded_checkpoints(patches: Patches, package: Any) -> None:
    patches.replace(package, "save", _save)
    patches.replace(package, "async_save", _save_in_background)
    patches.wrap(package, "load", _load)
    patches.wrap(package.FileSystemReader, "read_data", _read_small_items)


def _folder(options: dict[str, Any]) -> str:
    storage = options.get("storage_writer") or options.get("storage_reader")
    return os.fspath(options.get("checkpoint_id") or getattr(storage, "path", ""))


def _meet(name: str, options: dict[str, Any]) -> None:
    if dist.is_initialized() and not options.get("no_dist"):
        record(name, find_group(options.get("process_group")))


def _save(state_dict: object, storage_writer: object = None, **options: object) -> None:
    options["storage_writer"] = storage_writer
    _meet("a sharded checkpoint's save", options)
    folder, session = _folder(options), current.run.session
    if folder and "://" not in folder and not os.path.exists(folder):
        os.makedirs(os.path.dirname(os.path.abspath(folder)), exist_ok=True)
        os.makedirs(files_of(session).place_for_unsaved(folder, is_folder=True), exist_ok=True)
    session.assume(f"{display_path(folder)} was not saved: it holds abstract tensors")


def _save_in_background(state_dict: object, **options: object) -> Future[None]:
    _save(state_dict, **options)
    saved: Future[None] = Future()
    saved.set_result(None)
    return saved


def _read_small_items(original: Callable[..., object], reader: Any, plan: Any, planner: Any) -> Any:
    items = [item for item in plan.items if math.prod(item.lengths) <= _MAX_READ]
    return original(reader, replace(plan, items=items), planner)


def _load(
    original: Callable[..., None],
    state_dict: object,
    storage_reader: object = None,
    **options: object,
) -> None:
    options["storage_reader"] = storage_reader
    _meet("a sharded checkpoint's load", options)
    folder = _folder(options)
    if folder and "://" not in folder:
        os.stat(folder)
        if os.path.exists(os.path.join(folder, ".metadata")):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                return original(state_dict, **{**options, "no_dist": True})  # the ranks have met
    current.run.session.assume(f"{display_path(folder)} was not read, and taken to fit the model")
    return None
