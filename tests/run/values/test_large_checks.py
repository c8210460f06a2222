"""A check that holds for real numbers holds where arrays are too large to replay, too."""

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import distributions as D

from shapespec import dry_run
from shapespec.run.torch.values.records import TensorNode
from tests.run.torch.helpers import clean, computed, only_finding, source_of


@pytest.fixture(autouse=True)
def _validating(monkeypatch):
    """`torch.compile` turns these checks off for the rest of the process."""
    monkeypatch.setattr(D.Distribution, "_validate_args", True)


def sampled(scores):
    choices = D.Categorical(probs=scores.softmax(-1))
    choices.log_prob(choices.sample()).sum().backward()


def summed_by_hand(scores):
    error = ((scores.softmax(-1) * 0.9 + 0.1 / scores.shape[-1]).sum(-1) - 1).abs()
    if (error > 1e-3).any():
        raise ValueError("not probabilities")


def joined_scales(scores):
    assert (torch.cat([scores.exp(), scores.exp()]) > 0).all()


def on_the_simplex(scores):
    mixtures = D.Dirichlet(scores.exp())
    mixtures.log_prob(mixtures.rsample()).sum().backward()


@pytest.mark.parametrize("rows", [16, 512], ids=["replayed on a retry", "never replayed"])
@pytest.mark.parametrize("job", [sampled, summed_by_hand, joined_scales, on_the_simplex])
def test_a_true_check_passes(job, rows):
    job(torch.randn(4, 8, requires_grad=True))
    clean(lambda: job(computed(rows, 50_000)))


def test_many_covariances_are_positive_definite():
    clean(lambda: D.MultivariateNormal(computed(8192, 8), computed(8192, 8).exp().diag_embed()))


def test_the_report_says_so():
    report = clean(lambda: sampled(computed(512, 50_000)))
    assert sum("drawn one by one" in line for line in report.assumptions) == 1


def test_a_false_check_fails_where_it_can_be_replayed():
    def job():
        D.Categorical(probs=computed(16, 50_000))

    finding = only_finding(job)
    assert (finding.severity, finding.code) == ("error", "exception")
    assert "Categorical" in source_of(finding)


def test_a_later_fault_is_still_found():
    def job():
        sampled(computed(512, 50_000))
        computed(3) + computed(4)

    assert "computed(3)" in source_of(only_finding(job))


def test_in_jax():
    def job():
        scores = jnp.ones((64, 4)) @ jax.random.normal(jax.random.key(0), (4, 50_000))
        assert jnp.all(jnp.abs(jax.nn.softmax(scores).sum(-1) - 1) < 1e-3)

    job()
    assert dry_run(job).findings == []


def test_a_score_does_not_copy_a_flat_buffer_for_each_small_write(monkeypatch):
    replays, original = [], TensorNode._replay

    def counted(node, *args):
        replays.append(node.geometry.numel)
        return original(node, *args)

    def job():
        flat = torch.zeros(1 << 20, device="cuda")
        for part in flat.split(1 << 12):
            part.add_(computed(1 << 12).detach())
        norms.append(flat[: 1 << 12].norm().item())

    norms = []
    monkeypatch.setattr(TensorNode, "_replay", counted)
    clean(job)
    assert 0 <= norms[0] < float("inf") and replays.count(1 << 20) < 32
