import pytest

from shapespec import dry_run
from tests.analyses.scripts import assert_found, assert_quiet, marked_finding


def forward(loss):
    return f"scores = model(x)\nloss = {loss}  # here"


@pytest.mark.parametrize(
    "loss",
    [
        "F.cross_entropy(scores.softmax(1), y)",
        "nn.CrossEntropyLoss()(scores[None].softmax(-1).view(-1, 3), F.one_hot(y, 3).float())",
        "F.binary_cross_entropy_with_logits(scores.sigmoid(), F.one_hot(y, 3).float()) * 3",
        "F.nll_loss(scores, y)",
        "-(F.log_softmax(scores.softmax(1), 1) * F.one_hot(y, 3)).sum(1).mean()",
        "-torch.distributions.Categorical(logits=scores.softmax(-1)).log_prob(y).mean()",
        "F.nll_loss(scores.softmax(1), y)",
        "F.nll_loss(scores.log_softmax(0), y)",
        "F.nll_loss(scores.T.softmax(1).log().T, y)",
        "F.kl_div(scores.softmax(1), F.one_hot(y, 3).float(), reduction='batchmean')",
    ],
)
def test_found(loss, tmp_path):
    """The loss of a perfect model is not 0."""
    harm = f"(lambda scores: abs({loss}) > 0.1)(F.one_hot(y, 3) * 100.0 - 50)"
    assert_found(tmp_path, "loss-input", harm, forward=forward(loss))


@pytest.mark.parametrize(
    "loss",
    [
        "F.nll_loss(scores.log_softmax(-1), y)",
        "-torch.distributions.Categorical(scores.softmax(-1)).log_prob(y).mean()",
        "scores.softmax(1).logsumexp(0).sum()",
        "F.nll_loss(scores.T.softmax(0).log().T, y)",
        "F.cross_entropy(scores.log_softmax(1), y)",
        "F.cross_entropy(scores.softmax(0).T @ x[:, :3], y[:3])",
        "F.nll_loss((scores @ scores.T).log_softmax(0), torch.arange(16, device=device))",
        "-F.nll_loss(scores.softmax(1), y, reduction='none').neg().log().mean()",
        "F.binary_cross_entropy(scores.sigmoid(), F.one_hot(y, 3).float())",
        "F.kl_div(scores.log_softmax(1), scores.detach().softmax(1), reduction='batchmean')",
    ],
)
def test_quiet(loss, tmp_path):
    assert_quiet(tmp_path, forward=forward(loss))


@pytest.mark.parametrize("last", ["softmax", "log_softmax"])
def test_in_jax(last):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")

    def loss(weights):
        scores = getattr(jax.nn, last)(jax.numpy.ones((4, 3)) @ weights)
        return optax.softmax_cross_entropy(scores, jax.numpy.ones((4, 3))).mean()  # here

    report = dry_run(lambda: jax.jit(jax.grad(loss))(jax.numpy.eye(3)))
    assert marked_finding(report, "loss-input") if last == "softmax" else report.findings == []


def test_written_by_hand_in_jax():
    jax = pytest.importorskip("jax")

    def loss(weights):
        return -jax.nn.log_softmax(jax.nn.softmax(weights))[:, 0].mean()  # here

    marked_finding(dry_run(lambda: jax.grad(loss)(jax.numpy.eye(3))), "loss-input")
