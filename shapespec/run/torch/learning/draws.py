"""The state of torch's generators as a real run would have it, and the events of random operators.

An abstract operator draws nothing, so it leaves the real generator as it was. A count of the
operators since the last seeding stands in for that, and for all of a GPU's generator.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import partial

import torch

from shapespec.report.locations import calling_frame, is_user_file, user_location
from shapespec.run.kernel.learning import ActiveDropout, Draw, Shuffle
from shapespec.run.kernel.reading import is_reading
from shapespec.run.kernel.session import Session
from shapespec.run.torch import private
from shapespec.run.torch.engine import emitting
from shapespec.run.torch.engine.operators import Kwargs, Operator, declare
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.engine.tensor import is_known, tensors_in, values_of
from shapespec.run.torch.private import aten

_COMPARED = 16  # the first items of an order
_ATTENTION = (
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_flash_attention_for_cpu,
)
declare(*_ATTENTION, random_if="dropout_p")
declare(aten.native_dropout, random_if="p")
declare(aten.rrelu_with_noise, random_if="training")


def _dropped_share(operator: Operator, arguments: Kwargs) -> float:
    """Dropout on the CPU, and dropped paths, fill a mask in place with the share that is kept."""
    if operator.base is aten.bernoulli and operator.written and type(arguments.get("p")) is float:
        return 1.0 - float(arguments["p"])
    rate = arguments.get(operator.rules.random_if or "")
    return rate if type(rate) is float else 0.0


class Generators:
    def __init__(self, session: Session) -> None:
        self._gpu_seed = hash((-1, session.rank))  # each process starts with its own
        self._since_seeding = {True: 0, False: 0}  # by whether they were on the host
        self._total = 0
        self.largest = 0  # the elements of a draw since its reader set this back
        self._set_at = -2  # the step at which a global generator was last set
        self._session = session

    def state_for(self, device: torch.device, kwargs: Kwargs) -> int:
        own: torch.Generator | None = kwargs.get("generator")
        if own is None and device.type != "cpu":
            return hash((self._gpu_seed, self._since_seeding[False]))
        with private.plain_torch():
            state = zlib.crc32((own or torch.default_generator).get_state().numpy().data)
        return hash((state, 0 if own else self._since_seeding[True]))

    def around_draw(
        self, operator: Operator, device: torch.device, arguments: Kwargs, run: Callable[[], object]
    ) -> object:
        """Run a random operator, tell of it, and move its generator on."""
        session, own = self._session, arguments.get("generator")
        if operator.rules.random_if and not arguments.get(operator.rules.random_if):
            return run()
        if thread.module is not None and (rate := _dropped_share(operator, arguments)):
            session.events.emit(ActiveDropout(rate))
        in_training = session.budget.has_optimizer and thread.backward_device is None
        # A global generator can repeat itself only after it has been set.
        may_repeat = own is not None or session.budget.steps <= self._set_at + 1
        is_told = in_training and may_repeat and not is_reading() and session.events.wants(Draw)
        state = self.state_for(device, arguments) if is_told else None
        result = run()
        first = next(tensors_in(result))
        self.largest = max(self.largest, first.numel())
        if own is None:
            self._total += 1
            self._since_seeding[device.type == "cpu"] += 1
        elif not is_known(first):
            with private.plain_torch():
                torch.empty((), device="cpu").random_(generator=own)
        is_shuffle = operator.base is aten.randperm and is_known(first)
        if is_shuffle and is_user_file(calling_frame().f_code.co_filename):
            with private.plain_torch():
                order = tuple(values_of(first)[:_COMPARED].tolist())
            session.events.emit(Shuffle(user_location(), order, len(first)))
        if is_told:
            picks = device.type == "cpu" and not first.is_floating_point()
            where = user_location()
            if pending := session.events.emit(Draw(where, state, lambda: where, picks)):
                emitting.follow(pending, operator, list(tensors_in(arguments)), result)
        return result

    def seed(self, original: Callable[..., object], seed: int, *, host: bool) -> object:
        self._gpu_seed, self._since_seeding[False] = int(seed), 0
        self._set_at = self._session.budget.steps
        if host:
            self._since_seeding[True] = 0
        return original(seed)

    def restore(
        self, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        """We don't know to which state, so take one that has not occurred."""
        self._since_seeding = dict.fromkeys((True, False), self._total + (1 << 40))
        self._set_at = self._session.budget.steps
        return original(*args, **kwargs)


def install_draws(session: Session) -> None:
    generators, patches = session.extension(Generators), session.patches
    current.run.around_draw = generators.around_draw
    # `torch.manual_seed` calls the first, under whatever name the job has imported it.
    patches.wrap(torch.cuda, "manual_seed_all", partial(generators.seed, host=True))
    patches.wrap(torch.cuda, "manual_seed", partial(generators.seed, host=False))
    for owner in (torch, torch.random, torch.cuda):
        patches.wrap(owner, "set_rng_state", generators.restore)
    patches.wrap(torch.cuda, "set_rng_state_all", generators.restore)
