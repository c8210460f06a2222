"""Errors that come from a file which only the job's own machine has.

Such a file is under a top folder that this machine lacks, as `/lustre`. Any other missing file is
the job's fault, and so is one in a folder that the job itself has made and filled.
"""

from __future__ import annotations

import errno
import glob
import os
import pathlib
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from subprocess import CalledProcessError
from typing import Any

from shapespec.integrations import catalog
from shapespec.report.locations import Location, user_frames_of, user_location
from shapespec.run.isolation.diversion import Diversion
from shapespec.run.isolation.guard import files_of
from shapespec.run.job import loops
from shapespec.run.job.attribution import causes_of
from shapespec.run.job.verdict import is_chosen
from shapespec.run.kernel.events import Conclude
from shapespec.run.kernel.real_paths import is_inside, with_parents
from shapespec.run.kernel.session import Diagnosis, Session, diagnosis_of

_PATH = re.compile(r"""['"`](/[^'"`\n\0]+)['"`]|(?<![\w./:])(/[^\s'"`,;:()<>\[\]\0]+)""")
_SAYS_MISSING = re.compile(r"no such file|cannot open file|failed to open", re.IGNORECASE)
_SOURCES = (".py", ".pyx", ".pxi", ".c", ".cc", ".cpp", ".h", ".cu", ".rs")  # where it was raised
_REFUSALS = (errno.ENOENT, errno.EACCES, errno.EROFS)  # the last two, of making a top folder
_OF_NO_SAMPLES = (ValueError, IndexError, StopIteration, ZeroDivisionError)
_MAX_NOTED = 1000


