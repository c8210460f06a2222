"""Python imports this in each interpreter that a dry-run job starts, through `PYTHONPATH`.

It starts the same command again under `child.py`. An interpreter that can't run shapespec goes on
as it is, until it imports a framework. This file has to work in any Python 3.
"""

import json
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

_HERE = os.path.dirname(os.path.abspath(__file__))
_CHILD = os.path.join(_HERE, "child.py")
_WITH_VALUE = ("-W", "-X", "--check-hash-based-pycs")


class _RefuseFrameworks:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in ("torch", "jax"):
            with open(os.path.join(self._folder, "journal"), "a") as journal:
                command = " ".join([sys.executable, *sys.argv])
                reason = "its Python can't import shapespec"
                journal.write(json.dumps(["unfollowed", command, reason, None, None]) + "\n")
            os._exit(1)


def _program_index(words: "list[str]") -> int:
    """Where the interpreter's own options end."""
    index = 1
    while index < len(words) and words[index].startswith("-") and words[index] != "-":
        word = words[index]
        if word[1] not in "WX-" and ("c" in word or "m" in word):
            break
        index += 2 if word in _WITH_VALUE else 1
    return index


def _follow(folder: str) -> None:
    words = list(getattr(sys, "orig_argv", ()))
    if _CHILD in words or any("multiprocessing.resource_tracker" in word for word in words):
        return
    if sys.version_info[:2] < (3, 11) or not PathFinder.find_spec("numpy"):
        sys.meta_path.insert(0, _RefuseFrameworks(folder))
        return
    index = _program_index(words)
    os.execv(sys.executable, [sys.executable, *words[1:index], _CHILD, *words[index:]])


def _run_the_hidden_one() -> None:
    """The installation's own `sitecustomize`."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    _folder = json.loads(os.environ.get("SHAPESPEC_RUN", "{}")).get("folder", "")
    if os.path.isdir(_folder):
        _follow(_folder)
    _run_the_hidden_one()
