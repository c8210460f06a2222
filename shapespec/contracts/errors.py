"""The errors of contracts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shapespec.core.errors import SpecTypeError, SpecValueError

_MAX_LISTED = 50


class Mismatch(NamedTuple):
    """One way in which a value differs from its spec."""

    path: str
    problem: str

    def __str__(self) -> str:
        return f"{self.path}: {self.problem}"


class ContractError(SpecTypeError, SpecValueError):
    """A value does not fit its declared spec. `mismatches` lists every difference."""

    code = "contract"
    mismatches: tuple[Mismatch, ...] = ()


def contract_error(headline: str, mismatches: Sequence[Mismatch]) -> ContractError:
    lines = [headline, *(f"  {path}: {problem}" for path, problem in mismatches[:_MAX_LISTED])]
    if len(mismatches) > _MAX_LISTED:
        lines.append(f"  and {len(mismatches) - _MAX_LISTED:,} more")
    error = ContractError("\n".join(lines))
    error.mismatches = tuple(mismatches)
    return error


class SpecSyntaxError(SpecValueError):
    """The text of a spec can't be read. `offset` is the index of the bad character."""

    code = "contract"

    def __init__(self, message: str, offset: int = 0) -> None:
        super().__init__(message)
        self.offset = offset
