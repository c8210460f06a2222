import torch

from shapespec import dry_run
from tests.analyses.scripts import assert_found, assert_quiet, cases, training

STEP = "optimizer.step()  # here"
# The gradient that the last step used is not that of its own batch.
OWN = "seen.append(torch.autograd.grad(loss, model[0].weight, retain_graph=True)[0])\n"


@cases(
    never={"update": f"{OWN}loss.backward()\n{STEP}"},
    not_called={"update": f"{OWN}optimizer.zero_grad\nloss.backward()\n{STEP}"},
    only_a_part={"update": f"{OWN}model[3].zero_grad()\nloss.backward()\n{STEP}"},
    only_before_the_loop={
        "before": "optimizer.zero_grad()",
        "update": f"{OWN}loss.backward()\n{STEP}",
    },
)
def test_never_cleared(parts, tmp_path):
    harm = "torch.allclose(model[0].weight.grad, sum(seen), atol=1e-5)"
    assert_found(tmp_path, "stale-gradients", harm, **parts)


@cases(
    to_none={"update": f"loss.backward()\noptimizer.zero_grad()\n{STEP}"},
    to_zero={"update": f"loss.backward()\nmodel.zero_grad(set_to_none=False)\n{STEP}"},
    by_hand={
        "update": f"loss.backward()\nfor p in model.parameters():\n    p.grad.data.zero_()\n{STEP}"
    },
)
def test_cleared_too_early(parts, tmp_path):
    assert_found(tmp_path, "lost-gradients", "not moved('0.weight')", **parts)


def test_cleared_between_micro_batches(tmp_path):
    update = f"{OWN}optimizer.zero_grad()\nloss.backward()\nif number % 2:\n    {STEP}"
    harm = "torch.equal(model[0].weight.grad, seen[-1])"
    assert_found(tmp_path, "lost-gradients", harm, update=update)


@cases(
    accumulation={
        "update": "loss.backward()\nif number % 2:\n    optimizer.step()\n    model.zero_grad()"
    },
    zeroed_in_place={"update": "loss.backward()\noptimizer.step()\noptimizer.zero_grad(False)"},
    assigned={
        "update": "weights = list(model.parameters())\n"
        "for p, g in zip(weights, torch.autograd.grad(loss, weights)):\n    p.grad = g\n"
        "optimizer.step()"
    },
    adversarial={
        "forward": "x.requires_grad_()\nmodel(x).sum().backward()\n"
        "loss = F.cross_entropy(model(x.detach() + x.grad.sign()), y)"
    },
    closure={
        "update": "def closure():\n    optimizer.zero_grad()\n    model(x).sum().backward()\n"
        "optimizer.step(closure)"
    },
    one_layer_held_still={
        "update": "model.zero_grad()\nloss.backward()\nmodel[3].zero_grad()\noptimizer.step()"
    },
    gradient_surgery={
        "update": "parts = []\nfor task in range(2):\n    optimizer.zero_grad()\n"
        "    model(x)[:, task].sum().backward()\n"
        "    parts.append([p.grad.clone() for p in model.parameters()])\n"
        "for p, a, b in zip(model.parameters(), *parts):\n    p.grad = a + b\noptimizer.step()"
    },
)
def test_quiet(parts, tmp_path):
    assert_quiet(tmp_path, **parts)


ENGINE = """torch.autograd.Variable._execution_engine.run_backward(
    tensors=(loss,), grad_tensors=(torch.ones_like(loss),), keep_graph=False, create_graph=False,
    inputs=(), allow_unreachable=True, accumulate_grad=True,
)
optimizer.step()  # here"""


def test_a_pass_that_calls_the_engine_directly_counts(tmp_path):
    before = torch.autograd.Variable._execution_engine
    assert_quiet(tmp_path, update="optimizer.zero_grad()\n" + ENGINE)
    report = dry_run(training(tmp_path, update=ENGINE))
    assert [finding.code for finding in report.findings] == ["stale-gradients"]
    assert torch.autograd.Variable._execution_engine is before
