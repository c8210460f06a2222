"""A contract as a tree of nodes, and its leaves.

Each node has two ways to check a value. `fits` is quick: True means that the value fits, and
False, or any error, only that `walk` has to look. `walk` is thorough, and says what is wrong.
"""

from __future__ import annotations

import numbers
import reprlib
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from shapespec.contracts import arrays
from shapespec.contracts.compiling import is_compiling
from shapespec.contracts.dtype_sets import integer_limits, name_of_dtype
from shapespec.contracts.matching import Leaf, Matcher, broadcasts_to
from shapespec.contracts.patterns import Pattern
from shapespec.core.dims import Dim
from shapespec.core.dims.expressions import Expression, Sizes
from shapespec.core.trees import is_array

# The key in `sizes` of the expressions that `fits` met before their names; see `finish`.
LATER = " later"
# Before the name of a run of axes, the key of what all its broadcast uses come to.
JOINT = "#"
_SCALARS = (bool, int, float, complex)
_NUMBER_CLASSES: dict[type, tuple[type, ...]] = {
    bool: (bool, np.bool_),
    int: (numbers.Integral, Dim),
    float: (numbers.Real, Dim),
    complex: (numbers.Complex,),
}
_MAX_REMEMBERED = 64


class Node:
    """Fits anything; the base of the nodes that don't."""

    def fits(self, value: object, sizes: Sizes) -> bool:
        return True

    def walk(self, value: object, path: str, matcher: Matcher) -> None:
        pass

    def children(self) -> Sequence[Node]:
        return ()

    def __str__(self) -> str:
        return "anything"

    def reject(self, value: object, path: str, matcher: Matcher) -> None:
        matcher.fail(path, f"expected {self}, got {describe(value)}")


ANYTHING = Node()


class Instance(Node):
    """A plain class beside the arrays, such as `None`, `str` or a placeholder."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self._accepted = _NUMBER_CLASSES.get(cls, cls)
        self._is_array_class = arrays.framework_of(cls) is not None

    def fits(self, value: Any, sizes: Sizes) -> bool:
        if type(value) is self.cls or isinstance(value, self._accepted):
            return True
        if self.cls in _NUMBER_CLASSES:  # a tracer turns numbers into arrays
            return type(value).__name__ in ("SymInt", "_DimExpr") or (
                is_array(value) and value.shape == ()
            )
        return (
            self._is_array_class
            and is_array(value)
            and arrays.fits_class(value, self.cls, exact=False)
        )

    def walk(self, value: object, path: str, matcher: Matcher) -> None:
        if not self.fits(value, {}):
            self.reject(value, path, matcher)

    def __str__(self) -> str:
        return "None" if self.cls is type(None) else self.cls.__name__


class OneOf(Node):
    """A `Literal`."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = tuple(values)

    def fits(self, value: object, sizes: Sizes) -> bool:
        return any(isinstance(value, type(option)) and value == option for option in self.values)

    def walk(self, value: object, path: str, matcher: Matcher) -> None:
        if not self.fits(value, {}):
            self.reject(value, path, matcher)

    def __str__(self) -> str:
        return " | ".join(map(repr, self.values))


