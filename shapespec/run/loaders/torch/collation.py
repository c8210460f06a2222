"""What the samples say about a collate call that failed, or that did something surprising."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shapespec.core.errors import ShapeSpecError
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.core.trees import Path, format_path, is_array, split_node
from shapespec.report.locations import Location
from shapespec.run.kernel.session import Diagnosis

_SCALARS = (bool, int, float, str, bytes, np.generic)
_MAX_DEPTH, _MAX_NAMED = 8, 3
_MAX_RECORD = 4  # a tuple this short is a record such as (height, width), and not a sequence
_MISSING = object()
_HELP = {
    "key": "give every sample the same keys",
    "none": "fill in a default or drop such samples; the default collate can't batch None",
    "type": "return the same type from every sample",
    "shape": "resize, crop or pad to one size, or pass a collate_fn that pads",
    "dtype": "cast to one dtype in the dataset",
}
# An error is put down to a difference only if it is the kind that the difference causes.
_CAUSES = {
    "none": re.compile(r"None"),
    "shape": re.compile(r"size|shape|length|dimension|pad|truncat", re.IGNORECASE),
    "dtype": re.compile(r"dtype|cast|type|promot", re.IGNORECASE),
    "type": re.compile(r"TypeError|AttributeError|ValueError|type"),
}


@dataclass(frozen=True)
class Remark:
    """A diagnosis about some samples of a batch, whose indices only the main process knows."""

    code: str
    text: str
    help: str | None = None
    slots: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()
    location: Location | None = None
    path: Path = ()

    def about(self, names: Sequence[Any]) -> Diagnosis:
        listed = ", ".join(str(names[slot]) for slot in self.slots[:_MAX_NAMED])
        if len(self.slots) > _MAX_NAMED:
            listed += f" and {len(self.slots) - _MAX_NAMED} more"
        head = f"sample{'s' * (len(self.slots) > 1)} {listed}: " if listed else ""
        return Diagnosis(self.code, head + self.text, self.notes, self.help, self.location)


def explain_failure(samples: list[Any], error: Exception, location: Location | None) -> Remark:
    raised = f"{type(error).__name__}: {error}"
    found = list(_differences(samples, ()))
    for kind in ("key", *_CAUSES):
        for difference, remark in found:
            if difference == kind and _causes(kind, remark, error, raised):
                notes = (f"the collate function raised {raised}",)
                return Remark("collate", remark.text, remark.help, remark.slots, notes, location)
    return Remark("collate", f"the collate function raised {raised}", location=location)


def surprises(samples: list[Any], batch: object, is_default: bool) -> list[Remark]:
    """What went through without an error, although it is hardly what was meant."""
    remarks = list(_transposed(samples[0], batch, (), len(samples), is_default))
    if is_default and not _look_alike(samples):
        notes = ("the default collate let this batch pass, and may not in another order",)
        remarks += [
            Remark("collate", remark.text, remark.help, remark.slots, notes, path=remark.path)
            for kind, remark in _differences(samples, ())
            if kind in ("key", "none", "dtype")
        ]
    return remarks


def _causes(kind: str, remark: Remark, error: Exception, raised: str) -> bool:
    if kind == "key":  # a collator may itself have taken keys from some samples
        return isinstance(error, KeyError) and error.args[:1] == remark.path[-1:]
    if kind == "none" and isinstance(error, TypeError):
        return True
    return bool(_CAUSES[kind].search(raised))


def _look_alike(samples: list[Any]) -> bool:
    """A quick look at the top level, as it is taken for every batch."""
    if isinstance(samples[0], Mapping):
        kinds = {frozenset((k, _kind(v)) for k, v in sample.items()) for sample in samples}
        return len(kinds) == 1
    if isinstance(samples[0], tuple):
        return len({tuple(map(_kind, sample)) for sample in samples}) == 1
    return len(set(map(_kind, samples))) == 1


def _kind(value: torch.Tensor) -> object:
    return value.dtype if isinstance(value, (torch.Tensor, np.ndarray)) else type(value)


def _differences(values: list[Any], path: Path) -> Iterator[tuple[str, Remark]]:
    present = [value for value in values if value is not _MISSING]
    if any(value is None for value in present):
        yield _odd_ones("none", values, path, [value is None for value in values], usual=False)
        present = [value for value in present if value is not None]
    if not present:
        return
    if all(map(is_array, present)):
        for kind in ("shape", "dtype"):
            traits = [_trait(value, kind) if is_array(value) else None for value in values]
            if len(set(traits) - {None}) > 1:
                yield _odd_ones(kind, values, path, traits)
        return
    families = [None if v is None or v is _MISSING else _family(v) for v in values]
    if len(set(families) - {None}) > 1:
        yield _odd_ones("type", values, path, families)
    elif "sequence" in families and len(set(map(len, present))) > 1:
        lengths = [
            len(value) if kind else None for value, kind in zip(values, families, strict=True)
        ]
        yield _odd_ones("shape", values, path, lengths)
    elif len(path) < _MAX_DEPTH:
        yield from _differences_inside(values, path)


def _differences_inside(values: list[Any], path: Path) -> Iterator[tuple[str, Remark]]:
    nodes = map(split_node, values)
    tables = [node and dict(zip(node[0], node[1], strict=True)) for node in nodes]
    for key in dict.fromkeys(key for table in tables if table for key in table):
        column = [_MISSING if table is None else table.get(key, _MISSING) for table in tables]
        has = [None if table is None else key in table for table in tables]
        if False in has:
            yield _odd_ones("key", column, (*path, key), has)
        yield from _differences(column, (*path, key))


def _odd_ones(
    kind: str, values: list[Any], path: Path, traits: list[Any], usual: object = None
) -> tuple[str, Remark]:
    """Set the samples with the first unusual trait against those with the commonest."""
    if usual is None:
        usual = Counter(trait for trait in traits if trait is not None).most_common(1)[0][0]
    unusual = [trait for trait in traits if trait not in (None, usual)]
    slots = tuple(slot for slot, trait in enumerate(traits) if trait == unusual[0])
    text = f"{_field(path)} is {_described(values[slots[0]])}"
    if usual in traits:
        other = _described(values[traits.index(usual)])
        who = "the others" if len(slots) == len(unusual) else "others"
        text += f"; {who} lack it" if other == "missing" else f"; {who} are {other}"
    return kind, Remark("collate", text, _HELP[kind], slots, path=path)


def _trait(array: Any, kind: str) -> Any:
    return tuple(array.shape) if kind == "shape" else str(array.dtype).removeprefix("torch.")


def _family(value: torch.Tensor) -> str:
    if isinstance(value, (list, tuple)):
        return "sequence"
    if isinstance(value, Mapping):
        return "mapping"
    return "number" if isinstance(value, (int, float, np.number)) else type(value).__name__


def _described(value: torch.Tensor) -> str:
    if value is None or value is _MISSING:
        return "None" if value is None else "missing"
    if isinstance(value, (list, tuple)):
        return f"a {type(value).__name__} of {len(value)}"
    try:
        return str(ShapeDtypeStruct.from_array(value))
    except ShapeSpecError:
        return type(value).__name__


def _field(path: Path) -> str:
    if path and isinstance(path[0], str):
        return f"`{path[0]}{format_path(path[1:])}`"
    return f"`{format_path(path, 'sample')}`" if path else "it"


def _transposed(
    sample: Any, batch: Any, path: Path, rows: int, is_default: bool
) -> Iterator[Remark]:
    if len(path) > _MAX_DEPTH or rows < 2:
        return
    keys: Sequence[Any] = ()
    if isinstance(sample, Mapping) and isinstance(batch, Mapping):
        keys = [key for key in sample if key in batch]
    elif isinstance(sample, (list, tuple)) and isinstance(batch, (list, tuple)):
        if len(sample) != len(batch) or (len(sample) == rows and not is_default):
            return
        if not _is_run_of_values(sample, path):
            keys = range(len(sample))
        elif _is_column(batch[0], rows):
            text = (
                f"the default collate transposed {_field(path) if path else 'each sample'}: "
                f"{format_path(path, 'batch')} has {len(batch)} entries, one for each position "
                f"in the list, and not one for each of the {rows} samples"
            )
            fix = "return an array from the dataset, or pass a collate_fn that keeps the lists"
            yield Remark("transposed-list", text, fix, path=path)
    for key in keys:
        yield from _transposed(sample[key], batch[key], (*path, key), rows, is_default)


def _is_run_of_values(items: Sequence[Any], path: Path) -> bool:
    """Lists of arrays (several views of an image) and short records are meant to be split up."""
    shortest = 2 if path and isinstance(items, list) else _MAX_RECORD + 1
    if len(items) < shortest or hasattr(items, "_fields") or len(set(map(_family, items))) > 1:
        return False
    first = items[0]
    while path and isinstance(first, list) and first and first is not first[0]:
        first = first[0]
    return isinstance(first, _SCALARS)


def _is_column(entry: object, rows: int) -> bool:
    while isinstance(entry, list) and entry and entry is not entry[0]:
        entry = entry[0]
    if isinstance(entry, torch.Tensor):
        return entry.shape == (rows,)
    return isinstance(entry, tuple) and len(entry) == rows
