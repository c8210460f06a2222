"""flax: how its modules are built and called. A dry run writes none of its checkpoints."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from shapespec.core.objects import is_instance_of

if TYPE_CHECKING:
    from shapespec.run.jax.saving import Saves
    from shapespec.run.kernel.session import Session

_PLACEHOLDER = b"written by a shapespec dry run; holds no values: "
_NNX_TRANSFORMS = os.path.join("flax", "nnx", "transforms")


def install(session: Session) -> None:
    from shapespec.run.skipping.jumps import Jumps

    def watch(action: Callable[[Saves, ModuleType], None], module: ModuleType) -> None:
        from shapespec.run.jax.saving import Saves

        action(session.extension(Saves), module)

    def watch_activations(module: ModuleType) -> None:
        from shapespec.run.jax.losses import Losses

        session.extension(Losses).watch_functions_of(module)

    when_imported = session.patches.when_imported
    when_imported("flax.linen", watch_activations)
    when_imported("flax.nnx", watch_activations)
    when_imported("flax.nnx", partial(_watch_modes, session))
    when_imported("flax.training.checkpoints", partial(watch, _watch_flax_checkpoints))
    when_imported("flax.serialization", partial(watch, _watch_flax_serialization))
    allow_moving = session.extension(Jumps).allow_moving
    when_imported("flax.nnx", lambda nnx: allow_moving(nnx.Optimizer, nnx.Variable))


def forwards_jit(file: str) -> bool | None:
    """`nnx.jit` calls `jax.jit` on the user's behalf."""
    return _NNX_TRANSFORMS in file or None


def backend_of(callee: object) -> str | None:
    """`eval_shape`'s default backend for a module."""
    return "jax" if _is_module("linen", callee) or _is_module("nnx", callee) else None


def copy_for_tracing(value: object) -> object:
    """An nnx module may change its state only in the trace that made it."""
    return sys.modules["flax.nnx"].clone(value) if _is_module("nnx", value) else None


def constructor_argument(name: str, hints: tuple[object, ...]) -> object:
    """nnx's modules take their random streams as `rngs`."""
    nnx = sys.modules.get("flax.nnx")
    return (
        nnx.Rngs(0)
        if nnx is not None and (name == "rngs" or any(h is nnx.Rngs for h in hints))
        else None
    )


def weights_of(module: object) -> list[object] | None:
    if not _is_module("nnx", module):
        return None
    return list(sys.modules["jax"].tree.leaves(sys.modules["flax.nnx"].state(module)))


def bound_method(module: Any, method: Callable[..., object]) -> Callable[..., object] | None:
    """A linen module's method can run only while the module is bound to its variables."""

    def call(*args: object, **kwargs: object) -> object:
        key = sys.modules["jax"].random.key(0)
        streams = {"params": key, "dropout": key}
        return module.init_with_output(streams, *args, method=method, **kwargs)[0]

    return call if _is_module("linen", module) else None


def _is_module(api: str, value: object) -> bool:
    return is_instance_of(value, f"flax.{api}", "Module")


def _watch_modes(session: Session, nnx: ModuleType) -> None:
    from shapespec.run.kernel.learning import Layers, Model, TrainedLayers

    models: dict[type, Model] = {}  # a trace has its own copy of the object
    flags = {nnx.Dropout: "deterministic", nnx.BatchNorm: "use_running_average"}
    overridden: list[bool] = []

    def call(flag: str, real: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if kwargs.get(flag) is not None or len(args) > 2:
            overridden[:] = [True]
        return real(*args, **kwargs)

    def update(
        real: Callable[..., object], optimizer: Any, /, *args: object, **kwargs: object
    ) -> object:
        given = (*args, kwargs.get("model"), vars(optimizer).get("model"))
        model = next((each for each in given if isinstance(each, nnx.Module)), None)
        if model is not None and not overridden:
            modes: dict[bool, list[str]] = {False: [], True: []}
            for path, layer in nnx.iter_graph(model):
                if type(layer) in flags and getattr(layer, "rate", True):
                    is_evaluating = bool(getattr(layer, flags[type(layer)]))
                    modes[is_evaluating].append(".".join(map(str, path)))
            known = models.setdefault(type(model), Model(type(model).__name__))
            session.events.emit(TrainedLayers(known, Layers(modes[False], modes[True], ())))
        return real(optimizer, *args, **kwargs)

    for cls, flag in flags.items():
        session.patches.wrap(cls, "__call__", partial(call, flag))
    session.patches.wrap(nnx.Optimizer, "update", update)


def _watch_flax_checkpoints(saves: Saves, checkpoints: ModuleType) -> None:
    latest: dict[str, str] = {}  # a folder or a checkpoint -> the checkpoint
    from shapespec.run.skipping.restart import Remembered

    remembered = saves.session.extension(Remembered)

    def save(
        ckpt_dir: Any, target: Any, step: Any, prefix: str = "checkpoint_", *_: Any, **__: Any
    ) -> str:
        path = os.path.join(ckpt_dir, f"{prefix}{step}")
        saves.skip("flax's save_checkpoint", path, target)
        if len(latest) >= saves.MAX_REMEMBERED:
            latest.clear()
        latest[os.path.abspath(ckpt_dir)] = latest[os.path.abspath(path)] = os.path.abspath(path)
        remembered.note_save(os.path.abspath(ckpt_dir), os.path.abspath(path))
        return path

    def restore(
        real: Callable[..., Any], /, ckpt_dir: Any, target: object, *args: object, **kwargs: object
    ) -> Any:
        folder = os.path.abspath(ckpt_dir)
        path = str(remembered.seek(folder) or latest.get(folder, ""))
        if path in saves.saved:
            remembered.was_read = remembered.is_restart
            return saves.restored(saves.saved[path], target)
        return real(ckpt_dir, target, *args, **kwargs)

    for name in ("save_checkpoint", "save_checkpoint_multiprocess"):
        saves.session.patches.replace(checkpoints, name, save)
    saves.session.patches.wrap(checkpoints, "restore_checkpoint", restore)


def _watch_flax_serialization(saves: Saves, serialization: ModuleType) -> None:
    trees: dict[bytes, Any] = {}
    numbers = itertools.count(1)

    def serialize(
        real: Callable[..., Any], /, pytree: object, *args: object, **kwargs: object
    ) -> Any:
        if not any(map(saves.is_unknown, sys.modules["jax"].tree.leaves(pytree))):
            return real(pytree, *args, **kwargs)
        saves.note("flax's to_bytes gave a short placeholder in place of the weights")
        placeholder = _PLACEHOLDER + str(next(numbers)).encode()
        if len(trees) >= saves.MAX_REMEMBERED:
            del trees[next(iter(trees))]
        trees[placeholder] = saves.snapshot(pytree)
        return placeholder

    def restore(real: Callable[..., Any], /, encoded_pytree: Any) -> Any:
        head = bytes(encoded_pytree[: 2 * len(_PLACEHOLDER)])
        return saves.snapshot(trees[head]) if head in trees else real(encoded_pytree)

    saves.session.patches.wrap(serialization, "msgpack_serialize", serialize)
    saves.session.patches.wrap(serialization, "msgpack_restore", restore)
