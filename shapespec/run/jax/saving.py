"""Checkpoints in a dry run: nothing is written or deleted, and a restore gets abstract arrays."""

from __future__ import annotations

import datetime
import os
import sys
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from shapespec.core.trees import leaves_with_paths
from shapespec.run.jax import private
from shapespec.run.jax.arrays import AbstractArray, unknown_array
from shapespec.run.jax.values import data_of, is_key
from shapespec.run.session import Diagnosis, Session
from shapespec.run.standins import StandInArray

_MAX_REMEMBERED = 64
_PLACEHOLDER = b"written by a shapespec dry run; holds no values: "


def install(session: Session) -> None:
    saves = _Saves(session)
    session.explainers.append(saves.explain)
    for module, name in ((np, "save"), (np, "savez"), (np, "savez_compressed")):
        session.patches.wrap(module, name, saves.save_with_numpy)
    for name in ("save", "savez"):
        session.patches.wrap(jax.numpy, name, saves.save_with_numpy)
    session.patches.when_imported("orbax.checkpoint", saves.watch_orbax)
    session.patches.when_imported(private.ORBAX_V1_SAVING, saves.watch_orbax_v1)
    session.patches.when_imported("flax.training.checkpoints", saves.watch_flax_checkpoints)
    session.patches.when_imported("flax.serialization", saves.watch_flax_serialization)
    session.patches.when_imported("safetensors.flax", saves.watch_safetensors)


def _is_unknown(leaf: Any) -> bool:
    unknown = isinstance(leaf, AbstractArray) and data_of(leaf.known) is None
    return unknown or isinstance(leaf, StandInArray)


def _snapshot(tree: Any) -> Any:
    """A copy that later donation does not delete, and that counts as no device memory."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, private.KeyArray):
            return private.keys_around(copy(private.key_data(leaf)), leaf.dtype)
        if isinstance(leaf, AbstractArray):
            leaf.check_alive()
            return AbstractArray(leaf.aval, leaf.sharding, leaf.known, leaf.committed)
        return leaf

    return jax.tree.map(copy, tree)


def _item(args: Any) -> Any:
    """The tree in one of orbax's `CheckpointArgs`."""
    if isinstance(args, sys.modules["orbax.checkpoint"].args.Composite):
        return {name: _item(part) for name, part in args.items()}
    return getattr(args, "item", None)


def _as_containers(tree: Any) -> Any:
    """Without a target, a checkpoint comes back as dicts and lists."""
    orbax = sys.modules["orbax.checkpoint"]  # which flax's checkpoints import too
    return orbax.tree.serialize_tree(tree, keep_empty_nodes=True)


def _materialised(leaf: Any) -> Any:
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    if is_key(leaf.dtype):
        words = private.physical_aval(jax.core.ShapedArray(leaf.shape, leaf.dtype))
        return private.keys_around(unknown_array(words), leaf.dtype)
    sharding = leaf.sharding if leaf.sharding and private.devices_of(leaf.sharding) else None
    return unknown_array(jax.core.ShapedArray(leaf.shape, leaf.dtype), sharding)


