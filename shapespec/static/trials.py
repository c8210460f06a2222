"""Evaluating one function at ordinary and edge sizes, until one is a counterexample."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from shapespec.contracts.building import ANY_RUN, CannotBuildError
from shapespec.contracts.errors import ContractError
from shapespec.contracts.nodes import array_nodes
from shapespec.contracts.sampling import EVENS, SizeSpace
from shapespec.contracts.signature import Contract, as_size
from shapespec.core.dims.expressions import Sizes
from shapespec.report.codes import ERRORS, INCONCLUSIVE
from shapespec.report.findings import Finding
from shapespec.report.locations import error_location
from shapespec.report.text import plural
from shapespec.run.kernel.releases import UnsupportedReleaseError
from shapespec.static.calling import Caller, Case
from shapespec.static.failures import finding_for
from shapespec.static.given import GivenError, given_for
from shapespec.static.outcomes import Outcome, sizes_text
from shapespec.static.refusals import (
    is_about_the_setup,
    is_refusal,
    may_follow_from,
    reads_our_tracer,
)
from shapespec.static.sizes import Guesses, named_sizes
from shapespec.static.subjects import MissingError, Subjects, Supplies, widths_for
from shapespec.static.switches import Switch
from shapespec.static.targets import Target

_RUN_SIZES = (2, 4, 6, 8, 10, 12)
_LARGE_SIZES = (130, 4100, 1_100_000)
_LIMITS = range(8, 4097)  # the constants that may be a greatest length, and are cheap to exceed
_PROVEN = "for all sizes"
_RANGE_ENDS = {"high": "greatest", "low": "least"}


class _Unsuited(CannotBuildError):
    """The code refuses what it was built or called with, whatever the arrays are."""


def check_target(target: Target, supplies: Supplies) -> Outcome:
    outcome = Outcome(target.name, target.location, "skipped", target.skip or "")
    if target.error is not None:
        finding = Finding("error", "contract", f"{target.name}: {target.error}", *target.location)
        return replace(outcome, status="failed", detail="bad annotation", findings=[finding])
    if target.skip is None and target.contract is not None:
        try:
            _Checker(target, target.contract, supplies, outcome).run()
        except CannotBuildError as error:
            outcome.detail = str(error)
            outcome.missing = (
                (error.name, error.sample) if isinstance(error, MissingError) else None
            )
        except GivenError:
            raise
        except UnsupportedReleaseError as error:  # has no line, so all functions share one finding
            outcome.detail = str(error)
            outcome.findings = [Finding("warning", "unsupported", str(error), help=error.help)]
        except Exception as error:  # outside the function, so no fault of its own
            outcome.detail = f"its arguments could not be made: {type(error).__name__}: {error}"
            message = f"can't follow {target.name}(): {outcome.detail}"
            outcome.findings = [Finding("warning", "unsupported", message, *target.location)]
    return outcome


class _Checker:
    def __init__(
        self, target: Target, contract: Contract, supplies: Supplies, outcome: Outcome
    ) -> None:
        given = given_for(target, supplies.given)
        self.target, self.contract, self.given, self.outcome = target, contract, given, outcome
        self.caller = Caller(target, contract, given, supplies)
        nodes = [
            n for name, n in contract.parameters.items() if name != "self" or name not in given
        ]
        self.patterns = [array.pattern for node in nodes for array in array_nodes(node)]
        self.guesses = Guesses(self.patterns)
        self.guesses.learn_call(contract.parameters, supplies.examples.shapes(contract.function))
        self.space = self._space({})
        self.tried: set[str] = set()
        self.selects: dict[Switch, bool] = {}  # whether the first case fails with it

    def run(self) -> None:
        if (failure := self._build_objects()) is not None:
            return self._report(Case({}, label="as its objects are built"), failure)
        base, failure = self._first_case()
        if failure is not None:
            self._report(base, failure)
            # So that a known fault with an optional argument hides no new one without it.
            if (plain := self._without_optional_arrays(base)) is None:
                return None
            with contextlib.suppress(CannotBuildError):
                later = self._attempt(plain)
                if later is not None and later.severity == "error" and not is_refusal(later):
                    self._report(plain, later)
            return None
        for case in self._cases(base):
            try:
                failure = self._attempt(case)
            except _Unsuited:
                continue
            if failure is None or (case.picks != base.picks and is_refusal(failure)):
                continue
            if not self._is_for_another_setting(base, case):
                return self._report(case, failure)
        for case in self._range_ends(base):
            failure = self._attempt(case)
            if failure is not None and _is_about_range(failure):
                return self._report(case, failure)
        self.outcome.status, self.outcome.detail = (
            "checked",
            f"in {plural(len(self.tried), 'case')}",
        )
        if open_paths := self.caller.plan(base).made_up:
            self.outcome.assume(
                ", ".join(f"made up the {w} of {path}" for path, w in open_paths.items())
            )
        elif self.caller.backend != "torch" and self.space.names:
            self._try_all_sizes(base)
        if self.outcome.status == "checked" and self.outcome.detail != _PROVEN:
            with contextlib.suppress(CannotBuildError):
                self._search_large_sizes(base, _sizes_above_constants(self.contract.function))

    def _space(self, fixed: Sizes) -> SizeSpace:
        sized = [source.name for source in self.contract.size_arguments if not source.attributes]
        return SizeSpace(self.patterns, fixed, [*sized, *self.caller.sized.values()])

    def _build_objects(self) -> Finding | None:
        """Fix the sizes that are given, or that follow from defaults and from the objects built."""
        contract, given, watcher = self.contract, self.given, self.caller.watcher
        patterns = [*self.patterns, *(array.pattern for array in array_nodes(contract.result))]
        dims = list(dict.fromkeys(name for pattern in patterns for name in pattern.names))
        fixed = widths_for(self.caller.factories(), dims, given)
        self.caller.widths = len(set(fixed.values()))
        for dim in dims:
            parameter = contract.signature.parameters.get(dim.strip("*{}"))
            size = as_size(given.get(dim.strip("*{}"), parameter and parameter.default))
            if size is not None and isinstance(size, tuple) == dim.startswith("*"):
                fixed[dim] = size

        def look(arguments: dict[str, Any], subjects: Subjects) -> None:
            objects = [v for k, v in arguments.items() if k in contract.plain or k in given]
            sizes = named_sizes(objects, subjects.built_with)
            own = {dim: sizes[dim] for dim in dims if dim in sizes and dim not in arguments}
            watcher.built_for = own
            fixed.update(own)
            for source in contract.size_arguments:
                size = as_size(source.read(arguments[source.parameter]))
                if source.attributes and size is None and "self" not in contract.parameters:
                    raise CannotBuildError(f"{source.name} is not a size")
                if source.attributes and size is not None:
                    fixed[source.name] = size
            self.guesses.learn(objects, sizes, contract.function.__globals__)

        draft = self._case(SizeSpace(patterns, fixed, dims).choose() or self._space(fixed).choose())
        if contract.plain or given:
            try:
                self.caller.inspect_objects(draft, dict(fixed), look)
            except (CannotBuildError, GivenError, UnsupportedReleaseError):
                raise
            except Exception as error:
                if watcher.failure is None and error_location(error).file is None:
                    raise
                return self._explain(error, draft) if watcher.failure is None else self._breach()
        else:
            self.guesses.learn([], {}, contract.function.__globals__)
        self.space = self._space(fixed)
        return None

    def _case(self, sizes: Sizes | None, like: Case | None = None, label: str = "") -> Case:
        if sizes is None:
            raise CannotBuildError("we found no sizes that meet its conditions")
        runs = dict.fromkeys(name for p in self.patterns for name in p.names if name[0] == "*")
        starred = {
            name: (_RUN_SIZES[i % len(_RUN_SIZES)],) for i, name in enumerate([*runs, ANY_RUN])
        }
        return replace(like or Case({}), sizes=starred | sizes, label=label)

    def _first_case(self) -> tuple[Case, Finding | None]:
        base = self._case(self.space.choose())
        failure, unsuited = None, False
        try:
            failure = self._attempt(base)
        except _Unsuited:
            unsuited = True
        if unsuited or (failure and is_refusal(failure)):  # "pass either ids or embeddings"
            base = self._unrefused(base, -1 if unsuited else self.caller.watcher.lines) or base
            failure = self._attempt(base)
        base, failure, fitted = self._fit_all(base, failure)
        if fitted:
            self.outcome.assume(f"{sizes_text(fitted)}, as the code was built for that")
        return base, failure

    def _unrefused(self, base: Case, reached: int) -> Case | None:
        """The first that passes, or else the one that gets furthest, if beyond the refusal."""
        best = None
        for other in filter(None, [*self._alternatives(base), self._without_optional_arrays(base)]):
            with contextlib.suppress(_Unsuited):
                if (failure := self._attempt(other)) is None:
                    return other
                if not is_refusal(failure) and self.caller.watcher.lines > reached:
                    best, reached = other, self.caller.watcher.lines
        return best

    def _fit_all(self, case: Case, failure: Finding | None) -> tuple[Case, Finding | None, Sizes]:
        fitted: Sizes = {}
        while failure is not None and (better := self._fit(case, failure)) is not None:
            guess, case, failure = better
            fitted |= guess
            self.space = self._space(self.space.fixed | guess)
        return case, failure, fitted

    def _is_for_another_setting(self, base: Case, case: Case) -> bool:
        """Whether a union's member works under a setting at which the first members don't."""
        choices = self.caller.plan(base).choices
        unions = [path for path, labels in choices.items() if labels[0].startswith(f"{path} as ")]
        changed = [case.picks[p] for p in unions if case.picks.get(p, 0) > base.picks.get(p, 0)]
        if not changed:
            return False
        alike = {path: changed[0] for path in unions if changed[0] < len(choices[path])}
        bare = self._without_optional_arrays(case) or case
        tries = {**bare.picks, **alike}, case.picks
        for switch in self.caller.switches:
            if switch not in self.selects:
                self.selects[switch] = not self._passes(replace(base, switch=switch), fits=False)
            others = (replace(case, picks=picks, switch=switch) for picks in tries)
            if self.selects[switch] and any(map(self._passes, others)):
                self.outcome.assume(f"{case.label.removeprefix('with ')} is meant for {switch}")
                return True
        return False

    def _passes(self, case: Case, *, fits: bool = True) -> bool:
        """Sizes that we fit hold for this case alone."""
        space, tried, findings = self.space, set(self.tried), list(self.outcome.findings)
        try:
            failure = self._attempt(case)
            return (self._fit_all(case, failure)[1] if fits else failure) is None
        except CannotBuildError:
            return False
        finally:
            self.space, self.tried, self.outcome.findings = space, tried, findings

    def _without_optional_arrays(self, base: Case) -> Case | None:
        parameters = self.contract.signature.parameters
        picks = {
            path: labels.index(f"{path} as None")
            for path, labels in self.caller.plan(base).choices.items()
            if f"{path} as None" in labels
            and path in parameters
            and parameters[path].default is None
        }
        return (
            Case(base.sizes, {**base.picks, **picks}, "with no optional array") if picks else None
        )

    def _fit(self, base: Case, failure: Finding) -> tuple[Sizes, Case, Finding | None] | None:
        """A size with which the call gets further: code may work only at the width of a weight."""
        watcher = self.caller.watcher
        guesses, reached, best = self.guesses.observed(self.space), watcher.lines, None
        if not watcher.has_returned:  # or a wrong result could pass for a right one
            guesses += self.guesses.after(failure, base.sizes, self.space)
        for guess in guesses:
            if sizes := self.space.choose(guess):
                later = self._attempt(case := self._case(sizes, base))
                if later is None:
                    return guess, case, None
                if watcher.lines > reached:
                    best, reached, has_returned = (
                        (guess, case, later),
                        watcher.lines,
                        watcher.has_returned,
                    )
        if best is not None:
            watcher.lines, watcher.has_returned = reached, has_returned
        return best

    def _breach(self) -> Finding:
        assert self.caller.watcher.failure is not None
        error, where = self.caller.watcher.failure
        return Finding("error", "contract", str(error), *where)

    def _cases(self, base: Case) -> Iterator[Case]:
        if sizes := self.space.choose(usual=EVENS):
            yield self._case(sizes, base)
        for pinned in self.space.edges():
            yield self._case(self.space.choose(pinned), base, f"at {sizes_text(pinned)}")
        runs = {axis.run or ANY_RUN for p in self.patterns for axis in p.axes if axis.variadic}
        for run in sorted(runs - self.space.fixed.keys()):
            for sizes_of_run in ((*base.sizes[run], 9), (1,), ()):
                sizes = base.sizes | {run: sizes_of_run}
                yield Case(sizes, base.picks, f"at {sizes_text({run: sizes_of_run})}")
        yield from self._alternatives(base)
        if base.picks:
            yield from self._alternatives(Case(base.sizes))

    def _range_ends(self, base: Case) -> Iterator[Case]:
        """Cases with real ids at each end of their range, unless we chose that end."""
        axes = {name for p in self.patterns for a in p.axes if a.size for name in a.size.names}
        for end, word in _RANGE_ENDS.items():
            ends = [getattr(p, end) for p in self.patterns if getattr(p, end)]
            if ends and all({*e.names} <= axes | self.space.fixed.keys() for e in ends):
                yield replace(base, label=f"with the {word} values in range", end=end)

    def _alternatives(self, base: Case) -> Iterator[Case]:
        for path, labels in self.caller.plan(base).choices.items():
            for index, label in enumerate(labels):
                case = Case(base.sizes, {**base.picks, path: index}, f"with {label}")
                try:
                    self.caller.plan(case)
                except CannotBuildError as error:
                    self.outcome.assume(f"{label} was not tried: {error}")
                else:
                    if index != base.picks.get(path, 0):
                        yield case

    def _attempt(self, case: Case) -> Finding | None:
        watcher = self.caller.watcher
        self.tried.add(repr((sorted(case.sizes.items()), sorted(case.picks.items()))))
        try:
            notes = self.caller.call(case).warnings
        except (CannotBuildError, GivenError):
            raise
        except (Exception, SystemExit) as error:
            if watcher.failure is None:
                return self._explain(error, case)
        if watcher.failure is not None:
            return self._breach()
        for code, message, at in notes:
            where = at if at.file == self.target.location.file else self.target.location
            finding = Finding("error" if code in ERRORS else "warning", code, message, *where)
            if code in ERRORS or code in INCONCLUSIVE:
                return finding
            if (code, where.line) not in [(f.code, f.line) for f in self.outcome.findings]:
                self.outcome.findings.append(finding)
        return None

    def _explain(self, error: BaseException, case: Case) -> Finding:
        if isinstance(error, UnsupportedReleaseError):
            raise error
        for path, what in self.caller.plan(case).made_up.items():
            if may_follow_from(error, what):
                raise CannotBuildError(
                    f"its annotations leave the {what} of {path} open: {error!r}"
                )
        kinds = {each.kind for each in self.contract.signature.parameters.values()}
        if inspect.Parameter.VAR_POSITIONAL in kinds and re.search("missing.*argument", str(error)):
            raise CannotBuildError(f"its annotations leave its arguments open: {error!r}")
        if is_about_the_setup(error):
            raise _Unsuited(f"it does not run as it is set up: {type(error).__name__}: {error}")
        if reads_our_tracer(error) and not self.caller.is_jitted:
            message = "it reads an array's values, and only shapes are known"
            return Finding("warning", "unknown-value", message, *error_location(error))
        in_stream = isinstance(error, ContractError)
        return finding_for(
            error, self.caller.watcher.last_exit if in_stream else self.target.location
        )

    def _try_all_sizes(self, base: Case) -> None:
        """Evaluate with named dims, where a pass holds for every size."""
        try:
            sizes = base.sizes | self.space.symbolic()
            if not self.caller.call(Case(sizes, base.picks)).sampled:
                self.outcome.detail = _PROVEN
        except (Exception, SystemExit):
            if self.caller.watcher.failure is not None:
                self._search_large_sizes(base, _LARGE_SIZES)

    def _search_large_sizes(self, base: Case, large: Sequence[int]) -> None:
        def failure_at(name: str, size: int) -> tuple[Case, Finding] | None:
            sizes = self.space.choose({name: size})
            case = sizes and self._case(sizes, base, f"at {name}={size}")
            failure = self._attempt(case) if case else None
            return (case, failure) if case and failure and failure.code == "contract" else None

        for name in self.space.names:
            low = base.sizes[name]
            for high in large:
                if high > low and (found := failure_at(name, high)):
                    while high - low > 1:
                        smaller = failure_at(name, (low + high) // 2)
                        middle, found = (low + high) // 2, smaller or found
                        low, high = (low, middle) if smaller else (middle, high)
                    return self._report(*found)

    def _report(self, case: Case, failure: Finding) -> None:
        shown = {n: case.sizes[n] for n in self.space.names if case.sizes} | self.space.fixed
        starred = (name for p in self.patterns for name in p.names if name[0] == "*")
        runs = {name: case.sizes[name] for name in starred if case.sizes}
        self.outcome.add_failure(failure, case.label, sizes_text(runs | shown))


def _sizes_above_constants(function: Callable[..., object]) -> list[int]:
    """A size just above the greatest limit that a function names, as in `x[:, :512]`."""
    code, defaults = function.__code__, function.__defaults__ or ()
    named = (
        *map(function.__globals__.get, code.co_names),
        *(function.__kwdefaults__ or {}).values(),
    )
    numbers = (abs(value) for value in (*code.co_consts, *defaults, *named) if type(value) is int)
    return sorted(number + 1 for number in numbers if number in _LIMITS)[-1:]


def _is_about_range(failure: Finding) -> bool:
    """Whether an error comes from the ids' range, and not from their all being equal."""
    words = ("IndexError", "it has values")
    return failure.code == "index-range" or any(word in failure.message for word in words)
