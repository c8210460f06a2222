import pytest

from shapespec import dry_run
from tests.analyses.scripts import assert_found, assert_quiet, cases, job_of, marked_finding

NOISY = "\nseen.append(noise)\nloss = F.cross_entropy(model(x + noise.to(device)), y)"
CLEAN = "\nloss = F.cross_entropy(model(x), y)"
OWN = "noise = torch.randn(6, generator=torch.Generator().manual_seed({}))  # here"


@cases(
    global_seed={"forward": "torch.manual_seed(3)\nnoise = torch.randn_like(x)  # here" + NOISY},
    own_generator={"forward": OWN.format(3) + NOISY},
    dropout={
        "forward": "torch.manual_seed(3)\nout = F.dropout(model(x))  # here\n"
        "seen.append(out == 0)\nloss = out.sum()"
    },
    numpy={
        "forward": "rng = np.random.default_rng(3)  # here\n"
        "noise = torch.tensor(rng.random(6)).float()" + NOISY
    },
)
def test_found(parts, tmp_path):
    before = "loader = DataLoader(data, 16)"
    assert_found(tmp_path, "same-seed", "seen[0].equal(seen[1])", before=before, **parts)


@cases(
    seeded_by_step={"forward": OWN.format("4 * epoch + number") + NOISY},
    drawn_once={"before": OWN.format(3), "forward": NOISY},
    fixed_noise_to_look_at={
        "forward": OWN.format(3) + "\nwith torch.no_grad():\n    model(noise.to(device))" + CLEAN
    },
    state_put_back={
        "forward": "with torch.random.fork_rng():\n    torch.manual_seed(3)\n    torch.rand(2)\n"
        "loss = F.dropout(model(x)).sum()"
    },
    nothing_drawn={"forward": "np.random.seed(3)" + CLEAN},
)
def test_quiet(parts, tmp_path):
    assert_quiet(tmp_path, **parts)


JAX = """
import jax, jax.numpy as jnp
root, weights, seen = jax.random.key(0), jnp.ones(32), []
def draw(key):
    return jax.random.normal(key, (32,))  # here
def loss(weights, noise):
    return jnp.sum(weights * noise)
@jax.jit
def step(weights, key, number):
    return jax.grad(lambda w: loss(w, draw({inside})))(weights)
key = root
for number in range(6):
    {body}
    seen.append(gradient)
"""
JITTED = "gradient = step(weights, key, number)"


@pytest.mark.parametrize(
    ("inside", "body", "repeats"),
    [
        ("key", JITTED, True),
        ("jax.random.key(1)", JITTED, True),
        ("key", "_, key = jax.random.split(root); " + JITTED, True),
        ("key", "gradient = jax.grad(loss)(weights, 2 * draw(key))", True),
        ("jax.random.fold_in(key, number)", JITTED, False),
        ("key", "root, key = jax.random.split(root); " + JITTED, False),
        ("jax.random.fold_in(key, number)", "loss(weights, draw(root)); " + JITTED, False),
    ],
)
def test_in_jax(inside, body, repeats, tmp_path):
    pytest.importorskip("jax")
    job = job_of(JAX.format(inside=inside, body=body), tmp_path)
    report = dry_run(job)
    assert marked_finding(report, "same-seed") if repeats else report.findings == []
    first, second = job()["seen"][:2]
    assert bool((first == second).all()) == repeats
