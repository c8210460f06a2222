"""Leaks, mixed samples and scrambled axes: each fault on its line, and its neighbours quiet."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shapespec import dry_run
from shapespec.run.axes.marks import Dependence
from shapespec.run.axes.safety import never_failing
from tests.run.torch.helpers import clean, only_finding, source_of

B, T, C, V = 4, 16, 32, 48
pytestmark = pytest.mark.usefixtures("faults_in_axes_raise")


def linear(x, width=C):
    return nn.Linear(x.shape[-1], width).cuda()(x)


def heads(x):
    return linear(x).view(len(x), -1, 4, C // 4).transpose(1, 2)


def attend(x, mask=None, **options):
    out = F.scaled_dot_product_attention(heads(x), heads(x), heads(x), mask, **options)  # fused
    return out.transpose(1, 2).flatten(2)


def by_hand(x, visible, axis=-1):
    scores = (linear(x) @ linear(x).mT).masked_fill(~visible, -torch.inf)
    return scores.softmax(axis) @ linear(x)  # by hand


def triangle(shift=0):
    return torch.ones(T, T, dtype=torch.bool, device="cuda").tril(shift)


def convolve(x, padding, kernel=3):
    y = nn.Conv1d(C, C, kernel, padding=padding).cuda()(x.mT)  # convolution
    return y[..., :T].mT


def masked_kernel(x):
    layer = nn.Conv1d(C, C, 3, padding=1).cuda()
    layer.weight.data *= torch.tensor([1.0, 1, 0]).cuda()
    return layer(x.mT).mT


def written_in_place(x, shift):
    y = torch.zeros_like(x)
    y[:, max(shift, 0) : T + min(shift, 0)] += x[:, max(-shift, 0) : T - max(shift, 0)]  # written
    return y


def recur(x, **options):
    return nn.LSTM(x.shape[-1], C, **options).cuda()(x)[0]  # recurrence


def language_model(body, loss=None):
    def job():
        text = torch.randint(V, (B, T + 1)).cuda()
        x = nn.Embedding(V, C).cuda()(text[:, :-1])
        logits, labels = linear(body(x), V), text[:, 1:]
        (loss or flat_loss)(logits, labels).backward()

    return job


def flat_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def gathered_loss(logits, labels):
    return -logits.log_softmax(-1).gather(-1, labels[..., None]).mean()


def one_hot_loss(logits, labels):
    return -(logits.log_softmax(-1) * F.one_hot(labels, V)).sum(-1).mean()


def answer_loss(logits, labels):
    each = F.cross_entropy(logits.mT, labels, reduction="none")
    return (each * (torch.arange(T).cuda() >= 5)).sum()


def prefix(length):
    return triangle() | (torch.arange(T).cuda() < length)


def autoencoder(x):
    return attend(x + linear(attend(x).mean(1))[:, None], is_causal=True)


LEAKS = {
    "no mask": (attend, None, "# fused"),
    "gathered": (attend, gathered_loss, "# fused"),
    "one-hot": (attend, one_hot_loss, "# fused"),
    "second layer": (lambda x: by_hand(attend(x, triangle()), triangle(1)), None, "# by hand"),
    "softmax over queries": (lambda x: by_hand(x, triangle(), -2), None, "# by hand"),
    "long prefix": (lambda x: attend(x, prefix(7)), answer_loss, "# fused"),
    "padded convolution": (lambda x: convolve(x, 1), None, "# convolution"),
    "group norm": (lambda x: F.group_norm(x.mT, 4).mT, None, "group_norm"),
    "mean over time": (lambda x: x - x.mean(1, keepdim=True), None, "x.mean"),
    "both ways": (lambda x: recur(x, batch_first=True, bidirectional=True), None, "# recurrence"),
    "roll": (lambda x: x + x.roll(-1, 1), None, "roll"),
    "written": (lambda x: written_in_place(x, -1), None, "# written"),
}
CAUSAL = {
    "fused": (lambda x: attend(x, is_causal=True), None),
    "by hand": (lambda x: by_hand(x, triangle()), one_hot_loss),
    "prefix": (lambda x: attend(x, prefix(6)), answer_loss),
    "unknown mask": (lambda x: attend(x, linear(x, T)[:, None] > 0), None),
    "chomped convolution": (lambda x: convolve(x, 2), gathered_loss),
    "masked kernel": (masked_kernel, None),
    "one way": (lambda x: recur(x, batch_first=True), None),
    "time first": (lambda x: recur(x.transpose(0, 1)).transpose(0, 1), None),
    "written": (lambda x: written_in_place(x, 1), None),
    "no rule": (lambda x: torch.fft.irfft(torch.fft.rfft(x, dim=1), dim=1), None),
    "autoencoder": (autoencoder, None),
    "windows": (lambda x: attend(x.view(T, B, C), is_causal=True).view(B, T, C), None),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_found_where_it_crosses_over(name):
    body, loss, text = LEAKS[name]
    finding = only_finding(language_model(body, loss))
    assert finding.code == "future-leak" and text in source_of(finding)


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_model_is_quiet(name):
    clean(language_model(*CAUSAL[name]))


def test_a_forecast_that_reads_its_target():
    def job(both_ways):
        series = torch.randn(B, T + 1, 3).cuda()
        states = recur(series[:, :-1], batch_first=True, bidirectional=both_ways)
        F.mse_loss(linear(states, 3), series[:, 1:]).backward()

    assert only_finding(lambda: job(True)).code == "future-leak"
    clean(lambda: job(False))


def test_a_long_context_and_a_large_vocabulary():
    def job():
        text = torch.randint(200_000, (8, 65_537)).cuda()
        x = attend(nn.Embedding(200_000, C).cuda()(text[:, :-1]))
        flat_loss(linear(x, 200_000), text[:, 1:]).backward()

    assert only_finding(job, max_memory="100TiB").code == "future-leak"


def test_packed_documents():
    def job(is_masked):
        lengths = [[5, 11], [9, 7], [3, 13], [16]]
        places = torch.stack([torch.cat([*map(torch.arange, row)]) for row in lengths]).cuda()
        documents = (places == 0).cumsum(1)
        mask = triangle() & ((documents[:, :, None] == documents[:, None]) | (not is_masked))
        language_model(lambda x: attend(x + nn.Embedding(T, C).cuda()(places), mask[:, None]))()

    finding = only_finding(lambda: job(False))
    assert finding.code == "mixed-samples" and "# fused" in source_of(finding)
    clean(lambda: job(True))


def classifier(body, shape=(T, C), *, loader=True, size=B):
    def job():
        x, y = torch.randn(size, *shape), torch.randint(5, (size,))
        if loader:
            x, y = next(iter(DataLoader(TensorDataset(x, y), size, shuffle=True)))
        F.cross_entropy(linear(body(x.cuda()), 5), y.cuda()).backward()

    return job


def encoder(x, **options):
    return nn.TransformerEncoderLayer(C, 4, C, **options).cuda()(x)  # encoder


def last_states(x):
    return nn.GRU(C, C, batch_first=True, bidirectional=True).cuda()(x)[1]


def image(x):
    return nn.Conv2d(3, 8, 3).cuda()(x).mean((2, 3))


def relative_shift(x):
    scores = F.pad(linear(x, 2 * T - 1), (1, 0)).view(B, 2 * T, T)[:, 1:].view(B, T, -1)[..., :T]
    return (scores.softmax(-1) @ linear(x)).mean(1)


def all_pairs(x):
    pairs = torch.cat([x.repeat(B, 1), x.repeat_interleave(B, 0)], 1)
    return linear(pairs).view(B, B, C).mean(1)


def split_by_view(x):
    q, k, v = (linear(x).view(B, 4, T, -1) for _ in range(3))  # split
    return F.scaled_dot_product_attention(q, k, v).mean((1, 2))


def from_state(x, state):
    return nn.GRU(C, C, 2, batch_first=True).cuda()(x, state)[0][:, -1]


def channels_by_reshape(x):
    y = linear(x, 6).view(B, T, 2, 3).transpose(1, 2).reshape(B, 2, 3, T)  # channels
    return nn.Conv1d(6, 8, 1).cuda()(y.flatten(1, 2)).mean(2)


MIXED, SCRAMBLED = "mixed-samples", "scrambled-axes"
FAULTS = {
    "recurrence": (classifier(lambda x: recur(x)[:, -1]), MIXED, "# recurrence"),
    "no loader": (classifier(lambda x: recur(x)[:, -1], loader=False), MIXED, "# recurrence"),
    "equal sizes": (classifier(lambda x: recur(x)[:, -1], size=T), MIXED, "# recurrence"),
    "encoder": (classifier(lambda x: encoder(x).mean(1)), MIXED, "# encoder"),
    "language model": (language_model(recur), MIXED, "# recurrence"),
    "softmax": (classifier(lambda x: linear(x).softmax(0), (C,)), MIXED, "softmax"),
    "normalize": (classifier(lambda x: F.normalize(linear(x), dim=0), (C,)), MIXED, "normalize"),
    "layer norm": (classifier(lambda x: F.layer_norm(linear(x), (B, C)), (C,)), MIXED, "layer_n"),
    "states": (classifier(lambda x: last_states(x).view(B, -1)), MIXED, "view"),
    "time first": (classifier(lambda x: recur(x.view(T, B, C))[-1]), MIXED, "view"),
    "first state": (
        classifier(lambda x: from_state(x, linear(x[:, 0], 2 * C).view(2, B, C))),
        MIXED,
        "view",
    ),
    "channels": (classifier(channels_by_reshape), SCRAMBLED, "# channels"),
    "heads": (classifier(split_by_view), SCRAMBLED, "# split"),
    "image": (classifier(lambda x: image(x.view(B, 3, 8, 8)), (8, 8, 3)), SCRAMBLED, "view"),
    "divisible": (classifier(lambda x: image(x.view(B, 3, 6, 6)), (6, 6, 3)), SCRAMBLED, "view"),
    "tokens": (
        classifier(lambda x: linear(nn.Conv1d(T, 8, 1).cuda()(x).view(B, C, 8)).mean(1)),
        SCRAMBLED,
        "view",
    ),
    "classes": (
        language_model(linear, lambda logits, y: F.cross_entropy(logits.view(B, V, T), y)),
        SCRAMBLED,
        "view",
    ),
    "labels": (
        language_model(linear, lambda logits, y: flat_loss(logits.transpose(0, 1), y)),
        SCRAMBLED,
        "flatten",
    ),
    "repeat": (
        classifier(
            lambda x: (linear(x).flatten(0, 1) + x[:, 0].repeat(T, 1)).view(B, T, C).mean(1),
        ),
        SCRAMBLED,
        "repeat",
    ),
}
FINE = {
    "batch first": classifier(lambda x: encoder(x, batch_first=True).mean(1)),
    "time first": classifier(lambda x: encoder(x.transpose(0, 1)).mean(0), size=C // 4),
    "batch norm": classifier(lambda x: nn.BatchNorm1d(C).cuda()(linear(x)), (C,)),
    "by hand": classifier(lambda x: (y := linear(x)) / y.std(0) - y.mean(0), (C,)),
    "mixup": classifier(lambda x: 0.3 * x + 0.7 * x[torch.randperm(B)], (C,)),
    "contrastive": classifier(lambda x: (linear(x) @ linear(x).T).log_softmax(0), (C,)),
    "graph": classifier(lambda x: by_hand(x, torch.eye(B).cuda().roll(1, 0) < 1), (C,)),
    "states": classifier(lambda x: last_states(x).transpose(0, 1).flatten(1)),
    "flatten": classifier(lambda x: linear(x).flatten(1)),
    "stacked frames": classifier(lambda x: linear(linear(x, 4).view(B, 4, T)).mean(1)),
    "pixel shuffle": classifier(lambda x: image(F.pixel_shuffle(x, 2)), (12, 4, 4)),
    "relative shift": classifier(relative_shift),
    "correlation": classifier(
        lambda x: linear(x) + F.cosine_similarity(linear(x), linear(x), dim=0), (C,)
    ),
    "all pairs": classifier(all_pairs, (C,)),
    "there and back": classifier(lambda x: linear(x).view(B, C, T).relu().view(B, T, C).mean(1)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_axis_is_found_on_its_line(name):
    job, code, text = FAULTS[name]
    finding = only_finding(job)
    assert finding.code == code and text in source_of(finding)


@pytest.mark.parametrize("name", FINE)
def test_what_mixes_or_reshapes_on_purpose_is_quiet(name):
    clean(FINE[name])


def test_a_loader_that_hands_out_steps_of_time():
    def job():
        text = torch.randint(V, (T + 1, B))
        x, y = next(iter(DataLoader(TensorDataset(text[:-1], text[1:]), T)))
        flat_loss(linear(recur(nn.Embedding(V, C).cuda()(x.cuda())), V), y.cuda()).backward()

    clean(job)


def test_a_mask_of_an_earlier_pass_is_no_input():
    def job():
        bias = torch.zeros(B, B).cuda()
        for _ in range(2):
            x = linear(torch.randn(B, T, C).cuda()).view(T, B, C)
            linear((x @ x.mT + bias).softmax(-1) @ x).sum().backward()

    clean(job)


def test_findings_name_the_batch_and_the_time():
    assert "[B, 4, T, 8]" in only_finding(language_model(attend)).notes[1]


def test_a_model_that_is_built_later_is_followed_too():
    def job():
        for _ in range(8):
            language_model(linear)()
        language_model(attend)()

    assert only_finding(job).code == "future-leak"


def test_an_error_in_the_analysis_leaves_the_job_alone(monkeypatch):
    monkeypatch.setattr(never_failing, "raises", False)
    monkeypatch.setattr(Dependence, "follow", lambda *_: 1 / 0)
    report = dry_run(language_model(attend))
    assert (report.status, report.findings) == ("ok", [])
