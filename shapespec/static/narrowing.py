"""What a failing call may have needed beyond its annotations, and the annotations that say so."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from shapespec.contracts.building import ANY_RUN
from shapespec.contracts.dtype_sets import DTypeSet
from shapespec.contracts.nodes import ArrayNode, Node, array_nodes
from shapespec.contracts.patterns import Pattern
from shapespec.core.dims.expressions import Sizes, parse_expression
from shapespec.report.findings import Finding
from shapespec.static.arguments import Arguments
from shapespec.static.outcomes import sizes_text
from shapespec.static.refusals import is_refusal
from shapespec.static.sizes import Ties, unnamed_axis

_MAX_GUESSES = 8  # of each kind
_USUAL_WIDTHS = (3, 2, 4, 1)
_RESULT = re.compile(r"^  (return\S*): expected .*, got (\w+)\[([\d, ]*)\]", re.MULTILINE)


@dataclass(frozen=True)
class Narrowing:
    """Sizes for dims that the annotations leave free, or dims that follow from other ones.

    Code that works only there has a loose annotation, or else a fault that these sizes hide.
    """

    sizes: Sizes = field(default_factory=dict)
    equal: Mapping[str, str] = field(default_factory=dict)  # such as {"steps": "length-1"}
    is_tied: bool = False  # the object has these sizes under these names, so nothing is wrong
    is_plausible: bool = True  # as a width is; a length that must equal the heads is not

    def __or__(self, other: Narrowing) -> Narrowing:
        if other.is_tied:
            return self
        both = self.is_plausible and other.is_plausible
        return Narrowing(self.sizes | other.sizes, {**self.equal, **other.equal}, False, both)

    def __bool__(self) -> bool:
        return bool(self.sizes or self.equal)

    def __str__(self) -> str:
        parts = [sizes_text(self.sizes), *(f"{a}={b}" for a, b in self.equal.items())]
        return ", ".join(filter(None, parts))

    def conditions(self) -> Pattern:
        equations = (parse_expression(f"{a}=={b}") for a, b in self.equal.items())
        return Pattern(DTypeSet(("any",)), (), tuple(equations))

    def advice(self, parameters: Mapping[str, Node], *, is_enough: bool) -> str:
        if not self.is_plausible:
            return f"it works only where {self}, so an axis is likely swapped or missing"
        changed = [
            f"{name}: {self._spelt(array)}"
            for name, node in parameters.items()
            for array in array_nodes(node)
            if self._spelt(array) != Narrowing()._spelt(array)
        ]
        named = {name: size for name, size in self.sizes.items() if name.isidentifier()}
        setting = f"; or give {sizes_text(named).replace('=', ' = ')} in the settings" * bool(named)
        effect = "would hold" if is_enough else "would get further"
        listed = ", ".join(list(dict.fromkeys(changed))[:4])
        return (
            f"the annotation is loose, as the code needs {self}. This {effect}: {listed}{setting}"
        )

    def _spelt(self, array: ArrayNode) -> str:
        words: list[str] = []
        known = {**self.sizes, **self.equal}
        for place, axis in enumerate(array.pattern.axes):
            run = axis.run or ANY_RUN
            size = self.sizes.get(unnamed_axis(array.pattern, place) or "")
            if axis.variadic and run in self.sizes:
                words += map(str, self.sizes[run])
            else:
                text = str(axis if size is None else size)
                text = re.sub(r"\*?\w+", lambda m: str(known.get(m[0], m[0])), text)
                is_number = re.fullmatch(r"[\d+*()-]+", text)
                words.append(str(parse_expression(text).evaluate({})) if is_number else text)
        if not array.strict:
            return f"{array.pattern.dtypes}[{', '.join(words)}]"
        cls = getattr(array.cls, "__name__", "Any").rpartition(".")[2]
        family = str(array.pattern.dtypes).replace("any", "shaped").capitalize()
        return f'{family.replace("Ui", "UI").replace("Bf", "BF")}[{cls}, "{" ".join(words)}"]'


def guesses(
    failure: Finding, plan: Arguments, free: Sequence[str], ties: Ties
) -> Iterator[Narrowing]:
    """The likeliest first. `free` are the dims and runs that nothing has fixed."""
    patterns, sizes = [pattern for _, pattern in plan.paths], plan.sizes
    words = " ".join([failure.message, *failure.notes])
    told = list(dict.fromkeys(int(n) for n in re.findall(r"(?<![\w.:])\d{1,6}\b", words)))
    dims = [name for name in free if name[0] != "*"]
    suspects = [name for name in dims if {sizes[name], sizes[name] - 1} & {*told}]
    suspects = suspects or dims * is_refusal(failure)

    def likeliest(pairs: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
        new = (pair for pair in dict.fromkeys(pairs) if sizes.get(pair[0]) != pair[1])
        ranked = sorted(new, key=lambda p: -(p[1] in told) - (sizes.get(p[0]) in told))
        return ranked[:_MAX_GUESSES]

    tied = likeliest((name, size) for name in dims for size in ties.sizes_of(name))
    if len(dict(tied)) > 1:
        yield Narrowing(dict(reversed(tied)), is_tied=True)
    yield from (Narrowing({name: size}, is_tied=True) for name, size in tied)

    unnamed = {unnamed_axis(p, n) for p in patterns for n in range(len(p.axes))} - sizes.keys()
    # What we chose ourselves may not go together: the sizes of `_`, and the lengths of lists.
    if len(unnamed - {None}) > 1:
        yield Narrowing(dict.fromkeys(sorted(filter(None, unnamed)), 6), is_tied=True)
    for name, length in likeliest(itertools.product(suspects, plan.lengths & {*told})):
        yield Narrowing({name: length}, is_tied=True)

    widths = [name for name in dims if _is_width(name, patterns)] + sorted(filter(None, unnamed))
    held = [size for size in ties.held if size > 1]
    for name, size in likeliest(itertools.product(widths, held))[: None if told else 2]:
        yield Narrowing({name: size})

    pairs = [pair for pair in itertools.permutations(suspects, 2) if "".join(pair).isidentifier()]
    pairs.sort(key=lambda pair: _share_an_array(pair[0], pair[1], patterns))
    equal = [(a, b, "") for a, b in pairs if dims.index(a) > dims.index(b)][:_MAX_GUESSES]
    apart = [(a, b, "-1") for a, b in pairs if not _share_an_array(a, b, patterns)]
    for a, b, offset in equal + apart[: _MAX_GUESSES // 2]:
        yield Narrowing(equal={a: b + offset}, is_plausible=not _share_an_array(a, b, patterns))

    numbers = [n for n in (*told, *_USUAL_WIDTHS) if n > 1 and n not in sizes.values()]
    named = [name for name in widths if name in suspects or name not in dims]
    for name, size in likeliest(itertools.product(named, [*numbers, 3])):
        yield Narrowing({name: size}) if size not in held else Narrowing()
    others = [name for name in suspects if name not in widths]
    for name, size in likeliest(itertools.product(others, [n for n in held if n in told])):
        yield Narrowing({name: size}, is_plausible=False)

    for name in (name for name in free if name[0] == "*"):
        yield from (Narrowing({name: run}) for run in (*ties.runs, (3, 5)))
        yield Narrowing({name: ()}, is_plausible=False)


def with_observed_result(failure: Finding, sizes: Sizes) -> Finding:
    """Add the annotation that a wrong result would fit, if the sizes tell each of its axes."""
    names = {size: name for name, size in sizes.items() if type(size) is int}
    if failure.help or len(names) < sum(type(size) is int for size in sizes.values()):
        return failure
    names = {n + k: f"{name}{k:+}" for k in (-1, 1) for n, name in names.items()} | names
    literals = re.findall(r"expected \w+\[(.*?)\], got", failure.message)
    names |= {int(n): n for n in re.findall(r"(?<![\w+*/-])\d+\b", " ".join(literals))}
    found = [
        f"{path}: {dtype}[{', '.join(names.get(int(n), n) for n in re.findall('[0-9]+', axes))}]"
        for path, dtype, axes in dict.fromkeys(_RESULT.findall(failure.message))
    ]
    help = f"if the code is right, this would hold for {', '.join(found[:4])}"
    return replace(failure, help=help) if found else failure


def _is_width(name: str, patterns: Sequence[Pattern]) -> bool:
    """Whether it is a last axis or the channels of floats, and never leads a larger array."""
    is_width = False
    for pattern in patterns:
        names = [axis.size.names if axis.size else () for axis in pattern.axes]
        places = [place for place, each in enumerate(names) if name in each]
        is_channel = len(names) >= 3 and len(names) - 3 in places
        if places and len(names) - 1 not in places and not is_channel and len(names) <= 3:
            return False
        is_width |= (len(names) - 1 in places or is_channel) and not pattern.dtypes.allows("bool")
    return is_width


def _share_an_array(first: str, second: str, patterns: Sequence[Pattern]) -> bool:
    return any({first, second} <= {*pattern.names} for pattern in patterns)
