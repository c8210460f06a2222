"""The arrays that each of the user's functions takes and returns, for `shapes --annotate`."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from itertools import chain, count
from types import CodeType
from typing import Any

from shapespec.contracts.nodes import array_nodes
from shapespec.contracts.signature import Contract
from shapespec.core.trees import is_array
from shapespec.run.axes.arguments import constructor_fields, plain_values, sizes_in
from shapespec.run.axes.sightings import AxisNames, Sighting, Sightings

RESULT = "return"
_MAX_CALLS = 48  # of one function
_MAX_ITEMS = 8
_MIN_TOLD_APART = 8  # a smaller batch often has the size of some setting
_OTHER = "other"  # stands for a value that is neither an array nor None
_NAME = re.compile(r"[A-Za-z_]\w*")


@dataclass(eq=False)
class Construction:
    """What an object was built with."""

    sizes: dict[str, int]
    plain: dict[str, Any]
    file: str
    is_whole: bool  # `plain` has all its arguments but None


Constructions = dict[tuple[int, str], Construction]  # by an object's id and the constructor's class


@dataclass(eq=False)
class SeenCall:
    # By parameter: a sighting, None or `_OTHER`. Or a tuple of those.
    values: dict[str, Any]
    sizes: dict[str, int]  # the whole numbers among its arguments and their settings
    plain: dict[str, Any]
    built: Construction | None  # of its `self`
    objects: dict[str, tuple[str, str, dict[str, Any]]]  # the file, class and arguments of others

    def arrays(self) -> Iterator[tuple[tuple[str, int], Sighting]]:
        for name, value in self.values.items():
            for place, item in enumerate(value if isinstance(value, tuple) else [value]):
                if isinstance(item, Sighting):
                    yield (name, place), item


@dataclass(eq=False)
class SeenFunction:
    code: CodeType
    line: int
    declared: Mapping[str, AxisNames]
    constructions: Constructions
    is_in_script: bool
    calls: list[SeenCall] = field(default_factory=list)
    # The dataclasses that a constructor was given. With them, `shapespec check` can build it.
    _settings: dict[str, set[str | None]] = field(default_factory=dict)
    _counts: dict[object, int] = field(default_factory=dict)

    def enter(
        self, variables: Mapping[str, object], module: Mapping[str, object], sightings: Sightings
    ) -> SeenCall | None:
        """A few calls are kept for each set of shapes, since only some of them get names."""
        names = self.code.co_varnames[: self.code.co_argcount + self.code.co_kwonlyargcount]
        given = {name: variables.get(name) for name in names}
        built = self._construction(given)
        key = tuple(tuple(x.shape) if is_array(x) else x is None for x in given.values())  # type: ignore[attr-defined]
        if len(self.calls) >= _MAX_CALLS or self._counts.get(key, 0) >= _MAX_CALLS // 8:
            for name in self.declared.keys() & given.keys():
                self._seen(name, given[name], sightings)
            return None
        self._counts[key] = self._counts.get(key, 0) + 1
        values = {name: self._seen(name, value, sightings) for name, value in given.items()}
        if self._is_constructor:
            for name, value in list(given.items())[1:]:
                cls = type(value)
                is_beside = is_dataclass(cls) and module.get(cls.__qualname__) is cls
                self._settings.setdefault(name, set()).add(cls.__name__ if is_beside else None)
        sizes = sizes_in(given)
        sizes |= {k: n for k, n in (built.sizes if built else {}).items() if k not in sizes}
        # A constructor's arguments are in `built`. A text may be a sample of the data.
        passed = [] if self._is_constructor else list(given.items())[bool(self._owner) :]
        plain = plain_values({name: value for name, value in passed if type(value) is not str})
        objects = {
            name: (made.file, kind, made.plain)
            for name, value in passed
            if (made := self.constructions.get((id(value), kind := type(value).__qualname__)))
            and made.is_whole
        }
        self.calls.append(SeenCall(values, sizes, plain, built, objects))
        return self.calls[-1]

    @property
    def _is_constructor(self) -> bool:
        return self.code.co_name == "__init__"

    @property
    def _owner(self) -> str:
        """The name of a method's class."""
        owner = self.code.co_qualname.rpartition(".")[0]
        return "" if "<locals>" in owner else owner

    def _construction(self, given: Mapping[str, object]) -> Construction | None:
        if not self._owner or not given:
            return None
        (_, subject), *arguments = given.items()
        key = id(subject), self._owner
        if passed := dict(arguments) if self._is_constructor else constructor_fields(subject):
            plain, file = plain_values(passed), self.code.co_filename
            is_whole = all(name in plain or value is None for name, value in passed.items())
            self.constructions[key] = Construction(sizes_in(passed), plain, file, is_whole)
        return self.constructions.get(key)

    def leave(self, call: SeenCall, result: object, sightings: Sightings) -> None:
        call.values[RESULT] = self._seen(RESULT, result, sightings)

    def _seen(self, name: str, value: object, sightings: Sightings) -> object:
        if name and type(value) is tuple and 0 < len(value) <= _MAX_ITEMS:
            return tuple(self._seen("", item, sightings) for item in value)
        if not is_array(value):
            return None if value is None else _OTHER
        seen = sightings.of(value)
        if len(declared := self.declared.get(name, ())) == len(seen.shape):
            seen.declared = declared
        return seen

    def described(self) -> dict[str, Any] | None:
        """Each array is a framework, a family of dtypes and dims; each value a list of choices."""
        calls = self.calls
        places = defaultdict[tuple[str, int], dict[int, Sighting]](dict)
        for number, call in enumerate(calls):
            for place, seen in call.arrays():
                places[place][number] = seen
        dims, specs = _Dims(calls), {}
        # JAX converts the NumPy arrays that such a function gets.
        is_jax = any(x.framework == "jax" for found in places.values() for x in found.values())
        for place, found in places.items():
            dtypes = {x.dtype for x in found.values()}
            forms = {(_family(x.dtype, dtypes), len(x.shape)) for x in found.values()}
            frameworks = {x.framework for x in found.values()}
            if len(forms) == 1 and all(type(n) is int for x in found.values() for n in x.shape):
                family, rank = forms.pop()
                axes = [dims.name(found, n, is_result=place[0] == RESULT) for n in range(rank)]
                framework = "jax" if is_jax and frameworks <= {"jax", "numpy"} else frameworks.pop()
                if family and framework and (framework == "jax" or not frameworks):
                    specs[place] = framework, family, axes
        values = {name: _choices(name, calls, specs) for name, _ in specs}
        values |= {
            name: next(iter(one))
            for name, one in self._settings.items()
            if len(one) == 1 and all(one)
        }
        if self.code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
            values.pop(RESULT, None)
        if not (values := {name: value for name, value in values.items() if value}):
            return None
        first = calls[0]
        return {
            "file": self.code.co_filename,
            "line": self.line,
            "name": self.code.co_name,
            "qualname": self.code.co_qualname,
            "owner": self._owner,
            "is_in_script": self.is_in_script,
            "values": values,
            "declared": list(self.declared),
            "seen_none": [n for call in calls for n, value in call.values.items() if value is None],
            # With these, `shapespec check` can repeat the first call.
            "built_with": first.built.plain if first.built else {},
            "passed": first.plain,
            "objects": first.objects,
            "sizes": dims.of_arguments(),
        }


