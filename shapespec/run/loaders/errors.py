"""Reading an error that a loader's worker process raised."""

from __future__ import annotations

import re

from shapespec.core.errors import InconclusiveError, UnsupportedError
from shapespec.report.locations import Location, is_user_file
from shapespec.run.kernel.session import Diagnosis, diagnosis_of

_HEADER = re.compile(r"Caught \w+ in (DataLoader worker process \d+)\.\nOriginal ")
_FRAME = re.compile(r'^  File "(.+)", line (\d+), in ', re.MULTILINE)
_LAST_TRACEBACK = "Traceback (most recent call last):\n"


def worker_error(error: BaseException) -> Diagnosis | None:
    """torch passes on only a worker's type of error and the text of its traceback."""
    text = error.args[0] if error.args and isinstance(error.args[0], str) else ""
    header = _HEADER.match(text)
    if header is None or diagnosis_of(error) is not None:
        return None
    text = text.rpartition(_LAST_TRACEBACK)[2]
    frames = [Location(file, int(line)) for file, line in _FRAME.findall(text)]
    ours = [frame for frame in frames if is_user_file(frame.file or "")]
    raised = re.search(r"^\S.*", text, re.MULTILINE | re.DOTALL)
    code = "exception"
    if isinstance(error, InconclusiveError):
        code = "unsupported" if isinstance(error, UnsupportedError) else "unknown-value"
    message = raised[0].strip() if raised else type(error).__name__
    return Diagnosis(
        code, message, (f"raised in {header[1]}",), location=ours[-1] if ours else None
    )
