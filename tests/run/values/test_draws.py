"""Drawn values agree with each other, and with what real torch makes of the same sources."""

import collections
import json
import math
import pickle
import random
import statistics

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shapespec import InconclusiveError, ShapeDtypeStruct, dry_run, eval_shape
from tests.run.torch.helpers import clean, only_finding, source_of


def output(*shape, device="cuda"):
    """What a model gives."""
    return nn.Linear(4, shape[-1], device=device)(torch.ones(*shape[:-1], 4, device=device))


def passes(job, **options):
    report = dry_run(job, **options)
    assert report.status == "ok", str(report)
    return report


def written_in_place(x):
    x = x.clone()
    x[1:, ::2] *= -2
    x[x > 1] = 0
    return x.t().add_(1).t()


STEPS = {
    "softmax": lambda x: x.softmax(-1),
    "top-k": lambda x: x.scatter(1, x.topk(2).indices, 0.0),
    "sort": lambda x: x.sort(0).values,
    "one-hot": lambda x: F.one_hot(x.argmax(1), 6).float(),
    "mask": lambda x: x * (x > x.mean()),
    "select": lambda x: x + x[x > 0].numel(),
    "count": lambda x: x + x.argmax(1).bincount(minlength=6),
    "nonzero": lambda x: x - x.gt(0.5).nonzero().sum(),
    "unique": lambda x: x * len(x.argmin(1).unique()),
    "read": lambda x: x - x[int(x[:, 0].argmax()), 1].item(),
    "in place": written_in_place,
    "product": lambda x: x @ (x.T @ x > 0).float() / 8,
    "host": lambda x: torch.from_numpy(x.cpu().numpy()[::-1].copy()).to(x.device),
    "half": lambda x: x.bfloat16().float(),
}


@settings(max_examples=30)
@given(st.lists(st.sampled_from(list(STEPS)), max_size=5), st.sampled_from(["cpu", "cuda"]))
def test_what_is_drawn_is_what_real_torch_computes(names, device):
    def compute(x):
        for name in names:
            x = STEPS[name](x)
        return x

    seen = []

    def job():
        source = output(8, 6, device=device).detach()
        seen.extend([compute(source).tolist(), source.tolist()])  # the source is read last

    passes(job)
    torch.testing.assert_close(torch.tensor(seen[0]), compute(torch.tensor(seen[1])))


def test_facts_hold_through_every_kind_of_read():
    def job():
        probabilities = output(64, 8).softmax(-1)
        chosen = probabilities.topk(3).indices
        assert all(len(set(row)) == 3 for row in chosen.tolist())
        assert chosen.flatten().bincount(minlength=8).sum().item() == 192
        assert torch.histc(chosen.int().flatten(), bins=8, min=0, max=7).sum() == 192
        assert np.allclose(probabilities.detach().cpu().numpy().sum(1), 1)
        mask = output(64, 2) > 0
        assert int(mask.sum()) == len(output(64, 2)[mask]) == len(mask.nonzero())
        assert not output(8, 8).log().isnan().any() and not output(4096, 4096).isnan().any()
        assert torch.isfinite(output(4096, 4096)).all() and math.isfinite(output(3).sqrt().sum())

    assert any("drawn at random" in text for text in passes(job).assumptions)


def test_too_much_to_replay_stays_in_its_range():
    def job():
        logits = output(4096, 50_000)
        assert all(len(set(row)) == 4 for row in logits.topk(4).indices[:9].tolist())
        assert min(ids := logits.argmax(1).tolist()) >= 0 and max(ids) < 50_000
        assert F.cross_entropy(logits, torch.zeros(4096, dtype=torch.long).cuda()) > 0
        assert logits[-1].softmax(0).sum().item() == pytest.approx(1, abs=1e-3)
        assert logits.log_softmax(1)[7].max() < 0

    passes(job)


def test_data_that_is_overwritten_later_counts_as_it_was():
    def job():
        for device in ("cpu", "cuda"):
            offset = torch.zeros(5, device=device)
            shifted = output(5, device=device).sigmoid() + offset
            offset += 100
            assert shifted.max().item() <= 1

    clean(job)


def test_a_long_record_is_cut_and_counts_stay_right():
    def job():
        total, count = 0, 0
        for _ in range(250):
            total, count = total + output(4).mean(), count + (output(4) > 0).sum()
            count = count - (count - count).abs()
        assert math.isfinite(total.item()) and 400 < count.item() < 600

    passes(job)


def test_the_same_job_gives_the_same_draws_and_lists_them_by_line():
    seen = []

    def job():
        seen.append(output(16, 9).argmax(1).tolist())
        seen.append(torch.multinomial(output(16, 9).softmax(1), 1).tolist())

    first, second = clean(job), clean(job)
    assert seen[:2] == seen[2:] and first.assumptions == second.assumptions
    line = job.__code__.co_firstlineno + 1
    assert first.assumptions[0].endswith(
        f":{line}: .tolist() needed unknown values, which were drawn at random"
    )


def test_what_is_read_is_plain_python():
    def job():
        numbers = [output(1).item(), output(4).argmax().item(), output(2).tolist()]
        assert [*map(type, numbers)] == [float, int, list] and json.dumps(numbers)
        assert b"shapespec" not in pickle.dumps([numbers, output(3).detach().cpu().numpy()])

    clean(job)


