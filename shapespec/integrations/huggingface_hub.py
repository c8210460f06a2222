"""Nothing is pushed to the Hugging Face Hub or changed on it. Downloads go on as usual."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from types import ModuleType

from shapespec.run.session import Session

_CHANGING = (
    *("create_", "upload_", "preupload_", "delete_", "update_", "move_", "add_", "duplicate_"),
    *("permanently_", "super_squash_", "merge_", "copy_files", "batch_bucket_", "sync_bucket"),
)


class _Holders:
    """The modules that have one of some names. It remembers: a check makes thousands of runs."""

    def __init__(self) -> None:
        self._members: list[dict[str, object]] = []
        self._sizes = (0, 0)
        self._found: list[tuple[ModuleType, str]] = []

    def of(self, names: list[str]) -> list[tuple[ModuleType, str]]:
        if self._sizes != self._measure():
            modules = [each for each in list(sys.modules.values()) if isinstance(each, ModuleType)]
            self._members = [vars(module) for module in modules]
            self._found = [(each, name) for each in modules for name in vars(each).keys() & names]
            self._sizes = self._measure()
        return self._found

    def _measure(self) -> tuple[int, int]:
        return sum(map(id, list(sys.modules.values()))), sum(map(len, self._members))


_holders = _Holders()


def install(session: Session) -> None:
    session.patches.when_imported("huggingface_hub.hf_api", partial(_hold_back_changes, session))


def _hold_back_changes(session: Session, module: ModuleType) -> None:
    def held_back(
        name: str, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        given = inspect.signature(original).bind_partial(*args, **kwargs).arguments
        session.assume("nothing was pushed to the Hugging Face Hub")
        repository = str(given.get("repo_id", "model"))
        repository = repository if "/" in repository else f"dry-run/{repository}"
        url = f"{module.constants.ENDPOINT}/{repository}"
        result = None
        if name in ("create_repo", "duplicate_repo"):
            result = module.RepoUrl(url)
        elif name.startswith(("upload_", "create_commit", "delete_f")):
            result = module.CommitInfo(f"{url}/commit/{'0' * 40}", "", "", "0" * 40)
        if not kwargs.get("run_as_future"):
            return result
        done: Future[object] = Future()
        done.set_result(result)
        return done

    names = [name for name in vars(module.HfApi) if name.startswith(_CHANGING)]
    for name in names:
        session.patches.wrap(module.HfApi, name, partial(held_back, name))
    # The functions are bound methods, which other modules may have imported before the run.
    for holder, name in _holders.of(names):
        if getattr(vars(holder).get(name), "__self__", None) is module.api:
            session.patches.wrap(holder, name, partial(held_back, name))

    def skip_check(cards: ModuleType) -> None:
        session.patches.replace(cards.RepoCard, "validate", lambda *_, **__: None)  # on the Hub

    session.patches.when_imported("huggingface_hub.repocard", skip_check)
