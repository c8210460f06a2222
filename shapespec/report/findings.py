"""What a check found, and its verdict."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from shapespec.report.codes import INCONCLUSIVE
from shapespec.report.notebooks import with_cells

FORMAT_VERSION = 1

Severity = Literal["error", "warning"]
Status = Literal["ok", "failed", "inconclusive"]


@dataclass(frozen=True)
class Finding:
    """One fault. `file` and `line` are the innermost frame in the user's own code."""

    severity: Severity
    code: str
    message: str
    file: str | None = None
    line: int | None = None
    notes: tuple[str, ...] = ()
    help: str | None = None
    ranks: tuple[int, ...] = ()  # those that have it, where several were run

    def __str__(self) -> str:
        from shapespec.report.text import finding_lines

        return "\n".join(text for _, text in finding_lines(self))


class ReportPart(NamedTuple):
    """One key of a report's `details`, with its section."""

    key: str
    data: object
    lines: list[str]

    def add_to(self, report: Report) -> None:
        report.details[self.key], report.sections[self.key] = self.data, self.lines


@dataclass
class Report:
    """The outcome of a dry run or a command.

    `details` holds what only some commands have to say, such as `steps` or `loaders`. Each of
    its keys is also an attribute, and a key of the JSON. `sections` is the same for people.
    """

    findings: list[Finding] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    peak_bytes: int = 0
    summary: str = ""
    details: dict[str, Any] = field(default_factory=dict, repr=False)
    sections: dict[str, list[str]] = field(default_factory=dict, repr=False)

    @property
    def status(self) -> Status:
        if any(finding.severity == "error" for finding in self.findings):
            return "failed"
        if any(finding.code in INCONCLUSIVE for finding in self.findings):
            return "inconclusive"
        return "ok"

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON data."""
        data = {
            "version": FORMAT_VERSION,
            "status": self.status,
            "findings": [
                {**asdict(f), "notes": list(f.notes), "ranks": list(f.ranks)} for f in self.findings
            ],
            "assumptions": list(self.assumptions),
            "peak_bytes": self.peak_bytes,
            "summary": self.summary,
            **self.details,
        }
        return dict(with_cells(data))

    def to_text(self, *, verbose: bool = False) -> str:
        """The report as the command line shows it, with `-v` if `verbose`."""
        from shapespec.report.layout import report_lines

        return "\n".join(text for _, text in report_lines(self, verbose=verbose))

    def __str__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        """For Jupyter."""
        from shapespec.report.html import framed

        return framed(self)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            try:
                return vars(self)["details"][name]
            except KeyError:
                raise AttributeError(f"this report has no {name!r}") from None
