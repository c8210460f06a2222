"""Our peak beside XLA's own. `python -m tests.run.jax.test_liveness` prints the ratios."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shapespec import dry_run

optax = pytest.importorskip("optax")


def mlp():
    def layer(w, x):
        return jax.nn.gelu(x @ w[0]) @ w[1]

    return layer, [(256, 1024), (1024, 256)], (4096, 256)


def cnn():
    def layer(w, x):
        axes = ("NHWC", "HWIO", "NHWC")
        for kernel in w:
            x = jax.nn.relu(
                jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, axes)
            )
        return x

    return layer, [(3, 3, 32, 64), (3, 3, 64, 32)], (32, 32, 32, 32)


def transformer():
    def layer(w, x):
        q, k, v = jnp.split((jax.nn.standardize(x) @ w[0]).reshape(*x.shape[:2], 12, 64), 3, 2)
        scores = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8)
        x = x + jnp.einsum("bhqk,bkhd->bqhd", scores, v).reshape(x.shape) @ w[1]
        return x + jax.nn.gelu(jax.nn.standardize(x) @ w[2]) @ w[3]

    return layer, [(256, 768), (256, 256), (256, 1024), (1024, 256)], (16, 256, 256)


def training(model, remat=False, donate=(), scan=False, rows=None):
    layer, shapes, batch = model()
    layer, optimizer = jax.checkpoint(layer) if remat else layer, optax.adam(1e-3)

    def loss(weights, x):
        if scan:
            return jnp.square(jax.lax.scan(lambda x, w: (layer(w, x), None), x, weights)[0]).mean()
        return jnp.square(functools.reduce(lambda x, w: layer(w, x), weights, x)).mean()

    def step(weights, state, x):
        updates, state = optimizer.update(jax.grad(loss)(weights, x), state)
        return optax.apply_updates(weights, updates), state

    def start():
        weights = [[jnp.ones(shape) for shape in shapes] for _ in range(6)]
        weights = jax.tree.map(lambda *xs: jnp.stack(xs), *weights) if scan else weights
        return weights, optimizer.init(weights), jnp.ones((rows or batch[0], *batch[1:]))

    return jax.jit(step, donate_argnums=donate), start


def ours(*args, ranks=1, **options):
    def job():
        step, start = training(*args, **options)
        weights, state, x = start()
        if ranks > 1:
            mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
            x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
        for _ in range(3):
            weights, state = step(weights, state, x)

    report = dry_run(job, ranks=ranks)
    assert report.findings == []
    return report


def ratio(*args, **options):
    step, start = training(*args, **options)
    # With this pass, the CPU compiler of jax 0.10 undoes a remat outside a loop; later ones don't.
    keep_remat = {"xla_disable_hlo_passes": "cse_barrier_expander"}
    xla = step.lower(*jax.eval_shape(start)).compile(keep_remat).memory_analysis()
    held = xla.argument_size_in_bytes + xla.output_size_in_bytes - xla.alias_size_in_bytes
    return ours(*args, **options).peak_bytes / (held + xla.temp_size_in_bytes)


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("model", [mlp, cnn, transformer])
def test_the_peak_is_near_xlas(model, remat):
    assert 0.75 < ratio(model, remat) < 1.25


def test_donation_spares_the_new_weights_and_state():
    kept, donated = (ours(mlp, donate=donate, rows=8) for donate in ((), (0, 1)))
    assert donated.peak_bytes < 0.75 * kept.peak_bytes
    assert donated.memory["optimizer_state"] == pytest.approx(
        2 * donated.memory["parameters"], 0.01
    )


def test_a_split_batch_splits_the_activations_and_the_flops():
    whole, split = ours(transformer), ours(transformer, ranks=4)
    assert split.memory["activations"] == pytest.approx(whole.memory["activations"] / 4, 0.25)
    assert split.cost["flops_per_step"] == whole.cost["flops_per_step"] // 4
    assert split.cost["communication_bytes"] == whole.memory["parameters"]


def test_flops_are_those_of_the_products():
    products = 6 * 2 * 3 - 1  # no gradient goes to the input
    assert ours(mlp).cost["flops_per_step"] == products * 2 * 4096 * 256 * 1024


if __name__ == "__main__":
    for model, remat in itertools.product((mlp, cnn, transformer), (False, True)):
        variants = {}, {"scan": True}, {"rows": 2}, {"rows": 2, "donate": (0, 1)}
        print(model.__name__, remat, *(f"{ratio(model, remat, **each):.2f}" for each in variants))
