"""`Dim`, a size that is not known, with its arithmetic and comparisons."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from shapespec.core.dims import algebra, terms
from shapespec.core.dims.advice import advice
from shapespec.core.dims.bounds import UNDECLARED, Bound, Facts, bounds, divisions_in, merge
from shapespec.core.dims.declarations import declare, require_fit
from shapespec.core.dims.reading import divisibility, read
from shapespec.core.dims.terms import Atom, Poly
from shapespec.core.dims.tracer import TRACER, give_up
from shapespec.core.errors import InconclusiveError, SpecTypeError

_CACHE_LIMIT = 8192
_results: dict[tuple[str, int | str, int | str], int | Dim] = {}


def _arithmetic(op: str, name: str, reflected: bool = False) -> Callable[[Dim, Any], Any]:
    def method(self: Dim, other: object) -> Any:
        size = other if type(other) is int or type(other) is Dim else _as_size(other)
        if size is None:
            return self._with_number(name, other)
        return _apply(op, size, self) if reflected else _apply(op, self, size)

    return method


def _order(op: str, name: str, sign: int, margin: int) -> Callable[[Dim, Any], bool]:
    def method(self: Dim, other: Any) -> Any:
        size = _as_size(other)
        if size is None and issubclass(type(other), (float, np.floating)):
            if not math.isfinite(other):
                return getattr(operator, name)(0, other)
            size = math.floor(other) if op in (">", "<=") else math.ceil(other)
        if size is None:
            return NotImplemented
        slack = _apply("-", self, size) if sign > 0 else _apply("-", size, self)
        low, high = size_bounds(slack)
        if low >= margin or high < margin:
            return low >= margin
        undecided(f"{self} {op} {other}", slack - margin, margin - 1 - slack)

    return method


class Dim:
    """A size with a name. It is at least 1 unless `min=0` says otherwise.

    >>> T = Dim("T", multiple_of=8)
    >>> T // 8 * 8 + 1
    T + 1
    """

    __slots__ = ("_facts", "_hash", "_key", "_poly", "_span", "_text")

    def __init__(
        self,
        name: str,
        *,
        min: int | None = None,
        max: int | None = None,
        multiple_of: int | None = None,
    ) -> None:
        limits = declare(name, min, max, multiple_of)
        self._fill(terms.single(Atom(name)), {} if limits == UNDECLARED else {name: limits})

    def _fill(self, poly: Poly, facts: Facts) -> None:
        self._poly, self._facts, self._text = poly, facts, terms.format_poly(poly)
        self._hash = hash((Dim, self._text))
        # Equal dims may differ in their bounds, so caches go by this key and not by equality.
        self._key = f"{self._text}{sorted(facts.items())}" if facts else self._text
        self._span: tuple[Bound, Bound] | None = None

    @property
    def names(self) -> frozenset[str]:
        return frozenset(terms.names_of(self._poly))

    @property
    def bounds(self) -> tuple[int, int | None]:
        """The size is never outside these. The first is -inf for a difference with no floor."""
        low, high = size_bounds(self)
        return low, None if high == math.inf else high

    @property
    def multiple_of(self) -> int:
        """What a single name was declared a multiple of."""
        return self._facts.get(self._text, UNDECLARED).multiple_of

    @property
    def is_polynomial(self) -> bool:
        """Whether it is free of `//`, `%`, `min`, `max` and powers such as `2**N`."""
        return all(atom.op == "name" for atom in terms.atoms_of(self._poly))

    def subs(self, mapping: Mapping[Any, Any] | None = None, /, **sizes: object) -> int | Dim:
        """The size with some names replaced by ints or dims. Other names stay."""
        return self._replaced({**(mapping or {}), **sizes}, exact=True)

    def _replaced(self, sizes: Mapping[Any, object], *, exact: bool) -> int | Dim:
        """Unless `exact`, a division such as `T/cp` that leaves a remainder rounds down."""
        values, names = {}, self.names
        facts = {name: limits._replace(divisions=()) for name, limits in self._facts.items()}
        brought: Facts = {}
        for key, value in sizes.items():
            name = str(key)
            if name in names:
                size = _required_size(value)
                require_fit(name, size, size_bounds(size), facts.pop(name, UNDECLARED))
                values[name] = _poly_of(size)
                brought = merge(brought, _facts_of(size))
        for division in divisions_in(self._facts) if exact else ():
            p, q = (algebra.substitute(side, values, {}) for side in division)
            brought = merge(brought, divisibility(p, q))
        for name, limits in facts.items():
            if limits.cap:
                cap = algebra.substitute(limits.cap, values, {})
                ceilings = [n for n in (terms.as_constant(cap), limits.max) if n is not None]
                facts[name] = limits._replace(cap=cap, max=min(ceilings, default=None))
        merged = merge(facts, brought)
        return _build(algebra.substitute(self._poly, values, merged), merged)

    def min(self, other: int | Dim) -> int | Dim:
        return min_dim(self, other)

    def max(self, other: int | Dim) -> int | Dim:
        return max_dim(self, other)

    def ceil_div(self, divisor: int | Dim) -> int | Dim:
        return ceil_div(self, divisor)

    __add__, __radd__ = _arithmetic("+", "__add__"), _arithmetic("+", "__radd__", True)
    __sub__, __rsub__ = _arithmetic("-", "__sub__"), _arithmetic("-", "__rsub__", True)
    __mul__, __rmul__ = _arithmetic("*", "__mul__"), _arithmetic("*", "__rmul__", True)
    __mod__, __rmod__ = _arithmetic("%", "__mod__"), _arithmetic("%", "__rmod__", True)
    __floordiv__ = _arithmetic("//", "__floordiv__")
    __rfloordiv__ = _arithmetic("//", "__rfloordiv__", True)
    __ge__, __gt__ = _order(">=", "ge", 1, 0), _order(">", "gt", 1, 1)
    __le__, __lt__ = _order("<=", "le", -1, 0), _order("<", "lt", -1, 1)

    def __divmod__(self, other: object) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: object) -> tuple[Any, Any]:
        return other // self, other % self

    def __truediv__(self, other: object) -> Any:
        return self._with_number("__truediv__", other)

    def __rtruediv__(self, other: object) -> Any:
        return self._with_number("__rtruediv__", other)

    def __pow__(self, power: object) -> Any:
        if type(power) is int and 0 <= int(power) <= terms.MAX_DEGREE:
            return math.prod(itertools.repeat(self, power))
        return self._with_number("__pow__", power)

    def __rpow__(self, base: object) -> Any:
        return self._with_number("__rpow__", base)

    def __neg__(self) -> Any:
        return _apply("-", 0, self)

    def __abs__(self) -> int | Dim:
        return max_dim(self, -self)

    def __pos__(self) -> Dim:
        return self

    __ceil__ = __floor__ = __trunc__ = __round__ = __pos__

    def _with_number(self, method: str, other: object) -> object:
        if isinstance(other, (list, tuple, str)) and method in ("__mul__", "__rmul__"):
            return other * int(self)
        if not issubclass(type(other), (int, float, complex, Dim, np.number)):
            return NotImplemented
        return getattr(self._as_value(), method)(other)

    def _as_value(self) -> object:
        tracer = TRACER.get()
        if tracer is None:
            raise SpecTypeError(f"the dim {self} has only integer arithmetic: + - * // %")
        return tracer.as_value(self)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **options: object
    ) -> Any:
        sizes = [_as_size(value) for value in inputs]
        exact = _UFUNCS.get(ufunc.__name__) if method == "__call__" and not options else None
        if exact is not None and TRACER.get() is None and None not in sizes:
            return exact(*sizes)  # with a tracer the result must be a NumPy scalar instead
        values = [value._as_value() if isinstance(value, Dim) else value for value in inputs]
        return getattr(ufunc, method)(*values, **options)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Dim) and self._poly == other._poly:
            return True
        size = _as_size(int(other) if type(other) is float and other.is_integer() else other)
        if size is None:
            return NotImplemented
        if TRACER.get() is None:
            return False
        answer = decide_equal(self, size)
        if answer is None:
            undecided(f"{self} == {size}", self - size - 1, size - self - 1)
        return answer

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        zero = decide_equal(self, 0)
        if zero is None:
            undecided(f"{self} != 0", self - 1, -1 - self)
        return not zero

    def __index__(self) -> int:
        low, high = self.bounds
        if low != high:
            fix = "it depends on data" if depends_on_data(self) else "give that axis a fixed size"
            give_up(InconclusiveError(f"a plain int is needed, but the size is {self}; {fix}"))
        return low

    def __repr__(self) -> str:
        return self._text

    def __format__(self, spec: str) -> str:
        return self._text

    def __reduce__(self) -> tuple[Any, ...]:
        return _build, (self._poly, self._facts)


Size = int | Dim


@lru_cache(maxsize=2048)
def parse_dim(text: str) -> int | Dim:
    return _build(*read(text, {}))


def depends_on_data(size: int | Dim) -> bool:
    return any(limits.cap is not None for limits in _facts_of(size).values())


def min_dim(a: int | Dim, b: int | Dim) -> int | Dim:
    if type(a) is int and type(b) is int:
        return a if a < b else b
    return _apply("min", _required_size(a), _required_size(b))


def max_dim(a: int | Dim, b: int | Dim) -> int | Dim:
    if type(a) is int and type(b) is int:
        return a if a > b else b
    return _apply("max", _required_size(a), _required_size(b))


def ceil_div(a: int | Dim, b: int | Dim) -> int | Dim:
    result: int | Dim = -(-a // b)
    return result


def size_bounds(size: int | Dim) -> tuple[Bound, Bound]:
    """The least and the greatest that a size may be; infinite where there is no bound."""
    if not isinstance(size, Dim):
        return size, size
    if size._span is None:
        size._span = bounds(size._poly, size._facts)
    return size._span


def decide_equal(a: int | Dim, b: int | Dim) -> bool | None:
    """True if two sizes are always equal, False if they never are, or else None."""
    gap = a - b
    if not isinstance(gap, Dim):
        return bool(gap == 0)
    low, high = size_bounds(gap)
    if low > 0 or high < 0 or algebra.never_zero(gap._poly, gap._facts):
        return False
    return True if low == high else None


def undecided(question: str, *slacks: int | Dim) -> NoReturn:
    """Give up on a question that would be settled if one of `slacks` were never negative."""
    open_slacks = [slack for slack in slacks if isinstance(slack, Dim)]
    if any(map(depends_on_data, open_slacks)):
        give_up(InconclusiveError(f"can't decide whether {question}: the size depends on data"))
    hint = advice([(slack._poly, slack._facts) for slack in open_slacks])
    give_up(InconclusiveError(f"can't decide whether {question} for every size; {hint}"))


def _apply(op: str, a: int | Dim, b: int | Dim) -> int | Dim:
    key = op, a if isinstance(a, int) else a._key, b if isinstance(b, int) else b._key
    result = _results.get(key)
    if result is None:
        facts = merge(_facts_of(a), _facts_of(b))
        try:
            poly = terms.within_limits(algebra.OPERATIONS[op](_poly_of(a), _poly_of(b), facts))
        except terms.DimTooLargeError as error:
            give_up(InconclusiveError(str(error)))
        if len(_results) >= _CACHE_LIMIT:
            _results.clear()
        result = _results[key] = _build(algebra.with_multiples(poly, facts), facts)
    return result


def _build(poly: Poly, facts: Facts) -> int | Dim:
    value = terms.as_constant(terms.within_limits(poly))
    return _new(poly, facts) if value is None else value


def _new(poly: Poly, facts: Facts) -> Dim:
    relevant, pending = {}, list(terms.names_of(poly)) if facts else []
    while pending:
        name = pending.pop()
        if name in facts and name not in relevant:
            relevant[name] = facts[name]
            pending.extend(terms.names_of(facts[name].cap or ()))
    dim = object.__new__(Dim)
    dim._fill(poly, relevant)
    return dim


def _poly_of(size: int | Dim) -> Poly:
    return size._poly if isinstance(size, Dim) else terms.constant(size)


def _facts_of(size: int | Dim | None) -> Facts:
    return size._facts if isinstance(size, Dim) else {}


def _as_size(value: Any) -> int | Dim | None:
    if isinstance(value, Dim):
        return value
    if type(value) is np.ndarray and value.ndim == 0:  # how a NumPy scalar reaches a comparison
        value = value[()]
    return int(value) if issubclass(type(value), (int, np.integer)) else None


def _required_size(value: object) -> int | Dim:
    size = parse_dim(value) if isinstance(value, str) else _as_size(value)
    if size is None or isinstance(value, bool):
        raise SpecTypeError(f"a size is an int or a dim, got {type(value).__name__}")
    return size


_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "negative": operator.neg,
    "absolute": abs,
    "minimum": min_dim,
    "maximum": max_dim,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
