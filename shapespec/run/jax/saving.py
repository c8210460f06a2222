"""Checkpoints in a dry run: no weights are written, and a restore gets abstract arrays."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from shapespec import integrations
from shapespec.core.trees import leaves_with_paths
from shapespec.run.isolation.guard import Files
from shapespec.run.jax import private
from shapespec.run.jax.arrays import AbstractArray, unknown_array
from shapespec.run.jax.drawing import stand_in
from shapespec.run.jax.values import data_of, is_key
from shapespec.run.kernel.checkpoints import Restored, Saved
from shapespec.run.kernel.session import Diagnosis, Session
from shapespec.run.values.numpy_files import NumpyFiles
from shapespec.run.values.stand_ins import LARGE_MODEL


def install(session: Session) -> None:
    session.explain_with(session.extension(Saves).explain)
    files = session.extension(NumpyFiles)
    files.prepare = partial(_prepare, session)
    for name in ("save", "savez"):
        session.patches.wrap(jax.numpy, name, files.save)


def _prepare(session: Session, given: list[Any]) -> bool:
    """What is saved at once may be a large model, although no step has shown that yet."""
    rows = [row for each in given for row in (each if isinstance(each, list | tuple) else [each])]
    unknown = [*filter(is_unknown, rows)]
    if sum(array.size for array in unknown) > LARGE_MODEL:
        for array in unknown:
            stand_in(session, array.node)
    return any(is_unknown(leaf) for _, leaf in leaves_with_paths(given))


def is_unknown(leaf: object) -> bool:
    return isinstance(leaf, AbstractArray) and data_of(leaf.known) is None


def snapshot(tree: object) -> Any:
    """A copy that later donation does not delete, and that counts as no device memory."""

    def copy(leaf: object) -> Any:
        if isinstance(leaf, private.KeyArray):
            return private.keys_around(copy(private.key_data(leaf)), leaf.dtype)
        if isinstance(leaf, AbstractArray):
            leaf.check_alive()
            return AbstractArray(leaf.aval, leaf.sharding, leaf.known, leaf.committed)
        return leaf

    return jax.tree.map(copy, tree)


def _integers_in(tree: object) -> Iterator[int]:
    for leaf in jax.tree.leaves(dict(tree) if isinstance(tree, dict) else tree):
        if isinstance(leaf, int | np.generic | np.ndarray | AbstractArray) and not np.ndim(leaf):
            data = np.asarray(data_of(leaf.known) if isinstance(leaf, AbstractArray) else leaf)
            if data.dtype.kind in "iu":
                yield int(data)


def _materialised(leaf: Any) -> Any:
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    if is_key(leaf.dtype):
        words = private.physical_aval(jax.core.ShapedArray(leaf.shape, leaf.dtype))
        return private.keys_around(unknown_array(words), leaf.dtype)
    sharding = leaf.sharding if leaf.sharding and private.devices_of(leaf.sharding) else None
    return unknown_array(jax.core.ShapedArray(leaf.shape, leaf.dtype), sharding)


class Saves:
    """The saves that were skipped. Integrations share it, as `session.extension(Saves)`."""

    MAX_REMEMBERED = 64
    snapshot, is_unknown = staticmethod(snapshot), staticmethod(is_unknown)

    def __init__(self, session: Session) -> None:
        self.session = session
        self.saved: dict[str, Any] = {}

    def note(self, assumption: str) -> None:
        self.session.assume(assumption)
        self.session.events.emit(Saved())
        if files := self.session.find(Files):
            files.saves += 1

    def skip(self, what: str, path: Any, tree: Any = None) -> None:
        self.note(f"{what} wrote nothing")
        if len(self.saved) >= self.MAX_REMEMBERED:
            del self.saved[next(iter(self.saved))]
        self.saved[os.path.abspath(path)] = snapshot(tree)

    def explain(self, error: BaseException) -> Diagnosis | None:
        if not isinstance(error, (FileNotFoundError, ValueError)):
            return None
        named = os.path.abspath(getattr(error, "filename", None) or os.sep)
        for path in self.saved:
            if path in str(error) or (named + os.sep).startswith(path + os.sep):
                return Diagnosis("cut-short", f"the script reads {path}, whose save was skipped")
        return None

    def restored(self, saved: object, target: object) -> Any:
        self.session.assume("a checkpoint whose save was skipped was restored from memory")
        self.session.events.emit(Restored(frozenset(_integers_in(saved))))
        if target is None:
            return snapshot(integrations.first_answer("as_restored", saved))
        leaves, tree = jax.tree.flatten(target)
        stored = jax.tree.leaves(snapshot(saved))
        if [*map(np.shape, leaves)] == [*map(np.shape, stored)]:
            return jax.tree.unflatten(tree, stored)
        return jax.tree.map(_materialised, target)
