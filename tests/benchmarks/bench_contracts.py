"""`@checked` and `check` beside jaxtyping."""

import itertools
import tempfile
from pathlib import Path
from typing import Annotated, TypedDict

import numpy as np
import torch
from beartype import beartype
from jaxtyping import Float, Int, PyTree, jaxtyped

from shapespec import Spec, check, checked
from tests.benchmarks.harness import Comparison, growth
from tests.static.projects import check_in, module, write

BEARTYPE = "jaxtyping with beartype"
FIELDS = ("input_ids", "label_ids", "position_ids", "segment_ids")


def projections(cls):
    @checked
    def ours(
        x: Annotated[cls, Spec("float[B, T, D]")],
        weight: Annotated[cls, Spec("float[D, D]")],
        ids: Annotated[cls, Spec("int[B, T]")],
    ) -> Annotated[cls, Spec("float[B, T, D]")]:
        return x

    @jaxtyped(typechecker=beartype)
    def theirs(
        x: Float[cls, "B T D"],  # noqa: F722
        weight: Float[cls, "D D"],  # noqa: F722
        ids: Int[cls, "B T"],  # noqa: F722
    ) -> Float[cls, "B T D"]:  # noqa: F722
        return x

    return ours, theirs


def filled(shape, dtype):
    return np.broadcast_to(np.zeros((), dtype), shape)


def arguments(rows, length):
    return filled((rows, length, 16), "f4"), filled((16, 16), "f4"), filled((rows, length), "i8")


def calls(fn, batches):
    def work():
        for batch in batches:
            fn(*batch)

    return work


class Batch(TypedDict):
    input_ids: Annotated[np.ndarray, Spec("int[B, T]")]
    label_ids: Annotated[np.ndarray, Spec("int[B, T]")]
    position_ids: Annotated[np.ndarray, Spec("int[B, T]")]
    segment_ids: Annotated[np.ndarray, Spec("int[B, T]")]


def project(folder, files):
    source = module("""
        Rows = Annotated[Array, Spec("float[B, T]")]
        def centre(x: Rows) -> Rows:
            return x - x.mean(axis=1, keepdims=True)
    """)
    write(folder, {f"model_{index}.py": source for index in range(files)})

    def work():
        assert check_in(folder, ".").checked == files

    return work


def comparisons():
    changing = list(itertools.product(range(1, 11), range(300, 320)))
    fixed = [(8, 512)] * len(changing)
    work = "`@checked`, three arrays and a result"
    for label, sizes in ((", 200 calls", fixed), (", 200 different shapes", changing)):
        batches = [arguments(*size) for size in sizes]
        sides = (calls(fn, batches) for fn in projections(np.ndarray))
        yield Comparison(work + label, BEARTYPE, *sides, target=10)
    tensors = [(torch.zeros(8, 512, 16), torch.zeros(16, 16), torch.zeros(8, 512).long())] * 200
    sides = (calls(fn, tensors) for fn in projections(torch.Tensor))
    yield Comparison(work + ", 200 calls in torch", BEARTYPE, *sides, target=10)

    tree = PyTree[Int[np.ndarray, "B T"]]

    def their_check(batch):
        with jaxtyped("context"):
            assert isinstance(batch, tree)

    texts = dict.fromkeys(FIELDS, "int[B, T]")
    for label, sizes, spec in (
        (", 200 calls", fixed, Batch),
        (", 200 different shapes", changing, Batch),
        (" against a dict of specs, 200 calls", fixed, texts),
    ):
        batches = [(dict.fromkeys(FIELDS, filled(size, "i8")),) for size in sizes]
        ours = calls(lambda batch, spec=spec: check(batch, spec), batches)
        theirs = calls(their_check, batches)
        yield Comparison(
            f"`check` of a four-field batch{label}", "jaxtyping's PyTree", ours, theirs, 20
        )

    rows = list[Annotated[np.ndarray, Spec("int[B, T] in 0..")]]
    many, few = ([filled((2, 3), "i8")] * count for count in (2000, 200))
    yield growth("`check` of 2,000 leaves", lambda: check(many, rows), lambda: check(few, rows))

    with tempfile.TemporaryDirectory() as folder:
        large, small = (project(Path(folder, name), n) for name, n in (("large", 50), ("small", 5)))
        yield growth("`shapespec check` of 50 files", large, small, rounds=3)
