import tracemalloc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax, random

from shapespec.run.kernel.events import Batch, BatchOrigin
from shapespec.run.kernel.session import current_session
from tests.run.jax.running import clean, only_finding, run

GOOD, BAD = np.array([[0, 9], [-10, 3]]), np.array([[0, 9], [10, 3]])


def table():
    return random.normal(random.key(0), (10, 4))


def lookup(table, ids):
    return table[ids].sum()  # here


def scanned(table, ids):
    return lax.scan(lambda total, row: (total + lookup(table, row), None), 0.0, ids)[0]


def embed(table, ids):
    return nn.Embed(10, 4).apply({"params": {"embedding": table}}, ids)  # here


def cross_entropy(table, ids):
    logits = jnp.broadcast_to(table[:, 0], (*ids.shape, 10))
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids).mean()  # here


USES = {
    "eager": lookup,
    "jit": jax.jit(lookup),
    "grad": jax.grad(lookup),
    "jit of grad": jax.jit(jax.grad(lookup)),
    "grad of jit": jax.grad(jax.jit(lookup)),
    "remat": jax.jit(jax.grad(jax.checkpoint(lookup))),
    "vmap": jax.jit(jax.vmap(jax.vmap(lookup, (None, 0)), (None, 0))),
    "scan": jax.jit(jax.grad(scanned)),
    "fori": lambda t, ids: lax.fori_loop(0, 2, lambda n, _: lookup(t, jnp.asarray(ids)[n]), 0.0),
    "unknown branch": lambda t, ids: lax.cond(t.sum() > 0, lookup, lambda *_: 0.0, t, ids),
    "pmap": lambda t, ids: jax.pmap(lookup, in_axes=(None, 0))(t, ids[None]),
    "flax": jax.jit(embed),
    "optax": jax.jit(jax.grad(cross_entropy)),
    "take": lambda t, ids: jnp.take(t, ids, axis=0),  # here
    "scatter": jax.jit(lambda t, ids: t.at[ids].add(1)),  # here
    "scalar": lambda t, ids: t[int(ids[1, 0])],  # here
    "cache": lambda t, ids: lax.dynamic_update_slice(t, t[:1], (ids[1, 0], 0)),  # here
}


@pytest.mark.parametrize("name", USES)
def test_an_index_past_the_end_is_found_on_a_later_batch(name):
    def script(last):
        return lambda: [USES[name](table(), ids) for ids in (GOOD, GOOD, last)]

    clean(script(GOOD))
    finding = only_finding(script(BAD), "index-range")
    assert finding.severity == "error"
    assert "index 10 is outside" in finding.message and "size 10" in finding.message


def test_a_negative_index_is_shown_as_it_was_written():
    finding = only_finding(lambda: lookup(table(), np.array([-100])), "index-range")
    assert "index -100 " in finding.message


def test_a_cached_library_function_is_blamed_on_its_current_caller():
    @jax.jit
    def step(table, ids):
        first = jnp.take(table, ids - 1, axis=0)
        return first + jnp.take(table, ids, axis=0)  # here

    only_finding(lambda: step(table(), BAD), "index-range")


@pytest.mark.parametrize("move", [lambda ids: ids, jnp.asarray, jax.device_put])
def test_the_finding_names_the_batch(move):
    def script():
        batch = {"ids": BAD.copy()}
        current_session().events.emit(Batch(batch, BatchOrigin("loader", 7)))
        jax.jit(lookup)(table(), move(batch["ids"]))

    (note,) = only_finding(script, "index-range").notes
    assert note.endswith('batch["ids"]: int64[2, 2], values 0..10, in batch 7 of loader')


def test_without_a_loader_the_finding_names_the_argument():
    finding = only_finding(lambda: jax.jit(lookup)(table(), jnp.asarray(BAD)), "index-range")
    assert finding.notes == ("computed from ids: int32[2, 2], values 0..10",)


