"""`torch.save` and `torch.load`: abstract tensors are not written, large weights not read.

A skipped save leaves a skeleton that goes when the run ends, so that a script which loads its
best checkpoint back still finds it.
"""

from __future__ import annotations

import inspect
import io
import os
import re
import threading
import zipfile
from collections.abc import Callable
from typing import Any

import torch

from shapespec.report.locations import display_path, user_location
from shapespec.run.isolation.guard import Files, files_of
from shapespec.run.kernel.checkpoints import Stamp
from shapespec.run.kernel.patches import Patches
from shapespec.run.torch import private
from shapespec.run.torch.engine import factories
from shapespec.run.torch.engine.blocks import is_large_on_host
from shapespec.run.torch.engine.layouts import CPU, contiguous, layout_like
from shapespec.run.torch.engine.moves import move
from shapespec.run.torch.engine.runtime import Saving, as_device, current, thread
from shapespec.run.torch.engine.tensor import AbstractTensor, holding, require_a_run, unknown
from shapespec.run.torch.values.drawing import values_that_were_set
from shapespec.run.values.stand_ins import restored

_MAP_FROM_BYTES = 32 << 20
_MIN_UNREAD_WEIGHT = 1 << 16
_WEIGHT_NAME = re.compile(r"weight|exp_avg|momentum_buffer|embed")
_LABEL = "shapespec_device"


class _Loading(threading.local):
    map_location: Any = None


_loading = _Loading()


class _Discard(io.RawIOBase):
    def write(self, data: Any) -> int:
        return memoryview(data).nbytes


def install_checkpoints(patches: Patches) -> None:
    for module in (torch, torch.serialization):
        patches.wrap(module, "save", _save)
        patches.wrap(module, "load", _load)
    private.wrap_tensor_rebuilding(patches, _placed)


def skip_save(path: str | os.PathLike[str]) -> str:
    """List a save that is not made, and return the file that stands in for it."""
    session = current.run.session
    session.events.emit(Saving())
    place = files_of(session).place_for_unsaved(path)
    session.assume(f"{display_path(os.fsdecode(path))} was not saved: it holds abstract tensors")
    return place


def write_skeleton(state: object, path: str) -> None:
    """For a save in another format, whose caller lists it."""
    session = current.run.session
    session.events.emit(Saving())
    with Patches() as undo:
        undo.set(thread, "is_saving", True)
        inspect.unwrap(torch.save)(state, files_of(session).place_for_unsaved(path))


def path_for(path: object, *, writing: bool) -> Any:
    """For code in C++ or Rust, which the file hooks don't reach."""
    files = current.run.session.find(Files)
    return path if files is None else files.path_for(path, "w" if writing else "r")


def rebuild_abstract(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: str,
    requires_grad: bool,
    is_parameter: bool,
    values: torch.Tensor | None,
    saved: tuple[int, int] | None = None,
) -> torch.Tensor:
    """What a pickled abstract tensor turns back into. `saved` has the step and its address."""
    require_a_run()
    label = _mapped(device)
    with private.DisableTorchFunction():
        tensor: torch.Tensor
        if label.type == "meta":
            tensor = factories.empty(shape, dtype=dtype, device=label)
        elif values is None:
            tensor = unknown(contiguous(shape, dtype, label))
        else:
            tensor = (
                move(values, label)
                if isinstance(values, AbstractTensor)
                else holding(values, label)
            )
    if saved is not None and isinstance(tensor, AbstractTensor):
        tensor.abstract_state[1].stamp = Stamp(user_location(), *saved)
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def rebuild_unread(shape: tuple[int, ...], dtype: str, values: list[int] | None) -> torch.Tensor:
    """A tensor of a checkpoint that was not downloaded, with its values if they were."""
    kind = getattr(torch, dtype)
    with private.DisableTorchFunction():
        known = None if values is None else torch.tensor(values, dtype=kind).view(shape)
    if known is not None and _mapped("cpu") == CPU:
        return known
    return rebuild_abstract(shape, kind, "cpu", False, False, known)


