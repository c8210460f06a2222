"""Stand-ins for files of weights, in the formats of safetensors and `torch.save`.

A stand-in has the names, shapes and dtypes of the real file, and the values of its small integer
tensors, which may be indices or sizes. Only those bytes of the real file are read.
"""

from __future__ import annotations

import io
import json
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

# In the metadata of a safetensors file. Its value is the JSON list of the tensors that are real.
STAND_IN = "shapespec_stand_in"
DTYPE_NAMES = {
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
_CODES = {f"torch.{name}": code for code, name in DTYPE_NAMES.items()}
_STORAGES = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    "Bool": "bool",
}
_MAX_HEADER = 100_000_000  # as in safetensors itself
_MAX_TENSOR_READ, _MAX_BYTES_READ, _MAX_TENSORS_READ = 1 << 20, 4 << 20, 256
_ZIP, _OLD_TORCH = b"PK\x03\x04", b"\x80\x02\x8a\x0a"


class UnknownFormatError(Exception):
    """The file is of another kind, or holds more than tensors and plain data."""


def header_for(tensors: Mapping[str, Any], metadata: Mapping[str, str] | None) -> tuple[bytes, int]:
    """The start of a safetensors file for torch tensors, and the size of the data after it."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        start, end = end, end + tensor.numel() * tensor.element_size()
        entries[name] = {
            "dtype": _CODES[str(tensor.dtype)],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    return _marked(entries, []), end


def write_blank(path: str, tensors: Mapping[str, Any], metadata: Mapping[str, str] | None) -> None:
    header, size = header_for(tensors, metadata)
    with open(path, "wb") as file:
        file.write(header)
        file.truncate(len(header) + size)  # a sparse file, which takes no room


def write_stand_in(real: IO[bytes], target: IO[bytes]) -> None:
    start = real.read(9)
    real.seek(0)
    try:
        if start.startswith((_ZIP, _OLD_TORCH)):
            _copy_torch_file(real, target, is_zip=start.startswith(_ZIP))
        elif start[8:] == b"{":
            _copy_safetensors(real, target)
        else:
            raise UnknownFormatError
    except (pickle.PickleError, zipfile.BadZipFile, LookupError, ValueError, TypeError) as error:
        raise UnknownFormatError from error


def _marked(entries: dict[str, Any], real: list[str]) -> bytes:
    metadata = {**(entries.get("__metadata__") or {}), STAND_IN: json.dumps(real)}
    text = json.dumps({**entries, "__metadata__": metadata}).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _worth_reading(integers: Iterable[tuple[int, str]]) -> Iterator[str]:
    """The smallest among pairs of a size and a name. A quantised model has many large ones."""
    total = 0
    for size, name in sorted(integers)[:_MAX_TENSORS_READ]:
        if size <= _MAX_TENSOR_READ and (total := total + size) <= _MAX_BYTES_READ:
            yield name


def _copy_safetensors(real: IO[bytes], target: IO[bytes]) -> None:
    (length,) = struct.unpack("<Q", real.read(8))
    if length > _MAX_HEADER:
        raise UnknownFormatError
    entries = json.loads(real.read(length))
    spans = {name: each["data_offsets"] for name, each in entries.items() if name != "__metadata__"}
    integers = (name for name in spans if entries[name]["dtype"].startswith(("I", "U", "BOOL")))
    read = list(_worth_reading((spans[name][1] - spans[name][0], name) for name in integers))
    target.write(header := _marked(entries, read))
    for start, end in sorted(spans[name] for name in read):
        real.seek(8 + length + start)
        target.seek(len(header) + start)
        target.write(real.read(end - start))
    target.truncate(len(header) + max((end for _, end in spans.values()), default=0))


@dataclass(eq=False)
class _Storage:
    dtype: str
    count: int
    data: bytes | None = None

    @property
    def nbytes(self) -> int:
        return self.count * (2 if self.dtype == "bfloat16" else np.dtype(self.dtype).itemsize)


@dataclass(frozen=True)
class _Tensor:
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        dtype, values = self.storage.dtype, None
        if self.storage.data is not None and math.prod(self.shape) <= _MAX_TENSOR_READ:
            size = np.dtype(dtype).itemsize
            strides = [stride * size for stride in self.strides]
            array: Any = np.ndarray(
                self.shape, dtype, self.storage.data, self.offset * size, strides
            )
            values = array.ravel().tolist()
        return _Tensor, (self.shape, dtype, values)


# Naming the function that loads such a tensor would import torch, which the job may not have done.
_PICKLED_NAMES = (
    f"c{__name__}\n{_Tensor.__name__}\n".encode(),
    b"cshapespec.run.torch.training.checkpoints\nrebuild_unread\n",
)


class _Contents(pickle.Unpickler):
    """Reads a checkpoint's tree of tensors, and runs none of the code that a pickle can name."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, _Storage] = {}
        self._tensors: dict[_Tensor, _Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch":
            return _STORAGES[name.removesuffix("Storage")]
        known = {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        return known[f"{module}.{name}"]

    def persistent_load(self, saved: Any) -> _Storage:
        _, dtype, key, _, count, *_ = saved
        return self.storages.setdefault(key, _Storage(dtype, count))

    def _tensor(self, *layout: Any) -> _Tensor:
        """Tied weights stay one tensor."""
        return self._tensors.setdefault(tensor := _Tensor(*layout[:4]), tensor)

    def wanted(self) -> list[str]:
        storages = self.storages.items()
        return list(
            _worth_reading((s.nbytes, key) for key, s in storages if "float" not in s.dtype)
        )


def _copy_torch_file(real: IO[bytes], target: IO[bytes], *, is_zip: bool) -> None:
    tree = _read_zip(real) if is_zip else _read_old_format(real)
    with zipfile.ZipFile(target, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(tree, 2).replace(*_PICKLED_NAMES))
        archive.writestr("archive/version", "3\n")


def _read_zip(real: IO[bytes]) -> object:
    archive = zipfile.ZipFile(real)
    folder = archive.namelist()[0].partition("/")[0]
    contents = _Contents(io.BytesIO(archive.read(f"{folder}/data.pkl")))
    tree = contents.load()
    for key in contents.wanted():
        contents.storages[key].data = archive.read(f"{folder}/data/{key}")
    return tree


def _read_old_format(real: IO[bytes]) -> object:
    """Before torch 1.6: three pickles of versions, the tree, a list of keys, and their storages."""
    for _ in range(3):
        _Contents(real).load()
    tree = (contents := _Contents(real)).load()
    keys, wanted = _Contents(real).load(), set(contents.wanted())
    position = real.tell()
    for key in keys:
        storage = contents.storages[key]
        position += 8  # its length
        if key in wanted:
            real.seek(position)
            storage.data = real.read(storage.nbytes)
        position += storage.nbytes
    return tree
