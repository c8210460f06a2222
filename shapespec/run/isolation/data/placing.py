"""Putting each entry at its path. What the job writes there goes to the scratch folder.

An overlay mounts the entries. At the other levels they are diverted paths, in which each file of a
sample is a link that the first write replaces by a copy.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from itertools import count

from shapespec.core.errors import UsageError
from shapespec.run.isolation import journal
from shapespec.run.isolation.data import spec_files
from shapespec.run.isolation.data.entries import Entry
from shapespec.run.isolation.diversion import Diversion
from shapespec.run.isolation.policy import Policy
from shapespec.run.kernel import real_paths

_MAX_LINKED = 200_000


def outermost_new(path: str) -> str:
    """The first folder on the way to a path that this machine lacks, or else the path."""
    return [path, *(p for p in real_paths.with_parents(path) if not real_paths.exists(p))][-1]


def made_file(entry: Entry, policy: Policy) -> str:
    assert not isinstance(entry.source, str)
    descriptor, place = tempfile.mkstemp(dir=policy.folder)
    os.close(descriptor)
    is_npy = entry.path.lower().endswith(".npy")
    spec_files.make(entry.source, place, is_npy=is_npy, folder=policy.folder)
    return place


def divert_entries(policy: Policy) -> None:
    """The first process of a run does this for all, before it installs the file hooks."""
    files = Diversion(policy)
    with files.locked():
        if journal.entries_of(policy.folder, "placed"):
            return
        for entry in policy.data:
            place = files.scratch(entry.path)
            if real_paths.is_folder(place):  # of a sample that this entry is put inside
                shutil.rmtree(place)
            elif real_paths.exists(place):
                os.remove(place)
            os.makedirs(os.path.dirname(place), exist_ok=True)
            if isinstance(entry.source, str):
                _link(files, entry.source, place, (policy.folder,), count())
            else:
                os.replace(made_file(entry, policy), place)
            for kind in ("supplied", "diverted"):
                files.record(kind, outermost_new(entry.path))
        files.record("placed")


def _link(
    files: Diversion, source: str, place: str, around: tuple[str, ...], numbers: Iterator[int]
) -> None:
    """`around` has the folders that a link must not lead back to."""
    if next(numbers) > _MAX_LINKED:
        raise UsageError(
            f"the sample {around[1]} has over {_MAX_LINKED:,} files; give a smaller one"
        )
    source = os.path.realpath(source) if real_paths.link_target(source) else source
    if not real_paths.is_folder(source):
        files.make_alias(source, place)
    elif source not in around:
        os.mkdir(place)
        for name in os.listdir(source):
            paths = os.path.join(source, name), os.path.join(place, name)
            _link(files, *paths, (*around, source), numbers)
