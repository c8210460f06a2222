"""`torch.distributed.checkpoint`: a save is skipped, and a load leaves the weights abstract.

In place of the save each rank leaves its counters, objects and abstract tensors in a file, from
which a load fills what it is asked for. A checkpoint that is really there, as one that the job
wrote with a writer of its own, is checked against the model, and its objects and small tensors are
read.
"""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from shapespec.report.locations import display_path
from shapespec.run.isolation.guard import files_of
from shapespec.run.kernel.patches import Patches
from shapespec.run.torch import private
from shapespec.run.torch.distributed.groups import find_group, record
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import AbstractTensor, tensors_in
from shapespec.run.torch.training.checkpoints import write_skeleton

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


def _save(state_dict: Any, storage_writer: object = None, **options: object) -> None:
    options["storage_writer"] = storage_writer
    _meet("a sharded checkpoint's save", options)
    folder, session = _folder(options), current.run.session
    if folder and "://" not in folder:
        if not os.path.exists(folder):
            os.makedirs(os.path.dirname(os.path.abspath(folder)), exist_ok=True)
            os.makedirs(files_of(session).place_for_unsaved(folder, is_folder=True), exist_ok=True)
        entries = _entries(_with_states(state_dict))
        write_skeleton({name: _local(part[key]) for name, part, key in entries}, _own_file(folder))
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
    state_dict: Any,
    storage_reader: object = None,
    **options: object,
) -> None:
    options["storage_reader"] = storage_reader
    _meet("a sharded checkpoint's load", options)
    folder = _folder(options)
    if folder and "://" not in folder:
        os.stat(folder)
        if os.path.exists(os.path.join(folder, ".metadata")):
            _mark_as_written(state_dict)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                return original(state_dict, **{**options, "no_dist": True})  # the ranks have met
        if os.path.exists(_own_file(folder)):
            return _fill(state_dict, torch.load(_own_file(folder), weights_only=False))
    _mark_as_written(state_dict)
    current.run.session.assume(f"{display_path(folder)} was not read, and taken to fit the model")
    return None


def _mark_as_written(state: object) -> None:
    """Weights that are not read must not look as if the load had left them out."""
    for tensor in map(_local, tensors_in(state)):
        if isinstance(tensor, AbstractTensor) and tensor.abstract_state[1].is_weight:
            tensor.abstract_state[1].writes += 1


def _own_file(folder: str) -> str:
    return os.path.join(folder, f"__{current.run.session.rank}_0.distcp")


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _with_states(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: x.state_dict() if _is_stateful(x) else x for key, x in sorted(state.items())}


def _entries(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The name of each item that torch saves by itself, the dict or list with it, and its key."""
    for key, value in list(tree.items() if isinstance(tree, Mapping) else enumerate(tree)):
        has_parts = isinstance(value, list) and (
            any(isinstance(x, Mapping) for x in value) or any(True for _ in tensors_in(value))
        )
        if has_parts or isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", tree, key


def _local(value: Any) -> Any:
    """This rank's part of a tensor. None for a class that only describes its parts to torch."""
    while isinstance(value, torch.Tensor) and (inner := private.inner_tensors(value)):
        value = inner[0]
    if hasattr(type(value), "__create_write_items__"):
        return None
    return value.detach() if isinstance(value, torch.Tensor) else value


def _fill(state: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """As in torch, only the items that `state` has already are loaded."""
    states = _with_states(state)
    for name, part, key in _entries(states):
        if name not in saved:  # another rank may have saved it
            continue
        target, stored = _local(part[key]), saved[name]
        if not isinstance(part[key], torch.Tensor):
            part[key] = stored
        elif (
            target is not None
            and target.shape == getattr(stored, "shape", None)
            and not stored.is_meta
        ):
            target.copy_(stored)
    for key, loaded in states.items():
        if _is_stateful(state[key]):
            state[key].load_state_dict(loaded)
        else:
            state[key] = loaded
