import numpy as np
import pytest

from shapespec import dry_run
from tests.analyses.scripts import job_of, marked_finding

pytest.importorskip("optax")

JOB = """
import jax, jax.numpy as jnp, numpy as np, optax
x = np.random.default_rng(0).normal(size=(8, 40)).astype("float32")
first = weights = jax.random.normal(jax.random.key(0), (40, 3))
optimizer = optax.{optimizer}  # optimizer
state = optimizer.init(weights)
def loss(weights):
    return jnp.square(x @ weights - 1).mean()
def step(weights, state):
    updates, state = optimizer.update(jax.grad(loss)(weights), state, weights)  # eager
    return optax.apply_updates(weights, updates), state
fast, closed = jax.jit(step), jax.jit(lambda state: step(first, state))
afresh = jax.jit(lambda weights: step(weights, optimizer.init(weights))[0])
twice = jax.jit(lambda *both: step(*step(*both)))
for number in range(6):
    {body}  # here
"""
SILENCED = "  # shapespec: ignore[recompile]"
RIGHT = "weights, state = fast(weights, state)"


def job(folder, body=RIGHT, optimizer="adam(0.1)"):
    return job_of(JOB.format(body=body, optimizer=optimizer), folder)


@pytest.mark.parametrize(
    "body",
    [
        "_, state = fast(weights, state)",
        "new = fast(weights, state)",
        "_, state = step(weights, state)",
        "_, state = closed(state)",
    ],
)
def test_weights_that_are_dropped(body, tmp_path):
    run = job(tmp_path, body)
    mark = "# eager" if body.startswith("_, state = step") else "# here"
    assert "first weights" in marked_finding(dry_run(run), "dropped-update", mark).message
    names = run()
    assert np.array_equal(names["first"], names["weights"])


@pytest.mark.parametrize(
    "body",
    [
        "weights, _ = fast(weights, state)",
        "weights, _ = step(weights, state)",
        "weights = afresh(weights)",
    ],
)
def test_a_state_that_is_dropped(body, tmp_path):
    run = job(tmp_path, body)
    mark = "# eager" if body.startswith("weights, _ = step") else "# here"
    assert "first state" in marked_finding(dry_run(run), "dropped-update", mark).message
    assert run()["state"][0].count == 0


@pytest.mark.parametrize(
    "rate", ["0", "lambda step: 1 // 10 * step", "optax.linear_schedule(0, 1, 0)"]
)
def test_a_rate_of_zero(rate, tmp_path):
    run = job(tmp_path, optimizer=f"adam({rate})")
    marked_finding(dry_run(run), "zero-learning-rate", "# optimizer")
    names = run()
    assert np.array_equal(names["first"], names["weights"])


@pytest.mark.parametrize(
    "parts",
    [
        {},
        {"body": "weights, state = step(weights, state)"},
        {"body": "weights, _ = fast(weights, state)", "optimizer": "sgd(0.1)"},
        {"body": "weights, state = jax.device_get(fast(weights, state))"},
        {"body": "weights, state = jax.device_put(fast(weights, state), jax.devices()[0])"},
        {"body": "weights, state = jax.jit(lambda: step(weights, state))()" + SILENCED},
        {"body": "jax.lax.scan(lambda c, _: (step(*c), None), (weights, state), length=5)"},
        {"body": "twice(weights, state)"},
        {"optimizer": "MultiSteps(optax.adam(0.1), 4)"},
        {"optimizer": "adam(optax.linear_schedule(0, 1, 1000))"},
        {"optimizer": "inject_hyperparams(optax.adam)(0.1)"},
        {"optimizer": "partition({0: optax.sgd(0), 1: optax.adam(0.1)}, 1)"},
    ],
    ids=str,
)
def test_quiet(parts, tmp_path):
    report = dry_run(job(tmp_path, **parts))
    assert report.findings == [] and report.details["steps"] > 2, str(report)
