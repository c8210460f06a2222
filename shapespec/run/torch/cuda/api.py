"""`torch.cuda` and `torch.accelerator`, answering as a machine with GPUs would."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from shapespec.report.locations import is_user_file
from shapespec.run.isolation.machine import uuid_of
from shapespec.run.kernel.patches import Patches
from shapespec.run.torch import private
from shapespec.run.torch.engine import factories
from shapespec.run.torch.engine.moves import LEGACY_DTYPES, require_ordinal
from shapespec.run.torch.engine.runtime import as_device, current, thread
from shapespec.run.torch.rules.placement import device_error

# From CUDA's programming guide: a multiprocessor's threads and its KiB of shared memory.
_MULTIPROCESSORS = {
    (7, 0): (2048, 96),
    (7, 5): (1024, 64),
    (8, 0): (2048, 164),
    (8, 6): (1536, 100),
    (9, 0): (2048, 228),
    (12, 0): (1536, 100),
}
_BUS_BITS = 5120
_RealGenerator = torch.Generator

_DO_NOTHING = (
    *("init", "synchronize", "empty_cache", "empty_host_cache", "ipc_collect", "set_stream"),
    *("manual_seed", "manual_seed_all", "seed", "seed_all"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
    *("reset_accumulated_memory_stats", "set_per_process_memory_fraction", "set_sync_debug_mode"),
)


class _Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._time = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: _Event) -> float:
        return max((end._time - self._time) * 1000, 1e-3)

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None: ...

    def synchronize(self) -> None: ...


class _Stream:
    cuda_stream = stream_id = 0
    device_type = 1  # CUDA, as C++ numbers device types
    is_default = False

    def __init__(self, device: Any = None, priority: int = 0, **_: Any) -> None:
        self.device, self.priority = _resolve(device), priority
        self.device_index = self.device.index

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def wait_stream(self, stream: object) -> None: ...

    def wait_event(self, event: object) -> None: ...

    def synchronize(self) -> None: ...

    def __enter__(self) -> _Stream:
        thread.streams += (0 if self.is_default else id(self),)
        return self

    def __exit__(self, *_: Any) -> None:
        thread.streams = thread.streams[:-1] or (0,)


class _DeviceGenerator(_RealGenerator):
    """Draws on the host, and says that it is on a device."""

    label: torch.device

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.label


class _GeneratorType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _RealGenerator)

    def __call__(cls, device: Any = "cpu") -> Any:
        if not current.run.active or as_device(device).type == "cpu":
            return _RealGenerator(device)
        generator = _DeviceGenerator()
        generator.label = as_device(device)
        return generator

    def __getattr__(cls, name: str) -> Any:
        return getattr(_RealGenerator, name)


class _LegacyTensorType(type):
    """`torch.cuda.FloatTensor` and its siblings."""

    dtype: torch.dtype
    is_cuda = True

    def __instancecheck__(cls, instance: object) -> bool:
        return (
            isinstance(instance, torch.Tensor) and instance.is_cuda and instance.dtype == cls.dtype
        )

    def __call__(cls, *args: object, device: object = None) -> Any:
        return getattr(torch, cls.__name__)(*args).cuda(device)


def install_cuda(patches: Patches) -> None:
    patches.callback(setattr, thread, "cuda_index", thread.cuda_index)
    private.stub_cuda_internals(patches, _exchange_device)
    modules = torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.graphs, torch.accelerator
    for name, answer in _answers().items():
        for module in modules:
            if callable(getattr(module, name, None)):
                patches.replace(module, name, answer)
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        patches.replace(torch.cuda.nvtx, name, _constant(0))
    for name in ("start", "stop"):
        patches.replace(torch.cuda.profiler, name, _constant(None))
    patches.replace(torch.cuda.Stream, "__new__", lambda _, *args, **kw: _Stream(*args, **kw))
    patches.replace(torch.cuda.Event, "__new__", _Event)
    patches.replace(torch.cuda.StreamContext, "__init__", _constant(None))
    patches.replace(torch.cuda.StreamContext, "__enter__", _constant(None))
    patches.replace(torch.cuda.StreamContext, "__exit__", _constant(None))
    patches.replace(torch.Tensor, "record_stream", _constant(None))
    patches.replace(torch.cuda.nccl, "version", _constant((2, 27, 0)))
    patches.set(torch.version, "cuda", torch.version.cuda or "12.8")
    patches.replace(torch.backends.cuda, "is_built", _constant(True))
    patches.replace(torch.backends.cudnn, "version", _constant(90000))
    patches.replace(torch.backends.cudnn, "is_acceptable", _constant(False))
    patches.set(torch, "Generator", _GeneratorType("Generator", (), {"__module__": "torch"}))
    generators = tuple(torch.Generator(index) for index in range(current.run.device_count))
    patches.set(torch.cuda, "default_generators", generators)
    for kind, dtype in LEGACY_DTYPES.items():
        members = {"dtype": dtype, "__module__": "torch.cuda"}
        patches.set(torch.cuda, f"{kind}Tensor", _LegacyTensorType(f"{kind}Tensor", (), members))
    for module in (torch, torch.random):
        patches.wrap(module, "set_rng_state", _set_host_rng_state)
    patches.wrap(torch, "set_default_tensor_type", _set_default_tensor_type)
    _hide_other_back_ends(patches)


def _hide_other_back_ends(patches: Patches) -> None:
    """The job's machine has CUDA alone, whatever this one has."""
    others = [
        getattr(torch, name, None) for name in ("mps", "xpu", "mtia", private.plugin_device())
    ]
    for module in (torch.backends.mps, *others):
        for name, answer in (("is_available", False), ("is_built", False), ("device_count", 0)):
            if hasattr(module, name):
                patches.replace(module, name, _constant(answer))
    patches.set(torch.version, "hip", None)


