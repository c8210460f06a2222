"""Values that come from host data are the ones that real JAX computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax, random

from tests.run.jax.running import clean

IDS = np.array([[3, -7, 0, 12], [5, 5, -1, 2], [9, 0, 4, 1]], np.int32)
WEIGHTS = np.array([[0.5, -1.5, 0, 2.5], [1, 1, 0, 0], [3.25, 0, -4, 1]], np.float32)
ROWS = np.array([2, 0, 2], np.int32)


def count_up(x):
    return lax.while_loop(lambda c: c[0] < 5, lambda c: (c[0] + 1, c[1] + x), (0, x))


PROGRAMS = {
    "arithmetic": lambda x, w, i: (x + 1, x * x - 3, -x, abs(x), x**2, jnp.sign(x), x / 2),
    "division": lambda x, w, i: (x // 3, x % -4, lax.div(x, x - 5), lax.rem(x, x - 5), w % 2),
    "bits": lambda x, w, i: (x << 2, x >> 1, lax.shift_right_logical(x, x * 0 + 33), ~x & 9 ^ x),
    "casts": lambda x, w, i: (w.astype(int), (w * 100).astype("int8"), x.astype("uint8"), x > 0),
    "rounding": lambda x, w, i: (jnp.round(w), lax.round(w), jnp.ceil(w), w.astype(jnp.bfloat16)),
    "layout": lambda x, w, i: (x.T.reshape(2, 6), x[::-1, 1::2], jnp.tile(x, (2, 1)), *x),
    "joining": lambda x, w, i: (jnp.stack([x, x], 1), jnp.vstack([x, x]), *jnp.split(x, [1], 1)),
    "padding": lambda x, w, i: (
        jnp.pad(x, 1, mode="edge"),
        lax.pad(x, 7, [(1, -1, 1), (-1, 2, 0)]),
    ),
    "reducing": lambda x, w, i: (
        x.sum(0),
        x.max(),
        x.prod(1),
        w.mean(),
        (x > 0).all(1),
        w.argmin(1),
    ),
    "running": lambda x, w, i: (x.cumsum(1), lax.cummax(x, 1, reverse=True), jnp.diff(x)),
    "sorting": lambda x, w, i: (jnp.sort(w), x.argsort(0), *lax.top_k(x, 2), jnp.roll(x, i[0])),
    "searching": lambda x, w, i: (jnp.searchsorted(jnp.sort(w[0]), w), jnp.bincount(i, length=3)),
    "gather": lambda x, w, i: (x[i], x[i, i], x[:, i[0]], jnp.take_along_axis(x, i[:, None], 1)),
    "filling": lambda x, w, i: (w.at[i + 1].get(mode="fill"), jnp.take(x, i * 9, 1, mode="clip")),
    "scatter": lambda x, w, i: (
        x.at[i].add(1),
        x.at[0, 1:].set(9),
        x.at[i + 1].max(4, mode="drop"),
    ),
    "windows": lambda x, w, i: lax.dynamic_update_slice(x, x[:1, :2], (i[0], i[1])),
    "vmap": lambda x, w, i: jax.vmap(lambda r, n: (r[n], r.at[n].set(0)))(x, i),
    "masks": lambda x, w, i: (jnp.tril(x), jnp.where(w != 0, x, -1), jax.nn.one_hot(i, 3), x @ x.T),
    "scan": lambda x, w, i: lax.scan(lambda c, r: (c + r, c * r), x[0], x, reverse=True),
    "while": lambda x, w, i: count_up(x),
    "switch": lambda x, w, i: lax.switch(
        i[0], [jnp.abs, jnp.negative, jax.checkpoint(jnp.sign)], x
    ),
    "keys": lambda x, w, i: random.key_data(random.split(random.fold_in(random.key(-3), i[0]), 3)),
    "old keys": lambda x, w, i: jax.vmap(random.split)(random.split(random.PRNGKey(7))),
    "sampling": lambda x, w, i: (
        random.randint(random.key(1), (5, 2), -3, 1000),
        random.permutation(random.key(2), x, axis=1),
        random.choice(random.key(3), 50, (4,), replace=False),
        random.bits(random.key(4), (3,), "uint8"),
    ),
}


def as_host(tree):
    return [(leaf.dtype, leaf.weak_type, np.asarray(leaf)) for leaf in jax.tree.leaves(tree)]


def assert_agrees(compute):
    ours = clean(lambda: as_host(compute()))
    for (*kind, values), (*real_kind, real) in zip(ours, as_host(compute()), strict=True):
        assert (kind, values.shape) == (real_kind, real.shape)
        np.testing.assert_allclose(values.astype(float), real.astype(float), rtol=1e-6)


@pytest.mark.parametrize("name", PROGRAMS)
def test_known_values_are_the_real_ones(name):
    program, real = PROGRAMS[name], jax.jit(PROGRAMS[name])
    assert_agrees(lambda: real(IDS, WEIGHTS, ROWS))
    eager = clean(lambda: as_host(program(*map(jnp.asarray, (IDS, WEIGHTS, ROWS)))))
    for (*_, ours), (*_, theirs) in zip(eager, as_host(real(IDS, WEIGHTS, ROWS)), strict=True):
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=1e-6)


@jax.jit
def out_of_range(table, rows, columns):
    at = table.at[rows, columns]
    return at.get(mode="clip"), at.get(mode="fill"), at.add(1, mode="drop"), at.mul(2, mode="clip")


@settings(max_examples=20)
@given(st.lists(st.integers(-9, 9), min_size=6, max_size=6))
def test_bad_indices_are_handled_as_xla_does(numbers):
    assert_agrees(lambda: out_of_range(IDS, *np.array(numbers, np.int32).reshape(2, 3)))


def test_shapes_that_depend_on_known_values_are_exact():
    def compute():
        x = jnp.asarray(IDS)
        return x[x > 2], jnp.nonzero(x), jnp.unique(x), jnp.arange(x.max()), jnp.zeros(x[0, 0])

    assert_agrees(compute)


def test_64_bit_mode():
    def compute():
        with jax.enable_x64():
            return jnp.asarray(IDS.astype(np.int64)) << 40, random.randint(
                random.key(2**40), 3, 0, 9
            )

    assert_agrees(compute)


def test_a_refilled_host_buffer_does_not_change_an_array():
    def script():
        buffer = np.arange(4, dtype=np.int32)
        array = jax.device_put(buffer)
        buffer[:] = 0
        return array.tolist()

    assert clean(script) == [0, 1, 2, 3]


def test_a_large_array_keeps_its_range_and_weights_have_none():
    def script():
        large = jnp.broadcast_to(jnp.arange(5), (2**28, 5)) * 2 + 1
        weights = random.normal(random.key(0), (3,))
        return large.shapespec_value_range(), weights.astype(int).shapespec_value_range()

    assert clean(script) == ((1, 9), None)


@pytest.mark.parametrize(
    "to_host",
    [np.asarray, np.array, jax.device_get, lambda x: np.asarray(x, float), np.copy],
)
def test_unknown_values_on_the_host_are_as_writeable_as_real_ones(to_host):
    def writeable():
        return to_host(random.normal(random.key(0), (3,))).flags.writeable

    assert clean(writeable) == writeable()
