"""What a loader's batches have in common and where they differ, kept in constant memory."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shapespec.contracts.arrays import value_range, value_ranges
from shapespec.core.dims import Dim
from shapespec.core.dtypes import dtype_name, is_integer
from shapespec.core.errors import ShapeSpecError, SpecValueError
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.core.trees import Path, format_path, is_array, leaves_with_paths, map_with_paths

MAX_VARIANTS = 256
MAX_FIELDS = 4096
_MAX_PLAIN_DEPTH = 4
_MAX_LAYOUTS = 32

Extreme = tuple[Any, ...]  # names one end of one range, of values or of an axis's sizes


@dataclass
class Variant:
    """One distinct batch spec: the first batch that had it, and how many that were read did."""

    spec: Any
    batch: int
    count: int = 1


@dataclass
class Field:
    """The arrays at one path, with the dtype and rank of the first."""

    dtype: np.dtype[Any]
    lows: list[Any]
    highs: list[Any]
    histories: list[int]  # of each axis; two that always had the same size have the same one
    count: int = 0
    others: dict[str, int] = field(default_factory=dict)  # another dtype or rank, and where


@dataclass
class Novelty:
    new_kind: bool = False  # another structure, dtype or rank
    new_spec: bool = False
    extremes: list[Extreme] = field(default_factory=list)


@dataclass
class _Layout:
    """What has been worked out for the batches that have the same paths, shapes and dtypes."""

    specs: dict[Path, ShapeDtypeStruct | None]
    fields: list[Field]
    integers: list[list[int]]  # the positions of integer leaves, in groups of one spec and class
    variant: Variant | None = None


class Unwalkable:
    """The placeholder of a batch that is no proper tree."""


class Summary:
    def __init__(self) -> None:
        self.count = 0
        self.variants: dict[tuple[Any, ...], Variant] = {}
        self.more_variants = False
        self.fields: dict[Path, Field] = {}
        self.ranges: dict[Path, tuple[int, int]] = {}
        self._kinds: set[tuple[Any, ...]] = set()
        self._template: Any = None
        self._layouts: dict[tuple[Any, ...], _Layout] = {}

    def observe(self, position: int, batch: object) -> Novelty:
        self.count += 1
        novelty = Novelty()
        leaves = batch_leaves(batch)
        outline = tuple(
            [
                (path, leaf.shape, leaf.dtype) if type(leaf) is np.ndarray else _outline(path, leaf)
                for path, leaf in leaves
            ]
        )
        layout = self._layouts.get(outline) or self._layout_of(leaves)
        self._observe_values(leaves, layout, novelty)
        if layout.variant is not None:
            layout.variant.count += 1
            return novelty
        layout.variant = self._observe_specs(position, batch, leaves, layout.specs, novelty)
        if layout.variant is not None and len(self._layouts) < _MAX_LAYOUTS:
            self._layouts[outline] = layout
        return novelty

    def _layout_of(self, leaves: list[tuple[Path, Any]]) -> _Layout:
        specs = {path: _spec_or_none(leaf) for path, leaf in leaves}
        fields = []
        integers: dict[object, list[int]] = {}
        for index, (path, leaf) in enumerate(leaves):
            spec = specs[path]
            if spec is None or (path not in self.fields and len(self.fields) >= MAX_FIELDS):
                continue
            if path not in self.fields:
                shape = list(spec.shape)
                self.fields[path] = Field(spec.dtype, shape, shape.copy(), [0] * spec.ndim)
            fields.append(self.fields[path])
            if is_integer(spec.dtype):
                integers.setdefault((type(leaf), spec.shape, spec.dtype), []).append(index)
        return _Layout(specs, fields, list(integers.values()))

    def _observe_values(
        self, leaves: list[tuple[Path, Any]], layout: _Layout, novelty: Novelty
    ) -> None:
        for known in layout.fields:
            known.count += 1
        changed = []
        for group in layout.integers:
            arrays = [leaves[index][1] for index in group]
            for index, found in zip(group, _known_ranges(arrays), strict=True):
                if found is not None and found != self.ranges.get(leaves[index][0]):
                    changed.append((index, found))
        for index, (least, greatest) in sorted(changed):
            path = leaves[index][0]
            low, high = self.ranges.setdefault(path, (least, greatest))
            if least < low or greatest > high:
                self.ranges[path] = min(low, least), max(high, greatest)
                novelty.extremes += [(path, "low")] * (least < low)
                novelty.extremes += [(path, "high")] * (greatest > high)

    def _observe_specs(
        self,
        position: int,
        batch: object,
        leaves: list[tuple[Path, Any]],
        specs: dict[Path, ShapeDtypeStruct | None],
        novelty: Novelty,
    ) -> Variant | None:
        """Returns the batch's variant, unless there is no room for it."""
        key = tuple((path, specs[path] or placeholder_name(leaf)) for path, leaf in leaves)
        if (variant := self.variants.get(key)) is not None:
            variant.count += 1
            return variant
        kind = tuple((p, s if isinstance(s, str) else (s.dtype, len(s.shape))) for p, s in key)
        novelty.new_spec = len(self.variants) < MAX_VARIANTS
        novelty.new_kind = kind not in self._kinds and len(self._kinds) < MAX_VARIANTS
        self.more_variants |= not novelty.new_spec
        if novelty.new_spec or novelty.new_kind:
            root = leaves[0][1] if () in specs else batch
            tree = map_with_paths(lambda path, leaf: specs[path] or leaf, root, _is_plain)
            if novelty.new_spec:
                variant = self.variants[key] = Variant(tree, position)
            if novelty.new_kind:
                self._kinds.add(kind)
                self._template = _merged(self._template, tree)
        for path, spec in specs.items():
            if spec is not None and path in self.fields:
                self._observe_shape(path, spec, position, novelty)
        return variant

    def _observe_shape(
        self, path: Path, spec: ShapeDtypeStruct, position: int, novelty: Novelty
    ) -> None:
        known = self.fields[path]
        if (spec.dtype, spec.ndim) != (known.dtype, len(known.lows)) and not known.others:
            known.others[str(spec)] = position
        if spec.ndim != len(known.lows):
            return
        for axis, size in enumerate(spec.shape):
            known.histories[axis] = hash((known.histories[axis], self.count, size))
            if not isinstance(size, int) or not isinstance(known.lows[axis], int):
                continue
            if size < known.lows[axis]:
                known.lows[axis] = size
                novelty.extremes.append((path, axis, "low"))
            if size > known.highs[axis]:
                known.highs[axis] = size
                novelty.extremes.append((path, axis, "high"))

    def joined(self, batch_size: int | None = None) -> Any:
        """One tree of specs for all batches, in which an axis that varies is a bounded dim."""
        names = self._axis_names(batch_size)

        def join(path: Path, leaf: Any) -> Any:
            known = self.fields.get(path)
            if known is None or not isinstance(leaf, ShapeDtypeStruct):
                return leaf
            shape = [
                low if low == high else Dim(names[history], min=low, max=high)
                for low, high, history in zip(known.lows, known.highs, known.histories, strict=True)
            ]
            return ShapeDtypeStruct(shape, known.dtype)

        return map_with_paths(join, self._template, _is_plain)

    def _axis_names(self, batch_size: int | None) -> dict[int, str]:
        """B for the batch axis, then T, T2 and so on in the order of the fields."""
        varying = [
            (history, axis == 0 if batch_size is None else high == batch_size, axis)
            for known in self.fields.values()
            for axis, (low, high, history) in enumerate(
                zip(known.lows, known.highs, known.histories, strict=True)
            )
            if low != high
        ]
        batch_axes = sorted((entry for entry in varying if entry[1]), key=lambda entry: entry[2])
        names = {history: "B" for history, _, _ in batch_axes[:1]}
        rest = dict.fromkeys(history for history, _, _ in varying if history not in names)
        return names | {history: f"T{n if n > 1 else ''}" for n, history in enumerate(rest, 1)}

    def alternatives(self, joined: object) -> dict[str, list[str]]:
        """What else a field was, in some batch, than the array that `joined` has for it."""
        kinds = [dict(kind) for kind in self._kinds]
        found = {}
        for path, spec in batch_leaves(joined):
            if isinstance(spec, ShapeDtypeStruct):
                seen = {kind.get(path, "absent" if _is_named(path) else None) for kind in kinds}
                if others := seen - {None, (spec.dtype, spec.ndim)}:
                    found[format_path(path, "batch")] = sorted(_kind_text(k, spec) for k in others)
        return found

    def irregularities(self) -> list[str]:
        """What the joined spec can't express."""
        notes = [
            f"{format_path(path, 'batch')} is {text} in batch {position}, unlike the joined spec"
            for path, known in self.fields.items()
            for text, position in known.others.items()
        ]
        notes += [
            f"{format_path(path, 'batch')} is in {known.count:,} of {self.count:,} batches read"
            for path, known in self.fields.items()
            if known.count < self.count and _is_named(path)
        ]
        if self.more_variants:
            notes.append(f"only the first {MAX_VARIANTS} variants are listed; all are joined")
        return notes


