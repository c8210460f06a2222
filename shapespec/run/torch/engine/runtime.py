"""What the parts of the torch engine share while a run is on."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from weakref import WeakSet, WeakValueDictionary

import torch

from shapespec.run.kernel.bus import Events, OperationListener
from shapespec.run.kernel.events import NOWHERE, Allocation, Release, Site
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.session import Session
from shapespec.run.torch.engine.layouts import CPU

if TYPE_CHECKING:
    from shapespec.run.torch.axes.recording import Tape
    from shapespec.run.torch.engine.blocks import Block
    from shapespec.run.torch.engine.module_calls import RunningModule
    from shapespec.run.torch.engine.operators import Args, Kwargs, Operator
    from shapespec.run.torch.engine.planning import Plan
    from shapespec.run.torch.values.records import View

    # It hears of each abstract operator before that runs, and may ask for the result.
    Follower = Callable[
        [Operator, Plan, list[torch.Tensor], Args, Kwargs], Callable[[object], None] | None
    ]
    AroundDraw = Callable[[Operator, torch.device, Kwargs, Callable[[], object]], object]

T = TypeVar("T")

_CUDA_GRANULARITY = 512  # the caching allocator rounds each block up to this


class NewWeight(NamedTuple):
    data: torch.Tensor  # what it was made of
    block: Block


class ValueRead(NamedTuple):
    """The job asks for the values of a tensor that has none."""

    tensor: torch.Tensor


class GradientWrite(NamedTuple):
    """An operator outside the backward pass writes to a gradient."""

    operator: Operator
    tensors: list[torch.Tensor]


class WeightMix(NamedTuple):
    """Outside a step, a weight is averaged with itself, as if that were another."""

    block: Block


class Saving(NamedTuple):
    """Abstract tensors are written to a checkpoint."""


class DeviceMemory:
    """One device's allocator, with the counts that a job may ask it for."""

    def __init__(self, device: torch.device, events: Events) -> None:
        self.live = self.peak = 0
        self._name = str(device)
        self._taken, self._released = events.listeners_of(Allocation), events.listeners_of(Release)
        self._granularity = _CUDA_GRANULARITY if device.type == "cuda" else 1

    def allocate(self, nbytes: int, site: Site | None = None) -> Allocation:
        nbytes += -nbytes % self._granularity
        site, pool = site or current.run.site(), thread.streams[-1]
        allocation = Allocation(self._name, nbytes, "activations", site, False, pool)
        self.live += nbytes
        if self.live > self.peak:
            self.peak = self.live
        for listener in self._taken:
            listener(allocation)
        return allocation

    def free(self, allocation: Allocation) -> None:
        self.live -= allocation.nbytes
        if self._released:
            release = Release(allocation)
            for listener in self._released:
                listener(release)


class _Memories(dict[torch.device, DeviceMemory]):
    def __init__(self, events: Events) -> None:
        self._events = events

    def __missing__(self, device: torch.device) -> DeviceMemory:
        return self.setdefault(device, DeviceMemory(device, self._events))


class Run:
    """One dry run or `eval_shape`. Between runs there is an idle one."""

    def __init__(self, session: Session | None = None, *, reads_values: bool = True) -> None:
        self.session = session or Session(max_steps=1 << 40)
        self.active = session is not None
        self.reads_values = self.active and reads_values
        self.memories = _Memories(self.session.events)
        self.compiled_nodes: deque[range] = deque(maxlen=1024)  # by their numbers in autograd
        self.listeners: dict[object, list[OperationListener]] = {}  # by plan
        self.annotated_storages: WeakSet[Any] = WeakSet()
        self.trainables: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
        self._extensions: dict[type, Any] = {}
        self.cuda_used_in: int | None = None  # the process that first touched a GPU
        self.counted_gpus = self.is_stepping = self.is_capturing = self.has_set_device = False
        self.skipped_saves = 0
        self.traced = 0  # the operators that have made or written a tensor, and were not replayed
        self.host_checks = 0  # of real values, which other values might not pass
        self.trace = 0  # a hash of the plans that autograd may have seen since its last pass
        self.on_write: Callable[[Block | None], None] | None = None  # see `manual_updates`
        self.inputs: deque[View] = deque(maxlen=4)  # the exact data that last met weights
        # For `learning`, which the rest of the engine does not know.
        self.followers: list[Follower] = []
        self.around_backward: Callable[[object, Callable[[], object]], object] | None = None
        self.tape: Tape | None = None  # see `axes.recording`
        self.around_draw: AroundDraw | None = None
        self.site: Callable[[], Site] = lambda: NOWHERE  # see `sites`
        self.is_cheap = True  # whether the running operator is no product or the like
        self.decide: Callable[[], bool] | None = None  # takes a side where no value is drawn
        self.meter: Follower | None = None  # see `work`
        # See `compiling.regions`. The first is given each new block, or None for other work.
        self.is_fused: Callable[[Block | None], bool] | None = None
        self.around_engine: Callable[[Callable[[], object], Any, Any], object] | None = None
        self.late_patches = Patches()  # those that are only worth making once they are needed

    @property
    def device_count(self) -> int:
        return self.session.gpus

    def extension(self, cls: type[T]) -> T:
        """This run's one instance of a class in which another module keeps its state."""
        if cls not in self._extensions:
            self._extensions[cls] = cls()
        instance: T = self._extensions[cls]
        return instance


class _Current:
    run = Run()


class _ThreadState(threading.local):
    call: tuple[Any, ...] | None = None  # the function and arguments that Python called
    target: torch.device | None = None  # its `device=`, which C++ is never told
    backward_device: torch.device | None = None  # set while autograd runs
    entered: Any = None  # the torch function, written in Python, that is running
    module: RunningModule | None = None  # the innermost
    watcher: Callable[..., Any] | None = None  # it runs each operator; see `replay.watching`
    is_saving = False
    is_unrecorded = False
    is_host_work = False  # see `host_work`
    cuda_index = 0
    compiled_calls = 0  # how many functions of `torch.compile` are running
    is_in_graph = False  # whether Dynamo has already traced what is running
    is_tracing = False  # whether Dynamo is running, on tensors of its own
    streams: tuple[int, ...] = (0,)  # each open `with torch.cuda.stream(...)`; 0 is the default

    @property
    def in_autograd(self) -> bool:
        """Whether the operator is autograd's own, and not one that a hook or a recompute calls."""
        return self.backward_device is not None and self.call is None


current = _Current()
thread = _ThreadState()


@contextmanager
def unrecorded() -> Iterator[None]:
    """Around operators that give a kernel's shapes, but not what its results depend on."""
    outer, thread.is_unrecorded = thread.is_unrecorded, True
    try:
        yield
    finally:
        thread.is_unrecorded = outer


def as_device(value: Any) -> torch.device:
    """Any way to name a device, with the index filled in that a tensor on it would report."""
    if isinstance(value, int):
        if value < 0:
            raise RuntimeError("Device index must not be negative")
        return torch.device("cuda", value)
    device = value if isinstance(value, torch.device) else torch.device(value)
    if device.type == "cpu":
        return CPU
    if device.index is None and device.type != "meta":
        return torch.device(device.type, thread.cuda_index)
    return device
