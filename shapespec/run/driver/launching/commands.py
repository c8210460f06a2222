"""A job that is a program other than Python, such as a shell script. Its children are dry-run."""

from __future__ import annotations

import os
import re
import subprocess
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from shapespec.report.findings import Finding, Report
from shapespec.report.locations import Location, is_user_file
from shapespec.run.driver.launching.search_path import (
    FOLDER_VARIABLE,
    is_python,
    require_confinement,
    with_stand_ins,
)
from shapespec.run.isolation import journal
from shapespec.run.isolation.guard import files_of
from shapespec.run.isolation.holding import redacted
from shapespec.run.kernel import processes
from shapespec.run.kernel.session import current_session

_KEY = "command"  # in a report's details, from the job's start to `judge`
_NOT_STARTED = (126, 127)  # the shell's statuses for a program that it can't run or find
_NOT_HERE = "the shell went on past a program that is not on this machine"
_LAST_LINES, _LAST_BYTES = 3, 4096
_PYTHON_SECONDS = 10  # which an interpreter may take to start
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
    _let_background_start(policy.folder)
    reader.join(0.2)  # a program in the background may keep the pipe open
    for file in dict.fromkeys(_notes(policy.folder, ".skipped")):
        session.assume(f"there is no {file} here, so the shell went on without it", Location())
    lines = os.fsdecode(bytes(last.copy())).splitlines()[-_LAST_LINES:]
    missing = list(map(_place_in, dict.fromkeys(_notes(policy.folder, ".missing"))))
    session.report.details[_KEY] = status, shell_line(policy.folder), lines, missing


def _let_background_start(scratch: str) -> None:
    """The run waits for a job that was left behind with `&`, but only once that is a child."""
    mark, ended = os.fsencode(f"{FOLDER_VARIABLE}={scratch}"), time.monotonic()

    def is_starting(pid: int) -> bool:
        if mark not in processes.proc_file(pid, "environ"):
            return False
        program = processes.program_of(pid)
        return time.monotonic() - ended < (_PYTHON_SECONDS if is_python(program) else 1)

    while True:
        time.sleep(0.05)
        known = {pid for pid, _ in journal.entries_of(scratch, "child")}
        if not any(map(is_starting, processes.running().keys() - known)):
            return


def shell_line(scratch: str) -> Location:
    """The last line that one of the user's bash scripts has begun."""
    for note in _notes(scratch, ".line")[:1]:
        if not note.partition(" ")[2].startswith(scratch):
            return _place_in(note)
    return Location()


def note_not_started(scratch: str) -> None:
    """The shell's current line names a Python script that is not here."""
    for note in _notes(scratch, ".line")[:1]:
        with open(Path(scratch, "programs", ".missing"), "ab") as file:
            file.write(os.fsencode(f"{note}\n"))


def _place_in(note: str) -> Location:
    line, _, file = note.partition(" ")
    is_place = line.isdecimal() and is_user_file(file)
    return Location(os.path.normpath(file), int(line)) if is_place else Location()


def judge(report: Report, *, was_held_back: bool) -> None:
    """Add the command's own verdict, once its children's findings are in the report."""
    status, where, lines, missing = report.details.pop(_KEY, (0, Location(), [], []))
    if report.status != "ok":
        return
    notes = tuple(map(redacted, lines)) if status else ()
    ending = f"the command exited with {status}"
    folders = (found for line in lines for found in _TOP_FOLDER.findall(line))
    absent = next((folder for folder in folders if not os.path.lexists(folder)), None)
    help = absent and f"this machine has no {absent}; put something in its place with --data"
    if missing and not status and not report.details.get("steps"):
        message = f"{_NOT_HERE}, and no optimizer step was taken"
        found = Finding("warning", "unsupported", message, *missing[0])
    elif not report.details.get("operations"):
        message = f"{ending} before any Python job made a tensor"
        where, help = (where, help) if status else (Location(), None)
        found = Finding("warning", "nothing-checked", message, where.file, where.line, notes, help)
    elif not status or (was_held_back and status not in _NOT_STARTED):
        report.assumptions += [f"{place}: {_NOT_HERE}" for place in missing if place.file]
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
