"""The verdict on one function: within its budget, and whatever numbers we had to make up."""

from __future__ import annotations

import re
from dataclasses import replace

from shapespec.contracts.building import CannotBuildError
from shapespec.report.findings import Finding
from shapespec.run.kernel.releases import UnsupportedReleaseError
from shapespec.static.budget import Allowance, OverBudget
from shapespec.static.given import GivenError, MissingError
from shapespec.static.made_up import SERIES, Numbers
from shapespec.static.outcomes import Outcome
from shapespec.static.refusals import is_refusal
from shapespec.static.subjects import Supplies
from shapespec.static.targets import Target
from shapespec.static.trials import Checker

_WITHIN_BUDGET = "bound its dims or give their sizes, or raise max-seconds or max-memory"
_AT_ANY_SIZE = re.compile("its rank is|its dtype is")


def check_target(target: Target, supplies: Supplies, allowance: Allowance) -> Outcome:
    outcome = _blank(target)
    if target.error is not None:
        finding = Finding("error", "contract", f"{target.name}: {target.error}", *target.location)
        return replace(outcome, status="failed", detail="bad annotation", findings=[finding])
    if target.skip is not None or target.contract is None:
        return outcome
    numbers, is_first = Numbers(), True
    try:
        with allowance.enforced():
            _check(target, supplies, allowance, numbers, outcome)
            if (numbers.made or numbers.named) and outcome.status != "checked":
                is_first = False
                return _with_other_numbers(target, supplies, allowance, numbers, outcome)
    except OverBudget as over:
        outcome = outcome if is_first else _blank(target)
        if outcome.status == "skipped":
            at = f" at {outcome.trying}" * bool(outcome.trying)
            given_up = Finding("warning", "over-budget", f"{over}{at}", *target.location)
            outcome.add_failure(replace(given_up, help=_WITHIN_BUDGET), "", "")
    return outcome


def _blank(target: Target) -> Outcome:
    return Outcome(target.name, target.location, "skipped", target.skip or "", lines=target.lines)


def _check(
    target: Target, supplies: Supplies, allowance: Allowance, numbers: Numbers, outcome: Outcome
) -> Outcome:
    try:
        Checker(target, supplies, allowance, numbers, outcome).run()
    except CannotBuildError as error:
        if outcome.status != "failed":
            outcome.detail = str(error)
        outcome.missing = (error.name, error.sample) if isinstance(error, MissingError) else None
    except (GivenError, MemoryError):
        raise
    except UnsupportedReleaseError as error:  # has no line, so all functions share one finding
        outcome.detail = str(error)
        outcome.findings = [Finding("warning", "unsupported", str(error), help=error.help)]
    except Exception as error:  # outside the function, so no fault of its own
        outcome.detail = f"its arguments could not be made: {type(error).__name__}: {error}"
        message = f"can't follow {target.name}(): {outcome.detail}"
        outcome.findings = [Finding("warning", "unsupported", message, *target.location)]
    if numbers.made and outcome.status != "skipped":
        outcome.assume(f"made up {numbers}")
    return outcome


def _with_other_numbers(
    target: Target, supplies: Supplies, allowance: Allowance, numbers: Numbers, first: Outcome
) -> Outcome:
    """Keep the errors that come with every series of numbers that the code accepts."""
    if first.status == "skipped" and (first.missing or first.findings):
        return first
    if first.has_passed and first.errors and all(map(_is_of_a_member, first.errors)):
        return first  # the numbers suit it, and another member of a union does not
    failed, passed = [first] * (first.status == "failed"), [first] * first.has_passed
    telling = list(failed)
    is_suited = False  # by numbers with which a pass shows nothing
    for series in SERIES[1:]:
        other = _check(target, supplies, allowance, Numbers(series), _blank(target))
        if other.status == "checked" and series.is_telling:
            return other
        is_suited |= other.status == "checked" or (other.has_passed and not first.has_passed)
        if series.is_telling and failed and not is_suited and _is_the_same(failed[0], other):
            return failed[0]
        passed += [other] * (other.has_passed and series.is_telling)
        failed += [other] * (other.status == "failed")
        telling += [other] * (other.status == "failed" and series.is_telling)
        if series is SERIES[3] and (
            is_suited or (len(failed) > 2 and not _common(failed, numbers))
        ):
            break  # no telling series is left
    if not passed and len(telling) > 1 and all(map(_returns_wrongly, telling)):
        return telling[0]  # it took each of these numbers, and broke its promise
    if not is_suited and (common := _common(failed, numbers)):
        return common
    if passed:
        best = passed[0]
        kept = [f for f in best.findings if f.severity != "error" or _is_of_a_member(f)]
        if any(map(_is_of_a_member, kept)):
            return replace(best, findings=kept)
        best.assume("it fails at some sizes, which the made-up ints may not suit")
        return replace(best, status="checked", detail="at some sizes", findings=kept)
    if not failed and not is_suited:
        return first
    name = re.findall(r"[^\W\d]\w*", next(iter([*numbers.made, *numbers.named])))[-1]
    detail = f"it does not take just any {name}, which is not given"
    return replace(_blank(target), detail=detail, missing=(name, "2"))


def _returns_wrongly(outcome: Outcome) -> bool:
    return f"the result of {outcome.name}() " in outcome.errors[0].message


def _is_of_a_member(error: Finding) -> bool:
    return "() fails with " in error.message


def _is_the_same(first: Outcome, second: Outcome) -> bool:
    """Whether the numbers had no part in the errors."""
    places = [[(error.line, error.message) for error in each.errors] for each in (first, second)]
    return places[0] == places[1] and not any(map(is_refusal, first.errors))


def _common(failed: list[Outcome], numbers: Numbers) -> Outcome | None:
    """A series that the code refuses on purpose says nothing about the lines below."""
    taken = [each for each in failed if not all(map(is_refusal, each.errors))]
    if not taken:
        return None
    failed = [each for each in taken if each.has_passed] or taken

    def recurs(error: Finding) -> bool:
        same = [e for each in failed for e in each.errors if e.line == error.line]
        messages = [each.message for each in same]
        is_alike = (
            len(set(messages)) < len(messages)
            or error.line in failed[0].of_weights
            or _AT_ANY_SIZE.search(error.message)
        )
        return len(same) >= max(len(failed), 2) and bool(is_alike or not numbers.is_passed)

    for each in failed[:1]:
        kept = [f for f in each.findings if f.severity != "error" or recurs(f)]
        if (common := replace(each, findings=kept)).errors:
            return common
    return None