class ArrayNode(Node):
    """One array. Another library's annotation may be `strict`: only its exact array class fits,
    no Python number does, and a name refers to an argument only in braces."""

    def __init__(self, pattern: Pattern, cls: type | None = None, *, strict: bool = False) -> None:
        self.pattern, self.cls, self.strict = pattern, cls, strict
        self.framework = None if cls is None else arrays.framework_of(cls)
        # The classes and dtypes that are known to fit; `walk` adds to them.
        self._classes: set[type] = set()
        self._dtypes: set[Any] = set()
        self._add_torch_types()
        axes = pattern.axes
        self._rank, self._star = len(axes), pattern.variadic_index
        names = [axis.size.name if axis.size and not axis.broadcast else None for axis in axes]
        self._names = names
        self._only_names = all(names) and not pattern.conditions
        self._only_names &= not pattern.has_range and not pattern.device
        self._is_ordinary = not (pattern.has_range or pattern.device or pattern.conditions)
        # For each single axis that says something: its index, from the end if a run comes before.
        self._steps = [
            (at - len(axes) * (self._star is not None and at > self._star), *_step_of(axis))
            for at, axis in enumerate(axes)
            if axis.size is not None
        ]
        run = None if self._star is None else axes[self._star]
        self._run = (run.run, f"{JOINT}{run.run}", run.broadcast) if run and run.run else None

    def _add_torch_types(self) -> None:
        """Accept torch's classes and dtypes up front: `torch.compile` can't trace `walk`."""
        torch = sys.modules.get("torch")
        if not hasattr(torch, "nn") or torch is None:
            return
        classes = (torch.Tensor, torch.nn.Parameter)
        self._classes.update(c for c in classes if self.cls is None or issubclass(c, self.cls))
        if self._classes:
            known = arrays.torch_dtypes()
            self._dtypes.update(dtype for dtype, name in known if self.pattern.dtypes.allows(name))

    def fits(self, value: Any, sizes: Sizes) -> bool:
        if type(value) not in self._classes or value.dtype not in self._dtypes:
            return False
        shape = value.shape
        if not self._only_names:
            return self._fits_further(value, shape, sizes)
        if len(shape) != self._rank:
            return False
        index = 0
        for name in self._names:  # twice as fast as `zip`
            size = shape[index]
            if sizes.setdefault(name, size) != size:  # type: ignore[arg-type]
                return False
            index += 1  # noqa: SIM113
        return True

    def _fits_further(self, value: object, shape: Any, sizes: Sizes) -> bool:
        extra, star = len(shape) - self._rank, self._star
        if extra != 0 and (star is None or extra < -1):
            return False
        if self._run is not None and star is not None:
            name, joint, broadcasts = self._run
            run = tuple(shape[star : star + extra + 1])
            if not broadcasts:
                if sizes.setdefault(name, run) != run:
                    return False
            elif sizes.setdefault(joint, run) != run and not is_compiling():
                sizes[joint] = _plain_broadcast(sizes[joint], run)
            both = joint in sizes and name in sizes and sizes[joint] != sizes[name]
            if both and not is_compiling() and not broadcasts_to(sizes[joint], sizes[name]):
                return False
        for index, axis_name, offset, expression, broadcasts in self._steps:
            size = shape[index]
            if broadcasts and size == 1:
                continue
            if axis_name is not None:
                if offset:
                    size = size - offset
                    if size < 0:
                        return False
                if sizes.setdefault(axis_name, size) != size:
                    return False
            elif all([name in sizes for name in expression.names]):  # noqa: C419
                if expression.evaluate(sizes) != size:
                    return False
            else:
                sizes[LATER] = (*sizes.get(LATER, ()), (expression, size))
        return self._is_ordinary or self._fits_clauses(value, sizes)

    def _fits_clauses(self, value: Any, sizes: Sizes) -> bool:
        pattern = self.pattern
        if pattern.has_range and not is_compiling() and not _is_in_range(value, pattern, sizes):
            return False
        if pattern.device and not arrays.fits_device(arrays.device_of(value), pattern.device):
            return False
        for condition in pattern.conditions:
            sizes[LATER] = (*sizes.get(LATER, ()), (condition, True))
        return True

    def walk(self, value: Any, path: str, matcher: Matcher) -> None:
        pattern = self.pattern
        number = isinstance(value, (*_SCALARS, Dim)) and not isinstance(value, np.generic)
        number = number and self.cls in (None, *_SCALARS) and not self.strict
        if not number and not is_array(value):
            return self.reject(value, path, matcher)
        leaf, reasons = Leaf(path, pattern, describe(value)), []
        shape = () if number else tuple(value.shape)
        if number:
            if not pattern.dtypes.allows_scalar(value):
                reasons.append(f"it is not {pattern.dtypes!s}")
        else:
            reasons += list(self._class_and_dtype_problems(value))  # older compilers need a list
        if pattern.fits_rank(len(shape)):
            matcher.require_shape(leaf, shape)
        else:
            least = "" if self._star is None else "at least "
            reasons.append(f"its rank is {len(shape)}, not {least}{self._rank - bool(least)}")
        if pattern.device:
            device = arrays.device_of(value)
            if not arrays.fits_device(device, pattern.device):
                reasons.append(f"it is on {device}")
        if reasons:
            matcher.mismatches.append(leaf.mismatch("; ".join(reasons)))
        elif pattern.has_range:
            matcher.require_range(leaf, value)

    def _class_and_dtype_problems(self, value: Any) -> Iterator[str]:
        cls = None if self.cls in _SCALARS else self.cls
        if cls is not None and not arrays.fits_class(value, cls, exact=self.strict):
            yield f"it is a {arrays.class_name(type(value))}, not a {arrays.class_name(cls)}"
        # Comparing the dims of our own abstract arrays takes more care than `fits` has.
        elif not type(value).__module__.startswith(("shapespec.shapes.", "shapespec.run.")):
            _remember(self._classes, type(value))
        name = name_of_dtype(value.dtype)
        if self.pattern.dtypes.allows(name):
            _remember(self._dtypes, value.dtype)
        else:
            yield f"its dtype is {name}, not {self.pattern.dtypes!s}"

    def __str__(self) -> str:
        return str(self.pattern)