def test_python_that_relies_on_variety():
    def job():
        groups = collections.defaultdict(list)
        for row, choice in enumerate(output(256, 3).argmax(1).tolist()):
            groups[choice].append(row)
        assert all(groups[choice] for choice in range(3))
        losses = output(64, 1)[:, 0].tolist()
        assert sum(loss > statistics.median(losses) for loss in losses) == 32
        top, negatives = output(100).topk(10).indices.tolist(), set()
        while len(negatives) < 3:
            negatives.add(random.choice(top))

    clean(job)


def by_int(vocabulary, end):
    tokens = [0]
    while tokens[-1] != end:
        tokens.append(int(output(vocabulary).argmax()))


def by_sampling(vocabulary, end):
    while torch.multinomial(output(1, vocabulary).softmax(-1), 1).item() != end:
        pass


def in_a_batch(vocabulary, end):
    done = torch.zeros(4, dtype=torch.bool).cuda()
    while not done.all():
        done |= output(4, vocabulary).argmax(-1) == end


def until_converged(vocabulary, end):
    while not output(20).abs().max() < 0.01:
        pass


@pytest.mark.parametrize("loop", [by_int, by_sampling, in_a_batch, until_converged])
def test_a_loop_that_waits_for_an_output_ends(loop, monkeypatch):
    monkeypatch.setattr("shapespec.run.values.draws._PATIENCE", 20)

    def job():
        loop(20_000, 12_345)
        torch.zeros(2) + torch.zeros(3)

    assert only_finding(job).code == "shape-mismatch"


@pytest.mark.parametrize(("rows", "severity"), [(999, "error"), (1, "warning")])
def test_an_argmax_over_more_classes_than_a_table_has_rows(rows, severity):
    finding = only_finding(lambda: nn.Embedding(79, 2).cuda()(output(rows, 80).argmax(1)))
    assert (finding.code, finding.severity) == ("index-range", severity)
    assert "79" in finding.message and "Embedding" in source_of(finding)


def test_a_class_that_is_masked_out_is_never_picked():
    def job():
        logits = output(999, 8)
        logits[:, 7] = -math.inf
        nn.Embedding(7, 2).cuda()(logits.argmax(1))

    clean(job)


def test_masked_scatter_and_its_gradient():
    def job():
        mask = (torch.arange(12).view(2, 6) > 3).cuda()
        picked = output(2, 6, 3)[mask].sum(-1)
        picked.new_zeros(mask.shape).masked_scatter(mask, picked).sum().backward()
        drawn = output(2, 6) > 0
        picked = output(2, 6)[drawn]
        picked.new_zeros(mask.shape).masked_scatter(drawn, picked).sum().backward()

    clean(job)


@pytest.mark.parametrize(
    "fn", [lambda x: x[x > 0], lambda x: x.nonzero(), lambda x: x[: x.argmax()]]
)
def test_eval_shape_draws_nothing(fn):
    with pytest.raises(InconclusiveError):
        eval_shape(fn, ShapeDtypeStruct((4,), "float32"), backend="torch")


def test_metrics_libraries_just_work():
    metrics = pytest.importorskip("torchmetrics")

    def job():
        labels, logits = torch.arange(64).cuda() % 5, output(64, 5).detach()
        matrix = metrics.ConfusionMatrix("multiclass", num_classes=5).cuda()(logits, labels)
        accuracy = metrics.Accuracy("multiclass", num_classes=5).cuda()(logits, labels)
        assert matrix.sum() == 64 and matrix.trace() / 64 == accuracy
        assert 0 <= metrics.AUROC("multiclass", num_classes=5).cuda()(logits, labels) <= 1

    clean(job)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    ("left", "right", "groups"),
    [
        ((16, 8), (2, 8, 24), 2),
        ((2, 16, 8), (8, 24), 2),
        ((8, 16), (16, 24), 2),
        ((2, 16, 8), (2, 8, 24), None),
        ((16, 8), (2, 8, 24), None),
        ((16, 8), (3, 8, 24), 2),
        ((16, 8), (2, 16, 24), 2),
        ((16, 6), (2, 6, 24), 2),
    ],
)
@pytest.mark.skipif(torch.__version__ < "2.10", reason="it has no CPU kernel to compare with")
def test_a_grouped_matmul_agrees_with_the_real_kernel(left, right, groups, dtype):
    def multiply(device):
        sides = [torch.ones(shape, dtype=dtype, device=device) for shape in (left, right)]
        offsets = groups and torch.tensor([8, 16], dtype=torch.int32, device=device)
        try:
            return torch._grouped_mm(*sides, offs=offsets).shape
        except RuntimeError:
            return None

    seen = []
    dry_run(lambda: seen.append(multiply("cuda")))
    assert seen == [multiply("cpu")]


def test_a_scale_that_starts_positive_is_drawn_positive():
    def job():
        policy = nn.ParameterList(
            [torch.ones(6), nn.init.constant_(nn.Parameter(torch.empty(6)), 0.5)]
        ).cuda()
        for scale in policy:
            torch.distributions.Normal(output(8, 6), scale, validate_args=True).sample().tolist()

    clean(job)
    raw = only_finding(lambda: torch.distributions.Normal(0, output(8, 6), validate_args=True))
    assert raw.severity == "error"
