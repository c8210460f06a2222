"""Single calls of the library's functions beside their nearest peers, in CPU time."""

import itertools
import time
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import torch
from beartype import beartype
from jaxtyping import Array, Float, Int, jaxtyped
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.data import DataLoader

from shapespec import ShapeDtypeStruct, checked, eval_shape, spec_of, trace_loader
from tests.benchmarks import harness

Comparison = partial(harness.Comparison, clock=time.process_time)
BEARTYPE = "jaxtyping with beartype"
SPEC = ShapeDtypeStruct((8, 8), "float32")
STRUCT = SPEC.to_jax()


def deep(x):
    for _ in range(500):
        x = jnp.tanh(x) @ x
    return x


def with_strings(x):
    return x + len([str(i).upper() for i in range(100_000)])


class Counts:
    def __init__(self):
        self.counts = [0] * 10

    def add(self, number):
        self.counts[number % 10] += 1


def with_methods(x):
    counts = Counts()
    for number in range(100_000):
        counts.add(number)
    return x


def normalise(norms: list[eqx.nn.LayerNorm], x: Float[Array, "d"]) -> Float[Array, "d"]:  # noqa: F821
    return x


def combine(
    x: Float[np.ndarray, "*#batch t d"],  # noqa: F722
    bias: Float[np.ndarray, "*#batch #t d"] | None,  # noqa: F722
    pairs: Int[np.ndarray, "t+1 2*d"] | Float[np.ndarray, "t+1 2*d"],  # noqa: F722
) -> Float[np.ndarray, "*batch t d"]:  # noqa: F722
    return x


def checks(fn, *args):
    return partial(checked(fn), *args), partial(jaxtyped(typechecker=beartype)(fn), *args)


def microseconds_a_leaf(loader):
    start = time.process_time()
    trace_loader(loader)
    return (time.process_time() - start) / 20_000 * 1e6


def comparisons():
    yield Comparison(
        "The same JAX `eval_shape` call again",
        "jax.eval_shape",
        lambda: eval_shape(deep, SPEC, backend="jax"),
        lambda: jax.eval_shape(deep, STRUCT),
        1 / 1.2,
    )
    model = [eqx.nn.LayerNorm(4)] * 100
    yield Comparison(
        "`@checked`, given an Equinox model", BEARTYPE, *checks(normalise, model, jnp.ones(4)), 2
    )
    arrays = np.ones((2, 3, 4, 5)), np.ones((3, 1, 5)), np.ones((5, 10))
    work = "`@checked` with broadcasting, arithmetic and unions"
    yield Comparison(work, BEARTYPE, *checks(combine, *arrays), 5)
    for work, fn, target in (
        ("NumPy `eval_shape` with a long Python loop", with_strings, 1 / 1.2),
        ("The same with a loop of small method calls", with_methods, None),
    ):
        yield Comparison(
            work,
            "jax.eval_shape",
            partial(eval_shape, fn, SPEC),
            lambda fn=fn: jax.eval_shape(lambda x: fn(x), STRUCT),  # a new function: JAX caches
            target,
            rounds=15,
        )

    with FakeTensorMode() as mode:
        fake = torch.nn.Linear(8, 4)

    def under_fake_mode(rows):
        with mode:
            return fake(torch.empty(rows, 8))

    linear, rows = torch.nn.Linear(8, 4), itertools.count(9)
    yield Comparison(
        "`eval_shape` of one torch `Linear`",
        "FakeTensorMode",
        lambda: eval_shape(linear, SPEC),
        lambda: under_fake_mode(8),
        1,
    )
    yield Comparison(
        "The same with a new shape at each call",
        "FakeTensorMode",
        lambda: eval_shape(linear, ShapeDtypeStruct((next(rows), 8), "float32")),
        lambda: under_fake_mode(next(rows)),
    )
    for name, library in (("NumPy", np), ("JAX", jnp)):
        tree = {f"layer{i}": {"w": library.ones(2), "b": library.ones(2)} for i in range(10_000)}
        yield Comparison(
            f"`spec_of`, 20,000 {name} leaves",
            "jax.tree.map to its structs",
            partial(spec_of, tree),
            partial(jax.tree.map, lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree),
            1,
        )
    batches = [{field: np.arange(64) for field in range(200)}] * 100
    wide = DataLoader(batches, None, collate_fn=lambda batch: batch)
    yield Comparison(
        "`trace_loader`, for each leaf of a wide batch",
        "a budget",
        partial(microseconds_a_leaf, wide),
        lambda: 2.5,
        1,
        unit="µs",
    )
