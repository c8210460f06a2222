"""The events of learning: weights and their gradients, optimizers, losses and random draws.

They are emitted through `session.events` as those of `events.py` are.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import NDArray

from shapespec.report.locations import Location
from shapespec.run.kernel.events import Group, Operand, Query, Shape

RateFormula = Callable[[Sequence[int]], Sequence[float]]  # the rate at each of a schedule's counts

_MAX_NAMED = 4


class Gradient(Enum):
    """What an optimizer finds when it steps."""

    FRESH = auto()
    NONE = auto()  # no backward pass has reached the weight since its last step
    CLEARED = auto()  # one has, and its gradient is gone again
    STALE = auto()  # it was added to what the step before has used
    PARTIAL = auto()  # earlier passes of the same line since the last step were cleared


@dataclass(eq=False)
class Model:
    """A module that the job calls itself, and not from another module."""

    name: str
    has_weights: bool = True  # unlike a loss or a transform


class Weight(Protocol):
    """A trainable array. It is the same object from event to event, but ask it only during one."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> Shape: ...

    @property
    def model(self) -> Model | None: ...

    @property
    def since(self) -> int:
        """The step from which it has been trainable."""

    @property
    def is_in_a_module(self) -> bool: ...

    @property
    def is_in_evaluation_mode(self) -> bool: ...

    @property
    def is_held(self) -> bool:
        """Whether any optimizer holds it."""

    @property
    def was_loaded(self) -> bool:
        """Whether its values were copied in, as from a checkpoint."""

    @property
    def has_changed(self) -> bool:
        """Whether anything has written to it since the first backward pass."""

    @property
    def distance(self) -> int | None:
        """From the loss, in operations. Known from the second backward pass that leaves it out."""

    @property
    def cut_at(self) -> Location | None:
        """Where its way into the loss loses the gradient, if that was seen."""

    @property
    def replication(self) -> Replication | None:
        """Known in the first steps of a job with several ranks."""


class Replication(NamedTuple):
    """Equal fingerprints mean equal values, as both come of the same operations on equal data."""

    fingerprint: int | None  # when the step's first backward pass began
    reduced_over: Group | None  # its gradient
    declared: Group | None  # by a wrapper such as DDP
    is_exempt: bool  # such a wrapper was told to leave it alone


class Update(NamedTuple):
    """An optimizer has stepped."""

    optimizer: Hashable
    built_at: Location
    rates: Sequence[float | None]  # of each group
    gradients: Mapping[Weight, Gradient]
    unheld: Sequence[Weight]  # they have gradients, and no optimizer
    backward_at: Location | None  # the latest pass that reached its weights
    schedules: Sequence[Schedule] = ()
    has_own_batch: bool = (
        False  # it took all of a batch, and sent nothing made of it to another rank
    )
    exchanges_activations: bool = False  # with other ranks, so the model may be split over them
    inputs: Inputs | None = None
    has_gradients: bool = True  # or it steps only to make its state, which is then loaded
    given_rate: float | None = None  # when it was built


class Inputs(NamedTuple):
    """Fingerprints of the exact tensors that met a weight or an activation in one step."""

    location: Location  # of the first that is data
    everything: int
    data: int  # without those that may be random numbers, as in a demo


@dataclass(eq=False)
class Schedule:
    name: str
    built_at: Location
    steps_taken: int = 0
    is_dropped: bool = False  # the job no longer holds it
    count: int = 0  # its own, which a load or a jump may have set
    follows_scores: bool = False  # as on a plateau
    multiplies: bool = False  # the rate that it finds, and does not compute one from its count
    is_told_its_count: bool = False  # by an argument of its `step`
    formula: RateFormula | None = None  # to be trusted only where it gives the rates that were seen


class Clip(NamedTuple):
    """Gradients are about to be clipped."""

    limit: float | None
    is_in_time: bool  # some of them have yet to be used by a step


class Unscale(NamedTuple):
    """A loss scale is taken out of the gradients that were clipped on these lines."""

    clipped: Mapping[Location, float | None]  # with each limit


