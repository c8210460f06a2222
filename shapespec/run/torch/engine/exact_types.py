"""The job's `type(x) == torch.Tensor` holds for an abstract tensor. Torch has to know better."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

from shapespec.report.locations import is_user_file
from shapespec.run.torch.private import TensorMeta


class StandsIn(TensorMeta):
    """For a class whose last base is the one that it stands for."""

    def __eq__(cls, other: object) -> bool:
        return _are_equal(cls, other)

    def __ne__(cls, other: object) -> bool:
        return not _are_equal(cls, other)

    __hash__ = type.__hash__


def metaclass_for(cls: type) -> Any:
    """That of a stand-in for a class, which may have a metaclass of its own."""
    return _combined((type(cls),))


@cache
def _combined(own: tuple[type]) -> type:
    return StandsIn if issubclass(StandsIn, own) else type("StandsIn", (StandsIn, *own), {})


def _are_equal(cls: type, other: object) -> bool:
    if cls is other or not is_user_file(sys._getframe(2).f_code.co_filename):
        return cls is other
    return _real(cls) is _real(other)


def _real(cls: object) -> object:
    if isinstance(cls, StandsIn) and not isinstance(cls.__bases__[-1], StandsIn):
        return cls.__bases__[-1]
    return cls
