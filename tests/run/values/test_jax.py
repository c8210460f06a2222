"""JAX's dry run draws as torch's does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import random

from shapespec import dry_run
from tests.run.jax.running import clean, only_finding, run

X, Y = np.ones((64, 4), np.float32), np.arange(64) * 7 % 8
EAGER_AND_JIT = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def output(width=8):
    return X @ random.normal(random.key(0), (4, width))


@EAGER_AND_JIT
def test_what_is_drawn_is_what_real_jax_computes(wrap):
    def route(logits):
        weights, chosen = jax.lax.top_k(jax.nn.softmax(logits), 2)
        sampled = random.categorical(random.key(3), logits)
        return weights, chosen, jnp.bincount(chosen.ravel(), length=8), sampled

    def script():
        logits = output()
        return jax.device_get(wrap(route)(logits)), np.asarray(logits)

    report, (drawn, logits) = run(script)
    assert report.status == "ok" and drawn[2].sum() == 128
    for ours, real in zip(drawn, route(logits), strict=True):
        np.testing.assert_allclose(ours, real, rtol=1e-5)


@pytest.mark.parametrize("guards", [True, False])
def test_nothing_selected(guards):
    def script():
        kept = (scores := output())[scores > 0]
        if kept.size or not guards:
            kept.max()  # here

    clean(script) if guards else only_finding(script, "extreme")


@EAGER_AND_JIT
def test_an_argmax_over_more_classes_than_a_table_has_rows(wrap):
    def lookup(table, logits):
        return table[logits.argmax(1)]  # here

    only_finding(lambda: wrap(lookup)(jnp.ones((7, 2)), output()), "index-range")
    clean(lambda: wrap(lookup)(jnp.ones((8, 2)), output()))


def test_checks_of_quality_pass():
    @jax.jit
    def scores(w):
        loss = optax.softmax_cross_entropy_with_integer_labels(X @ w, Y).mean()
        return loss, ((X @ w).argmax(1) == Y).mean()

    def script():
        w, best = random.normal(random.key(0), (4, 8)), np.inf
        for _ in range(10):
            w -= jax.grad(lambda w: scores(w)[0])(w)
            if not (loss := float(scores(w)[0])) < best:
                break
            best = loss
        assert scores(w)[1] > 0.99

    report = dry_run(script)
    assert (report.findings, report.steps) == ([], 10)


def test_a_loop_that_samples_until_an_end_token_ends(monkeypatch):
    monkeypatch.setattr("shapespec.run.values.draws._PATIENCE", 5)

    def script():
        while int(output(3000)[0].argmax()) != 1234:
            pass
        return "ended"

    assert clean(script) == "ended"