class _Saves:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._saved: dict[str, Any] = {}
        self._count = 0

    def _skip(self, what: str, path: Any, tree: Any = None) -> None:
        self._session.assume(f"{what} wrote nothing")
        if len(self._saved) >= _MAX_REMEMBERED:
            del self._saved[next(iter(self._saved))]
        self._saved[os.path.abspath(path)] = _snapshot(tree)

    def explain(self, error: BaseException) -> Diagnosis | None:
        if not isinstance(error, (FileNotFoundError, ValueError)):
            return None
        named = os.path.abspath(getattr(error, "filename", None) or os.sep)
        for path in self._saved:
            if (
                path in str(error)
                or named.startswith((path + os.sep, path + ".np"))
                or named == path
            ):
                return Diagnosis("cut-short", f"the script reads {path}, whose save was skipped")
        return None

    def save_with_numpy(self, real: Any, /, file: Any, *args: Any, **kwargs: Any) -> None:
        leaves = leaves_with_paths((args, kwargs))
        if not any(isinstance(leaf, AbstractArray) and _is_unknown(leaf) for _, leaf in leaves):
            real(file, *args, **kwargs)
        elif isinstance(file, (str, os.PathLike)):
            self._skip(f"np.{real.__name__} of abstract arrays", file)
        else:
            self._session.assume(f"np.{real.__name__} of abstract arrays wrote nothing")

    def _restored(self, saved: Any, target: Any) -> Any:
        self._session.assume("a checkpoint whose save was skipped was restored from memory")
        if target is None:
            return _snapshot(_as_containers(saved))
        leaves, tree = jax.tree.flatten(target)
        stored = jax.tree.leaves(_snapshot(saved))
        if [*map(np.shape, leaves)] == [*map(np.shape, stored)]:
            return jax.tree.unflatten(tree, stored)
        return jax.tree.map(_materialised, target)

    def watch_orbax(self, orbax: Any) -> None:
        patches = self._session.patches

        def tree_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            given = args[0] if args else kwargs.get("args") or kwargs.get("item")
            given = kwargs.get("items") if given is None else given
            return _item(given) if isinstance(given, orbax.args.CheckpointArgs) else given

        def restored(path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            saved, target = self._saved[path], tree_in(args, kwargs)
            if not isinstance(saved, _Items):
                return self._restored(saved, target)
            targets = target if isinstance(target, Mapping) else dict.fromkeys(saved)
            parts = {name: self._restored(saved[name], part) for name, part in targets.items()}
            return orbax.args.Composite(**parts)

        def remember(path: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self._skip("an orbax save", path, tree_in(args, kwargs))
            if isinstance(kwargs.get("args"), orbax.args.Composite):
                key = os.path.abspath(path)
                self._saved[key] = _Items(self._saved[key])

        def save(_: Any, /, directory: Any, *args: Any, **kwargs: Any) -> None:
            remember(directory, args, kwargs)

        def restore(real: Any, owner: Any, /, directory: Any, *args: Any, **kwargs: Any) -> Any:
            if os.path.abspath(directory) in self._saved:
                return restored(os.path.abspath(directory), args, kwargs)
            return real(owner, directory, *args, **kwargs)

        def step_path(manager: Any, step: Any) -> str:
            return os.path.abspath(os.path.join(manager.directory, str(step)))

        def save_step(manager: Any, /, step: Any, *args: Any, **kwargs: Any) -> bool:
            if not kwargs.get("force") and not manager.should_save(int(step)):
                return False
            remember(step_path(manager, int(step)), args, kwargs)
            now = datetime.datetime.now(datetime.UTC)
            private.remember_checkpoint(manager, int(step), kwargs.get("metrics"), now)
            return True

        def restore_step(real: Any, manager: Any, /, step: Any, *args: Any, **kwargs: Any) -> Any:
            path = step_path(manager, manager.latest_step() if step is None else step)
            if path in self._saved:
                return restored(path, args, kwargs)
            return real(manager, step, *args, **kwargs)

        def delete_step(manager: Any, /, step: int) -> None:
            self._session.assume("an orbax checkpoint was not deleted")
            private.forget_checkpoint(manager, step)

        for checkpointer in (orbax.Checkpointer, orbax.AsyncCheckpointer):
            patches.replace(checkpointer, "save", save)
        patches.wrap(orbax.Checkpointer, "restore", restore)
        patches.replace(orbax.CheckpointManager, "save", save_step)
        patches.wrap(orbax.CheckpointManager, "restore", restore_step)
        patches.replace(orbax.CheckpointManager, "delete", delete_step)

    def watch_orbax_v1(self, execution: Any) -> None:
        def save(path: Any, checkpointables: Any, **options: Any) -> Future[None]:
            self._skip("an orbax save", path)
            done: Future[None] = Future()
            done.set_result(None)
            return done

        self._session.patches.replace(execution, "save_checkpointables_impl", save)

    def watch_flax_checkpoints(self, checkpoints: Any) -> None:
        latest: dict[str, str] = {}  # a folder or a checkpoint -> the checkpoint

        def save(
            ckpt_dir: Any, target: Any, step: Any, prefix: str = "checkpoint_", *_: Any, **__: Any
        ) -> str:
            path = os.path.join(ckpt_dir, f"{prefix}{step}")
            self._skip("flax's save_checkpoint", path, target)
            if len(latest) >= _MAX_REMEMBERED:
                latest.clear()
            latest[os.path.abspath(ckpt_dir)] = latest[os.path.abspath(path)] = os.path.abspath(
                path
            )
            return path

        def restore(real: Any, /, ckpt_dir: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
            path = latest.get(os.path.abspath(ckpt_dir), "")
            if path in self._saved:
                return self._restored(self._saved[path], target)
            return real(ckpt_dir, target, *args, **kwargs)

        for name in ("save_checkpoint", "save_checkpoint_multiprocess"):
            self._session.patches.replace(checkpoints, name, save)
        self._session.patches.wrap(checkpoints, "restore_checkpoint", restore)

    def watch_flax_serialization(self, serialization: Any) -> None:
        trees: dict[bytes, Any] = {}

        def serialize(real: Any, /, pytree: Any, *args: Any, **kwargs: Any) -> Any:
            if not any(map(_is_unknown, jax.tree.leaves(pytree))):
                return real(pytree, *args, **kwargs)
            self._session.assume("flax's to_bytes gave a short placeholder in place of the weights")
            self._count += 1
            placeholder = _PLACEHOLDER + str(self._count).encode()
            if len(trees) >= _MAX_REMEMBERED:
                del trees[next(iter(trees))]
            trees[placeholder] = _snapshot(pytree)
            return placeholder

        def restore(real: Any, /, encoded_pytree: Any) -> Any:
            head = bytes(encoded_pytree[: 2 * len(_PLACEHOLDER)])
            return _snapshot(trees[head]) if head in trees else real(encoded_pytree)

        self._session.patches.wrap(serialization, "msgpack_serialize", serialize)
        self._session.patches.wrap(serialization, "msgpack_restore", restore)

    def watch_safetensors(self, safetensors: Any) -> None:
        def save_file(tensors: Any, filename: Any, *_: Any, **__: Any) -> None:
            self._skip("safetensors' save_file", filename, dict(tensors))

        def load_file(real: Any, /, filename: Any, *args: Any, **kwargs: Any) -> Any:
            saved = self._saved.get(os.path.abspath(filename))
            return real(filename, *args, **kwargs) if saved is None else _snapshot(saved)

        self._session.patches.replace(safetensors, "save_file", save_file)
        self._session.patches.wrap(safetensors, "load_file", load_file)


class _Items(dict[str, Any]):
    """The named parts of an orbax `Composite`."""
