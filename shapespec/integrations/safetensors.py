"""safetensors: abstract tensors are not written, and weights are known from the header alone."""

from __future__ import annotations

import json
import math
import os
import struct
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from shapespec.run.isolation.guard import Files
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.session import Session, current_session

# The library also serves jobs without torch or without JAX, so the engines are imported late.
if TYPE_CHECKING:
    import torch

_DTYPE_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {f"torch.{name}": code for code, name in _DTYPE_NAMES.items()}
_STAND_IN = "shapespec_stand_in"
# They bind `safe_open` when they are imported, which may be before the run.
_READERS = (
    "safetensors",
    "safetensors.torch",
    "transformers.modeling_utils",
    "accelerate.utils.modeling",
)


class _Abstract(dict[str, "torch.Tensor"]):
    """Tensors on their way from safetensors' Python half to its Rust half."""


def install(session: Session) -> None:
    patches = session.patches

    def patch_reader(module: ModuleType) -> None:
        if hasattr(module, "safe_open") and not hasattr(module.safe_open, "__wrapped__"):
            patches.wrap(module, "safe_open", _open)

    def patch_writer(module: ModuleType) -> None:
        _skip_flattening(patches, module)
        patches.wrap(module, "serialize_file", _serialize_file)
        patches.wrap(module, "serialize", _serialize)

    patches.when_imported("safetensors.torch", patch_writer)
    patches.when_imported("safetensors.flax", partial(_watch_flax, session))
    for name in _READERS:
        patches.when_imported(name, patch_reader)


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


def _header(tensors: _Abstract, metadata: dict[str, str] | None) -> tuple[bytes, int]:
    """The start of a file for these tensors, and the size of the data that follows it."""
    entries: dict[str, Any] = {"__metadata__": {**(metadata or {}), _STAND_IN: "1"}}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        start, end = end, end + tensor.numel() * tensor.element_size()
        entries[name] = {
            "dtype": _CODES[str(tensor.dtype)],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, end


def _serialize_file(
    original: Callable[..., Any], tensors: Any, filename: Any, metadata: Any = None
) -> None:
    from shapespec.run.torch.training.checkpoints import path_for, skip_save

    if not isinstance(tensors, _Abstract):
        original(tensors, path_for(filename, writing=True), metadata=metadata)
        return
    header, size = _header(tensors, metadata)
    with open(skip_save(filename), "wb") as file:
        file.write(header)
        file.truncate(len(header) + size)  # a sparse file, which takes no room


def _serialize(original: Callable[..., Any], tensors: Any, metadata: Any = None) -> object:
    from shapespec.run.torch.training.checkpoints import give_skeleton

    if not isinstance(tensors, _Abstract):
        return original(tensors, metadata=metadata)
    header, _ = _header(tensors, metadata)
    give_skeleton(header)
    return header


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
        self._is_stand_in = _STAND_IN in (file.metadata() or {})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> _File:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._file.__exit__(*failure)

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
        dtype = getattr(torch, _DTYPE_NAMES.get(entry.get_dtype(), ""), None)
        if dtype is not None and (self._is_stand_in or is_unread_weight(math.prod(shape), dtype)):
            return unknown(contiguous(shape, dtype, self._device))
        return self._file.get_tensor(name).to(self._device)


class _Slice:
    def __init__(self, entry: object, file: _File, name: str) -> None:
        self._entry, self._file, self._name = entry, file, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __getitem__(self, index: object) -> Any:
        return self._file.get_tensor(self._name)[index]