class Layers(NamedTuple):
    """A model's dropout and batch norm layers, which behave otherwise in evaluation mode."""

    training: Sequence[str]
    evaluating: Sequence[str]
    updating: Sequence[str]  # those in training mode that keep statistics


class ModelCall(NamedTuple):
    model: Model
    is_training: bool  # its mode
    records_gradients: bool
    layers: Callable[[], Layers]
    is_result_used: Callable[[], bool]
    first_input: Callable[[], Operand | None]
    reads_batch: Callable[[], bool]  # whether an argument was made of a loader's batch


class ActiveDropout(NamedTuple):
    """A running model drops elements at random."""

    rate: float
    location: Location | None = None  # if it is not the running line


class Narrowed(NamedTuple):
    """Whole numbers are cast to a dtype that does not hold them all.

    A listener may return a `Pending`, unless they are known to be used.
    """

    before: NDArray[Any]
    after: NDArray[Any]
    dtype: str
    is_used: bool = False
    location: Location | None = None


class EndTokens(Query[Sequence[int]]):
    """Which ids end a text, in the job's vocabulary?"""


class Form(Enum):
    RAW = "raw scores"
    PROBABILITIES = "probabilities"
    LOG_PROBABILITIES = "log-probabilities"


class Scores(NamedTuple):
    """What the last operations before a loss have made of a model's output."""

    form: Form
    made_by: Literal["a layer", "softmax", "log_softmax", "sigmoid"]
    axis: int | None = None  # of the loss's input, over which it was normalised


class Loss(NamedTuple):
    """A loss that is trained on is about to be computed."""

    name: str
    wants: Form
    shape: Shape
    scores: Scores | None
    class_axis: int | None = None
    labels: Operand | None = None
    ignored: int | None = None  # the label that doesn't count
    reduces: bool = True


class Draw(NamedTuple):
    """Random numbers are drawn.

    A listener may return a `Pending`, which is reported if the numbers go into training.
    """

    site: Hashable
    state: Hashable  # of the generator, or the key
    locate: Callable[[], Location]
    picks: bool = False  # integers on the host, whose way into training can't be followed


class Seeded(NamedTuple):
    """The user's code has seeded one of Python's or NumPy's generators."""

    seed: int
    has_drawn: Callable[[], bool]


class Shuffle(NamedTuple):
    """The job puts some items in a random order by itself, and not through a loader's sampler."""

    location: Location
    outcome: Hashable  # equal if the order is
    size: int


class Inference(NamedTuple):
    """In a functional framework: learnt weights are applied, and no gradient is taken."""

    dropout: ActiveDropout | None = None
    gives_a_score: bool = False  # one number


class Carried(NamedTuple):
    """In a functional framework: whether a step has got what an earlier one has learnt."""

    what: Literal["weights", "state"]
    is_carried: bool
    is_sure: bool = True  # or it has only gone where we can't follow it


class LocalStep(NamedTuple):
    """Each device of this process computes a gradient, and none is exchanged."""

    continues_copies: bool  # its weights began as copies, and come straight from the last such step


class Rate(NamedTuple):
    """A functional optimizer is built that scales its updates."""

    formula: RateFormula | None  # of the size of its scale; None if that is being traced
    state: type | None = None  # whose `count` the formula takes, unless the scale is constant


class TrainedLayers(NamedTuple):
    """In a functional framework: a step is traced for a model whose layers have these modes."""

    model: Model
    layers: Layers


class IdleDropout(NamedTuple):
    """A call of a dropout function has been told that this is no training."""


def name_weights(weights: Sequence[Weight]) -> str:
    rest = len(weights) - _MAX_NAMED
    names = ", ".join(weight.name for weight in weights[:_MAX_NAMED])
    return f"{names} and {rest:,} more" if rest > 0 else names


def name_layers(layers: Sequence[str]) -> str:
    return f"{layers[0]}{f' and {len(layers) - 1:,} more' * (len(layers) > 1)}"
