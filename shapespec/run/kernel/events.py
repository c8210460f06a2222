"""What the parts of a dry run tell and ask each other, through `bus.py`.

The events are the same for torch and JAX, so one analysis serves both.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from numpy.typing import NDArray

from shapespec.core.struct import ShapeDtypeStruct
from shapespec.report.findings import Finding
from shapespec.report.locations import Location

A = TypeVar("A")
Shape = tuple[int, ...]
Role = Literal["parameters", "gradients", "optimizer_state", "activations"]


class Kind(Enum):
    """What an operation does, in words that hold for any framework."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    COMPARE = auto()
    MATCH = auto()  # a test for equality, which unlike `COMPARE` may be meant to make all pairs
    SUM = auto()  # or a mean
    SOFTMAX = auto()
    TRIANGLE = auto()  # `tril` and `triu`
    BATCHED_MATMUL = auto()
    CONVOLUTION = auto()
    EMBEDDING = auto()  # operands: the table, the ids
    CLASS_LOSS = auto()  # operands: the scores with classes on axis 1, the labels
    ELEMENTWISE_LOSS = auto()  # operands: the prediction, the target; option: `reduces`
    ATTENTION = auto()  # operands: its masks; option: `causal`
    RECURRENCE = auto()  # option: `bidirectional`
    TRAINING = auto()  # only confirms a `Pending`: any operation that a gradient flows through


class Operand(Protocol):
    """An array in an event. It is valid only while the listener runs."""

    @property
    def shape(self) -> Shape: ...

    @property
    def is_float(self) -> bool: ...

    @property
    def is_exact(self) -> bool:
        """Whether it was computed from real data alone, so that its values are the real run's."""

    @property
    def is_trained(self) -> bool:
        """Whether a gradient may flow through it."""

    @property
    def has_added_axis(self) -> bool:
        """Whether its last axis, of size 1, comes from a reshape and not from a computation."""

    def shares_memory(self, other: Operand) -> bool: ...

    def values(self, *, repeats: bool = True, limit: int | None = None) -> NDArray[Any] | None:
        """A copy of its exact values, if it has at most `limit`.

        Without `repeats`, each axis that was broadcast has the size 1.
        """

    def describe(self) -> tuple[str, ...]:
        """Notes for a finding: its name, its spec, and the batch that it came from."""


class Operation(NamedTuple):
    """An operation of the forward pass has run."""

    kind: Kind
    operands: Sequence[Operand] = ()
    options: Mapping[str, object] = {}


@dataclass(eq=False, slots=True)
class Pending:
    """A finding that depends on what the job goes on to do with an operation's result.

    A listener returns it, and the engine carries it along with the data. With `confirmed_by` it
    is reported once the data reaches an operation of that kind; a `SUM` counts only if it leaves
    one number. Without, it is reported unless the affected elements are masked out.
    """

    finding: Finding
    confirmed_by: Kind | None = None


class Evidence(IntEnum):
    POSSIBLE = 0  # no value is outside the bounds
    REACHABLE = 1  # the model can produce both bounds
    IN_SOURCE = 2  # both bounds occur in the data that this is a part of
    PRESENT = 3  # both bounds occur


class Bounds(NamedTuple):
    """The range of an integer array."""

    low: int
    high: int
    evidence: Evidence = Evidence.POSSIBLE
    likely: bool | None = None  # of a bool: its value in a healthy run
    witnesses: tuple[int, ...] = ()  # values that do occur, as a known id joined to unknown ones


class Lookup(NamedTuple):
    """Integers are about to pick rows of an embedding, classes, or places on an axis."""

    into: Literal["embedding", "classes", "one_hot", "axis"]
    indices: Bounds
    allowed: range
    # What the framework does with a bad index: it raises this, or goes on as the text says.
    outcome: type[Exception] | str
    axis: int = 0
    window: int = 1  # how many elements each index takes
    array: ShapeDtypeStruct | None = None
    origin: str | None = None  # of the indices


class Site(NamedTuple):
    """Who asked for an operation. The backward pass has the sites of the forward pass."""

    module: str = ""  # the innermost, such as "GPT.layers.0.mlp"
    file: str | None = None
    line: int | None = None
    is_backward: bool = False
    may_fuse: bool = False  # a compiler may do without the result


NOWHERE = Site()


@dataclass(eq=False, slots=True)
class Allocation:
    """Device memory is taken. Its role may be learnt later, as a gradient's when backward ends."""

    device: str
    nbytes: int
    role: Role = "activations"
    site: Site = NOWHERE
    sharding_is_guessed: bool = False
    pool: int = 0  # the allocator keeps one for each stream, and lends nothing between them


@dataclass(eq=False, slots=True)
class Release:
    allocation: Allocation


class Kernel(Enum):
    """Kinds of kernels that reach different shares of a card's speed."""

    MEMORY_BOUND = auto()
    MATMUL = auto()
    ATTENTION = auto()
    CONVOLUTION = auto()
    TRANSPOSING_CONVOLUTION = auto()  # cuDNN turns its operands to channels last, and back
    DEPTHWISE_CONVOLUTION = auto()
    TRANSFER = auto()  # between the host and a device


