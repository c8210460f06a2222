"""The sizes that an object has, and the dims that their names or the settings tie to them."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shapespec import integrations
from shapespec.contracts.hints import annotation_node
from shapespec.contracts.nodes import array_nodes
from shapespec.contracts.patterns import Pattern
from shapespec.contracts.scopes import Scope
from shapespec.core.dims.expressions import Sizes
from shapespec.core.errors import ShapeSpecError
from shapespec.core.objects import is_instance_of
from shapespec.core.trees import is_array, leaves_with_paths
from shapespec.core.walking import breadth_first
from shapespec.run.job.recipes import name_of

_MAX_FIELDS, _MAX_PARTS = 512, 64
_COUNTING = {"n", "num", "d", "dim", "dims", "size", "count", "index", "idx"}


def named_sizes(subjects: Iterable[object], built_with: Mapping[int, Any]) -> dict[str, int]:
    """Each object's attributes, then its constructor's arguments, then its configs' fields."""
    sizes: dict[str, int] = {}
    for subject in subjects:
        own = {**built_with.get(id(subject), {}), **fields_of(subject)}
        configs = [fields_of(value) for value in own.values() if is_config(value)]
        for fields in (own, *configs):
            found = {k: v for k, v in fields.items() if type(v) is int and v > 0}
            sizes = found | sizes
    return sizes


def declared_sizes(subject: object) -> Sizes:
    """The dims that a class's annotations give to the arrays that this instance holds."""
    sizes: Sizes = {}
    for owner in filter(name_of, type(subject).__mro__):
        for name, hint in inspect.get_annotations(owner).items():
            if is_array(value := getattr(subject, name, None)):
                with contextlib.suppress(ShapeSpecError):
                    for array in array_nodes(
                        annotation_node(hint, Scope({}, {}, []).within(owner))
                    ):
                        sizes = dims_in(array.pattern, value.shape) | sizes  # type: ignore[union-attr]
    return sizes


def dims_in(pattern: Pattern, shape: Sequence[int]) -> Sizes:
    """Its plain names, from the last axis back to the first one or to a run."""
    sizes: Sizes = {}
    for axis, size in zip(pattern.axes[::-1], shape[::-1], strict=False):
        if axis.variadic or not pattern.fits_rank(len(shape)):
            break
        if axis.size and axis.size.name and type(size) is int:
            sizes.setdefault(axis.size.name, size)
    return sizes


def unnamed_axis(pattern: Pattern, place: int) -> str | None:
    """What we call a `_`, so that it can be given a size."""
    axis = pattern.axes[place]
    return None if axis.size or axis.variadic else f"axis {place - len(pattern.axes)}"


def stem(name: str) -> str:
    """The same for `heads`, `n_heads` and `head_index`."""
    words = re.findall(r"[^\W_]+", name.lower())
    return "_".join([w.removesuffix("s") for w in words if w not in _COUNTING] or words)


