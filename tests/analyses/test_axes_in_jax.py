import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from shapespec import dry_run
from tests.run.torch.helpers import clean, only_finding, source_of

B, T, C, V = 4, 12, 16, 20
pytestmark = pytest.mark.usefixtures("faults_in_axes_raise")


def attend(x, shift=0):
    mask = jnp.tril(jnp.ones((T, T), bool), shift)
    return nn.SelfAttention(2)(x, mask=mask)  # attention


def merged(x, transposes):
    heads = nn.Dense(C)(x).reshape(B, T, 2, -1).swapaxes(1, 2)
    return (heads.swapaxes(1, 2) if transposes else heads).reshape(B, T, C)  # merged


def by_labels(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def one_hot(logits, labels, axis=-1):
    return -(jax.nn.log_softmax(logits, axis) * jax.nn.one_hot(labels, V)).sum(-1).mean()


def train(body, loss=by_labels):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            return nn.Dense(V)(nn.LayerNorm()(body(nn.Embed(V, C)(ids))))

    def job():
        text = np.random.default_rng(0).integers(V, size=(B, T + 1))
        weights = jax.jit(Model().init)(jax.random.key(0), text[:, :-1])
        step = jax.grad(lambda w, text: loss(Model().apply(w, text[:, :-1]), text[:, 1:]))
        jax.jit(step)(weights, text)

    return job


@pytest.mark.parametrize(
    ("job", "code", "text"),
    [
        (train(lambda x: attend(x, 1)), "future-leak", "# attention"),
        (train(lambda x: attend(x, T), one_hot), "future-leak", "# attention"),
        (train(lambda x: nn.Conv(C, (3,))(x)), "future-leak", "nn.Conv"),
        (train(attend, lambda *a: one_hot(*a, axis=0)), "mixed-samples", "log_softmax"),
    ],
)
def test_a_fault_is_found_on_its_line(job, code, text):
    finding = only_finding(job)
    assert finding.code == code and text in source_of(finding)


def test_heads_that_are_merged_without_a_transpose():
    findings = dry_run(train(lambda x: merged(x, False))).findings
    assert "scrambled-axes" in {finding.code for finding in findings}
    assert all("# merged" in source_of(finding) for finding in findings)


@pytest.mark.parametrize(
    "body",
    [
        attend,
        lambda x: merged(x, True),
        lambda x: nn.Conv(C, (3,), padding="CAUSAL")(x),
        lambda x: nn.RNN(nn.GRUCell(C))(x),
    ],
)
def test_a_causal_model_is_quiet(body):
    clean(train(body))
