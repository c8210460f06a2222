import pickle

import numpy as np
import pytest

from shapespec import dry_run
from tests.analyses.scripts import PARTS, assert_found, assert_quiet, cases, job_of, marked_finding

BATCHES = "\nloader = [data[torch.as_tensor(order[i : i + 16])] for i in range(0, 64, 16)]"
STREAM = """import datasets
rows = datasets.Dataset.from_dict({"x": features.tolist(), "y": data.tensors[1].tolist()})
stream = rows.to_iterable_dataset().shuffle(seed=1, buffer_size=32).with_format("torch")
from torch.utils.data import default_collate
loader = DataLoader(stream, 16, collate_fn=lambda rows: [*default_collate(rows).values()])
"""
FORWARD = PARTS["forward"] + "\nseen.append(y)"


@pytest.mark.parametrize(
    "order",
    [
        "order = np.random.default_rng(0).permutation(64)",
        "order = np.random.RandomState(0).permutation(64)",
        "np.random.seed(0); order = np.arange(64); np.random.shuffle(order)",
        "order = list(range(64)); random.Random(0).shuffle(order)",
        "order = torch.randperm(64, generator=torch.Generator().manual_seed(0))",
    ],
)
def test_found(order, tmp_path):
    parts = {"each_epoch": f"{order}  # here{BATCHES}", "forward": FORWARD}
    assert_found(tmp_path, "same-order", "seen[0].equal(seen[4])", **parts)


def test_a_stream_whose_epoch_is_never_set(tmp_path):
    pytest.importorskip("datasets")
    harm = "seen[0].equal(seen[4])"
    assert_found(tmp_path, "same-order", harm, "# loop", before=STREAM, forward=FORWARD)
    assert_quiet(tmp_path, before=STREAM, each_epoch="stream.set_epoch(epoch)")


FIXED = "order = np.random.default_rng(0).permutation(64)"


@cases(
    seeded_by_epoch={"each_epoch": FIXED.replace("(0)", "(epoch)") + BATCHES},
    shuffled_once={"before": FIXED + BATCHES},
    in_place={
        "before": "order = np.arange(64)",
        "each_epoch": "np.random.seed(0); np.random.shuffle(order)" + BATCHES,
    },
    fixed_split={"each_epoch": FIXED + "\norder = np.random.permutation(order)" + BATCHES},
    fixed_split_for_a_loader={"each_epoch": FIXED},
    one_experiment_each={"each_epoch": FIXED + BATCHES + "\n" + PARTS["optimizer"]},
    only_evaluation={
        "before": "loader = list(loader)",
        "after_epoch": FIXED + "\nwith torch.no_grad():\n    model(features[order].to(device))",
    },
)
def test_quiet(parts, tmp_path):
    assert_quiet(tmp_path, **parts)


JAX = """
import jax, jax.numpy as jnp
key, data, weights = jax.random.key(0), jnp.ones((64, 4)), jnp.ones(4)
for epoch in range(3):
    order = jax.random.permutation({key}, 64)  # here
    for rows in order.reshape(4, 16):
        weights -= jax.grad(lambda w: jnp.square(data[rows] @ w).sum())(weights)
"""


def test_in_jax(tmp_path):
    marked_finding(dry_run(job_of(JAX.format(key="key"), tmp_path)), "same-order")
    fixed = JAX.format(key="jax.random.fold_in(key, epoch)")
    assert dry_run(job_of(fixed, tmp_path)).findings == []


def test_numpys_generators_are_as_they_were():
    real, seen = np.random.RandomState, []

    def job():
        class Mine(np.random.RandomState):
            pass

        for made in (np.random.RandomState(3), np.random.default_rng(3), Mine(3)):
            seen.append(made.permutation(20).tolist())
        assert isinstance(real(), np.random.RandomState) and not isinstance(real(), Mine)
        assert type(pickle.loads(pickle.dumps(np.random.RandomState(3)))) is real

    assert dry_run(job).status == "ok"
    job()
    assert seen[:3] == seen[3:] and np.random.RandomState is real


def test_a_fixed_order_for_evaluation_in_jax(tmp_path):
    text = JAX.format(key="key").replace(
        "    for rows in order", "    data[order] @ weights\n    for rows in jnp.arange(64)"
    )
    assert dry_run(job_of(text, tmp_path)).findings == []