AbstractTensor.rebuild = staticmethod(rebuild_abstract)
AbstractTensor.set_values = values_that_were_set


def _save(
    original: Callable[..., Any], obj: object, f: object, *args: object, **kwargs: object
) -> None:
    with Patches() as undo:
        undo.set(thread, "is_saving", True)
        _save_if_real(original, obj, f, *args, **kwargs)


def _save_if_real(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    run, is_path = current.run, isinstance(f, (str, os.PathLike))
    before = run.skipped_saves
    original(obj, _Discard(), *args, **kwargs)  # only pickling finds every tensor in an object
    if run.skipped_saves == before:
        original(obj, path_for(f, writing=True), *args, **kwargs)
    elif is_path:
        folder = os.path.dirname(os.fspath(f))
        if folder and not os.path.isdir(folder):
            raise RuntimeError(f"Parent directory {folder} does not exist.")
        original(obj, skip_save(f), *args, **kwargs)
    else:
        original(obj, skeleton := io.BytesIO(), *args, **kwargs)
        give_skeleton(skeleton.getvalue(), getattr(f, "name", None))
        f.write(skeleton.getvalue())


def give_skeleton(data: bytes, name: object = None) -> None:
    """The script gets these bytes, and will probably write them to a file of its choice."""
    session = current.run.session
    session.events.emit(Saving())
    files_of(session).notice_unsaved(data, name)
    session.assume("a checkpoint was not saved: it holds abstract tensors")


def _load(
    original: Callable[..., Any],
    f: object,
    map_location: object = None,
    *args: object,
    **kwargs: object,
) -> object:
    f = path_for(f, writing=False)
    is_large = isinstance(f, (str, os.PathLike)) and os.path.getsize(f) >= _MAP_FROM_BYTES
    if is_large and kwargs.get("mmap") is None and zipfile.is_zipfile(f):
        kwargs["mmap"] = True
    to_meta = str(map_location) == "meta"
    outer, _loading.map_location = _loading.map_location, map_location
    try:
        with torch.serialization.safe_globals([rebuild_abstract, rebuild_unread, restored]):
            loaded = original(f, map_location if to_meta else _label_storage, *args, **kwargs)
    finally:
        _loading.map_location = outer
    if kwargs.get("mmap"):
        _leave_weights_unread(loaded, depth=4)
    return loaded


def _mapped(location: str) -> torch.device:
    rule = _loading.map_location
    if isinstance(rule, dict):
        return as_device(rule.get(location, location))
    if callable(rule):  # it takes a storage, and either returns it or calls its `.cuda()`
        names = getattr(getattr(rule, "__code__", None), "co_names", ())
        return as_device("cuda" if "cuda" in names else "cpu")
    return as_device(location if rule is None else rule)


def _label_storage(storage: object, location: str) -> object:
    if (device := _mapped(location)) != CPU:
        setattr(storage, _LABEL, device)
    return storage


def _placed(tensor: torch.Tensor) -> object:
    with private.DisableTorchFunction():
        device = getattr(tensor.untyped_storage(), _LABEL, None)
        if device is not None:
            return move(tensor, device)
        if tensor.is_floating_point() and is_large_on_host(tensor.numel(), tensor.dtype):
            return tensor if tensor.is_meta else unknown(layout_like(tensor, CPU))
    return tensor


def _leave_weights_unread(tree: object, depth: int) -> None:
    if not isinstance(tree, dict) or not depth:
        return
    for name, value in tree.items():
        if type(value) is not torch.Tensor:
            _leave_weights_unread(value, depth - 1)
        elif _WEIGHT_NAME.search(str(name)) and is_unread_weight(value.numel(), value.dtype):
            tree[name] = value if value.is_meta else unknown(layout_like(value, CPU))


def is_unread_weight(numel: int, dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and numel >= _MIN_UNREAD_WEIGHT
