"""Running work at torch's own speed, once it has shown that it needs nothing of the engine."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

from shapespec.run.torch import private
from shapespec.run.torch.engine.runtime import current, thread

T = TypeVar("T")

_TRIAL = 48  # items


class HostWork:
    """For items that are all made in one way, such as the samples of a dataset."""

    def __init__(self) -> None:
        self._on_trial: float = _TRIAL

    def run(self, make: Callable[..., T], given: object, items: int = 1) -> T:
        if self._on_trial > 0 or not (current.run.active and private.has_only_our_modes()):
            self._on_trial -= items
            return self._observed(make, given)
        modes, thread.is_host_work = private.take_modes(), True
        try:
            return make(given)
        except Exception as raised:
            error = raised
        finally:
            private.put_modes(modes)
            thread.is_host_work = False
        # The engine explains an error, and may have the GPU that this item asks for.
        result = self._observed(make, given)
        if self._on_trial < math.inf:
            raise error
        return result

    def _observed(self, make: Callable[..., T], given: object) -> T:
        run = current.run
        before = run.session.budget.ops, run.host_checks
        result = make(given)
        if (run.session.budget.ops, run.host_checks) != before:
            self._on_trial = math.inf
        return result