def batch_leaves(batch: object) -> list[tuple[Path, Any]]:
    """Like a tree's leaves, but a list of strings or a pointer object stays whole."""
    try:
        return leaves_with_paths(batch, _is_plain)
    except SpecValueError:  # cyclic or very deep, which a loop may not mind
        return [((), Unwalkable())]


def spec_texts(spec: object) -> dict[str, str]:
    return {
        format_path(path, "batch"): (
            str(leaf) if isinstance(leaf, ShapeDtypeStruct) else placeholder_name(leaf)
        )
        for path, leaf in batch_leaves(spec)
    }


def dim_bounds(spec: object) -> dict[str, tuple[int, int | None]]:
    shapes = [leaf.shape for _, leaf in batch_leaves(spec) if isinstance(leaf, ShapeDtypeStruct)]
    return {str(size): size.bounds for shape in shapes for size in shape if isinstance(size, Dim)}


def placeholder_name(leaf: object) -> str:
    if isinstance(leaf, (list, tuple)) and not hasattr(leaf, "_fields"):
        inner = sorted({type(item).__name__.replace("NoneType", "None") for item in leaf})
        return f"list[{' | '.join(inner)}]"
    return "None" if leaf is None else type(leaf).__name__


def known_range(array: object) -> tuple[Any, Any] | None:
    try:
        return value_range(array)
    except (RuntimeError, TypeError, ValueError):  # sparse, lazy or otherwise unreadable
        return None


