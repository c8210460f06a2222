import pytest

from shapespec import dry_run
from tests.analyses.scripts import assert_found, assert_quiet, cases, job_of, marked_finding

DROPPING = "model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.2), nn.Linear(8, 3))"
BY_HAND = """
class Net(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return {}
model = Net(6, 3)
"""
LOOP = "with torch.no_grad():\n    for a, b in held_out:\n        a = a.to(device)\n"
VALIDATE = LOOP + "        seen.append(model(a))  # here\n"
IN_MODE = f"model.eval()\n{VALIDATE}model.train()"
ALL_AT_ONCE = (
    "a, b = (each.to(device) for each in held_out.dataset.tensors)\nwith torch.no_grad():\n    "
)


@cases(
    layer={"model": DROPPING, "after_epoch": VALIDATE},
    on_the_cpu={"model": DROPPING + "\ndevice = 'cpu'", "after_epoch": VALIDATE},
    function={"model": BY_HAND.format("F.dropout(x, 0.3)"), "after_epoch": IN_MODE},
    attention={
        "model": BY_HAND.format(
            "F.scaled_dot_product_attention(*[x[:, None, None]] * 3, None, 0.3)[:, 0, 0]"
        ),
        "after_epoch": IN_MODE,
    },
    accuracy={
        "model": DROPPING,
        "after_epoch": ALL_AT_ONCE + "seen.append(model(a).argmax(1) == b)  # here",
    },
    loss={"model": DROPPING, "after_epoch": ALL_AT_ONCE + "F.cross_entropy(model(a), b)  # here"},
)
def test_dropout_while_scoring(parts, tmp_path):
    scored = "model.eval()" if "eval" in parts["after_epoch"] else "model"
    harm = f"not {scored}(a).equal(model(a))"
    assert "dropout on" in assert_found(tmp_path, "train-mode-eval", harm, **parts).message


@cases(
    in_evaluation_mode={"after_epoch": IN_MODE},
    repeated_calls={"after_epoch": LOOP + "        seen.append([model(a) for _ in range(5)])"},
    repeated_rows={"after_epoch": LOOP + "        seen.append(model(a.repeat(5, 1)))"},
    repeated_passes={
        "after_epoch": "with torch.no_grad():\n"
        "    seen += [model(a.to(device)) for _ in range(3) for a, _ in held_out]"
    },
    targets={
        "forward": "with torch.no_grad():\n    aim = model(x)\nloss = F.mse_loss(model(x), aim)"
    },
    samples={"after_epoch": ALL_AT_ONCE + "seen.append(model(torch.randn(4, 6, device=device)))"},
)
def test_quiet(parts, tmp_path):
    assert_quiet(tmp_path, model=DROPPING, **parts)


IN_JAX = """
import jax, jax.numpy as jnp, numpy as np
def apply(w, x, key, trains):
    hidden = x @ w
    return jnp.where(jax.random.bernoulli(key, 0.9, hidden.shape), hidden, 0) if trains else hidden
@jax.jit
def step(w, x, key):
    return w - 0.1 * jax.grad(lambda w: apply(w, x, key, True).var())(w)
@jax.jit
def score(w, x, key):
    return apply(w, x, key, {}).var()
w, x = jax.random.normal(jax.random.key(0), (600, 600)), np.ones((8, 600), "float32")
for n in range(5):
    w = step(w, x, jax.random.key(n))
scores = [float(score(w, x, jax.random.key(9)))]  # here
"""


@pytest.mark.parametrize("trains", [True, False])
def test_jax(trains, tmp_path):
    pytest.importorskip("jax")
    report = dry_run(job_of(IN_JAX.format(trains), tmp_path))
    if trains:
        assert "drops 10%" in marked_finding(report, "train-mode-eval").notes[0]
    else:
        assert report.findings == []