def declared_names(code: CodeType, module: Mapping[str, Any]) -> dict[str, AxisNames]:
    """The names in a function's specs, if it can be found from its module."""
    first, *rest = code.co_qualname.split(".")
    function = module.get(first)
    for name in rest:
        function = inspect.getattr_static(function, name, None)
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function) or not function.__annotations__:
        return {}
    contract, found = Contract(function, {}), {}
    for name, node in (contract.parameters | {RESULT: contract.result}).items():
        arrays = list(array_nodes(node))
        if len(arrays) == 1 and not any(axis.variadic for axis in arrays[0].pattern.axes):
            texts = (str(axis) for axis in arrays[0].pattern.axes)
            found[name] = tuple(t if t.isidentifier() and t != "_" else None for t in texts)
    return found


def _family(dtype: str, seen: set[str]) -> str | None:
    if seen == {dtype} and dtype.startswith("uint"):  # pixels and keys, for which no int will do
        return dtype
    return next((family for family in ("float", "int", "bool", "complex") if family in dtype), None)


def _choices(name: str, calls: list[SeenCall], specs: Mapping[tuple[str, int], object]) -> Any:
    def choices(place: int, values: list[object]) -> list[object] | None:
        if _OTHER in values or (name, place) not in specs:
            return None
        return [specs[name, place], *[None] * (None in values)]

    values = [call.values[name] for call in calls if name in call.values]
    lengths = {len(value) if isinstance(value, tuple) else None for value in values}
    if lengths == {None}:
        return choices(0, values)
    if len(lengths) > 1:
        return None
    return {"tuple": [choices(n, list(items)) for n, items in enumerate(zip(*values, strict=True))]}