def _known_ranges(arrays: list[Any]) -> list[tuple[Any, Any] | None]:
    try:
        return value_ranges(arrays)
    except (RuntimeError, TypeError, ValueError):
        return list(map(known_range, arrays))


def _outline(path: Path, leaf: Any) -> tuple[Any, ...]:
    """Two leaves with the same outline have the same spec or placeholder."""
    if type(leaf) is getattr(sys.modules.get("torch"), "Tensor", None) and not leaf.is_nested:
        return path, type(leaf), leaf.shape, leaf.dtype
    return path, type(leaf), _spec_or_none(leaf) or placeholder_name(leaf)


def _is_named(path: Path) -> bool:
    """Unlike an item of a list that is as long as the batch."""
    return len(path) == 1 or int not in map(type, path)


def _kind_text(kind: Any, usual: ShapeDtypeStruct) -> str:
    if isinstance(kind, str):
        return kind
    dtype, ndim = kind
    axes = map(str, usual.shape) if ndim == usual.ndim else "_" * ndim
    return f"{dtype_name(dtype)}[{', '.join(axes)}]"


def _spec_or_none(leaf: Any) -> ShapeDtypeStruct | None:
    try:
        if type(leaf) is not np.ndarray and not is_array(leaf):
            return None
        spec = ShapeDtypeStruct(tuple(leaf.shape), leaf.dtype)
        if getattr(leaf, "is_nested", False):  # torch names that axis anew in each batch
            return ShapeDtypeStruct([n if type(n) is int else "j" for n in spec.shape], spec.dtype)
    except (ShapeSpecError, RuntimeError):
        return None
    # The width of NumPy's strings follows their content.
    return ShapeDtypeStruct(spec.shape, spec.dtype.kind) if spec.dtype.kind in "US" else spec


def _is_plain(node: object, depth: int = 0) -> bool:
    """Whether a node is kept whole, because it holds no array."""
    if isinstance(node, (str, int, float, bytes, type(None))):
        return True
    if depth > _MAX_PLAIN_DEPTH or isinstance(node, (Mapping, ShapeDtypeStruct)):
        return False
    if isinstance(node, (list, tuple)):
        return all(_is_plain(item, depth + 1) for item in node)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        values = (getattr(node, entry.name, None) for entry in dataclasses.fields(node))
        return all(_is_plain(value, depth + 1) for value in values)
    return False


def _merged(old: Any, new: Any) -> Any:
    """The first tree, with the arrays that only the second has."""
    if _is_plain(old):
        return old if _is_plain(new) and old is not None else new
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        items = {key: _merged(old.get(key), new.get(key)) for key in (*old, *new)}
        return old if all(key in old and old[key] is v for key, v in items.items()) else items
    if type(old) is type(new) and type(old) in (list, tuple) and not _is_plain(new):
        longer = max(old, new, key=len)
        return type(old)([*map(_merged, old, new), *longer[min(len(old), len(new)) :]])
    return old
