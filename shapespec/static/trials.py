"""Evaluating one function at ordinary and edge sizes, until one is a counterexample."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from shapespec.contracts.building import ANY_RUN, CannotBuildError
from shapespec.contracts.nodes import array_nodes
from shapespec.contracts.sampling import EVENS, SizeSpace
from shapespec.contracts.signature import as_size
from shapespec.core.dims.expressions import Sizes
from shapespec.report.findings import Finding
from shapespec.report.locations import error_location
from shapespec.report.text import plural
from shapespec.run.kernel.releases import UnsupportedReleaseError
from shapespec.static.arguments import OBJECT
from shapespec.static.attempts import Attempt, Attempts, Unsuited
from shapespec.static.budget import Allowance
from shapespec.static.calling import Caller, Case
from shapespec.static.given import GivenError, MissingError
from shapespec.static.made_up import Numbers
from shapespec.static.narrowing import Narrowing, guesses, with_observed_result
from shapespec.static.outcomes import Outcome, sizes_text
from shapespec.static.refusals import is_refusal
from shapespec.static.sizes import Ties, declared_sizes, named_sizes
from shapespec.static.subjects import Subjects, Supplies, widths_for
from shapespec.static.switches import Switch
from shapespec.static.targets import Target

_RUN_SIZES = (2, 4, 6, 8, 10, 12)
_LARGE_SIZES = (130, 4100, 1_100_000)
_LIMITS = range(8, 4097)  # the constants that may be a greatest length, and are cheap to exceed
# The search for a narrower annotation only explains a failure, so it may be cut short.
_MAX_GUESSES, _MAX_MEMBERS, _SEARCH_SECONDS = 40, 6, 3.0
_NO_SIZE_HELPS = (AttributeError, KeyError, NameError, ImportError)
_MAX_FAILURES = 3  # of one function
_PROVEN = "for all sizes"
_RANGE_ENDS = {"high": "greatest", "low": "least"}
_HARMLESS = "the code went on and its result fits, so the annotation may be what is wrong"
_OTHERS_WORK = "it works {}; if it is not meant for more, take the rest out of its annotation"


class Checker:
    """Fills in an outcome. After a failure it goes on from a case that passes, if it finds one."""

    def __init__(
        self,
        target: Target,
        supplies: Supplies,
        allowance: Allowance,
        numbers: Numbers,
        outcome: Outcome,
    ) -> None:
        self.caller = caller = Caller(target, supplies, allowance, numbers)
        self.contract, self.given, self.outcome = caller.contract, caller.given, outcome
        self.attempts, self.allowance = Attempts(caller), allowance
        self.patterns = [a.pattern for node in caller.specified.values() for a in array_nodes(node)]
        self.ties = Ties(self.contract.function.__globals__)
        self.narrowed = Narrowing()  # beyond what the annotations say
        self.space = self._space({})
        self.failures, self.guesses, self.search_seconds = 0, 0, 0.0
        self.passed_by: list[Attempt] = []  # the failures that a narrower annotation has ended
        self.tried: set[str] = set()
        self.selects: dict[Switch, bool] = {}  # whether the first case fails with it

    def run(self) -> None:
        if (failure := self._build_objects()) is not None:
            return self._report(Case({}, label="as its objects are built"), failure)
        if (base := self._passing_case()) is None:
            return None
        outcome = self.outcome
        outcome.has_passed = True
        self._try_sizes(base)
        self._try_alternatives(base)
        for case in self._range_ends(base):
            failure = self._attempt(case).failure
            if failure is not None and _is_about_range(failure):
                return self._report(case, failure)
        if outcome.status == "failed" or outcome.detail:
            return None
        outcome.status, outcome.detail = "checked", f"in {plural(len(self.tried), 'case')}"
        open_paths = self.caller.plan(base).made_up
        if open_paths:
            outcome.assume(", ".join(f"made up the {w} of {p}" for p, w in open_paths.items()))
        if self.attempts.needs_values:
            outcome.assume("it needs values, which were drawn at random")
        elif not open_paths and self.caller.backend != "torch" and self.space.names:
            self._try_all_sizes(base)
        if outcome.status == "checked" and outcome.detail != _PROVEN:
            with contextlib.suppress(CannotBuildError):
                self._search_large_sizes(base, _sizes_above_constants(self.contract.function))

    def _space(self, fixed: Sizes, more: Narrowing | None = None) -> SizeSpace:
        sized = [source.name for source in self.contract.size_arguments if not source.attributes]
        conditions = [each.conditions() for each in (self.narrowed, more) if each]
        fixed = fixed | (more.sizes if more else {})
        return SizeSpace(
            [*self.patterns, *conditions], fixed, [*sized, *self.caller.sized.values()]
        )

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
            objects = {k: v for k, v in arguments.items() if k not in self.caller.specified}
            sizes = named_sizes(objects.values(), subjects.built_with)
            own = {dim: sizes[dim] for dim in dims if dim in sizes and dim not in arguments}
            declared = declared_sizes(arguments.get("self"))
            fixed.update({dim: declared[dim] for dim in dims if dim in declared})
            watcher.built_for = own
            fixed.update(own)
            for source in contract.size_arguments:
                size = as_size(source.read(arguments[source.parameter]))
                if source.attributes and size is None and "self" not in self.caller.specified:
                    raise CannotBuildError(f"{source.name} is not a size")
                if source.attributes and size is not None:
                    fixed[source.name] = size
            self.ties.learn(objects, subjects.built_with)

        draft = self._case(SizeSpace(patterns, fixed, dims).choose() or self._space(fixed).choose())
        if contract.signature.parameters.keys() - self.caller.specified.keys() or given:
            try:
                self.caller.inspect_objects(draft, dict(fixed), look)
            except (CannotBuildError, GivenError, UnsupportedReleaseError):
                if watcher.failure is None:
                    raise
            except Exception as error:
                if watcher.failure is None and error_location(error).file is None:
                    raise
                return watcher.failure or self.attempts.explain(error, draft)
            if watcher.failure is not None:
                return watcher.failure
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

    def _passing_case(self) -> Case | None:
        """The case that the others vary. What fails on the way to it is reported."""
        base = self._case(self.space.choose())
        try:
            first = self._attempt(base)
        except Unsuited:
            refused = Attempt(base, lines=-1)
            if (found := self._with_objects(refused) or self._with_other_members(refused)) is None:
                raise
            first = found
        if isinstance(first.error, AttributeError):
            first = self._with_objects(first) or first
        if first.failure and is_refusal(first.failure):  # "pass either ids or embeddings"
            first = self._with_other_members(first) or first
        first, fitted = self._narrow(first, only_tied=True)
        if fitted:
            self.outcome.assume(f"{sizes_text(fitted)}, as the code was built for that")
        self._keep(first)
        if first.failure is None:
            return first.case
        if first.failure.severity != "error":
            return self._report(first.case, first.failure)  # type: ignore[func-returns-value]
        return self._after_failure(first, first.failure)

    def _after_failure(self, first: Attempt, failure: Finding) -> Case | None:
        """Tell a loose annotation from a fault, and see to it that it hides no other failure."""
        if other := self._other_members_pass(first):
            if self._lacks_a_part(other.case, first):
                return self._keep(other).case
            help = _OTHERS_WORK.format(other.case.label)
            self._report(first.case, replace(failure, help=failure.help or help), is_loose=True)
            return self._keep(other).case
        space = self.space
        last, _ = self._narrow(first, only_tied=False)
        narrowed, space_narrowed, self.space = self.narrowed, self.space, space
        if narrowed:
            help = narrowed.advice(self.caller.specified, is_enough=last.failure is None)
            failure = replace(failure, help=help)
        self._report(first.case, failure, is_loose=bool(narrowed) and narrowed.is_plausible)
        self.space = space_narrowed
        for each in self.passed_by[1:]:
            if each.failure is not None:
                self._report(each.case, each.failure, is_loose=narrowed.is_plausible)
        if narrowed.sizes and all(size in self.ties.held for size in narrowed.sizes.values()):
            self.outcome.of_weights.add(failure.line)
        if last.failure is None:
            return self._keep(last).case if narrowed.is_plausible else None
        if narrowed.sizes and last.failure.severity == "error":
            self._report(last.case, last.failure)
        # So that a known fault with an optional argument hides no new one without it.
        plain = self._without_optional_arrays(last.case)
        later = plain and self._attempt_if_suited(plain)
        hidden = later.failure if later else None
        if later and hidden and hidden.severity == "error" and not is_refusal(hidden):
            self._report(later.case, hidden)
        return None

    def _other_members(self, base: Case) -> Iterator[Case]:
        yield from filter(None, [*self._alternatives(base), self._without_optional_arrays(base)])

    def _with_objects(self, failed: Attempt) -> Attempt | None:
        """One class may hold arrays in one argument, and an object for each of them in another."""
        base = failed.case
        unions = self.caller.plan(base).may_be_objects
        for name in reversed(self.caller.specified):
            own = [path for path in unions if path.partition(".")[0] == name and path != name]
            case = Case(base.sizes, {**base.picks, **dict.fromkeys(own, OBJECT)})
            other = self._attempt_if_suited(case) if own else None
            if (
                other
                and not isinstance(other.error, AttributeError)
                and other.lines >= failed.lines
            ):
                self.outcome.assume(f"{name} is meant to hold no arrays")
                return other
        return None

    def _with_other_members(self, refused: Attempt) -> Attempt | None:
        """The first that passes, or else the one that gets furthest, if beyond the refusal."""
        best = refused
        for other in filter(None, map(self._attempt_if_suited, self._other_members(refused.case))):
            if other.failure is None:
                return other
            if not is_refusal(other.failure) and other.lines > best.lines:
                best = other
        return None if best is refused else best

    def _other_members_pass(self, failed: Attempt) -> Attempt | None:
        """With at most the sizes that its objects ask for. A flag would only skip the fault."""
        others = [c for c in self._other_members(failed.case) if _is_other_member(c.label)]
        # The last ones change most, and the search may not get through all.
        cases = sorted(others, key=lambda case: not case.label.startswith("with no "))[
            :_MAX_MEMBERS
        ]
        for other in filter(None, map(self._guess, cases)):
            if other.failure is None or other.lines > failed.lines:
                space = self.space
                if (fitted := self._narrow(other, only_tied=True)[0]).failure is None:
                    return fitted
                self.space = space
        return None

    def _narrow(self, attempt: Attempt, *, only_tied: bool) -> tuple[Attempt, Sizes]:
        """Narrow the space for as long as the call gets further. Also gives the tied sizes."""
        tied: Sizes = {}
        while attempt.failure and attempt.failure.severity == "error":
            if (better := self._step(attempt, attempt.failure, only_tied)) is None:
                break
            self.passed_by += [attempt] * (not better[0].is_tied)
            guess, attempt = better
            self.space, self.narrowed = self._space(self.space.fixed, guess), self.narrowed | guess
            tied |= guess.sizes if guess.is_tied else {}
        return attempt, tied

    def _step(
        self, failed: Attempt, failure: Finding, only_tied: bool
    ) -> tuple[Narrowing, Attempt] | None:
        base, names, best = failed.case, self.space.names, None
        if isinstance(failed.error, _NO_SIZE_HELPS):
            return None
        plan = self.caller.plan(base)
        arrays = plan.paths
        seen = self.ties.observed(
            arrays, self.caller.supplies.examples.shapes(self.contract.function)
        )
        options = [
            Narrowing({k: v for k, v in s.items() if k in names}, is_tied=True) for s in seen
        ]
        if not failed.has_returned:  # or a wrong result could pass for a right one
            dims = {name for _, pattern in arrays for name in pattern.names}
            free = [n for n in names if n in dims and n not in self.narrowed.equal]
            runs = [] if "broadcast" in base.label else self._free_runs()
            options += guesses(failure, plan, free + runs, self.ties)
        for guess in (each for each in options if each and (each.is_tied or not only_tied)):
            if sizes := self._space(self.space.fixed, guess).choose():
                later = (self._attempt_if_suited if guess.is_tied else self._guess)(
                    self._case(sizes, base)
                )
            else:
                continue
            if later and later.failure is None:
                return guess, later
            if later and guess.is_plausible and later.lines > (best[1] if best else failed).lines:
                best = guess, later
        return best

    def _free_runs(self) -> list[str]:
        runs = {axis.run or ANY_RUN for p in self.patterns for axis in p.axes if axis.variadic}
        return sorted(runs - self.space.fixed.keys())

    def _try_sizes(self, base: Case) -> None:
        """Up to the first failure, since one fault shows at many sizes."""
        for attempt in filter(None, map(self._attempt_if_suited, self._sizes(base))):
            if (failure := self._keep(attempt).failure) is not None:
                return self._report(attempt.case, failure)
        return None

    def _try_alternatives(self, base: Case) -> None:
        cases = list(self._alternatives(base))
        if base.picks and OBJECT not in base.picks.values() and self.outcome.status != "failed":
            cases += self._alternatives(Case(base.sizes))
        for attempt in filter(None, map(self._attempt_if_suited, cases)):
            if self.failures >= _MAX_FAILURES:
                return
            case, failure = attempt.case, attempt.failure
            if failure is None:
                self._keep(attempt)
            elif is_refusal(failure) or self._lacks_a_part(base, attempt):
                continue
            elif not self._is_for_another_setting(base, case):
                self._report_alternative(attempt, failure)

    def _report_alternative(self, attempt: Attempt, failure: Finding) -> None:
        """A member of a union may bring dims of its own."""
        if any((f.file, f.line) == (failure.file, failure.line) for f in self.outcome.errors):
            return
        space, before = self.space, self.narrowed
        last, _ = self._narrow(attempt, only_tied=False)
        narrowed, self.space, self.narrowed = self.narrowed, space, before
        if last.failure is None and narrowed == before:
            return
        is_loose = last.failure is None and narrowed.is_plausible
        if last.failure is None:
            failure = replace(failure, help=narrowed.advice(self.caller.specified, is_enough=True))
        elif " as " in attempt.case.label and failure.severity == "error" and not failure.help:
            member = attempt.case.label.partition(" as ")[2]
            failure = replace(failure, help=f"if it is not meant for {member}, take that out")
        self._report(attempt.case, failure, is_loose=is_loose)

    def _lacks_a_part(self, passing: Case, failed: Attempt) -> bool:
        """Whether one more array leads the code to a part that its object was built without."""
        nones = [
            {
                labels[case.picks.get(path, 0)]
                for path, labels in self.caller.plan(case).choices.items()
            }
            for case in (passing, failed.case)
        ]
        before, after = ({each for each in labels if each.endswith(" as None")} for labels in nones)
        is_lacking = "NoneType" in str(failed.error) and after < before
        if is_lacking := is_lacking and self.caller.receiver is not None:
            names = ", ".join(sorted(each.removesuffix(" as None") for each in before - after))
            self.outcome.assume(f"{names} is meant for an object that is set up in another way")
        return is_lacking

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
        space, tried = self.space, set(self.tried)
        try:
            attempt = self._attempt(case)
            return (self._narrow(attempt, only_tied=True)[0] if fits else attempt).failure is None
        except CannotBuildError:
            return False
        finally:
            self.space, self.tried = space, tried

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

    def _sizes(self, base: Case) -> Iterator[Case]:
        if sizes := self.space.choose(usual=EVENS):
            yield self._case(sizes, base)
        for pinned in self.space.edges():
            yield self._case(self.space.choose(pinned), base, f"at {sizes_text(pinned)}")
        for run in self._free_runs():
            for sizes_of_run in ((*base.sizes[run], 9), (1,), ()):
                sizes = base.sizes | {run: sizes_of_run}
                yield Case(sizes, base.picks, f"at {sizes_text({run: sizes_of_run})}")

    def _range_ends(self, base: Case) -> Iterator[Case]:
        """Cases with real ids at each end of their range, unless we chose that end."""
        axes = {name for p in self.patterns for a in p.axes if a.size for name in a.size.names}
        for end, word in _RANGE_ENDS.items():
            ends = [getattr(p, end) for p in self.patterns if getattr(p, end)]
            if ends and all({*e.names} <= axes | self.space.fixed.keys() for e in ends):
                yield replace(base, label=f"with the {word} values in range", end=end)

    def _alternatives(self, base: Case) -> Iterator[Case]:
        for path, labels in self.caller.plan(base).choices.items():
            for index, label in enumerate(labels if base.picks.get(path) != OBJECT else ()):
                case = Case(base.sizes, {**base.picks, path: index}, f"with {label}")
                try:
                    self.caller.plan(case)
                except CannotBuildError as error:
                    self.outcome.assume(f"{label} was not tried: {error}")
                else:
                    if index != base.picks.get(path, 0):
                        yield case

    def _attempt(self, case: Case) -> Attempt:
        self.allowance.check_time()
        self.tried.add(repr((sorted(case.sizes.items()), sorted(case.picks.items()))))
        self.outcome.trying = self._sizes_text(case)
        return self.attempts.of(case)

    def _attempt_if_suited(self, case: Case) -> Attempt | None:
        try:
            return self._attempt(case)
        except CannotBuildError as error:
            if isinstance(error, MissingError) and case.label.startswith("with "):
                self.outcome.assume(f"{case.label.removeprefix('with ')} was not tried: {error}")
            return None

    def _guess(self, case: Case) -> Attempt | None:
        if self.guesses >= _MAX_GUESSES or self.search_seconds > _SEARCH_SECONDS:
            return None
        started = time.process_time()
        attempt = self._attempt_if_suited(case)
        self.guesses += 1
        self.search_seconds += time.process_time() - started
        return attempt

    def _keep(self, attempt: Attempt) -> Attempt:
        """Report what came up beside its failure. That of a mere guess is dropped."""
        outcome, code = self.outcome, self.contract.function.__code__
        outcome.called |= attempt.called
        own = {line for *_, line in code.co_lines()}
        for finding in (*attempt.warnings, *attempt.harmless):
            if any((f.code, f.line) == (finding.code, finding.line) for f in outcome.findings):
                continue
            if finding.severity == "error":
                finding = replace(finding, help=_HARMLESS)
                if finding.file == code.co_filename and finding.line in own:
                    self._report(attempt.case, finding)
                    continue
            outcome.findings.append(finding)
        return attempt

    def _try_all_sizes(self, base: Case) -> None:
        """Evaluate with named dims, where a pass holds for every size."""
        try:
            sizes = base.sizes | self.space.symbolic()
            is_derived = not self.caller.call(Case(sizes, base.picks)).sampled
        except (Exception, SystemExit):
            is_derived = False
        if self.caller.watcher.failure is not None:
            self._search_large_sizes(base, _LARGE_SIZES)
        elif is_derived and not self.caller.numbers.made:
            self.outcome.detail = _PROVEN

    def _search_large_sizes(self, base: Case, large: Sequence[int]) -> None:
        def failure_at(name: str, size: int) -> tuple[Case, Finding] | None:
            sizes = self.space.choose({name: size})
            case = sizes and self._case(sizes, base, f"at {name}={size}")
            attempt = self._attempt_if_suited(case) if case else None
            failure = attempt.failure if attempt else None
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

    def _sizes_text(self, case: Case) -> str:
        shown = {n: case.sizes[n] for n in self.space.names if n in case.sizes} | self.space.fixed
        starred = (name for p in self.patterns for name in p.names if name[0] == "*")
        return sizes_text({name: case.sizes[name] for name in starred if case.sizes} | shown)

    def _report(self, case: Case, failure: Finding, *, is_loose: bool = False) -> None:
        if not case.label.startswith("at "):
            dims = {*self.space.names, *self.space.fixed}
            failure = with_observed_result(
                failure, {n: case.sizes[n] for n in case.sizes if n in dims}
            )
        self.failures += 1
        known = len(self.outcome.errors)
        self.outcome.add_failure(failure, case.label, self._sizes_text(case))
        self.outcome.loose += is_loose and len(self.outcome.errors) > known


def _sizes_above_constants(function: Callable[..., object]) -> list[int]:
    """A size just above the greatest limit that a function names, as in `x[:, :512]`."""
    code, defaults = function.__code__, function.__defaults__ or ()
    named = (
        *map(function.__globals__.get, code.co_names),
        *(function.__kwdefaults__ or {}).values(),
    )
    numbers = (abs(value) for value in (*code.co_consts, *defaults, *named) if type(value) is int)
    return sorted(number + 1 for number in numbers if number in _LIMITS)[-1:]


def _is_other_member(label: str) -> bool:
    return " as " in label or label.startswith("with no ")


def _is_about_range(failure: Finding) -> bool:
    """Whether an error comes from the ids' range, and not from their all being equal."""
    words = ("IndexError", "it has values")
    return failure.code == "index-range" or any(word in failure.message for word in words)