def _is_in_range(array: Any, pattern: Pattern, sizes: Sizes) -> bool:
    """Only for integers, and ends that are known by now and that their dtype can hold."""
    limits = _limits_of(array.dtype)
    if limits is None or arrays.drawn_tests:
        return False
    low = limits[0] if pattern.low is None else pattern.low.evaluate(sizes)
    high = limits[1] if pattern.high is None else pattern.high.evaluate(sizes)
    if type(low) is not int or type(high) is not int or not limits[0] <= low <= high <= limits[1]:
        return False
    found = arrays.value_range(array)
    return found is None or bool(low <= found[0] and found[1] <= high)


@lru_cache(maxsize=_MAX_REMEMBERED)
def _limits_of(dtype: object) -> tuple[int, int] | None:
    return integer_limits(name_of_dtype(dtype))


def _step_of(axis: Any) -> tuple[str | None, int | None, Expression, bool]:
    """The name that an axis binds, if it is a name or a name plus a number, and that number."""
    size = axis.size
    binds = size.name or size.offset is not None
    return size.names[0] if binds else None, size.offset, size, axis.broadcast


def _plain_broadcast(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...]:
    """Raises where they don't broadcast, which sends the value to the thorough check."""
    a, b = (a, b) if len(a) >= len(b) else (b, a)
    joint, at = list(a), len(a) - len(b)
    for size in b:
        if joint[at] == 1:
            joint[at] = size
        elif size != 1 and size != joint[at]:
            raise ValueError
        at += 1
    return tuple(joint)


def finish(sizes: Sizes) -> bool:
    """Check the expressions that `fits` put off until their names were bound."""
    later: tuple[tuple[Expression, Any], ...] = sizes.pop(LATER)
    return all([expression.evaluate(sizes) == size for expression, size in later])  # noqa: C419


def array_nodes(node: Node) -> list[ArrayNode]:
    """The arrays in a contract, which may be recursive."""
    seen, pending, found = {id(node)}, [node], []
    while pending:
        current = pending.pop()
        if isinstance(current, ArrayNode):
            found.append(current)
        fresh = [child for child in current.children() if id(child) not in seen]
        seen.update(map(id, fresh))
        pending += reversed(fresh)
    return found


def describe(value: Any) -> str:
    if is_array(value):
        return f"{name_of_dtype(value.dtype)}[{', '.join(map(str, value.shape))}]"
    if value is None:
        return "None"
    if type(value) in (*_SCALARS, str):
        return f"the {type(value).__name__} {reprlib.repr(value)}"
    if type(value) in (list, tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return f"a value of type {type(value).__name__}"


def _remember(known: set[Any], item: object) -> None:
    if len(known) < _MAX_REMEMBERED and type(item).__hash__ is not None:
        known.add(item)