def _set_default_tensor_type(original: Callable[..., Any], kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    original(name.replace(".cuda.", "."))
    torch.set_default_device("cuda" if ".cuda." in name else None)


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _resolve(device: Any) -> torch.device:
    device = device.idx if isinstance(device, torch.cuda.device) else device
    return as_device("cuda" if device is None else device)


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    previous, thread.cuda_index = thread.cuda_index, index
    return previous


def _set_device(device: object) -> None:
    if isinstance(device, int) and device < 0:
        return
    if _resolve(device).type != "cuda":
        raise ValueError(f"Expected a cuda device, but got: {device}")
    require_ordinal(_resolve(device))
    current.run.has_set_device = True
    thread.cuda_index = _resolve(device).index


def _device_count() -> int:
    current.run.counted_gpus |= is_user_file(sys._getframe(3).f_code.co_filename)
    return current.run.device_count


def _total_memory() -> int:
    return current.run.session.card.memory


def _live_bytes(device: object = None) -> int:
    return current.run.memories[_resolve(device)].live


def _peak_bytes(device: object = None) -> int:
    return current.run.memories[_resolve(device)].peak


def _memory_stats(device: object = None) -> dict[str, int]:
    stats: dict[str, int] = defaultdict(int)
    for kind in ("allocated", "active", "reserved"):
        stats[f"{kind}_bytes.all.current"] = _live_bytes(device)
        stats[f"{kind}_bytes.all.peak"] = _peak_bytes(device)
    return stats


class _Properties(SimpleNamespace):
    """A class of ours, so that a missing attribute counts as our gap and not the user's fault."""


def _properties(device: object = None) -> _Properties:
    card, index = current.run.session.card, _resolve(device).index
    like = max((each for each in _MULTIPROCESSORS if each <= card.capability), default=(7, 0))
    threads, shared = _MULTIPROCESSORS[like]
    return _Properties(
        name=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=card.memory,
        multi_processor_count=card.multiprocessors,
        max_threads_per_multi_processor=threads,
        regs_per_multiprocessor=65536,
        L2_cache_size=40 << 20,
        warp_size=32,
        clock_rate=1_410_000,  # kHz
        memory_clock_rate=round(card.bandwidth * 4 / _BUS_BITS / 1000),  # two bits a tick
        memory_bus_width=_BUS_BITS,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=(shared - (like >= (8, 0))) << 10,
        shared_memory_per_multiprocessor=shared << 10,
        max_threads_per_block=1024,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=card.name,
        uuid=uuid_of(index),
        pci_domain_id=0,
        pci_bus_id=index + 1,
        pci_device_id=0,
    )


def _rng_state(*_: object, **__: object) -> torch.Tensor:
    return factories.zeros(16, dtype=torch.uint8, device="cpu")


def _set_rng_state(new_state: object, device: object = None) -> None:
    """As after `torch.load(..., map_location="cuda")`, which moves the saved state too."""
    is_tensor = isinstance(new_state, torch.Tensor)
    if not (is_tensor and new_state.is_cpu and new_state.dtype == torch.uint8):  # type: ignore[attr-defined]
        help = "a generator's state stays on the host; call .cpu() on it"
        raise device_error("RNG state must be a torch.ByteTensor", help, TypeError)


def _set_host_rng_state(original: Callable[..., None], new_state: torch.Tensor) -> None:
    _set_rng_state(new_state)
    original(new_state)


def _answers() -> dict[str, Callable[..., Any]]:
    streams: dict[torch.device, _Stream] = {}

    def stream_of(device: object = None) -> _Stream:
        stream = streams.setdefault(_resolve(device), _Stream(device))
        stream.is_default = True
        return stream

    def free_and_total(device: object = None) -> tuple[int, int]:
        return max(_total_memory() - _live_bytes(device), 0), _total_memory()

    def has_bfloat16(including_emulation: bool = True) -> bool:
        return including_emulation or card.has_bfloat16

    card = current.run.session.card
    zero = ("utilization", "memory_usage", "temperature", "power_draw", "clock_rate")
    index = ("current_device", "current_device_index", "current_device_idx")
    live = ("memory_allocated", "memory_reserved", "memory_cached", "device_memory_used")
    return {
        **dict.fromkeys(_DO_NOTHING, _constant(None)),
        **dict.fromkeys(("is_available", "can_device_access_peer"), _constant(True)),
        **dict.fromkeys((*zero, "get_sync_debug_mode"), _constant(0)),
        **dict.fromkeys(index, lambda: thread.cuda_index),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), _set_device),
        **dict.fromkeys(("current_stream", "default_stream"), stream_of),
        **dict.fromkeys(live, _live_bytes),
        **dict.fromkeys((f"max_{name}" for name in live), _peak_bytes),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), free_and_total),
        **dict.fromkeys(("memory_summary", "list_gpu_processes"), _constant(card.name)),
        "current_accelerator": _constant(torch.device("cuda")),
        "device_count": _device_count,
        "get_allocator_backend": _constant("native"),
        "get_arch_list": lambda: private.built_for() or ["sm_{}{}".format(*card.capability)],
        "get_device_capability": _constant(card.capability),
        "get_device_name": _constant(card.name),
        "get_device_properties": _properties,
        "get_rng_state": _rng_state,
        "get_rng_state_all": lambda: [_rng_state() for _ in range(current.run.device_count)],
        "initial_seed": torch.initial_seed,
        # A device mesh picks each rank's GPU itself, unless CUDA is in use already.
        "is_initialized": lambda: current.run.has_set_device or bool(current.run.cuda_used_in),
        "is_bf16_supported": has_bfloat16,
        "is_tf32_supported": _constant(card.capability >= (8, 0)),
        "set_rng_state": _set_rng_state,
        "set_rng_state_all": lambda new_states: list(map(_set_rng_state, new_states)) and None,
        "make_graphed_callables": lambda callables, *_, **__: callables,
        "memory_snapshot": lambda *_, **__: [],
        "memory_stats": _memory_stats,
        "stream": lambda stream: stream if isinstance(stream, _Stream) else nullcontext(),
    }
