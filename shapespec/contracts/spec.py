"""`Spec`: what an array must look like, for use inside `Annotated`."""

from __future__ import annotations

import builtins
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from shapespec.contracts.clauses import parse_spec
from shapespec.contracts.compiling import run_when_compiling
from shapespec.contracts.dtype_sets import FAMILIES, name_of_dtype
from shapespec.contracts.patterns import Pattern
from shapespec.core.dims import Dim, parse_dim
from shapespec.core.dims.expressions import Expression
from shapespec.core.dtypes import canonical_dtype
from shapespec.core.errors import ShapeSpecError, SpecTypeError, SpecValueError
from shapespec.core.trees import is_array

_Bound = int | float | str | None
_End = int | float | Dim | str | None


class Spec:
    """The dtype and shape that an array must have, and optionally its values and device.

    >>> Spec("int[B, T+1]", range=(0, "V-1"), device="cuda", where="T <= 2048")
    Spec('int[B, T+1] in 0..V-1 on cuda where T<=2048')

    `range` is a pair with both ends included, or a Python `range`. In place of the text,
    a `ShapeDtypeStruct` or an array gives its own shape and dtype.
    """

    __slots__ = ("_text",)

    def __init__(
        self,
        text: object,
        *,
        range: tuple[_Bound, _Bound] | builtins.range | None = None,
        device: object = None,
        where: str | list[str] | tuple[str, ...] | None = None,
    ) -> None:
        if where is not None and not isinstance(where, (str, list, tuple)):
            raise SpecTypeError(f'where is text such as "T <= 8", got a {type(where).__name__}')
        self._text = _canonical(_text_of(text), range, device, where)

    @property
    def alternatives(self) -> tuple[Spec, ...]:
        """The members of a union, or else itself. The other attributes need them to agree."""
        return tuple(Spec(str(pattern)) for pattern in patterns_of(self))

    @property
    def dtype(self) -> np.dtype[Any] | str:
        """The one dtype that fits, or else the text of a family or a choice, such as "int"."""
        members = dict.fromkeys(str(m) for p in patterns_of(self) for m in p.dtypes.members)
        text = "|".join(members)
        is_one = len(members) == 1 and text not in FAMILIES
        return canonical_dtype(text) if is_one or text == "bool" else text

    @property
    def dims(self) -> tuple[int | Dim | str, ...]:
        """Each axis's size. What is no size stays text: "...", "*batch", "_" or "#B"."""
        axes = self._shared("axes")
        return tuple(_size(a.size) if a.size and not a.broadcast else str(a) for a in axes)

    @property
    def range(self) -> tuple[_End, _End] | None:
        """The least and the greatest value. An open end is None."""
        ends = self._shared("low"), self._shared("high")
        return (ends[0] and _size(ends[0]), ends[1] and _size(ends[1])) if any(ends) else None

    @property
    def device(self) -> str | None:
        device: str | None = self._shared("device")
        return device

    def _shared(self, part: str) -> Any:
        first, *others = (getattr(pattern, part) for pattern in patterns_of(self))
        if any(other != first for other in others):
            raise SpecValueError(f"the members of {self} differ in that; ask its alternatives")
        return first

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Spec({self._text!r})"

    def __eq__(self, other: object) -> bool:
        return self._text == other._text if isinstance(other, Spec) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, (self._text,)


def _size(expression: Expression) -> Any:
    if not expression.names:
        return expression.evaluate({})
    try:
        return parse_dim(expression.text)
    except ShapeSpecError:  # such as `{self.width}` or `0.5*V`
        return expression.text


def patterns_of(spec: Spec) -> tuple[Pattern, ...]:
    """The alternatives of a spec; most have one."""
    return parse_spec(spec._text)


def spec_from_patterns(patterns: Iterable[Pattern]) -> Spec:
    return Spec(" | ".join(dict.fromkeys(map(str, patterns))))


@run_when_compiling
def _canonical(text: str, values: Any, device: object, where: object) -> str:
    patterns = parse_spec(text)
    if values is not None or device is not None or where:
        patterns = parse_spec(" | ".join(_extended(p, values, device, where) for p in patterns))
    return " | ".join(map(str, patterns))


def _text_of(source: Any) -> str:
    if isinstance(source, (str, Spec)):
        return str(source)
    if not is_array(source):
        raise SpecTypeError(
            f'a Spec is made from text such as "int32[B, T]", got {type(source).__name__}'
        )
    dtype = name_of_dtype(source.dtype)
    text = f"{'key' if dtype.startswith('key<') else dtype}[{', '.join(map(str, source.shape))}]"
    if all(isinstance(size, int) for size in source.shape):
        return text
    from shapespec.contracts.symbolic import declared_conditions

    conditions = declared_conditions(source.shape)
    return f"{text} where {', '.join(conditions)}" if conditions else text


def _extended(pattern: Pattern, values: object, device: object, where: object) -> str:
    text = str(pattern)
    if where:
        conditions = ", ".join(map(str, where)) if isinstance(where, (list, tuple)) else where
        text += f", {conditions}" if pattern.conditions else f" where {conditions}"
    if values is not None:
        text += f" in {_range_text(values)}"
    return text if device is None else f"{text} on {device}"


def _range_text(values: object) -> str:
    if isinstance(values, range):
        if values.step != 1:
            raise SpecValueError(f"a range of values has the step 1, got {values}")
        values = (values.start, values.stop - 1)
    if not isinstance(values, (tuple, list)) or len(values) != 2:
        raise SpecTypeError(f"range is a pair (lowest, highest) or a range(), got {values!r}")
    if any(isinstance(end, float) and math.isnan(end) for end in values):
        raise SpecValueError("an end of a range can't be NaN")
    return "..".join("" if end in (None, math.inf, -math.inf) else str(end) for end in values)