MEANT = {
    "clip": lambda t, ids: t.at[ids].get(mode="clip"),
    "fill": lambda t, ids: jnp.take(t, ids, axis=0, mode="fill"),
    "fill value": lambda t, ids: jnp.take(t, ids, axis=0, fill_value=0),
    "along": lambda t, ids: jnp.take_along_axis(t[:, :2], ids, 0, mode="fill"),
    "drop": lambda t, ids: t.at[ids].set(0, mode="drop"),
    "segments": lambda t, ids: jax.ops.segment_sum(t[:4], ids.ravel(), 10),
    "inside jax": lambda t, ids: jnp.repeat(t[:2], ids[0], axis=0, total_repeat_length=4),
    "where": lambda t, ids: jnp.where(ids[..., None] < 10, t[ids] * 2, 0),
    "times zero": lambda t, ids: t[ids].sum(-1) * (ids < 10),
    "guard": lambda t, ids: lax.cond(ids.max() < 10, lookup, lambda *_: 0.0, t, ids),
    "guard in vmap": lambda t, ids: jax.vmap(
        lambda i: lax.cond(i < 10, lambda: t[i], lambda: t[0])
    )(ids.ravel()),
}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", MEANT)
def test_indices_that_are_handled_on_purpose_pass(name, wrap):
    gradient = wrap(jax.grad(lambda t, ids: MEANT[name](t, ids).sum()))
    clean(lambda: gradient(table(), jnp.asarray(BAD)))


def ignoring(mask, dtype):
    def loss(logits, labels, keep):
        each = optax.softmax_cross_entropy_with_integer_labels(logits, labels)  # here
        return mask(each, keep).sum()

    labels = np.array([1, -100, *[0] * 8])
    return lambda: jax.jit(loss)(table(), labels, (labels != -100).astype(dtype))


def test_an_ignored_label_passes_only_where_the_real_loss_is_finite():
    for masked in (ignoring(lambda x, m: jnp.where(m, x, 0), float), ignoring(jnp.multiply, bool)):
        assert np.isfinite(masked())
        clean(masked)
    multiplied = ignoring(jnp.multiply, float)
    assert np.isnan(multiplied())
    assert "NaN" in only_finding(multiplied, "index-range").message


def test_a_mask_that_misses_some_bad_ids_is_no_excuse():
    def script():
        ids = jnp.array([10, 11, 2])
        return table()[ids].sum(-1) * (ids != 10)  # here

    only_finding(script, "index-range")


def test_following_a_bad_id_through_wide_layers_takes_little_memory():
    @jax.jit
    def model(ids, keep):
        hidden = random.normal(random.key(0), (10, 2**14))[ids]  # here
        for layer in range(8):
            hidden += (
                jnp.tanh(hidden) * random.bernoulli(random.key(layer), 0.9, ids.shape)[..., None]
            )
        return (hidden.mean(-1) * keep).sum()

    ids = np.arange(2**14).reshape(8, -1) % 11
    tracemalloc.start()
    try:
        clean(lambda: model(ids, ids < 10))
        only_finding(lambda: model(ids, ids > 0), "index-range")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**25  # one mask of the hidden states would take 2**28


def test_one_hot_and_a_moved_window_are_warnings():
    def labels():
        jax.nn.one_hot(jnp.array([-1, 9]), 10)
        jax.nn.one_hot(jnp.array([1, 10]), 10)  # here

    def window():
        lax.dynamic_slice_in_dim(table(), 8, 4)  # here

    assert only_finding(labels, "index-range").severity == "warning"
    assert "8:12" in only_finding(window, "index-range").message


def test_sampled_ids_and_ranges_of_large_arrays_are_checked():
    only_finding(lambda: lookup(table(), random.randint(random.key(0), 99, 0, 12)), "index-range")
    only_finding(lambda: lookup(table(), jnp.tile(jnp.arange(11), 2**24)), "index-range")
    clean(lambda: lookup(table(), jnp.tile(jnp.arange(10), 2**24)))


def test_a_long_scan_is_summarised_and_still_checks_its_data():
    ids = np.zeros((200_000, 1), np.int32)
    report, _ = run(lambda: scanned(table(), ids))
    assert not report.findings and "long loop" in report.assumptions[0]
    ids[-1] = 10
    only_finding(lambda: scanned(table(), ids), "index-range")


def test_ids_that_wrap_when_narrowed():
    hashes = np.array([1, 2**40])
    only_finding(lambda: jnp.asarray(hashes), "narrowed-dtype")  # here
    only_finding(lambda: jax.jit(jnp.negative)(hashes), "narrowed-dtype")  # here
