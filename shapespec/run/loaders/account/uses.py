"""Whether the batches of each pass are trained on, or scored."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from shapespec.report.locations import Location
from shapespec.run.kernel.events import Backward, Fetch, Step
from shapespec.run.kernel.identities import token_of
from shapespec.run.kernel.learning import Inference, Model, ModelCall
from shapespec.run.kernel.reading import is_reading
from shapespec.run.kernel.session import Session
from shapespec.run.loaders.account.epochs import EpochSamples
from shapespec.run.loaders.account.keys import Keys
from shapespec.run.loaders.account.orders import Order
from shapespec.run.loaders.account.samples import SampleSet, SampleSets
from shapespec.run.loaders.account.tables import files_of_stream
from shapespec.run.loaders.readers import Item

# Of one loader. Folds share a loader's name, so small ones get more.
_MIN_KEPT, _MAX_KEPT, _MAX_KEPT_SAMPLES = 2, 12, 1_000_000
_MAX_LOADERS = 64


@dataclass(eq=False)
class LoaderUse:
    name: str
    location: Location = field(default_factory=Location)  # of the loop
    kept: list[PassUse] = field(default_factory=list)  # its first passes
    passes: int = 0
    given: int = 0
    trained: int = 0  # batches
    scored: int = 0
    probe: int | None = None  # equal on ranks whose datasets give the same samples

    @property
    def is_trained_on(self) -> bool:
        """By most batches, since a look at one batch may come just before a step on another."""
        return 2 * self.trained > self.given or self.trained > max(self.scored, 1)

    @property
    def is_scored(self) -> bool:
        return self.scored > 0 and not self.is_trained_on


@dataclass(eq=False)
class PassUse:
    loader: LoaderUse
    dataset: int  # its token
    planned: Order | None  # complete or not
    read: EpochSamples | None = None  # if it is kept
    held: object = None  # a dataset whose token another could get once it is gone
    samples: SampleSet | None = None
    files: Keys | None = None  # that a stream holds
    is_finished: bool = False  # the loop took its last batch
    follows: set[PassUse] = field(default_factory=set)  # what the model that it scores trained on

    def observe(self, item: Item, batch: object) -> None:
        """A batch has been read, whether or not the loop will get it."""
        if item.source is not None and item.source.probe is not None:
            self.loader.probe = item.source.probe
        if self.read is not None:
            self.read.observe(item, batch)

    @property
    def order(self) -> Order | None:
        return self.planned if self.planned and self.planned.is_complete else None


class Uses:
    """One run's, as `session.extension(Uses)`."""

    def __init__(self, session: Session) -> None:
        self.loaders: dict[str, LoaderUse] = {}
        self.in_use: set[PassUse] = set()  # those whose latest batch a model has got
        self._unread: set[PassUse] = set()
        self._unlearnt: Counter[PassUse] = Counter()  # batches since the latest backward pass
        self._is_judged = self._has_trained = False
        self._models: set[Model] = set()  # called with gradients since then
        self._latest: dict[Model | None, set[PassUse]] = {}
        self._sets = SampleSets()
        self._has_peers = session.world_size > 1
        session.events.at(Fetch, self.in_use.clear)
        session.events.on(ModelCall, self._call)
        session.events.at(Inference, self._infer)
        session.events.at(Backward, self._backward)
        # A pipeline's schedule may call autograd's engine itself, so that only its steps show.
        session.events.at(Step, lambda: None if session.budget.backwards else self._stepped())

    def begin(self, name: str, dataset: object, order: Order | None) -> PassUse:
        loader = self.loaders.get(name) or LoaderUse(name)
        own = PassUse(loader, token_of(dataset), order)
        loader.passes += 1
        size = order.size if order else _MAX_KEPT_SAMPLES
        room = min(max(_MAX_KEPT_SAMPLES // max(size, 1), _MIN_KEPT), _MAX_KEPT)
        if len(loader.kept) < room and len(self.loaders) < _MAX_LOADERS:
            self.loaders[name] = loader
            loader.kept.append(own)
            # An order may never end, and then ranks are compared by the contents of their batches.
            own.read = EpochSamples(order, not order or (self._has_peers and loader.passes == 1))
            own.held = None if hasattr(dataset, "__weakref__") else dataset
            own.samples = self._sets.of(dataset) if order else None
            own.files = None if order else files_of_stream(dataset)
        elif order is not None:
            order.drop()
        return own

    def give(self, own: PassUse, location: Location, is_last: bool) -> None:
        if not own.loader.given:
            own.loader.location = location
        own.loader.given += 1
        own.is_finished |= is_last
        self._unread.add(own)

    def _take_up(self) -> None:
        if self._unread:
            self.in_use.clear()
            self.in_use |= self._unread
            self._unlearnt.update(self._unread)
            self._unread, self._is_judged = set(), False

    def _call(self, call: ModelCall) -> None:
        if not call.model.has_weights or is_reading():
            return
        self._take_up()
        if call.records_gradients:
            self._models.add(call.model)
        if not self._is_judged and any(not each.loader.trained for each in self.in_use):
            self._score(call.model, call.is_result_used())

    def _infer(self) -> None:
        self._take_up()
        if not self._is_judged:
            self._score(None, True)

    def _score(self, model: Model | None, is_result_used: bool) -> None:
        self._is_judged = True
        for each in self.in_use if is_result_used else ():
            each.loader.scored += 1
            each.follows |= self._latest.get(model) or self._latest.get(None, set())

    def _stepped(self) -> None:
        if self._models:
            self._backward()

    def _backward(self) -> None:
        if not self._has_trained:  # what a model made of data until now, as features, is no score
            self._has_trained = True
            for loader in self.loaders.values():
                loader.scored = 0
        self._take_up()
        for each in self.in_use:
            each.loader.trained += self._unlearnt[each]
        self._unlearnt.clear()
        if self.in_use:  # a loader that reads ahead has ended before its last batch is used
            self._latest |= {model: set(self.in_use) for model in (None, *self._models)}
        self._models.clear()
