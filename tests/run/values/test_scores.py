"""Drawn values say nothing of how good the model gets, so no job stops for want of quality."""

import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shapespec import dry_run
from tests.run.torch.helpers import clean, only_finding

X, Y = torch.linspace(-1, 1, 96 * 4).view(96, 4), torch.arange(96) * 7 % 10


def model(width=10):
    return nn.Linear(4, width).cuda()


def host_accuracy(net):
    return float(np.mean(net(X.cuda()).argmax(1).cpu().numpy() == Y.numpy()))


def counted_accuracy(net):
    batches = zip(X.cuda().split(8), Y.cuda().split(8), strict=True)
    return sum((net(x).argmax(1) == y).sum().item() for x, y in batches) / len(X)


# Each is higher for a better model.
SCORES = {
    "tensor": lambda net: (net(X.cuda()).argmax(1) == Y.cuda()).float().mean(),
    "counted": counted_accuracy,
    "cross entropy": lambda net: 1 - float(F.cross_entropy(net(X.cuda()), Y.cuda()).detach()),
    "by hand": lambda net: (
        1 - ((net(X.cuda())[:, :1] * 0 + model(1)(X.cuda()) - X[:, :1].cuda()) ** 2).mean().item()
    ),
    "binary": lambda _: ((model(1)(X.cuda())[:, 0] > 0) == (Y > 4).cuda()).float().mean().item(),
    "large": lambda _: 1 - F.cross_entropy(model(50_000)(X.cuda()), Y.cuda()).item(),
}


def by_assert(score):
    assert score > 0.97


def by_exit(score):
    is_bad = not score > 0.97
    if is_bad:
        sys.exit("not good enough")


def by_raise(score):
    if score <= 0.97:
        raise RuntimeError(f"only {score}")


@pytest.mark.parametrize("check", [by_assert, by_exit, by_raise])
@pytest.mark.parametrize("name", [*SCORES, "host"])
def test_a_check_of_quality_is_passed_and_listed(name, check):
    def job():
        labels = Y
        check(SCORES.get(name, host_accuracy)(model()))
        torch.zeros(2) + torch.zeros(len(labels))

    report = dry_run(job)
    assert [finding.code for finding in report.findings] == ["shape-mismatch"], str(report)
    assert any("started again" in text for text in report.assumptions)


@pytest.mark.parametrize("name", SCORES)
def test_early_stopping_does_not_stop(name):
    def job():
        net, best, waited = model(), None, 0
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(100):
            net(X.cuda()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            score = SCORES[name](net)
            best, waited = (score, 0) if best is None or score > best else (best, waited + 1)
            if waited == 2:
                break

    report = clean(job)
    assert report.steps == 20 and any("improves" in text for text in report.assumptions)


def test_what_only_a_good_score_sets_is_there():
    def job():
        if counted_accuracy(model()) > 0.9:
            state = {}
        print(state)

    clean(job)


def test_several_checks_in_a_row():
    def job():
        reward = model(1)(X.cuda()).mean()
        assert reward > 195
        assert model(1)(X.cuda()).mean().item() < -50
        net = model()
        torch.testing.assert_close(net(X.cuda()), net(X.cuda()))

    clean(job)


def never_true():
    assert model()(X.cuda()).softmax(1)[0].sum().item() > 1.5


def about_a_shape():
    logits = model()(X.cuda())
    print(logits.mean().item())
    assert logits.shape[1] == 3


def about_routing():
    assert model()(X.cuda()).argmax(1).bincount().max().item() <= 5


def a_typo():
    print({"loss": model()(X.cuda()).mean().item()}["lsos"])


@pytest.mark.parametrize("job", [never_true, about_a_shape, about_routing, a_typo])
def test_other_stops_are_the_job_s_own(job):
    finding = only_finding(job)
    assert (finding.severity, finding.code) == ("error", "exception")


def test_a_check_that_follows_the_draws_and_that_none_passes_is_inconclusive():
    def job():
        score = model()(X.cuda()).mean().item()
        assert 41.9 < score < 42

    assert only_finding(job).code == "unknown-value"
