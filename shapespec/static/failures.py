"""From an error in the user's code to a finding."""

from __future__ import annotations

import re
from dataclasses import replace

from shapespec.report.findings import Finding
from shapespec.report.locations import Location, error_location
from shapespec.run.isolation.holding import CURRENT
from shapespec.run.job.verdict import record_error
from shapespec.run.kernel.session import Session


def finding_for(error: BaseException, fallback: Location) -> Finding:
    """The error as a dry run would report it; at `fallback` if it has no line of the user's."""
    session = Session()
    record_error(session, error)
    exited = Finding("error", "exception", "the code exits", *error_location(error))
    finding = next(iter(session.report.findings), exited)
    # Lines above the evaluation, such as a test's, are not part of it.
    location = Location(finding.file, finding.line) if error_location(error).file else fallback
    if isinstance(error, SyntaxError) and error.filename:
        location = Location(error.filename, error.lineno)
    if isinstance(error, ModuleNotFoundError):  # this machine's lack, not the code's fault
        help = "install it, or list it under `stubs` in [tool.shapespec]"
        finding = Finding("warning", "unsupported", str(error), help=help)
    if (holding := CURRENT.get()) and (cause := holding.explain(error)):
        help = "list the host under `allow-hosts` in [tool.shapespec], if it may really send there"
        finding = Finding("warning", cause.code, cause.message or "", help=help)
    # Our NumPy backend raises subclasses of what NumPy does.
    message = re.sub(r"^Spec(?=(Value|Type)Error)", "", finding.message)
    return replace(finding, message=message, file=location.file, line=location.line)
