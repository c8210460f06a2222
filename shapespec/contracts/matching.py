"""The thorough check: binds dims in any order and explains every mismatch.

Nodes walk a value and record constraints here, such as "this axis is T+1". The matcher then
solves them, plain names first, so the order of the leaves never decides whether a value fits.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shapespec.contracts import arrays
from shapespec.contracts.dtype_sets import DTypeSet, as_stored, integer_limits, name_of_dtype
from shapespec.contracts.errors import Mismatch, contract_error
from shapespec.contracts.patterns import Axis, Pattern
from shapespec.contracts.symbolic import comparing_sizes
from shapespec.core.dims import Dim, depends_on_data, own_size
from shapespec.core.dims.expressions import Expression, Sizes
from shapespec.core.dims.solving import solutions, symbolic_solution
from shapespec.core.errors import InconclusiveError, SpecValueError

_MAX_RETRIES = 256  # of union members that differ only in their dims
_ORDERED = DTypeSet(("real", "bool"))

Walk = Callable[["Matcher"], None]


class Leaf(NamedTuple):
    path: str
    pattern: Pattern
    found: str  # such as "int64[8, 512]"

    def mismatch(self, reason: str) -> Mismatch:
        return Mismatch(self.path, f"expected {self.pattern.text}, got {self.found}: {reason}")


class _AxisConstraint(NamedTuple):
    leaf: Leaf
    position: int
    axis: Axis
    size: Any

    @property
    def place(self) -> str:
        return f"{self.leaf.path} {'axes from' if self.axis.variadic else 'axis'} {self.position}"


class Matcher:
    """The dims bound so far in one call or check, and where each was bound."""

    def __init__(self) -> None:
        self.sizes: Sizes = {}
        self.origins: dict[str, str] = {}
        self.mismatches: list[Mismatch] = []
        # What can't be judged until more names are bound, by its text, so that it stays few.
        self._open: dict[str, _AxisConstraint] = {}
        self._open_conditions: dict[str, tuple[Leaf, Expression]] = {}
        self._constraints: list[_AxisConstraint] = []
        self._values: list[tuple[Leaf, Any]] = []
        self._choices: list[Sequence[Walk]] = []

    @property
    def is_plain(self) -> bool:
        """Whether all is solved and bound to ints, so that the fast check can continue."""
        known = (type(size) in (int, tuple) for size in self.sizes.values())
        return not self._open and not self._open_conditions and all(known)

    def fail(self, path: str, problem: str) -> None:
        self.mismatches.append(Mismatch(path, problem))

    def bind(self, name: str, size: object, origin: str) -> None:
        self.sizes[name], self.origins[name] = size, origin

    def keep_open_from(self, other: Matcher) -> None:
        """Take over the runs of axes that have only been broadcast so far."""
        self._open |= {text: each for text, each in other._open.items() if each.axis.variadic}

    def require_shape(self, leaf: Leaf, shape: tuple[Any, ...]) -> None:
        axes, star = leaf.pattern.axes, leaf.pattern.variadic_index
        shape, extra = own_size(shape), len(shape) - len(axes)
        for position, axis in enumerate(axes):
            index = position + extra if star is not None and position > star else position
            size = shape[index : index + extra + 1] if axis.variadic else shape[index]
            if (axis.size or axis.run) and not (axis.broadcast and _is_one(size)):
                self._constraints.append(_AxisConstraint(leaf, index, axis, size))
        for condition in leaf.pattern.conditions:
            self._open_conditions.setdefault(condition.text, (leaf, condition))

    def require_range(self, leaf: Leaf, array: object) -> None:
        self._values.append((leaf, array))

    def choose(self, walks: Sequence[Walk]) -> None:
        """Require one of a union's members to fit; which one is decided by the dims."""
        self._choices.append(walks)

    def run(self, walk: Walk, headline: str) -> None:
        """Walk some values, and raise if any of them doesn't fit."""
        self.try_out(walk)
        if self.mismatches:
            mismatches, self.mismatches = self.mismatches, []
            raise contract_error(headline, mismatches)

    def try_out(self, walk: Walk) -> None:
        try:
            walk(self)
        except RecursionError:
            raise SpecValueError("the value contains itself, or is nested too deep") from None
        with comparing_sizes():
            self._solve_constraints()
            self._solve_unions()
            for leaf, array in self._values:
                self._check_values(leaf, array)
        self._values = []

    def _solve_constraints(self) -> None:
        constraints, self._constraints = [*self._open.values(), *self._constraints], []
        self._open = {}
        constraints.sort(key=_solving_order)
        while constraints:
            known = len(self.sizes)
            constraints = [
                constraint for constraint in constraints if not self._try_to_solve(constraint)
            ]
            if len(self.sizes) == known and not self._narrow(constraints):
                break
        for constraint in constraints:
            self._keep_open(constraint)
        for text, (leaf, condition) in list(self._open_conditions.items()):
            if all(name in self.sizes for name in condition.names):
                del self._open_conditions[text]
                self._check_condition(leaf, condition)

    def _solve_unions(self) -> None:
        """Depth first, going back to an earlier union when a later one can't fit."""
        if not self._choices:
            return
        trail: list[tuple[Matcher, int]] = []
        state, option, retries = self._copy(), 0, 0
        best: Matcher | None = None
        while state._choices:
            walks, rest = state._choices[0], state._choices[1:]
            if option == len(walks):
                if not trail or retries > _MAX_RETRIES:
                    break
                (state, option), retries = trail.pop(), retries + 1
                continue
            attempt = state._copy()
            attempt._choices = rest
            walks[option](attempt)
            attempt._solve_constraints()
            if len(attempt.mismatches) == len(state.mismatches):
                for leaf, array in attempt._values[len(state._values) :]:
                    attempt._check_values(leaf, array)
                if len(attempt.mismatches) > len(state.mismatches):  # or they'd be listed twice
                    del attempt._values[len(state._values) :]
            if len(attempt.mismatches) > len(state.mismatches):
                if best is None or len(rest) < len(best._choices):
                    best = attempt
                option += 1
            else:
                trail.append((state, option + 1))
                state, option = attempt, 0
        vars(self).update(vars(best if state._choices and best else state), _choices=[])

    def _copy(self) -> Matcher:
        twin = Matcher()
        vars(twin).update({name: copy.copy(part) for name, part in vars(self).items()})
        return twin

    def _try_to_solve(self, constraint: _AxisConstraint) -> bool:
        axis, size = constraint.axis, constraint.size
        name = axis.run or (axis.size and axis.size.name)
        if name and name not in self.sizes:
            if axis.variadic and axis.broadcast:
                return False
            self.bind(name, size, constraint.place)
        elif axis.run:
            bound = self.sizes[axis.run]
            fits = broadcasts_to(size, bound) if axis.broadcast else _same_run(size, bound)
            if not fits:
                self._reject(constraint, f"but {self._explain([axis.run])}")
        else:
            assert axis.size is not None
            if any(name not in self.sizes for name in axis.size.names):
                offset = axis.size.offset
                if offset is None or not isinstance(size, int) or size < offset:
                    return False
                self.bind(axis.size.names[0], size - offset, f"{constraint.place}, which is {axis}")
            self._compare(constraint, axis.size)
        return True

    def _compare(self, constraint: _AxisConstraint, expression: Expression) -> None:
        because = self._explain(expression.names)
        try:
            expected = expression.evaluate(self.sizes)
        except InconclusiveError:
            return
        except ArithmeticError as error:
            self._reject(constraint, f"but {expression} has no value: {error}, as {because}")
            return
        if _same(constraint.size, expected):
            return
        if not expression.names:
            self._reject(constraint, f"not {expected}")
        elif expression.name:
            self._reject(constraint, f"but {because}")
        else:
            self._reject(constraint, f"but {expression} is {expected}, as {because}")

    def _narrow(self, constraints: list[_AxisConstraint]) -> bool:
        """Bind a name that only one size can have; drop a constraint that no size can meet."""
        spans: dict[str, tuple[range, _AxisConstraint]] = {}
        for constraint in constraints:
            expression = constraint.axis.size
            unknown = [n for n in expression.names if n not in self.sizes] if expression else []
            if expression is None or len(unknown) != 1:
                continue
            name = unknown[0]
            if isinstance(constraint.size, Dim):
                if self._solve_symbolic(constraint, expression, name):
                    return True
            elif (span := solutions(expression, name, constraint.size, self.sizes)) is not None:
                before, first = spans.get(name, (span, constraint))
                shared = range(max(span.start, before.start), min(span.stop, before.stop))
                spans[name] = shared, first
                if len(shared) == 1:
                    self.bind(name, shared.start, f"{constraint.place}, which is {expression}")
                elif not shared:
                    also = f" and {first.axis} at {first.place} is {first.size}" if span else ""
                    self._reject(constraint, f"but for no {name} is {expression} that{also}")
                    constraints.remove(constraint)
                if len(shared) <= 1:
                    return True
        return False

    def _solve_symbolic(
        self, constraint: _AxisConstraint, expression: Expression, name: str
    ) -> bool:
        try:
            size = symbolic_solution(expression, name, constraint.size, self.sizes)
            if expression.evaluate({**self.sizes, name: size}) != constraint.size:
                return False
        except (ArithmeticError, InconclusiveError, SpecValueError):
            return False
        self.bind(name, size, f"{constraint.place}, which is {expression}")
        return True

    def _keep_open(self, constraint: _AxisConstraint) -> None:
        first = self._open.setdefault(str(constraint.axis), constraint)
        if (
            constraint.axis.variadic
            and (joint := _broadcast(first.size, constraint.size)) is not None
        ):
            self._open[str(constraint.axis)] = first._replace(size=joint)
        elif constraint.axis.variadic or not _same(first.size, constraint.size):
            self._reject(constraint, f"but {constraint.axis} is {first.size} (from {first.place})")

    def _check_condition(self, leaf: Leaf, condition: Expression) -> None:
        try:
            holds = condition.evaluate(self.sizes)
        except InconclusiveError:
            return
        except ArithmeticError:
            holds = False
        if not holds:
            reason = f"{condition} is false, as {self._explain(condition.names)}"
            self.mismatches.append(leaf.mismatch(reason))

    def _check_values(self, leaf: Leaf, array: object) -> None:
        low, high = (self._number(end) for end in (leaf.pattern.low, leaf.pattern.high))
        span = "..".join("" if end is None else str(end) for end in (low, high))
        dtype = name_of_dtype(getattr(array, "dtype", ""))
        limits = integer_limits(dtype)
        if limits and any(not limits[0] <= end <= limits[1] for end in (low, high) if end):
            reason = f"{dtype} holds only {limits[0]}..{limits[1]}, so values in {span} wrap round"
            self.mismatches.append(leaf.mismatch(reason))
            return
        if dtype and not _ORDERED.allows(dtype):
            self.mismatches.append(leaf.mismatch(f"only real numbers can lie in {span}"))
            return
        is_open = (low is None and high is None) or any(t(array) for t in arrays.drawn_tests)
        found = None if is_open else arrays.value_range(array)
        if found is None:
            return
        low, high = (end and as_stored(end, dtype) for end in (low, high))
        if not ((low is None or found[0] >= low) and (high is None or found[1] <= high)):
            held = "NaN" if found[0] != found[0] else f"{found[0]}..{found[1]}"
            self.mismatches.append(leaf.mismatch(f"it has values {held}, outside {span}"))

    def _number(self, end: Expression | None) -> int | float | None:
        try:
            value = end and end.evaluate(self.sizes)
        except (KeyError, ArithmeticError, InconclusiveError):
            return None
        return value if isinstance(value, (int, float)) else None

    def _reject(self, constraint: _AxisConstraint, reason: str) -> None:
        subject = (
            f"{constraint.axis} is"
            if constraint.axis.variadic
            else f"axis {constraint.position} is"
        )
        varies = isinstance(constraint.size, Dim) and depends_on_data(constraint.size)
        size = "a size that depends on data" if varies else constraint.size
        self.mismatches.append(constraint.leaf.mismatch(f"{subject} {size}, {reason}"))

    def _explain(self, names: Sequence[str]) -> str:
        return " and ".join(
            f"{name.strip('{}')}={self.sizes[name]} (from {self.origins.get(name, 'an argument')})"
            for name in names
        )


def _solving_order(constraint: _AxisConstraint) -> tuple[bool, bool]:
    axis = constraint.axis
    simple = axis.size is None or axis.size.name or axis.size.offset is not None
    return not simple, axis.broadcast


def _is_one(size: object) -> bool:
    return type(size) is int and size == 1


def _same(a: Any, b: Any) -> bool:
    """Equal for every size. Two sizes that both depend on data count as equal."""
    try:
        return bool(a == b)
    except InconclusiveError:
        return depends_on_data(a) and depends_on_data(b)


def _same_run(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    return len(a) == len(b) and all(map(_same, a, b))


def _broadcast(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...] | None:
    rank = max(len(a), len(b))
    pairs = list(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True))
    if not all(_is_one(x) or _is_one(y) or _same(x, y) for x, y in pairs):
        return None
    return tuple(y if _is_one(x) else x for x, y in pairs)


def broadcasts_to(shape: tuple[Any, ...], target: tuple[Any, ...]) -> bool:
    joint = _broadcast(shape, target)
    return joint is not None and _same_run(joint, target)
