"""Warnings about batches that a loop would take without complaint."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from shapespec.core.dtypes import is_float, is_integer
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.core.token_width import wrong_width_sign
from shapespec.core.trees import Path, format_path
from shapespec.run.kernel.session import Diagnosis
from shapespec.run.loaders.readers import Reader
from shapespec.run.loaders.summary import Field, Summary, batch_leaves

_JUDGED_BATCHES = 4


class ValueSigns:
    """Looks at the values of a loader's first few batches."""

    def __init__(self) -> None:
        self._judged = 0
        self._signs: dict[Path, str] = {}
        self._votes: Counter[Path] = Counter()

    def observe(self, batch: object, summary: Summary) -> None:
        if self._judged == _JUDGED_BATCHES:
            return
        self._judged += 1
        for path, leaf in batch_leaves(batch):
            if path in summary.ranges and hasattr(leaf, "ndim") and (sign := _width_sign(leaf)):
                self._signs[path] = sign
                self._votes[path] += 1

    def token_widths(self) -> Iterator[Diagnosis]:
        """At most one, since inputs and labels come from the same file."""
        for path, votes in self._votes.most_common(1):
            if 2 * votes > self._judged:
                yield Diagnosis(
                    "token-width",
                    f"{format_path(path, 'batch')} looks read with the wrong integer width: "
                    f"{self._signs[path]}",
                    help="read the token file with the dtype that it was written with",
                )


def _width_sign(array: Any) -> str | None:
    if hasattr(array, "shapespec_value_range") or not 1 <= array.ndim <= 3:
        return None
    try:
        # A copy, because `numpy()` stops a tensor from ever being resized.
        values = array.cpu().clone().numpy() if hasattr(array, "cpu") else np.asarray(array)
    except (RuntimeError, TypeError):
        return None
    return wrong_width_sign(values)


def empty_epoch(name: str, reader: Reader) -> Diagnosis:
    samples, size = reader.samples, reader.batch_size
    if samples and size and samples < size:
        fix = f"drop_last drops the only batch: {samples:,} samples don't fill one of {size:,}"
    elif samples == 0:
        fix = "the dataset is empty; check its path, its filters and its block size"
    else:
        fix = "check the dataset's path, its filters, its sharding and drop_last"
    return Diagnosis("empty-epoch", f"{name} yields no batch", help=fix)


def used_up(name: str) -> Diagnosis:
    return Diagnosis(
        "exhausted-iterator",
        f"{name} is used up after one epoch, so later epochs get no batch",
        help="make a new iterator or generator in each epoch",
    )


def disagreements(
    train: Summary,
    other: Summary,
    batch_sizes: tuple[int | None, int | None],
) -> list[str] | None:
    """How evaluation batches differ from training ones. None if the two are hardly related."""
    shared = [path for path in train.fields if path in other.fields]
    if not shared or 2 * len(shared) < min(len(train.fields), len(other.fields)):
        return None
    found = []
    for path in shared:
        name, ours, theirs = format_path(path, "batch"), train.fields[path], other.fields[path]
        if _differ(ours, theirs, min(train.count, other.count), batch_sizes):
            found.append(f"{name} is {_first(ours)} in training and {_first(theirs)} in evaluation")
    lost, gained = _keys_only_in(train, other), _keys_only_in(other, train)
    # Evaluation may well lack labels or carry ids. A lost mask or a respelt key is another matter.
    for key in lost:
        twins = [new for new in gained if new.lower().rstrip("s") == key.lower().rstrip("s")]
        if twins:
            found.append(f"training has `{key}` where evaluation has `{twins[0]}`")
        elif key.endswith(("attention_mask", "padding_mask", "token_type_ids")) or key == "mask":
            found.append(f"only training has `{key}`")
    return found


def _keys_only_in(one: Summary, other: Summary) -> list[str]:
    paths = (path for path in one.fields if path and path not in other.fields)
    return [path[-1] for path in paths if isinstance(path[-1], str)]


def _differ(ours: Field, theirs: Field, batches: int, batch_sizes: tuple[Any, Any]) -> bool:
    if is_float(ours.dtype) and is_integer(theirs.dtype) and len(ours.lows) > len(theirs.lows):
        return False  # mixup turns training labels into probabilities
    if ours.dtype != theirs.dtype or len(ours.lows) != len(theirs.lows):
        return True
    if is_integer(ours.dtype) and len(ours.lows) < 3:
        return False  # evaluating on longer or shorter text is common
    if batches < 2 and len(ours.lows) < 4:
        return False  # one padded batch says little about its loader
    axes = zip(ours.lows, ours.highs, theirs.lows, theirs.highs, strict=True)
    fixed = [(a, b) for a, a_top, b, b_top in list(axes)[1:] if a == a_top and b == b_top]
    return any(a != b and (a, b) != batch_sizes for a, b in fixed)


def _first(known: Field) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(known.highs, known.dtype)
