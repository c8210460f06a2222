"""Annotations as strings, with names that only this module has."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, NotRequired, Required, TypedDict

import numpy as np

from shapespec import Spec, checked

if TYPE_CHECKING:
    from torch import Tensor

Tokens = Annotated[np.ndarray, Spec("int[B, T]")]


class Batch(TypedDict):
    ids: Tokens
    mask: NotRequired[Annotated[np.ndarray, Spec("bool[B, T]")]]


class Sparse(TypedDict, total=False):
    ids: Required[Tokens]
    mask: Tokens


@checked
def defined_later(batch: Later) -> Tokens:
    return batch["ids"]


class Later(TypedDict):
    ids: Tokens


@checked
def class_for_type_checkers(x: Annotated[Tensor, Spec("float[B]")]) -> None:
    pass


def with_local_types():
    row = Annotated[np.ndarray, Spec("int[T]")]

    class Sample(TypedDict):
        ids: row

    class Collator:
        @checked
        def __call__(self, samples: list[Sample]) -> Tokens:
            return np.stack([sample["ids"] for sample in samples])

    return Collator()
