"""The sizes that an object was built with, and those that a dim without such a name may have."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shapespec import integrations
from shapespec.contracts.building import ANY_RUN
from shapespec.contracts.containers import Items
from shapespec.contracts.nodes import ANYTHING, Node, array_nodes
from shapespec.contracts.patterns import Pattern
from shapespec.contracts.sampling import SizeSpace
from shapespec.core.dims.expressions import Sizes
from shapespec.core.trees import is_array
from shapespec.report.findings import Finding
from shapespec.static.subjects import is_torch_module

_MAX_FIELDS, _MAX_GUESSES = 512, 12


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


class Guesses:
    """Sizes to fall back on for the dims that nothing names."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._patterns = patterns
        self._constants: Sizes = {}
        self._observed: Sizes = {}
        self._inner: Sizes = {}
        self._of_weights: list[int] = []
        self._runs: list[tuple[int, ...]] = []  # the leading axes of the arrays that it holds
        self._named: Counter[int] = Counter()

    def learn(self, objects: list[object], named: Sizes, constants: Mapping[str, Any]) -> None:
        dims = (name for pattern in self._patterns for name in pattern.names)
        self._constants = {dim: constants[dim] for dim in dims if type(constants.get(dim)) is int}
        shapes = [shape for each in objects for shape in _weight_shapes(each)]
        self._of_weights = [size for shape in shapes for size in reversed(shape) if size > 1]
        leading = (shape[:end] for shape in shapes[:2] for end in (-2, -1))
        self._runs = list(dict.fromkeys(run for run in leading if run))
        self._named = Counter(named.values())

    def learn_call(self, nodes: Mapping[str, Node], shapes: Mapping[str, tuple[int, ...]]) -> None:
        """The floats that a script has passed have sizes at which it works."""
        tuples = ((name, node.items) for name, node in nodes.items() if isinstance(node, Items))
        nodes = {**nodes, **{f"{name}[{n}]": x for name, xs in tuples for n, x in enumerate(xs)}}
        for name, shape in shapes.items():
            for pattern in (array.pattern for array in array_nodes(nodes.get(name, ANYTHING))):
                if pattern.dtypes.allows("int64") or not pattern.fits_rank(len(shape)):
                    continue
                ends = zip(pattern.axes[::-1], shape[::-1], strict=False)
                for place, (axis, size) in enumerate(ends):
                    if axis.variadic:
                        break
                    if axis.size and axis.size.name:
                        (self._inner if place else self._observed).setdefault(axis.size.name, size)

    def observed(self, space: SizeSpace) -> list[Sizes]:
        """The last axes, and then also those that have the size of a setting, as heads do."""
        last = {name: size for name, size in self._observed.items() if name in space.names}
        inner = {
            name: size
            for name, size in self._inner.items()
            if name in space.names and size in self._named
            if self._may_be(name, size, space.fixed, is_told=True)
        }
        return [sizes for sizes in (last, inner and inner | last) if sizes]

    def after(self, failure: Finding, sizes: Sizes, space: SizeSpace) -> list[Sizes]:
        """Those whose numbers the error names come first."""
        told = {
            int(n) for n in re.findall(r"\b\d{1,9}\b", " ".join([failure.message, *failure.notes]))
        }
        guesses = [
            {name: size}
            for size in dict.fromkeys([*self._of_weights, *self._named])
            for name in space.names
            if size > 1
            and self._may_be(name, size, space.fixed, is_told={size, sizes[name]} <= told)
        ]
        guesses.sort(
            key=lambda guess: -sum((n in told) + (sizes[k] in told) for k, n in guess.items())
        )
        constants = {name: size for name, size in self._constants.items() if name in space.names}
        runs = {axis.run or ANY_RUN for p in self._patterns for axis in p.axes if axis.variadic}
        by_runs = [{name: run} for name in sorted(runs - space.fixed.keys()) for run in self._runs]
        return [guess for guess in (constants, *guesses) if guess][:_MAX_GUESSES] + by_runs

    def _may_be(self, name: str, size: int, fixed: Sizes, *, is_told: bool) -> bool:
        """A batch or a length that took the size of a neighbouring axis would hide their swap."""
        is_feature = False
        for pattern in self._patterns:
            names = [axis.size and axis.size.name for axis in pattern.axes]
            if name in names:
                alike = sum(fixed.get(other or "") == size for other in set(names))
                if alike and (alike >= self._named[size] or names[0] == name):
                    return False
                is_float = not pattern.dtypes.allows("int64")
                is_feature |= is_float and name in (names[-1], names[1 if len(names) == 4 else -1])
                is_feature |= is_told and is_float and names.index(name) > 1
        return is_feature and (is_told or size in self._of_weights)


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
