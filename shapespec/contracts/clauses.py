"""Reading the clauses of a spec. The sizes in them are read by `core.dims`.

spec    = pattern ("|" pattern)*
pattern = [dtype ("|" dtype)*] "[" axes "]" ["in" low..high] ["on" device] ["where" conditions]
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from shapespec.contracts.dtype_sets import DTypeSet, dtype_set, member_name
from shapespec.contracts.errors import SpecSyntaxError
from shapespec.contracts.patterns import Axis, Pattern
from shapespec.core.dims.expressions import Expression, parse_expression
from shapespec.core.dims.parser import DimSyntaxError
from shapespec.core.errors import SpecTypeError
from shapespec.core.struct import MAX_RANK

MAX_LENGTH = 2000
_DEVICES = ("cpu", "cuda", "tpu", "mps", "xpu", "xla", "hpu", "npu", "meta")
_CLAUSE = re.compile(r"\b(in|on|where)\b")
_DEVICE = re.compile(r"([a-z]+)(:\d+)?")
_TIME_UNIT = re.compile(r"(datetime|timedelta)64\[\w+\](?=\s*[\[|])")
_CONTEXT = 40

_Span = tuple[int, int]


@lru_cache(maxsize=4096)
def parse_spec(text: str) -> tuple[Pattern, ...]:
    if len(text) > MAX_LENGTH:
        raise SpecSyntaxError(f"a spec has at most {MAX_LENGTH} characters, got {len(text):,}")
    try:
        return tuple(_Clauses(text).patterns())
    except SpecSyntaxError as error:
        start = max(0, error.offset - _CONTEXT)
        shown = "".join(c if c.isprintable() else " " for c in text[start : start + 3 * _CONTEXT])
        pointer = " " * (error.offset - start) + "^"
        raise SpecSyntaxError(f"bad spec: {error}\n  {shown}\n  {pointer}", error.offset) from None


class _Clauses:
    def __init__(self, text: str) -> None:
        self.text = text
        # The brackets of `datetime64[s]` are not a shape's.
        self.masked = _TIME_UNIT.sub(lambda match: "x" * len(match[0]), text)

    def patterns(self) -> Iterator[Pattern]:
        start = 0
        while start <= len(self.text):
            opening, closing = self.masked.find("[", start), self.masked.find("]", start)
            if opening < 0:
                raise SpecSyntaxError(
                    "the shape is missing; write float32[B, T], float32[] for a scalar, "
                    "or float32[...] for any shape",
                    len(self.text),
                )
            if closing < opening:
                problem = "this '[' is never closed" if closing < 0 else "this ']' closes nothing"
                raise SpecSyntaxError(problem, opening if closing < 0 else closing)
            end = (self.masked + "|").index("|", closing)
            pattern = self._shape(self._dtypes(start, opening), opening + 1, closing)
            yield self._clauses(pattern, closing + 1, end)
            start = end + 1

    def _dtypes(self, start: int, end: int) -> DTypeSet:
        start, end = self._trimmed(start, end)
        if start == end:
            return DTypeSet(("any",))
        if self.text[start] + self.text[end - 1] in ("()", "{}"):
            start, end = start + 1, end - 1
        names = []
        for first, last in self._split(start, end, "|"):
            try:
                names.append(member_name(self.text[first:last]))
            except SpecTypeError as error:
                raise SpecSyntaxError(str(error), first) from None
        return dtype_set(names)

    def _shape(self, dtypes: DTypeSet, start: int, end: int) -> Pattern:
        spans = self._split(start, end, ",")
        if spans[-1][0] == spans[-1][1]:  # a scalar, or a trailing comma
            spans.pop()
        if len(spans) > MAX_RANK:
            raise SpecSyntaxError(f"a shape has at most {MAX_RANK} axes", spans[MAX_RANK][0])
        axes: list[Axis] = []
        conditions: list[Expression] = []
        for first, last in spans:
            axis = self._axis(first, last)
            if axis.variadic and any(other.variadic for other in axes):
                raise SpecSyntaxError("a shape has at most one '...' or '*name'", first)
            if axis.size is not None and axis.size.is_condition:
                conditions.append(axis.size)
                axis = replace(axis, size=parse_expression(axis.size.names[0]))
            axes.append(axis)
        return Pattern(dtypes, tuple(axes), tuple(conditions))

    def _axis(self, start: int, end: int) -> Axis:
        word = self.text[start:end]
        if word in ("...", "…", "*", "*_"):
            return Axis(variadic=True)
        if word in ("_", "?", "None"):
            return Axis()
        broadcast = word.startswith(("#", "*#"))
        word = word.replace("#", "", broadcast)
        if word.startswith(("*", "...")) or word.endswith("..."):
            name = word.removeprefix("*") if word[0] == "*" else word.replace("...", "", 1)
            if not name.isidentifier():
                raise SpecSyntaxError("a run of axes is written '...' or '*name'", start)
            return Axis(variadic=True, run=f"*{name}", broadcast=broadcast)
        size = self._expression(start + broadcast, end)
        if not size.names and (size.is_condition or size.evaluate({}) < 0):
            raise SpecSyntaxError("this is not a size; '_' stands for any", start)
        return Axis(size, broadcast=broadcast)

    def _clauses(self, pattern: Pattern, start: int, end: int) -> Pattern:
        start, end = self._trimmed(start, end)
        seen = set()
        while start < end:
            keyword = _CLAUSE.match(self.text, start, end)
            if keyword is None:
                raise SpecSyntaxError(
                    "after the shape come 'in LOW..HIGH', 'on DEVICE' or 'where CONDITION'", start
                )
            if keyword[1] in seen:
                raise SpecSyntaxError(f"'{keyword[1]}' is given twice", start)
            seen.add(keyword[1])
            following = _CLAUSE.search(self.text, keyword.end(), end)
            start = following.start() if following else end
            span = self._trimmed(keyword.end(), start)
            read = {"in": self._range, "on": self._device, "where": self._conditions}[keyword[1]]
            pattern = read(pattern, *span)
        return pattern

    def _range(self, pattern: Pattern, start: int, end: int) -> Pattern:
        dots = self.text.find("..", start, end)
        if dots < 0 or end - start == 2 or self.text.startswith("...", dots):
            raise SpecSyntaxError("a range is written 0..V-1, 0.. or ..1, ends included", start)
        low, high = (
            self._expression(first, last, floats=True) if first < last else None
            for first, last in (self._trimmed(start, dots), self._trimmed(dots + 2, end))
        )
        if any(bound and bound.is_condition for bound in (low, high)):
            raise SpecSyntaxError("an end of a range is a number, not a condition", start)
        if low and high and not low.names + high.names and low.evaluate({}) > high.evaluate({}):
            raise SpecSyntaxError("this range is empty", start)
        return replace(pattern, low=low, high=high)

    def _device(self, pattern: Pattern, start: int, end: int) -> Pattern:
        device = self.text[start:end].lower().replace("gpu", "cuda")
        match = _DEVICE.fullmatch(device)
        if match is None or match[1] not in _DEVICES:
            raise SpecSyntaxError(f"a device is one of {', '.join(_DEVICES)}, as in cuda:0", start)
        return replace(pattern, device=device)

    def _conditions(self, pattern: Pattern, start: int, end: int) -> Pattern:
        conditions = list(pattern.conditions)
        for first, last in self._split(start, end, ","):
            conditions.append(self._expression(first, last))
            if not conditions[-1].is_condition or not conditions[-1].names:
                raise SpecSyntaxError("a condition compares dims, as in T % 8 == 0", first)
        return replace(pattern, conditions=tuple(conditions))

    def _expression(self, start: int, end: int, *, floats: bool = False) -> Expression:
        try:
            expression = parse_expression(self.text[start:end], floats=floats)
            if not expression.names:
                expression.evaluate({})
        except DimSyntaxError as error:
            raise SpecSyntaxError(str(error), start + error.offset) from None
        except ArithmeticError as error:
            raise SpecSyntaxError(str(error), start) from None
        if "_" in expression.names:
            raise SpecSyntaxError("'_' stands only for a whole axis", start)
        return expression

    def _split(self, start: int, end: int, separator: str) -> list[_Span]:
        spans, depth = [], 0
        for index in range(start, end):
            depth += (self.text[index] == "(") - (self.text[index] == ")")
            if self.text[index] == separator and depth == 0:
                spans.append(self._trimmed(start, index))
                start = index + 1
        return [*spans, self._trimmed(start, end)]

    def _trimmed(self, start: int, end: int) -> _Span:
        part = self.text[start:end]
        first = start + len(part) - len(part.lstrip())
        return first, first + len(part.strip())
