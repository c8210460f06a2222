"""The scratch folder of a run, and the record that all its processes append to."""

from __future__ import annotations

import io
import json
import os
import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

# The real ones, bound before any patch.
_open, _os_open, _replace, _stat, _listdir = io.open, os.open, os.replace, os.stat, os.listdir

Entry = list[Any]  # a kind, and its facts


class Journal:
    """Lines of JSON in the scratch folder. Each process reads on from where it left off.

    No descriptor stays open, since a job may close them all.
    """

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, "journal")
        self._offset = 0
        self._depth = 0
        self._threads, self._process = threading.RLock(), os.getpid()

    def add(self, kind: str, *facts: object) -> None:
        with suppress(FileNotFoundError):  # a thread or a child has outlived the run
            descriptor = _os_open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, json.dumps([kind, *facts]).encode() + b"\n")
            finally:
                os.close(descriptor)

    def news(self, kind: str = "") -> list[Entry]:
        """What any process has added since the last call, or only that of one kind."""
        try:
            if _stat(self._path).st_size == self._offset:
                return []
            with _open(self._path, "rb") as file:
                file.seek(self._offset)
                data = file.read()
        except FileNotFoundError:
            return []
        data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        start = f'["{kind}"'.encode() if kind else b""
        return [json.loads(line) for line in data.splitlines() if line.startswith(start)]

    def thread_lock(self) -> threading.RLock:
        if self._process != os.getpid():  # the thread that held it was not forked
            self._threads, self._process, self._depth = threading.RLock(), os.getpid(), 0
        return self._threads

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep the other processes and threads out."""
        with self.thread_lock():
            descriptor = None
            if not self._depth:
                with suppress(FileNotFoundError):
                    descriptor = _os_open(self._path + ".lock", os.O_WRONLY | os.O_CREAT, 0o600)
                    if hasattr(os, "lockf"):
                        os.lockf(descriptor, os.F_LOCK, 0)
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
                if descriptor is not None:
                    os.close(descriptor)


def entries_of(folder: str, kind: str) -> list[Entry]:
    """The facts of all entries of one kind."""
    return [entry[1:] for entry in Journal(folder).news(kind)]


def post(folder: str, name: str, note: object) -> None:
    """Leave an object for another process of this run, which never sees half of it."""
    path = os.path.join(folder, name)
    partial = os.path.join(folder, f"part-{os.getpid()}-{threading.get_ident()}")
    with suppress(FileNotFoundError):
        with _open(partial, "wb") as file:
            pickle.dump(note, file)
        _replace(partial, path)


def read(folder: str, name: str) -> list[Any]:
    """A list of the posted object, or an empty one. The folder is private to this run."""
    try:
        with _open(os.path.join(folder, name), "rb") as file:
            return [pickle.load(file)]
    except FileNotFoundError:
        return []


def read_all(folder: str, prefix: str) -> list[Any]:
    names = sorted(name for name in _listdir(folder) if name.startswith(prefix))
    return [note for name in names for note in read(folder, name)]
