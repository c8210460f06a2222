"""One batch type, enforced at run time and checked without data by `shapespec check`."""

from typing import Annotated, NotRequired, TypedDict

import numpy as np

from shapespec import ShapeSpecError, Spec, check, checked

Tokens = Annotated[np.ndarray, Spec("int64[B, T] in 0..50256")]


class Batch(TypedDict):
    input_ids: Tokens
    labels: Tokens
    mask: NotRequired[Annotated[np.ndarray, Spec("bool[B, T]")]]


@checked
def collate(blocks: Annotated[np.ndarray, Spec("uint16[B, T+1] in 0..50256")]) -> Batch:
    ids = blocks.astype(np.int64)
    return {"input_ids": ids[:, :-1], "labels": ids[:, 1:]}


@checked
def shard(
    ids: Annotated[np.ndarray, Spec("int64[B, T] where T % cp == 0")], cp: int, rank: int = 0
) -> Annotated[np.ndarray, Spec("int64[B, T/cp]")]:
    length = ids.shape[1] // cp
    return ids[:, rank * length : (rank + 1) * length]


def count_tokens(batch: Batch) -> Annotated[np.ndarray, Spec("int[B]")]:
    mask = batch.get("mask", np.ones_like(batch["labels"], bool))
    return mask.sum(axis=1)


if __name__ == "__main__":
    batch = collate(np.zeros((4, 19), np.uint16))
    print(check(batch, Batch))
    try:
        shard(batch["input_ids"], cp=4)
    except ShapeSpecError as error:
        print(error)
