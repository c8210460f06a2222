"""The devices of a dry run: `--ranks` CPU devices, which stand in for accelerators."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax

from shapespec.integrations import catalog
from shapespec.report.locations import is_user_file
from shapespec.run.jax import private
from shapespec.run.jax.sites import frame_outside_numpy
from shapespec.run.kernel.session import Session


def install(session: Session) -> None:
    patches, wanted = session.patches, session.world_size
    running = private.running_device_count()
    if not running or wanted not in (1, running):
        private.use_own_cpu_client(patches, wanted if wanted > 1 else None)

    def stands_in(platform: str) -> None:
        session.assume(f"CPU devices stand in for the {platform} devices")

    def default_backend(original: Callable[..., Any]) -> str:
        if _learns_the_truth(frame_outside_numpy()):
            return str(original())
        session.assume('jax.default_backend() was answered with "gpu"')
        return "gpu"

    def initialize(*args: object, **kwargs: object) -> None:
        session.assume("jax.distributed.initialize was skipped; one process holds all devices")

    def attention(
        original: Callable[..., Any],
        /,
        *args: object,
        implementation: object = None,
        **kwargs: object,
    ) -> Any:
        if implementation == "cudnn":
            session.assume("cuDNN attention was checked as XLA's, which accepts more")
            implementation = "xla"
        return original(*args, implementation=implementation, **kwargs)

    patches.wrap(jax.nn, "dot_product_attention", attention)
    private.answer_for_every_platform(patches, stands_in)
    private.hook(patches, "pmap_devices", _pmap_devices)
    card = session.card
    for name, answer in (("platform", "gpu"), ("device_kind", card.name)):
        patches.set(jax.Device, name, _told_to_the_job(getattr(jax.Device, name), answer))
    patches.set(jax.Device, "compute_capability", "{}.{}".format(*card.capability))
    limit = {"bytes_limit": card.memory * 3 // 4}  # what JAX takes unless it is told otherwise
    stats = {**limit, "bytes_in_use": 0, "peak_bytes_in_use": 0}
    patches.set(jax.Device, "memory_stats", lambda _: dict(stats))
    patches.wrap(jax, "default_backend", default_backend)
    patches.replace(jax.distributed, "initialize", initialize)


def _told_to_the_job(real: Any, answer: str) -> property:
    def read(device: object) -> str:
        return real.__get__(device) if _learns_the_truth(sys._getframe(1)) else answer

    return property(read)


def _learns_the_truth(frame: FrameType) -> bool:
    """Code that works on the devices themselves. Kernels are only traced, so they need not."""
    module = f"{frame.f_globals.get('__name__')}."
    handles_devices = module.startswith(
        ("jax.", "jaxlib.", "shapespec.", *catalog.MOVE_JAX_BUFFERS)
    )
    return handles_devices and not is_user_file(frame.f_code.co_filename)


def _pmap_devices(
    original: Callable[..., Any], devices: object, backend: object, size: int, *rest: object
) -> object:
    """JAX fails here too, but later and with a message about `squeeze`."""
    chosen = original(devices, backend, size, *rest)
    if len(chosen) < size:
        raise ValueError(f"pmap over an axis of {size} requires {size} devices, not {len(chosen)}")
    return chosen