class MissingData:
    def __init__(self, session: Session) -> None:
        self._session, self._policy = session, files_of(session).policy
        self._sought: dict[str, Location] = {}  # looked for in vain, which raises no error
        self._searched: dict[str, Location] = {}  # folders in which a pattern could match nothing
        self._is_noting = False
        patches = session.patches
        patches.wrap(os, "stat", self._stat)
        for owner, name in ((glob, "iglob"), (os, "walk")):
            patches.wrap(owner, name, self._search)
        for name in ("glob", "rglob"):
            patches.wrap(pathlib.Path, name, self._search)
        for module, (cls, name) in catalog.SEARCH_FOLDERS.items():
            patches.when_imported(module, partial(self._watch_method, cls, name))
        session.explain_with(self._explain)
        session.events.at(Conclude, self._conclude)

    def _watch_method(self, cls: str, name: str, module: object) -> None:
        def search(
            original: Callable[..., Any], owner: object, /, *args: Any, **kwargs: Any
        ) -> Any:
            return self._search(partial(original, owner), *args, **kwargs)

        self._session.patches.wrap(getattr(module, cls), name, search)

    def _is_elsewhere(self, path: str) -> bool:
        tops = self._policy.top_folders
        way = [*with_parents(os.path.normpath(path))][::-1] if os.path.isabs(path) else []
        return any(each not in tops.get(os.path.dirname(each), [each]) for each in way[:2])

    def _stat(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(path, *args, **kwargs)
        except FileNotFoundError:
            self._note(self._sought, path)
            raise

    def _search(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        path = kwargs.get("root_dir") or next(iter(args), None)
        if isinstance(path, str | os.PathLike):
            folder = re.sub(r"/[^/]*[*?[].*", "", os.fsdecode(path))
            if self._is_elsewhere(folder) and not os.path.exists(folder):
                self._note(self._searched, folder)
        return original(*args, **kwargs)

    def _note(self, noted: dict[str, Location], path: Any) -> None:
        is_new = isinstance(path, str | os.PathLike) and len(noted) < _MAX_NOTED
        if is_new and self._is_elsewhere(name := os.fsdecode(path)):
            noted[os.path.normpath(name)] = Location()  # finding the line may look at files too
            if not self._is_noting:
                self._is_noting = True
                noted[os.path.normpath(name)] = user_location()
                self._is_noting = False

    def _explain(self, error: BaseException) -> Diagnosis | None:
        if diagnosis_of(error) is not None:
            return None
        (files := Diversion(self._policy)).catch_up()
        for name in self._paths_behind(error):
            path = files.resolve(name, follow=True) or name
            if not os.path.exists(path):
                if self._is_elsewhere(path) and not self._is_in_own_folder(path):
                    return self._diagnosis(path, error)
            elif files.is_diverted(path) and self._is_given(path):
                message = f"{path} is given by --data, which this reader can't see ({_text(error)})"
                help = "give the job the sample's own path, or run it where the guard is an overlay"
                return Diagnosis("missing-data", message, help=help)
        has_no_samples = isinstance(error, _OF_NO_SAMPLES) or is_chosen(error)
        if has_no_samples and not self._session.budget.backwards:
            return next((self._diagnosis(path, error) for path in self._empty_searches()), None)
        return None

    def _conclude(self) -> None:
        """A loop over no files ends without an error."""
        session = self._session
        if not (session.raised or session.budget.steps or session.budget.backwards):
            for path in self._empty_searches()[:1]:
                found, where = self._diagnosis(path, None), self._searched[path]
                session.add(
                    "warning", found.code, str(found.message), help=found.help, location=where
                )

    def _empty_searches(self) -> list[str]:
        by_the_job = (path for path, where in self._searched.items() if where.file)
        return [p for p in by_the_job if not os.path.exists(p) and not self._is_in_own_folder(p)]

    def _paths_behind(self, error: BaseException) -> Iterator[str]:
        for link in causes_of(error):
            text = _text(link, limit=None)
            named = [(quoted or bare).rstrip(".") for quoted, bare in _PATH.findall(text)]
            if isinstance(link, OSError) and isinstance(link.filename, str | os.PathLike):
                yield from [os.fsdecode(link.filename)] if link.errno in _REFUSALS else []
            elif isinstance(link, FileNotFoundError | CalledProcessError) or _SAYS_MISSING.search(
                text
            ):
                yield from (name for name in named if not name.endswith(_SOURCES))
            else:  # such a text may also name a URL's path, or a key in a tree of weights
                yield from (name for name in named if os.path.normpath(name) in self._sought)
        if is_chosen(error) and (frames := user_frames_of(error)):
            # As in `assert exists(path)`, or in the test of the `if` that holds a `raise`.
            file, line = frames[-1][0].f_code.co_filename, frames[-1][1]
            *_, outer, own = None, *loops.statements_around(file, line)
            tests = [getattr(node, "test", None) for node in (outer, own)]
            lines = {n for t in tests if t for n in range(t.lineno, t.end_lineno + 1)}
            yield from (
                p for p, at in list(self._sought.items()) if at.file == file and at.line in lines
            )

    def _is_given(self, path: str) -> bool:
        return any(is_inside(path, entry.path) for entry in self._policy.data)

    def _is_in_own_folder(self, path: str) -> bool:
        """A folder with nothing but folders in it may only be on the way to the job's own."""
        folder = next(filter(os.path.isdir, with_parents(path)), os.sep)
        on_the_way = any(is_inside(entry.path, folder) for entry in self._policy.data)
        if on_the_way or self._is_given(folder) or not self._is_elsewhere(folder):
            return False
        entries = list(pathlib.Path(folder).iterdir())
        return not entries or not all(entry.is_dir() for entry in entries)

    def _diagnosis(self, path: str, error: BaseException | None) -> Diagnosis:
        top = [*filter(self._is_elsewhere, with_parents(path))][-1]
        message = f"the job needs {path}, and this machine has no {top}"
        if self._is_given(path):
            message = f"the job needs {path}, which the sample that --data gives does not have"
        help = f"pass --data {shlex.quote(f'{path}=./sample')} with a local file or folder"
        if path.endswith((".bin", ".npy")):
            help += (
                f", or --data {shlex.quote(f'{path}=uint16[1000000] in 0..50256')} with its spec"
            )
        return Diagnosis("missing-data", message, (_text(error),) if error else (), help)


def _text(error: BaseException, limit: int | None = 300) -> str:
    text = ""
    with suppress(Exception):
        text = str(error).strip()
    text = text if limit is None else text.rpartition("\n")[2][:limit]
    return f"{type(error).__name__}: {text}".removesuffix(": ")
