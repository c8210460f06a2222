import subprocess
import sys

import pytest

from shapespec import dry_run
from tests.analyses.scripts import job_of, marked_finding

JOB = """
import jax, jax.numpy as jnp, numpy as np
data = np.random.default_rng(0).normal(size=(2, 8, 4)).astype("float32")
start = jax.random.normal(jax.random.key(0), (4, 3))
def step(weights, x):
    loss, gradient = jax.value_and_grad(lambda w: jnp.square(x @ w - 1).mean())(weights)
    return weights - 0.1 * {gradient}, {loss}
weights, step = {weights}, jax.pmap(step, "devices")
for number in range(6):
    weights, loss = step(weights, {data})  # here
    {after}
"""
PARTS = {"gradient": "gradient", "loss": "loss", "weights": "jnp.stack([start] * 2)"}
PARTS |= {"data": "data", "after": ""}
FAULTS = [
    {},
    {"loss": "jax.lax.pmean(loss, 'devices')"},
    {"weights": "jnp.broadcast_to(start, (2, 4, 3))"},
]


def job(folder, **parts):
    return job_of(JOB.format(**PARTS | parts), folder)


@pytest.mark.parametrize("parts", FAULTS, ids=str)
def test_found(parts, tmp_path):
    marked_finding(dry_run(job(tmp_path, **parts), ranks=2), "replica-drift")


def test_they_really_differ(tmp_path):
    text = "import jax; jax.config.update('jax_num_cpu_devices', 2)" + JOB.format(**PARTS)
    text += "print(np.array_equal(*np.asarray(weights)))"
    assert subprocess.check_output([sys.executable, "-c", text], text=True) == "False\n"


@pytest.mark.parametrize(
    "parts",
    [
        {"gradient": "jax.lax.pmean(gradient, 'devices')"},
        {"weights": "jax.random.normal(jax.random.key(1), (2, 4, 3))"},
        {"weights": "jnp.stack([start, start + 1])"},
        {"after": "if number % 3 == 2: weights = jnp.stack([weights.mean(0)] * 2)"},
        {"data": "jnp.stack([jnp.asarray(data[0])] * 2)"},
    ],
    ids=str,
)
def test_quiet(parts, tmp_path):
    report = dry_run(job(tmp_path, **parts), ranks=2)
    assert report.findings == [] and report.details["steps"] > 2, str(report)
