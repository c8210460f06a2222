"""One random key or seed that serves every step."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from shapespec.report.findings import Finding
from shapespec.report.locations import Location, user_location
from shapespec.run.kernel.events import Backward, Conclude, Kind, Pending, Step
from shapespec.run.kernel.identities import token_of
from shapespec.run.kernel.learning import Draw, ModelCall, Seeded
from shapespec.run.kernel.session import Session

_MIN_STEPS = 3
_MAX_SITES, _MAX_STATES = 4096, 256
_MESSAGE = "every step draws the same random numbers here, so training sees only one sample of them"
_HELP = "seed once, before the loop; in JAX, split the key or fold the step into it"


@dataclass
class _Site:
    first_step: int
    states: set[Hashable] = field(default_factory=set)  # in the first step
    steps: set[int] = field(default_factory=set)
    has_varied: bool = False


def listen(session: Session) -> None:
    repeats = _Repeats(session)
    session.events.on(Draw, repeats.draw)
    session.events.on(Seeded, repeats.seeded)
    session.events.on(ModelCall, repeats.call)
    session.events.on(Backward, repeats.backward)
    session.events.on(Step, repeats.step)
    session.events.at(Conclude, repeats.report)


class _Repeats:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._sites: dict[Hashable, _Site] = {}
        self._optimizers: set[int] = set()
        # Repeats whose numbers can't be followed: they count if training comes next.
        self._unfollowed: list[tuple[Location, Seeded | None]] = []
        self._is_training = False
        self._found: Finding | None = None

    def step(self, step: Step) -> None:
        """A new optimizer starts another experiment, which may be seeded alike on purpose."""
        if (token := token_of(step.optimizer)) not in self._optimizers:
            self._optimizers.add(token)
            self._sites.clear()

    def draw(self, draw: Draw) -> Pending | None:
        site = self._repeated(draw.site, draw.state)
        if site is None:
            return None
        if draw.picks and self._is_at_every_step(site):
            self._unfollowed.append((draw.locate(), None))
        return Pending(_finding(draw.locate()), confirmed_by=Kind.TRAINING)

    def seeded(self, seeded: Seeded) -> None:
        where = user_location()
        if (site := self._repeated((Seeded, where), seeded.seed)) and self._is_at_every_step(site):
            self._unfollowed.append((where, seeded))

    def call(self, call: ModelCall) -> None:
        self._is_training = call.records_gradients and call.is_training
        if not self._is_training:
            self._unfollowed.clear()

    def backward(self, _: Backward) -> None:
        for where, seeded in self._unfollowed if self._is_training else ():
            if seeded is None or seeded.has_drawn():
                self._found = self._found or _finding(where)
        self._unfollowed.clear()

    def report(self) -> None:
        """It is one fault, however many lines draw."""
        findings = self._session.report.findings
        own = [found for found in findings if found.code == "same-seed"]
        findings[:] = [found for found in findings if found not in own[1:]]
        if self._found is not None and not own:
            self._session.add_finding(self._found)

    def _repeated(self, key: Hashable, state: Hashable) -> _Site | None:
        step = self._session.budget.steps
        if key not in self._sites and len(self._sites) >= _MAX_SITES:
            return None
        site = self._sites.setdefault(key, _Site(step))
        if step == site.first_step and len(site.states) < _MAX_STATES:
            site.states.add(state)
        site.has_varied |= state not in site.states
        if site.has_varied or len(site.steps) > 2 * _MIN_STEPS:
            return None
        site.steps.add(step)
        return site if len(site.steps) >= _MIN_STEPS else None

    def _is_at_every_step(self, site: _Site) -> bool:
        return len(site.steps) == self._session.budget.steps - site.first_step + 1


def _finding(where: Location) -> Finding:
    return Finding("warning", "same-seed", _MESSAGE, *where, (), _HELP)
