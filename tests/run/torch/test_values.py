"""Known values stay exact; unknown ones give stand-ins, and never a shape."""

import json
import math
import pickle

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shapespec import dry_run
from tests.run.torch.helpers import clean, computed, only_finding


def test_masks_from_real_data_are_exact():
    def job():
        ids = torch.tensor([[5, 0, 0], [1, 2, 0]]).cuda()
        mask = ids != 0
        assert not mask.all() and mask.sum(1).tolist() == [1, 2]
        assert computed(2, 3, 4)[mask].shape == (3, 4) and len(ids.unique()) == 4
        assert computed(2, 3).masked_select(mask).shape == (3,)
        assert computed(2).repeat_interleave(mask.sum(1)).shape == (3,)
        assert computed(9)[: mask.sum()].shape == (3,)

    assert clean(job).assumptions == []


EDITS = {
    "row": lambda x: x[0].add_(1),
    "column": lambda x: x.T[1].mul_(2),
    "mask": lambda x: x.__setitem__(x > 3, 0),
    "index": lambda x: x.__setitem__([1, 0], x.clone()),
    "transpose": lambda x: x.t_().t_(),
    "axes": lambda x: x.unsqueeze_(0).squeeze_(0),
    "bytes": lambda x: x.view(torch.uint8)[:, 0].fill_(7),
    "out": lambda x: torch.cumsum(x.clone(), 1, out=x),
    "data": lambda x: x.data[1:].neg_(),
}


@settings(max_examples=25)
@given(st.lists(st.sampled_from(list(EDITS)), max_size=6))
def test_writes_reach_every_view(names):
    def run(device):
        base = torch.arange(8, device=device)
        view = base[2:].view(2, 3)
        for name in names:
            EDITS[name](view)
        return base.tolist(), view.tolist()

    seen = []
    clean(lambda: seen.append(run("cuda")))
    assert seen == [run("cpu")]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_unknown_write_makes_every_view_unknown(device):
    def job():
        base = torch.zeros(4, device=device)
        base[1:][0] = computed(device=device).detach()
        base.nonzero()

    assert only_finding(job).code == "unknown-value"


def by_item():
    count = (computed(4) > 0).sum().item()
    torch.zeros(count + 1)


def by_int():
    count = int((computed(4) > 0).sum())
    np.zeros(2 * count)


def by_loop():
    torch.stack([torch.ones(1) for _ in range(computed(4).argmax())])


def through_a_call():
    def crop(source, end):
        return source[:, :end]

    crop(torch.ones(2, 4), computed(4).argmax().item())


def through_a_return():
    def count():
        return int(computed(4).argmax())

    torch.zeros(count())


def through_numpy():
    scores = computed(4).detach().cpu().numpy()
    torch.from_numpy(np.ones((4, 2))[scores > 0])


def through_a_list():
    mask = torch.tensor([score > 0 for score in computed(4).tolist()])
    computed(4)[mask]


def swallowed():
    try:  # noqa: SIM105
        computed(4).nonzero()
    except Exception:
        pass


@pytest.mark.parametrize(
    "job",
    [
        by_item,
        by_int,
        by_loop,
        through_a_call,
        swallowed,
        through_a_return,
        through_numpy,
        through_a_list,
        lambda: computed(4)[np.where(computed(4).detach().cpu().numpy())[0]],
        lambda: nn.functional.interpolate(computed(1, 1, 4), computed(4).argmax().item()),
        lambda: computed(4)[computed(4) > 0],
        lambda: computed(4)[: computed(4).argmax()],
        lambda: torch.arange(computed(4).argmax()),
        lambda: torch.tensor([computed().item()]).nonzero(),
        lambda: torch.from_numpy(computed(3).detach().cpu().numpy() > 0).nonzero(),
        lambda: torch.arange(5)[computed(5).argmax()].nonzero(),
        lambda: computed(4).argmax(0, True).unique(),
    ],
)
def test_a_shape_from_an_unknown_value_is_inconclusive(job):
    report = dry_run(job)
    assert report.status == "inconclusive", str(report)
    assert [(f.severity, f.file) for f in report.findings] == [("warning", __file__)]


def test_logging_and_metrics_get_stand_ins():
    def job():
        loss, guesses = computed().detach(), computed(4, 3).argmax(1)
        history = torch.zeros(2)
        history[0] = loss.item()
        correct = (guesses == torch.arange(4).cuda()).sum().item()
        names = [["a", "b", "c"][index] for index in guesses.tolist()]
        accuracy = float(np.mean(guesses.cpu().numpy() == np.arange(4)))
        json.dumps([math.exp(loss), correct / 4, names, accuracy, round(history.mean().item(), 2)])
        json.dumps(round((guesses.cpu().numpy() == np.arange(4)).mean(), 3))
        assert yaml.safe_dump([loss.item()]) == "- 0.5\n"
        assert b"shapespec" not in pickle.dumps([loss.item(), correct])
        logits = computed(2, 5).detach()
        logits[logits < 0] = -math.inf

    assert len(clean(job).assumptions) >= 5


def test_a_known_size_returned_beside_a_stand_in_is_still_known():
    def evaluate():
        return computed().item(), 7

    def job():
        _, count = evaluate()
        assert torch.zeros(count).shape == (7,)

    clean(job)


def test_guessed_branches_keep_a_healthy_run_going():
    reached = []

    def job():
        loss = computed().detach()
        assert torch.isfinite(loss) and not loss.isnan().any()
        assert loss > 0
        if loss.item() < 100 or not (loss < 5):
            reached.append("either")
        if loss.item() < 1.0:
            raise RuntimeError("collapsed")
        while not (computed(3) > 0).all():
            reached.append("loop")
        if loss.item() < math.inf:
            reached.append("best")

    assert any("branch" in text for text in clean(job).assumptions)
    assert {"loop", "best"} <= set(reached)


def test_an_error_that_a_stand_in_may_have_caused_is_not_the_users():
    def job():
        accuracy = float(computed().detach())
        assert accuracy > 0.9

    def typo():
        metrics = {"loss": computed().item()}
        print(metrics["lsos"])

    assert only_finding(job).code == "unknown-value"
    assert only_finding(typo).code == "exception"


def test_the_branch_that_keeps_the_best_is_checked():
    def job():
        best, loss = 1e9, computed().detach()
        if loss < best:
            best = loss.view(2)

    def decided_by_a_plain_number():
        best, accuracy = 0.9, float(computed().detach())
        if accuracy > best:
            state = {}
        print(state)

    assert only_finding(job).code == "shape-mismatch"
    assert only_finding(decided_by_a_plain_number).code == "unknown-value"


def test_generation_ends_where_a_known_length_says():
    def job():
        embed, tokens = nn.Embedding(9, 9).cuda(), torch.zeros(1, 1, dtype=torch.long).cuda()
        unfinished = torch.ones(1, dtype=torch.long).cuda()
        while unfinished.max() != 0:
            tokens = torch.cat([tokens, embed(tokens)[:, -1:].argmax(-1)], 1)
            unfinished = unfinished & ~((tokens[:, -1] == 8) | (tokens.shape[1] >= 6))
        assert tokens.shape == (1, 6)

    clean(job)
