"""safetensors: abstract tensors are not written, and weights are known from the header alone."""

from __future__ import annotations

import inspect
import json
import math
import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from shapespec.core.objects import own_attributes
from shapespec.integrations._weight_files import DTYPE_NAMES, STAND_IN, header_for, write_blank
from shapespec.report.locations import user_location
from shapespec.run.isolation.guard import Files
from shapespec.run.kernel.checkpoints import Stamp
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.session import Session, current_session

# The library also serves jobs without torch or without JAX, so the engines are imported late.
if TYPE_CHECKING:
    import torch


_SAVED_AT = "shapespec_step"  # in the metadata of a skipped save


class _Abstract(dict[str, "torch.Tensor"]):
    """Tensors on their way from safetensors' Python half to its Rust half."""


def install(session: Session) -> None:
    patches = session.patches

    def patch_writer(module: ModuleType) -> None:
        _skip_flattening(patches, module)
        patches.wrap(module, "serialize_file", _serialize_file)
        patches.wrap(module, "serialize", _serialize)

    patches.when_imported("safetensors.torch", patch_writer)
    patches.when_imported("safetensors.flax", partial(_watch_flax, session))
    # Modules bind `safe_open` when they are imported, which may be before the run.
    real = inspect.unwrap(sys.modules["safetensors"].safe_open)
    for module in list(sys.modules.values()):
        bound = own_attributes(module).get("safe_open")
        if bound is real or getattr(bound, "__wrapped__", None) is real:
            patches.set(module, "safe_open", real)
            patches.wrap(module, "safe_open", _open)


def _watch_flax(session: Session, safetensors: ModuleType) -> None:
    from shapespec.run.jax.saving import Saves

    saves = session.extension(Saves)

    def save_file(tensors: Any, filename: Any, *_: object, **__: object) -> None:
        saves.skip("safetensors' save_file", filename, dict(tensors))

    def load_file(
        real: Callable[..., Any], /, filename: Any, *args: object, **kwargs: object
    ) -> Any:
        saved = saves.saved.get(os.path.abspath(filename))
        return real(filename, *args, **kwargs) if saved is None else saves.snapshot(saved)

    saves.session.patches.replace(safetensors, "save_file", save_file)
    saves.session.patches.wrap(safetensors, "load_file", load_file)


def _skip_flattening(patches: Patches, module: ModuleType) -> None:
    """Stop safetensors from reading an abstract tensor's memory, but let it make its checks."""

    def around(original: Callable[..., Any], tensors: object, *args: object) -> Any:
        if not isinstance(tensors, dict) or not any(map(_is_abstract, tensors.values())):
            return original(tensors, *args)
        getattr(module, "_evaluate_tensors_for_save", len)(tensors)
        for name, tensor in tensors.items():
            if not tensor.is_contiguous():
                raise ValueError(f"You are trying to save a non contiguous tensor: `{name}`")
        return _Abstract(tensors)

    for name in ("_flatten_as_ptr", "_flatten"):
        if hasattr(module, name):
            patches.wrap(module, name, around)


def _is_abstract(value: object) -> bool:
    import torch

    from shapespec.run.torch.engine.tensor import is_known, is_plain

    return isinstance(value, torch.Tensor) and not (is_plain(value) and is_known(value))


def _serialize_file(
    original: Callable[..., Any], tensors: Any, filename: Any, metadata: Any = None
) -> None:
    from shapespec.run.torch.training.checkpoints import path_for, skip_save

    if not isinstance(tensors, _Abstract):
        original(tensors, path_for(filename, writing=True), metadata=metadata)
        return
    write_blank(skip_save(filename), tensors, _with_step(metadata))


def _serialize(original: Callable[..., Any], tensors: Any, metadata: Any = None) -> object:
    from shapespec.run.torch.training.checkpoints import give_skeleton

    if not isinstance(tensors, _Abstract):
        return original(tensors, metadata=metadata)
    header, _ = header_for(tensors, _with_step(metadata))
    give_skeleton(header)
    return header


def _with_step(metadata: dict[str, str] | None) -> dict[str, str]:
    from shapespec.run.torch.engine.runtime import current

    return {**(metadata or {}), _SAVED_AT: str(current.run.session.budget.position)}


def _open(
    original: Callable[..., Any],
    filename: object,
    framework: str,
    device: Any = "cpu",
    **kwargs: Any,
) -> Any:
    session = current_session()
    files = session.find(Files) if session else None
    path = files.path_for(filename, "r") if files else filename
    if framework not in ("pt", "torch", "pytorch"):
        return original(path, framework, device, **kwargs)
    from shapespec.run.torch.engine.runtime import as_device

    return _File(original(path, framework, "cpu", **kwargs), as_device(device or "cpu"))


class _File:
    def __init__(self, file: Any, device: torch.device) -> None:
        self._file, self._device = file, device
        real = (file.metadata() or {}).get(STAND_IN)
        self._real = None if real is None else set(json.loads(real))  # those of a stand-in
        step = (file.metadata() or {}).get(_SAVED_AT)
        self._stamp = None if step is None else Stamp(user_location(), int(step))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> _File:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._file.__exit__(*failure)

    def metadata(self) -> Any:
        metadata = self._file.metadata()
        if self._real is None:
            return metadata
        return {
            key: value for key, value in metadata.items() if key not in (STAND_IN, _SAVED_AT)
        } or None

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._file.get_slice(name), self, name)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._file.offset_keys()}

    def get_tensor(self, name: str) -> Any:
        import torch

        from shapespec.run.torch.engine.layouts import contiguous
        from shapespec.run.torch.engine.tensor import unknown
        from shapespec.run.torch.training.checkpoints import is_unread_weight

        entry = self._file.get_slice(name)
        shape = tuple(entry.get_shape())
        dtype = getattr(torch, DTYPE_NAMES.get(entry.get_dtype(), ""), None)
        is_blank = self._real is not None and name not in self._real
        if dtype is not None and (is_blank or is_unread_weight(math.prod(shape), dtype)):
            tensor = unknown(contiguous(shape, dtype, self._device))
            tensor.abstract_state[1].stamp = self._stamp
            return tensor
        return self._file.get_tensor(name).to(self._device)


class _Slice:
    def __init__(self, entry: object, file: _File, name: str) -> None:
        self._entry, self._file, self._name = entry, file, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __getitem__(self, index: object) -> Any:
        return self._file.get_tensor(self._name)[index]