class Ties:
    """What is known of the objects in a call, for the dims that no size of theirs names exactly."""

    def __init__(self, constants: Mapping[str, Any]) -> None:
        self._constants = constants
        self._by_stem: dict[str, list[int]] = {}
        self._settings: set[int] = set()
        self._passed: set[int] = set()  # the axes of arrays that were passed without a spec
        self.held: list[int] = []
        self.runs: list[tuple[int, ...]] = []  # the leading axes of the arrays that they hold

    def learn(self, objects: Mapping[str, object], built_with: Mapping[int, Any]) -> None:
        parts = list(breadth_first(objects.values(), _parts_of, limit=_MAX_PARTS))
        for part in parts:
            own = {**built_with.get(id(part), {}), **fields_of(part)}
            for name, size in (own | _properties(part)).items():
                if type(size) is int and size >= 0 and isinstance(name, str):
                    self._by_stem.setdefault(stem(name), []).append(size)
        named = named_sizes(objects.values(), built_with)
        self._settings = {*named.values()}
        shapes = [shape for each in objects.values() for shape in _weight_shapes(each)]
        leaves = leaves_with_paths([each for name, each in objects.items() if name != "self"])
        self._passed = {size for _, leaf in leaves if is_array(leaf) for size in leaf.shape}
        computed = [size for each in objects.values() for size in _properties(each).values()]
        weights = [size for shape in shapes for size in reversed(shape)]
        self.held = list(dict.fromkeys([*weights, *named.values(), *self._passed, *computed]))
        leading = (shape[:end] for shape in shapes[:2] for end in (-2, -1))
        self.runs = list(dict.fromkeys(run for run in leading if run))

    def sizes_of(self, dim: str) -> list[int]:
        """A constant of its name, and the sizes of the object and its parts with a like name."""
        constant = [self._constants[dim]] if type(self._constants.get(dim)) is int else []
        return [*constant, *self._by_stem.get(stem(dim), ())]

    def observed(
        self, arrays: Sequence[tuple[str, Pattern]], shapes: Mapping[str, tuple[int, ...]]
    ) -> list[Sizes]:
        """Where a script or a test has passed a size that the objects have too.

        First only the last axes, and then also those of a setting's size, as heads are.
        """
        last: Sizes = {}
        inner: Sizes = {}
        for path, pattern in arrays:
            seen = dims_in(pattern, shapes[path]) if path in shapes else {}
            is_float = not pattern.dtypes.allows("int64")
            for place, (name, size) in enumerate(seen.items()):
                if size in self._passed or (is_float and not place and size in self.held):
                    last.setdefault(name, size)
                elif is_float and size in self._settings and place < len(pattern.axes) - 1:
                    inner.setdefault(name, size)
        return [sizes for sizes in (last, inner and inner | last) if sizes]


def is_torch_module(subject: object) -> bool:
    return is_instance_of(subject, "torch.nn", "Module")


def _parts_of(subject: object) -> list[object]:
    values = list(fields_of(subject).values())
    values += subject.children() if is_torch_module(subject) else []  # type: ignore[attr-defined]
    plain = (each for each in values if not is_array(each) and not inspect.ismodule(each))
    return [each for each in plain if hasattr(each, "__dict__") and not isinstance(each, type)]


def _properties(subject: object) -> dict[str, int]:
    """The sizes that a class of the user's computes, as its annotations say."""
    found = {}
    for owner in filter(name_of, type(subject).__mro__):
        for name, member in vars(owner).items():
            hints = getattr(getattr(member, "fget", None), "__annotations__", {})
            if type(member) is property and hints.get("return") in (int, "int"):
                with contextlib.suppress(Exception):
                    found[name] = int(getattr(subject, name))
    return found


def _weight_shapes(subject: Any) -> list[tuple[int, ...]]:
    """In the order in which they were made."""
    own = list(getattr(subject, "__dict__", {}).values())
    weights = own + [item for value in own if type(value) is dict for item in value.values()]
    if is_torch_module(subject):
        weights = [*subject.parameters(), *subject.buffers()]
    elif (held := integrations.first_answer("weights_of", subject)) is not None:
        weights = held
    shapes = (getattr(weight, "shape", None) for weight in weights)
    return [
        tuple(shape)
        for shape in shapes
        if isinstance(shape, tuple) and all(type(size) is int for size in shape)
    ]


def is_config(value: object) -> bool:
    """Any plain holder of values, whatever it is called. A layer inside has sizes of its own."""
    return not callable(value) and not is_array(value) and not inspect.ismodule(value)


def fields_of(holder: Any) -> dict[str, Any]:
    if isinstance(holder, Mapping):
        return dict(holder) if len(holder) < _MAX_FIELDS else {}
    classes = reversed(type(holder).__mro__[:-1])
    names = [*getattr(holder, "_fields", ()), *getattr(type(holder), "__slots__", ())]
    fields = {k: v for cls in classes for k, v in vars(cls).items() if type(v) is int}
    fields |= {name: getattr(holder, name, None) for name in names if name[:1] != "_"}
    return fields | getattr(holder, "__dict__", {})
