"""NumPy eval_shape beside jax.eval_shape, on the same 1,000 mixed operations."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from shapespec import ShapeDtypeStruct, eval_shape
from tests.benchmarks.harness import Comparison, growth


def mixed(xp, x, w, ops=1000):
    for _ in range(ops // 10):
        y = xp.tanh(x @ w + 1.0)
        y = xp.concatenate([y[:, 1:], x[:, :1]], axis=1)
        y = y.reshape(x.shape[0], -1, 64)
        x = xp.where(y, x, y.sum(axis=-1, keepdims=True))
        x = x * y
    return x


def growing(xp, x, w, ops=1000):
    """No shape occurs twice, so no cache of shapes helps."""
    for _ in range(ops // 5):
        x = xp.concatenate([x, x[:, :1]], axis=1) @ w
        x = x - x.mean(axis=-1, keepdims=True)
    return x


def ours(work, shape, ops=1000):
    specs = ShapeDtypeStruct(shape, "float32"), ShapeDtypeStruct((64, 64), "float32")
    return eval_shape(lambda x, w: work(np, x, w, ops), *specs)


def theirs(work, shape):
    structs = jax.ShapeDtypeStruct(shape, "float32"), jax.ShapeDtypeStruct((64, 64), "float32")
    return jax.eval_shape(lambda x, w: work(jnp, x, w), *structs)  # a new function: JAX caches


def comparisons():
    fixed, named = (8, 128, 64), ("B", "T", 64)
    symbolic = jax.export.symbolic_shape("B, T, 64")
    assert ours(mixed, fixed).shape == theirs(mixed, fixed).shape
    assert str(ours(mixed, named).shape) == str(theirs(mixed, symbolic).shape)
    yield Comparison(
        "NumPy eval_shape, 1,000 mixed ops",
        "jax.eval_shape",
        lambda: ours(mixed, fixed),
        lambda: theirs(mixed, fixed),
        10,
    )
    yield Comparison(
        "The same with named dims",
        "jax's symbolic shapes",
        lambda: ours(mixed, named),
        lambda: theirs(mixed, symbolic),
        20,
    )
    batch = itertools.count(2)
    yield Comparison(
        "NumPy eval_shape, shapes that keep changing",
        "jax.eval_shape",
        lambda: ours(growing, (next(batch), 128, 64)),
        lambda: theirs(growing, (next(batch), 128, 64)),
        10,
        rounds=3,
    )
    yield Comparison(
        "The same with dims never seen before",
        "jax's symbolic shapes",
        lambda: ours(growing, ("B", f"T{next(batch)}", 64)),
        lambda: theirs(growing, jax.export.symbolic_shape(f"B, T{next(batch)}, 64")),
        rounds=3,
    )
    yield growth(
        "NumPy eval_shape, 10,000 ops",
        lambda: ours(mixed, named, 10_000),
        lambda: ours(mixed, named, 1000),
    )
