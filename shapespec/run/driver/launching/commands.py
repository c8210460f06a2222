"""A job that is a program other than Python, such as a shell script. Its children are dry-run."""

from __future__ import annotations

import os
import re
import subprocess
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from shapespec.report.findings import Finding, Report
from shapespec.report.locations import Location, is_user_file
from shapespec.run.driver.launching.search_path import require_confinement, with_stand_ins
from shapespec.run.isolation import journal
from shapespec.run.isolation.guard import files_of
from shapespec.run.isolation.holding import redacted
from shapespec.run.kernel.session import current_session

_KEY = "command"  # in a report's details, from the job's start to `judge`
_NOT_STARTED = (126, 127)  # the shell's statuses for a program that it can't run or find
_LAST_LINES, _LAST_BYTES = 3, 4096
_TOP_FOLDER = re.compile(r"(?<![\w./:~-])(/(?:(?:home|mnt)/)?[\w.-]+)/")


def run_command(words: Sequence[str]) -> None:
    session = current_session()
    assert session is not None
    policy = files_of(session).policy
    require_confinement(policy, words[0])
    journal.Journal(policy.folder).add("command")
    environment = with_stand_ins(dict(os.environ), policy.folder, is_command=True)
    process = subprocess.Popen(words, env=environment, stderr=subprocess.PIPE)
    last = deque[int](maxlen=_LAST_BYTES)
    reader = threading.Thread(target=_pass_on, args=(process.stderr, last), daemon=True)
    reader.start()
    status = process.wait()
    reader.join(0.2)  # a program in the background may keep the pipe open
    for file in dict.fromkeys(_notes(policy.folder, ".skipped")):
        session.assume(f"there is no {file} here, so the shell went on without it", Location())
    lines = os.fsdecode(bytes(last.copy())).splitlines()[-_LAST_LINES:]
    session.report.details[_KEY] = status, shell_line(policy.folder), lines


def shell_line(scratch: str) -> Location:
    """The last line that one of the user's bash scripts has begun."""
    for note in _notes(scratch, ".line")[:1]:
        line, _, file = note.partition(" ")
        if line.isdecimal() and is_user_file(file) and not file.startswith(scratch):
            return Location(os.path.normpath(file), int(line))
    return Location()


def judge(report: Report, *, was_held_back: bool) -> None:
    """Add the command's own verdict, once its children's findings are in the report."""
    status, where, lines = report.details.pop(_KEY, (0, Location(), []))
    if report.status != "ok":
        return
    notes = tuple(map(redacted, lines)) if status else ()
    ending = f"the command exited with {status}"
    folders = (found for line in lines for found in _TOP_FOLDER.findall(line))
    absent = next((folder for folder in folders if not os.path.lexists(folder)), None)
    help = absent and f"this machine has no {absent}; put something in its place with --data"
    if not report.details.get("operations"):
        message = f"{ending} before any Python job made a tensor"
        where, help = (where, help) if status else (Location(), None)
        found = Finding("warning", "nothing-checked", message, where.file, where.line, notes, help)
    elif not status or (was_held_back and status not in _NOT_STARTED):
        return
    elif status in _NOT_STARTED or absent:
        message = f"{ending}, for want of a program or a folder on this machine"
        code = "missing-data" if absent else "unsupported"
        found = Finding("warning", code, message, where.file, where.line, notes, help)
    else:
        found = Finding("error", "exception", ending, where.file, where.line, notes)
    report.findings.append(found)


def _notes(scratch: str, name: str) -> list[str]:
    """What `startup/bash_env.sh` has written."""
    with suppress(FileNotFoundError):
        return os.fsdecode(Path(scratch, "programs", name).read_bytes()).splitlines()
    return []


def _pass_on(pipe: IO[bytes], last: deque[int]) -> None:
    with pipe:
        while data := os.read(pipe.fileno(), 1 << 16):
            last.extend(data[-_LAST_BYTES:])
            with suppress(OSError):
                os.write(2, data)
