"""What the guards of one run are to do. Every process of the run gets a copy."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from shapespec.integrations import catalog
from shapespec.run.isolation.data.entries import Entry
from shapespec.run.isolation.network.hosts import Host
from shapespec.run.kernel.real_paths import is_inside

Level = Literal["overlay", "landlock", "python", "off"]
# Whom the kernel keeps from the network: all processes, only the programs that are started, nobody.
NetworkLevel = Literal["kernel", "programs", "python"]

_TORCH_CACHES = ("$TORCH_HOME", "$XDG_CACHE_HOME/torch")
_JAX_CACHES = ("$XDG_CACHE_HOME/jax",)
# Every machine has these, and only what is in them tells one machine from another.
_HOLD_TOP_FOLDERS = ("/", "/mnt", "/home", "/media", "/Users", "/Volumes")
_DEFAULTS = {"XDG_CACHE_HOME": "~/.cache"}


@dataclass(frozen=True)
class Caches:
    """The folders in which libraries keep downloads, and those in them that hold results."""

    downloads: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)

    @classmethod
    def here(cls) -> Caches:
        downloads = _expanded(*_TORCH_CACHES, *_JAX_CACHES, *catalog.DOWNLOAD_CACHES)
        # A variable may name the project's own folder, or the whole home.
        precious = os.getcwd(), os.path.realpath(os.path.expanduser("~"))
        downloads = [d for d in downloads if not any(is_inside(p, d) for p in precious)]
        return cls(downloads, _expanded(*catalog.RESULT_CACHES))

    def holds(self, full: str) -> bool:
        """Whether writing here does no harm at any time: a download, a lock or bytecode."""
        if "__pycache__" in full.split(os.sep):
            return True
        download = max((len(d) for d in self.downloads if is_inside(full, d)), default=0)
        result = max((len(r) for r in self.results if is_inside(full, r)), default=0)
        return download > result or bool(result and full.endswith(".lock"))


@dataclass(frozen=True)
class Policy:
    folder: str  # the scratch folder
    level: Level = "off"
    keep_files: bool = False
    caches: Caches = field(default_factory=Caches)
    network: NetworkLevel = "python"
    allowed: tuple[Host, ...] = ()
    unreachable: tuple[Host, ...] = ()  # an earlier attempt failed on them, so we stand in
    inherited_sockets: frozenset[int] = frozenset()  # the inodes of those that the caller had open
    data: tuple[Entry, ...] = ()
    top_folders: dict[str, set[str]] = field(default_factory=dict)  # see `top_folders`

    @property
    def discards(self) -> bool:
        """Whether all that is written after the first abstract array goes in the end."""
        return self.level != "off" and not self.keep_files


def top_folders() -> dict[str, set[str]]:
    """What this machine has in `/`, `/mnt` and the like, before a job can make anything there."""
    found = {}
    for folder in _HOLD_TOP_FOLDERS:
        with suppress(OSError):
            found[folder] = {os.path.join(folder, name) for name in os.listdir(folder)}
    return found


def _expanded(*templates: str) -> list[str]:
    folders = []
    for template in templates:
        first, separator, rest = template.partition("/")
        if first.startswith("$"):
            first = os.environ.get(first[1:]) or _DEFAULTS.get(first[1:], "")
        if first:
            folders.append(os.path.realpath(os.path.expanduser(first + separator + rest)))
    return list(dict.fromkeys(folders))