@dataclass(eq=False, slots=True, frozen=True)
class Work:
    """A kernel runs. An engine emits the same object again for the same work."""

    device: str
    kernel: Kernel
    nbytes: int  # read and written
    flops: int = 0  # of matrix products, convolutions and attention, by their formulas
    executed: float = 1.0  # for each of those: more with padding, less under a causal mask
    dtype: str = "float32"  # one of `FLOP_DTYPES`
    module: str = ""
    launches: int = 1


class Traffic(NamedTuple):
    """Bytes cross between devices."""

    nbytes: int  # of the whole array, as gathered or as before it is scattered
    members: tuple[int, ...]  # ranks or devices
    passes: int = 1  # around their ring; two for an all-reduce
    overlaps: bool = False  # with computation


class Turn(NamedTuple):
    """An inner loop has ended a turn. If it now skips some, each would have been like that one."""

    loop: Hashable
    skipped: int = 0


class Jump(NamedTuple):
    """The training loop has just been taken past some steps, and the job's counters with it."""

    steps: int


class BatchOrigin(NamedTuple):
    loader: str
    position: int

    def __str__(self) -> str:
        return f"batch {self.position} of {self.loader}"


class Fetch(NamedTuple):
    """The loop asks a loader for a batch."""

    is_first: bool = False  # of its pass


class BatchSource(NamedTuple):
    """How a loader came by a batch."""

    dataset: int  # the same number for the same object
    shuffles: bool
    is_split: bool  # between ranks
    workers: int
    indices: tuple[Hashable, ...] | None = None  # of its samples, unless they are a stream's
    draws: Mapping[str, int] = {}  # each generator that its samples drew on, with its states
    worker: int = 0  # that made it
    probe: int | None = None  # with several ranks: equal for datasets that give the same samples
    epoch: int = 0  # the number of the pass
    location: Location = Location()  # of the loop


class Batch(NamedTuple):
    """A loader is about to hand a batch to the loop."""

    batch: object
    origin: BatchOrigin
    length: int | None = None  # of a whole pass, in batches
    source: BatchSource | None = None


class Backward(NamedTuple):
    """A backward pass begins."""


class Replay(NamedTuple):
    """Work is repeated by its effects, so its temporaries are not allocated one by one."""

    hides_work: bool = False  # that of a backward pass, for which no `Work` is emitted


class Step(NamedTuple):
    """An optimizer is about to update weights. JAX's have no object, nor has an update by hand."""

    optimizer: object = None


class StepEnd(NamedTuple):
    optimizer: object = None


class Ended(NamedTuple):
    """An error or an exit has ended the job, and any finding for it is in the report."""

    error: BaseException


class Conclude(NamedTuple):
    """The job's first start is over: the time for the analyses to sum it up."""


class Finish(NamedTuple):
    """Any restart is over too, and the patches are still on."""


class Query(Generic[A]):
    """An event that gets answers; see `Events.ask`."""


@dataclass
class Overruns(Query[bool]):
    """Does any rank trace a step past the budget, to end its first epoch? Some have no loader."""

    own: bool


class GoesOn(Query[bool]):
    """The traced steps are spent. Is there reason to make more?"""


class IsLate(Query[bool]):
    """Is the coming step one that only late code makes?"""


@dataclass
class SetsAside(Query[bool]):
    """Is this error no fault of the job's, so that it only ends what we can follow?"""

    error: BaseException


@dataclass
class Found:
    """A finding is about to be reported. A listener may put another in its place, or None."""

    finding: Finding | None


class JitCall(NamedTuple):
    """The user's jitted function was called from outside any transformation."""

    name: str
    source: str  # such as "step at train.py:12"
    program: object  # the same object for as long as nothing is compiled anew
    structure: Hashable  # of its arguments
    arrays: Callable[[], Mapping[str, Any]]  # by argument; each has a shape and a dtype
    statics: Callable[[], Mapping[str, object]]
    function: object = None  # the one that was jitted


class GraphBreak(NamedTuple):
    location: Location
    reason: str


class Compilation(NamedTuple):
    """`torch.compile` has traced a function, or what follows a graph break in one."""

    name: str
    source: Hashable  # the same for the same code
    file: str
    called_at: Location
    graphs: int = 0
    graph_break: GraphBreak | None = None
    failed_guard: str | None = None  # of the code that was compiled for it before
    passed_limit: int | None = None  # of recompiles, so that it was not traced again
    is_checked: bool = True


class Group(NamedTuple):
    ranks: tuple[int, ...]
    serial: int = 0  # tells apart groups of the same ranks


class Collective(NamedTuple):
    """One collective, send or receive."""

    name: str
    group: Group
    signature: tuple[Hashable, ...]  # what the other side must agree on
    text: str  # the same for people
    location: Location
    step: int
    blocks: bool = True
    peer: int | None = None  # of a send or receive; None receives from any rank
    root: int | None = None  # of a broadcast or a scatter
    tag: int = 0
    gpu: int | None = None  # the one that NCCL would use
    store_key: str | None = None  # under which the group's members find each other
    waits_in_line: int = 0  # the bytes of a transfer that NCCL runs in order with the pair's others
    splits: tuple[tuple[int, ...], ...] = ()  # all-to-all: elements sent to and due from each rank

    def __str__(self) -> str:
        return f"{self.name} {self.text}".strip()