class _Dims:
    """The names of one function's axes."""

    def __init__(self, calls: list[SeenCall]) -> None:
        self._calls = calls
        self._sizes: dict[str, dict[int, int]] = {}  # of each name, by call
        self._followed: set[str] = set()  # the names that a pass has given
        self._of_arguments: set[str] = set()

    def name(self, found: Mapping[int, Sighting], axis: int, *, is_result: bool) -> str:
        name = self._name(found, axis, is_first=not axis and not is_result)
        self._of_arguments.update([] if is_result else [name])
        return name

    def _name(self, found: Mapping[int, Sighting], axis: int, *, is_first: bool) -> str:
        sizes = {number: seen.shape[axis] for number, seen in found.items()}
        told = {(x.declared or x.names)[axis] for x in found.values() if x.is_named or x.declared}
        told.discard(None)
        if len(told) == 1 and (text := told.pop()) and (name := self._followed_name(text, sizes)):
            return name
        if set(sizes.values()) == {1}:
            return "1"
        for taken, known in self._sizes.items():
            is_free = taken not in self._followed or not any(x.is_named for x in found.values())
            if is_free and sizes.items() <= known.items():
                return taken
        is_by_chance = is_first and max(sizes.values()) < _MIN_TOLD_APART
        if is_by_chance or (name := self._setting(sizes)) is None:
            name = self._new(is_first=is_first)
        self._sizes[name] = sizes
        return name

    def of_arguments(self) -> dict[str, int]:
        """Their sizes in the first call, without the batch's, which no code should need."""
        own = (name for name in self._sizes if name in self._of_arguments and name != "B")
        return {name: self._sizes[name][0] for name in own if 0 in self._sizes[name]}

    def _followed_name(self, text: str, sizes: dict[int, int]) -> str | None:
        if text.isidentifier():
            known = self._sizes.setdefault(text, {})
            if any(known.get(number, size) != size for number, size in sizes.items()):
                return None
            known |= sizes
            self._followed.add(text)
            return text
        has_number = re.search(r"(^|\*)\d", text)  # which would tie the spec to today's settings
        return None if has_number or not set(_NAME.findall(text)) <= self._followed else text

    def _setting(self, sizes: dict[int, int]) -> str | None:
        calls = [(self._calls[number].sizes, size) for number, size in sizes.items()]
        fitting = (n for n in calls[0][0] if all(known.get(n) == size for known, size in calls))
        return next((name for name in fitting if name not in self._sizes), None)

    def _new(self, *, is_first: bool) -> str:
        names = chain("N" * is_first, "DEFGKLM", (f"D{n}" for n in count(2)))
        taken = {*self._sizes, *self._calls[0].values, *self._calls[0].sizes}
        return next(name for name in names if name not in taken)
