"""orbax: nothing is written or deleted, and a restore gets abstract arrays."""

from __future__ import annotations

import datetime
import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from shapespec.run.kernel.session import Session
from shapespec.run.skipping.restart import Remembered

if TYPE_CHECKING:
    from shapespec.run.jax.saving import Saves


def install(session: Session) -> None:
    def watch(action: Callable[[Saves, ModuleType], None], module: ModuleType) -> None:
        from shapespec.run.jax.saving import Saves

        action(session.extension(Saves), module)

    session.patches.when_imported("orbax.checkpoint", partial(watch, _watch_orbax))
    saving = "orbax.checkpoint.experimental.v1._src.saving.execution"
    session.patches.when_imported(saving, partial(watch, _watch_orbax_v1))


def as_restored(tree: object) -> Any:
    """Without a target, a checkpoint comes back as dicts and lists."""
    orbax = sys.modules["orbax.checkpoint"]  # which flax's checkpoints import too
    return orbax.tree.serialize_tree(tree, keep_empty_nodes=True)


class _Items(dict[str, Any]):
    """The named parts of an orbax `Composite`."""


def _item(args: object) -> object:
    """The tree in one of orbax's `CheckpointArgs`."""
    if isinstance(args, sys.modules["orbax.checkpoint"].args.Composite):
        return {name: _item(part) for name, part in args.items()}
    return getattr(args, "item", None)


def _watch_orbax(saves: Saves, orbax: ModuleType) -> None:
    patches, remembered = saves.session.patches, saves.session.extension(Remembered)

    def tree_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = args[0] if args else kwargs.get("args") or kwargs.get("item")
        given = kwargs.get("items") if given is None else given
        return _item(given) if isinstance(given, orbax.args.CheckpointArgs) else given

    def restored(path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        saved, target = saves.saved[path], tree_in(args, kwargs)
        if not isinstance(saved, _Items):
            return saves.restored(saved, target)
        targets = target if isinstance(target, Mapping) else dict.fromkeys(saved)
        parts = {name: saves.restored(saved[name], part) for name, part in targets.items()}
        return orbax.args.Composite(**parts)

    def remember(path: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        saves.skip("an orbax save", path, tree_in(args, kwargs))
        if isinstance(kwargs.get("args"), orbax.args.Composite):
            key = os.path.abspath(path)
            saves.saved[key] = _Items(saves.saved[key])

    def save(_: object, /, directory: object, *args: object, **kwargs: object) -> None:
        remember(directory, args, kwargs)

    def restore(
        real: Callable[..., Any], owner: object, /, directory: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if os.path.abspath(directory) in saves.saved:
            return restored(os.path.abspath(directory), args, kwargs)
        return real(owner, directory, *args, **kwargs)

    def step_path(manager: Any, step: Any) -> str:
        return os.path.abspath(os.path.join(manager.directory, str(step)))

    def save_step(manager: Any, /, step: Any, *args: Any, **kwargs: Any) -> bool:
        if not kwargs.get("force") and not manager.should_save(int(step)):
            return False
        remember(step_path(manager, int(step)), args, kwargs)
        now = datetime.datetime.now(datetime.UTC)
        _remember_checkpoint(manager, int(step), kwargs.get("metrics"), now)
        remembered.note_save(step_path(manager, ""), (int(step), kwargs.get("metrics"), now))
        return True

    def latest_step(
        real: Callable[..., object], manager: Any, /, *args: object, **kwargs: object
    ) -> object:
        is_own = sys._getframe(2).f_globals.get("__name__", "").startswith("orbax.")
        first: Any = None if is_own else remembered.seek(step_path(manager, ""))
        if first is not None and not len(manager._checkpoints):
            _remember_checkpoint(manager, *first)
        return real(manager, *args, **kwargs)

    def restore_step(
        real: Callable[..., Any], manager: Any, /, step: Any, *args: object, **kwargs: object
    ) -> Any:
        path = step_path(manager, manager.latest_step() if step is None else step)
        if path in saves.saved:
            remembered.was_read = remembered.is_restart
            return restored(path, args, kwargs)
        return real(manager, step, *args, **kwargs)

    def delete_step(manager: object, /, step: int) -> None:
        saves.session.assume("an orbax checkpoint was not deleted")
        _forget_checkpoint(manager, step)

    for checkpointer in (orbax.Checkpointer, orbax.AsyncCheckpointer):
        patches.replace(checkpointer, "save", save)
    patches.wrap(orbax.Checkpointer, "restore", restore)
    patches.replace(orbax.CheckpointManager, "save", save_step)
    patches.wrap(orbax.CheckpointManager, "restore", restore_step)
    for name in ("latest_step", "all_steps"):
        patches.wrap(orbax.CheckpointManager, name, latest_step)
    patches.replace(orbax.CheckpointManager, "delete", delete_step)


def _watch_orbax_v1(saves: Saves, execution: ModuleType) -> None:
    def save(path: object, checkpointables: object, **options: object) -> Future[None]:
        saves.skip("an orbax save", path)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    saves.session.patches.replace(execution, "save_checkpointables_impl", save)


def _remember_checkpoint(manager: Any, step: int, metrics: Any, time: Any) -> None:
    """Make an orbax `CheckpointManager` count a step as saved."""
    info = import_module("orbax.checkpoint._src.metadata.checkpoint_info").CheckpointInfo
    manager._checkpoints.append(info(step=step, time=time, metrics=metrics))


def _forget_checkpoint(manager: Any, step: int) -> None:
    manager._checkpoints.delete_if(lambda info: info.step == step)
