"""Reading what `--data` and the settings say stands at a path."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapespec.contracts.spec import Spec
from shapespec.core.errors import ShapeSpecError, UsageError
from shapespec.run.kernel.real_paths import is_inside

Given = Mapping[Any, Any] | Iterable[str] | str | None

_MAX_BYTES = 2 << 40
_LOOKS_LIKE_A_SPEC = re.compile(r"\s*[\w|]+\s*\[")
_OTHER_FORMATS = (
    *(".npz", ".pt", ".pth", ".pkl", ".safetensors", ".h5", ".hdf5", ".parquet", ".arrow"),
    *(".csv", ".tsv", ".json", ".jsonl", ".txt", ".tar", ".gz", ".zip", ".zst", ".jpg", ".png"),
)


@dataclass(frozen=True)
class Entry:
    path: str  # absolute and without links, as is a local source
    source: str | Spec


def read_entries(given: Given, folder: str = ".") -> tuple[Entry, ...]:
    """From a mapping or from texts such as `PATH=LOCAL`. Relative paths start at `folder`."""
    if isinstance(given, Mapping):
        return tuple(_entry(path, source, folder) for path, source in given.items())
    texts = [given] if isinstance(given, str) or not isinstance(given, Iterable | None) else given
    return tuple(_entry(*_split(text, folder), folder) for text in texts or ())


def merged(*groups: Iterable[Entry]) -> tuple[Entry, ...]:
    """The last entry for a path counts. A folder comes before what is put inside it."""
    last = {entry.path: entry for group in groups for entry in group}
    for entry in last.values():
        for outer in (last[path] for path in last if is_inside(entry.path, path)):
            if outer is not entry and not os.path.isdir(str(outer.source)):
                raise UsageError(f"data for {entry.path}: {outer.path} is given as a file")
        if isinstance(entry.source, str) and any(is_inside(entry.source, path) for path in last):
            raise UsageError(f"data for {entry.path}: {entry.source} is itself replaced; move it")
    return tuple(last[path] for path in sorted(last))


def _split(text: object, folder: str) -> tuple[str, str]:
    """A path may hold `=` too, as in `/corpus/lang=en=./sample`."""
    if not isinstance(text, str) or "=" not in text:
        raise UsageError(f"data must look like PATH=LOCAL or PATH=SPEC, got {text!r:.200}")
    pairs = [(text[: sign.start()], text[sign.end() :]) for sign in re.finditer("=", text)]
    for path, source in pairs:
        if _LOOKS_LIKE_A_SPEC.match(source) or os.path.exists(_full(source, folder)):
            return path, source
    return pairs[-1]


def _full(path: str, folder: str) -> str:
    return os.path.join(folder, os.path.expanduser(path.strip()))


def _entry(path: object, source: object, folder: str) -> Entry:
    if not isinstance(path, str | os.PathLike) or not isinstance(source, str | os.PathLike | Spec):
        raise UsageError(f"data maps a path to a local path or a spec, got {path!r}: {source!r}")
    name, text = os.fsdecode(path), str(source) if isinstance(source, Spec) else os.fsdecode(source)
    try:
        if not name.strip() or not text.strip() or "\0" in name + text:
            raise UsageError("it needs a path, and a local path or a spec")
        if "://" in name:
            raise UsageError("only a path can be replaced, and not a URL")
        full = os.path.realpath(_full(name, folder))
        if is_inside(os.getcwd(), full):
            raise UsageError("it holds the working directory, which can't be replaced")
        if os.path.exists(local := os.path.realpath(_full(text, folder))):
            if not (os.path.isfile(local) or os.path.isdir(local)):
                raise UsageError(f"{text} is neither a file nor a folder")
            return Entry(full, local)
        if not _LOOKS_LIKE_A_SPEC.match(text):
            raise UsageError(
                f"{text} does not exist, and is no spec such as uint16[1000] in 0..255"
            )
        return Entry(full, _checked(Spec(text), name))
    except ShapeSpecError as error:
        raise UsageError(f"data for {name}: {error}") from None


def _checked(spec: Spec, name: str) -> Spec:
    if name.lower().endswith(_OTHER_FORMATS):
        raise UsageError("a spec makes a raw or a .npy file; give a local sample of this format")
    dtype, ends = spec.dtype, spec.range or (0, 1)
    if isinstance(dtype, str) or not (dtype.kind in "biuf" or dtype.name == "bfloat16"):
        raise UsageError(f"it needs one dtype of numbers, such as uint16 or float32, got {dtype}")
    sizes = [size for size in spec.dims if isinstance(size, int)]
    if len(sizes) < len(spec.dims):
        raise UsageError(f"each size must be a number, got {spec}")
    if math.prod(sizes) * dtype.itemsize > _MAX_BYTES:
        raise UsageError(f"{spec} is larger than {_MAX_BYTES >> 40} TiB")
    low, high = ends
    if not isinstance(low, int | float) or not isinstance(high, int | float) or low > high:
        raise UsageError(f"a range needs two numbers, the least one first, got {spec}")
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= low <= high <= np.iinfo(dtype).max:
        raise UsageError(f"{dtype} can't hold {low}..{high}")
    return spec
