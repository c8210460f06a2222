import pytest
import torch
from torch import nn

from tests.run.skipping.jobs import fault, run
from tests.run.torch.helpers import clean

WEIGHTS = {
    "parameters": "list(torch.nn.Linear(4, 4).cuda().parameters())",
    "plain on a GPU": "[torch.randn(s, device='cuda', requires_grad=True) for s in ((4, 4), 4)]",
    "plain on the host": "[torch.randn(s, requires_grad=True) for s in ((4, 4), 4)]",
}
UPDATES = {
    "in place": "for w, g in zip(weights, grads): w -= 0.1 * g",
    "through data": "for w, g in zip(weights, grads): w.data += -0.1 * g",
    "new data": "for w, g in zip(weights, grads): w.data = w.data - 0.1 * g",
    "a copy": "for w, g in zip(weights, grads): w.copy_(w - 0.1 * g.sign())",
    "foreach": "torch._foreach_add_(weights, grads, alpha=-0.1)",
}
JOB = """\
import torch
weights = {weights}
for step in range(1, 200_001):
    loss = (weights[0].new_ones(2, 4) @ weights[0] + weights[1]).sum()
    if step % 2:
        grads = torch.autograd.grad(loss, weights)
    else:
        loss.backward()
        grads = [w.grad for w in weights]
    with torch.no_grad():
        {update}
    for w in weights:
        w.grad = None
    if step == 150_000:
        weights[0].new_ones(2, {width}) @ weights[0]  # FAULT
"""


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("update", UPDATES)
def test_late_code_is_reached(tmp_path, weights, update):
    parts = {"weights": WEIGHTS[weights], "update": UPDATES[update]}
    report = run(tmp_path, JOB.format(width=4, **parts), head="")
    assert (report.findings, report.steps, report.coverage["total_steps"]) == ([], 20, 200_000)
    assert "at step 150,000" in fault(run(tmp_path, JOB.format(width=5, **parts), head=""))


def test_accumulated_passes_are_one_step():
    def job():
        model = nn.Linear(4, 4).cuda()
        for turn in range(1, 13):
            model(torch.ones(2, 4).cuda()).sum().backward()
            if turn % 4 == 0:
                for weight in model.parameters():
                    weight.data.sub_(weight.grad)
                model.zero_grad()

    assert clean(job).steps == 3


def test_other_writes_are_no_steps():
    def job():
        table, total = nn.Embedding(8, 4, max_norm=1.0).cuda(), torch.zeros(8, 4).cuda()
        for _ in range(5):
            table(torch.arange(3).cuda()).sum().backward()
            total += table.weight.grad.square_()

    assert clean(job).steps == 0


def test_a_write_beside_an_optimizer_is_no_step():
    def job():
        model = nn.Linear(4, 4).cuda()
        model(torch.ones(2, 4).cuda()).sum().backward()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.ones(2, 4).cuda()).sum().backward()
            model.weight.data.mul_(0.99)
            optimizer.step()

    assert clean(job).steps == 5
