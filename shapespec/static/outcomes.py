"""What came of checking one target, and how a failure or an assumption is worded."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from shapespec.contracts.building import ANY_RUN
from shapespec.core.dims.expressions import Sizes
from shapespec.report.findings import Finding
from shapespec.report.locations import Location

_SKIP_IT = "to leave it out, put `# shapespec: skip` on its def line"
_BOUND_IT = "if it is not meant for that size, put a bound in its spec, as in [B>=2, T<=1024]"


@dataclass
class Outcome:
    """`detail` is the reason for a skip, the counterexample, or how far the check went."""

    name: str
    location: Location
    status: Literal["checked", "failed", "skipped"]
    detail: str
    findings: list[Finding] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    missing: tuple[str, str] | None = None  # the name that it was skipped for, and a sample value
    functions: int = 1  # those that it stands for in the share that was checked
    is_import: bool = False  # of a file that could not be imported
    lines: range | None = None  # of an inner function, which only calls to it can check
    called: set[Location] = field(default_factory=set)  # the annotated functions that it ran
    loose: int = 0  # how many of its errors a narrower annotation would end
    of_weights: set[int | None] = field(default_factory=set)  # the lines that need their sizes
    has_passed: bool = False  # in some case
    trying: str = ""  # the sizes of the last case

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def add_failure(self, failure: Finding, label: str, sizes: str) -> None:
        if any((f.file, f.line) == (failure.file, failure.line) for f in self.errors):
            return
        if failure.severity != "error":
            if self.status == "failed":
                return
            self.status, self.detail = "skipped", failure.message.partition("\n")[0]
            message = f"can't follow {self.name}(): {failure.message}"
            help: str | None = failure.help or _SKIP_IT
            self.findings.append(replace(failure, message=message, help=help))
            return
        verdict = f"fails {label}" if label else f"fails at {sizes}" if sizes else "fails"
        notes = (
            *failure.notes,
            *([] if not sizes or verdict.endswith(sizes) else [f"with {sizes}"]),
        )
        is_edge = label.startswith("at ") and "(" not in label
        message = f"{self.name}() {verdict}: {failure.message}"
        help = failure.help or (_BOUND_IT if is_edge else None)
        if self.status != "failed":
            self.status, self.detail = "failed", verdict
        self.findings.append(replace(failure, message=message, notes=notes, help=help))

    def assume(self, text: str) -> None:
        line = f"{self.location}: {self.name}: {text}"
        if line not in self.assumptions:
            self.assumptions.append(line)


def sizes_text(sizes: Sizes) -> str:
    names = ("..." if name == ANY_RUN else name.strip("{}") for name in sizes)
    return ", ".join(f"{name}={size}" for name, size in zip(names, sizes.values(), strict=True))
