"""A score that would differ the next time: dropout is on, or batch norm goes on learning."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from shapespec.report.locations import Location, user_location
from shapespec.run.kernel.events import Backward, Conclude, Kind, Operation, Shape
from shapespec.run.kernel.learning import (
    ActiveDropout,
    Gradient,
    Inference,
    Model,
    ModelCall,
    Update,
    name_layers,
)
from shapespec.run.kernel.session import Session
from shapespec.run.loaders.account.keys import key_of
from shapespec.run.loaders.account.tally import NEGLIGIBLE
from shapespec.run.loaders.account.uses import LoaderUse, PassUse, Uses

_MIN_BATCHES = 2  # that update statistics
_MAX_CALLS = 256  # of a stretch, that are looked at
_MAX_KEPT = 64
_COMPARISONS = Kind.CLASS_LOSS, Kind.ELEMENTWISE_LOSS, Kind.MATCH, Kind.SUBTRACT
_HELP = "call eval() before scoring and train() after it; give F.dropout training=self.training"
_FUNCTIONAL = Model("the model")


@dataclass
class _Stretch:
    """The calls of one model on one loader, or on none, with no training between them."""

    model: Model
    loader: LoaderUse | None
    location: Location
    inputs: Counter[Hashable] = field(default_factory=Counter)
    passes: set[PassUse] = field(default_factory=set)
    dropout: ActiveDropout | None = None
    dropouts: int = 0  # in the first call
    layers: Sequence[str] = ()  # in training mode
    updating: Sequence[str] = ()
    is_compared: bool = False  # with labels
    records_gradients: bool = False
    samples_inside: bool = False

    @property
    def is_repeated(self) -> bool:
        """As for Monte Carlo dropout."""
        return self.samples_inside or len(self.passes) > 1 or max(self.inputs.values()) > 1


def listen(session: Session) -> None:
    scoring, events = _Scoring(session), session.events
    events.on(ModelCall, scoring.call)
    events.on(ActiveDropout, scoring.dropout)
    events.on(Inference, scoring.inference)
    events.on_operation(_COMPARISONS, scoring.comparison, when=_pairs_up)
    events.at(Backward, scoring.end_stretches)
    events.on(Update, scoring.update)
    events.at(Conclude, scoring.report)


def _pairs_up(shapes: Sequence[Shape]) -> bool:
    return len(shapes) > 1 and shapes[0][:1] == shapes[1][:1] > (1,)


class _Scoring:
    def __init__(self, session: Session) -> None:
        self._session, self._uses = session, session.extension(Uses)
        self._open: dict[tuple[Model, LoaderUse | None], _Stretch] = {}
        self._ended: list[_Stretch] = []
        self._current: _Stretch | None = None
        self._trained: set[Model] = set()

    def _stretch(self, model: Model, is_from_loader: bool) -> _Stretch | None:
        in_use = self._uses.in_use if is_from_loader else set()
        if any(each.loader.is_trained_on for each in in_use):
            return None
        loader = min((each.loader for each in in_use), key=lambda each: each.name, default=None)
        if (model, loader) not in self._open:
            self._open[model, loader] = _Stretch(model, loader, user_location())
        stretch = self._open[model, loader]
        stretch.passes |= {each for each in in_use if each.loader is loader}
        return stretch if stretch.inputs.total() < _MAX_CALLS else None

    def call(self, call: ModelCall) -> None:
        if not call.model.has_weights:
            return
        self._current, in_use = None, self._uses.in_use
        is_training = any(each.loader.is_trained_on for each in in_use)
        if call.records_gradients and (is_training or not in_use):
            return
        stretch = self._stretch(call.model, not is_training or call.reads_batch())
        if stretch is None or not (stretch.inputs or call.is_result_used()):
            return
        if not stretch.inputs:
            layers = call.layers()
            stretch.layers, stretch.updating = layers.training, layers.updating
            stretch.records_gradients = call.records_gradients
        elif stretch.dropout is None:  # only its number of calls matters
            stretch.inputs[stretch.inputs.total()] += 1
            return
        first = call.first_input()
        values = first.values() if first else None
        if values is not None and values.ndim > 1 and len(values) > 1:
            stretch.samples_inside |= 2 * len(set(map(key_of, values))) <= len(values)
        batch = [each.loader.given for each in stretch.passes]
        stretch.inputs[key_of(batch if values is None else values)] += 1
        self._current = stretch

    def dropout(self, dropout: ActiveDropout) -> None:
        if (stretch := self._current) is not None and dropout.rate >= NEGLIGIBLE:
            stretch.dropout = stretch.dropout or dropout._replace(location=user_location())
            stretch.dropouts += stretch.inputs.total() == 1

    def inference(self, inference: Inference) -> None:
        if inference.dropout and (stretch := self._stretch(_FUNCTIONAL, True)):
            stretch.dropout, stretch.is_compared = inference.dropout, inference.gives_a_score
            batch = [each.loader.given for each in stretch.passes]
            stretch.inputs[key_of(batch or stretch.inputs.total())] += 1

    def comparison(self, operation: Operation) -> None:
        if self._current is not None:
            result, labels = operation.operands[:2]
            self._current.is_compared |= labels.is_exact and not result.is_exact

    def update(self, update: Update) -> None:
        stepped = (w.model for w, found in update.gradients.items() if found is not Gradient.NONE)
        self._trained.update(filter(None, stepped))

    def end_stretches(self) -> None:
        kept = [each for each in self._open.values() if each.dropout or each.updating]
        self._ended = [*(each for each in self._ended if self._may_score(each)), *kept][:_MAX_KEPT]
        self._open, self._current = {}, None

    def _may_score(self, stretch: _Stretch) -> bool:
        return not stretch.loader.is_trained_on if stretch.loader else stretch.is_compared

    def report(self) -> None:
        if self._session.stopped or self._session.raised:
            for stretch in self._open.values():
                stretch.dropout = None  # its repeats may have been about to come
        self.end_stretches()
        for stretch in self._ended:
            if stretch.inputs and self._is_scored(stretch) and (harm := self._harm(stretch)):
                on = f" on the batches of {stretch.loader.name}" if stretch.loader else ""
                message = f"{stretch.model.name} is scored{on} {harm[0]}"
                where, notes = stretch.location, harm[1:]
                self._session.add(
                    "warning", "train-mode-eval", message, notes=notes, help=_HELP, location=where
                )
                return

    def _is_scored(self, stretch: _Stretch) -> bool:
        if stretch.loader is None:
            is_trained = stretch.model in self._trained or stretch.model is _FUNCTIONAL
            return stretch.is_compared and (is_trained or not self._session.budget.backwards)
        # A job that only tries its forward pass scores nothing.
        is_meant = self._trained or stretch.is_compared or not stretch.records_gradients
        return stretch.loader.is_scored and bool(is_meant)

    def _harm(self, stretch: _Stretch) -> tuple[str, ...]:
        loaders = self._uses.loaders.values()
        trained_on = {own.dataset for each in loaders if each.is_trained_on for own in each.kept}
        is_held_out = stretch.loader and all(x.dataset not in trained_on for x in stretch.passes)
        updates = stretch.updating and stretch.inputs.total() >= _MIN_BATCHES
        if updates and is_held_out and stretch.model in self._trained:
            text = "in training mode, so their statistics leak into it, and its results are wrong"
            return text, name_layers(stretch.updating)
        # Layers that were switched on, and run several times in one call, are sampled inside it.
        samples = stretch.layers and stretch.dropouts >= 4 * len(stretch.layers)
        if stretch.dropout is None or stretch.is_repeated or samples:
            return ()
        rate, where = stretch.dropout
        text = "with dropout on, so the score is too low, and differs from pass to pass"
        return text, f"the first is at {where}, and drops {rate:.0%}"
