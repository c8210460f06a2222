"""Replayed calls of modules, beside the same job with every call traced, and beside real torch."""

import gc
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from shapespec import dry_run
from shapespec.run.torch.replay.calls import Calls
from shapespec.run.torch.replay.effects import Effects

STEPS, LATE = 70, 60
SETTINGS = SimpleNamespace(width=8)


@pytest.fixture
def replays(monkeypatch):
    seen, repeat = [], Effects.repeat
    monkeypatch.setattr(Effects, "repeat", lambda *a: (seen.append(a[0]), repeat(*a))[1])
    return seen


def run(job, **options):
    return dry_run(job, steps=STEPS, late=False, **options)


def stack(width=8):
    return nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(width, width), nn.Tanh())))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.unused = nn.Embedding(50, 32), nn.Linear(2, 2)
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)

    def forward(self, ids):
        return F.linear(self.layers(self.embed(ids)), self.embed.weight)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.first, self.second = stack(), nn.Linear(8, 3), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.body(x)
        return {"policy": self.first(hidden).softmax(-1), "rest": (self.second(hidden), None)}


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = stack()

    def forward(self, x):
        chances = (x + self.body(x)).softmax(-1)
        return {"policy": chances, "rest": (chances.argmax(-1), None)}


def cnn():
    parts = (nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.ReLU(inplace=True), nn.Dropout())
    return nn.Sequential(*parts, nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), stack(6))


MODELS = {
    "language": (Language, lambda: torch.randint(50, (4, 9)), lambda y: y),
    "cnn": (cnn, lambda: torch.randn(4, 3, 8), lambda y: y),
    "policy": (Policy, lambda: torch.randn(4, 8), lambda y: y["policy"]),
    "heads": (Heads, lambda: torch.randn(4, 8), lambda y: y["policy"]),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", MODELS)
def test_a_replayed_call_leaves_what_a_traced_one_does(name, device, replays, monkeypatch):
    build, batch, pick = MODELS[name]

    def job(device=device):
        model = build().to(device)
        model.register_buffer("ballast", torch.empty(1 << 24, device=device))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(STEPS):
            optimizer.zero_grad()
            with torch.autocast("cuda", enabled=device == "cuda"):
                result = pick(model(batch().to(device)))
            in_use = torch.cuda.memory_allocated() if device == "cuda" else None
            result.float().mean().backward()
            optimizer.step()
        grads = [p.grad for p in model.parameters()]
        counts = [int(b) for b in model.buffers() if not b.is_floating_point()]
        layouts = [g is not None and (g.shape, g.stride(), g.dtype) for g in grads]
        left.append((layouts, counts, result.shape, result.dtype, in_use))

    left = []
    replayed = run(job)
    assert len(replays) >= 20
    monkeypatch.setattr(Calls, "_is_allowed", lambda _: False)
    traced = run(job)
    job("cpu")
    assert left[0] == left[1] and left[0][:3] == left[2][:3]
    assert replayed.status == "ok" and replayed.findings == traced.findings
    assert replayed.peak_bytes == pytest.approx(traced.peak_bytes, abs=8192 * (device == "cpu"))
    assert replayed.details["cost"] == traced.details["cost"]


class Odd(nn.Module):
    """It gives a result of the wrong width once `is_due` says so."""

    def __init__(self, is_due):
        super().__init__()
        self.body, self.is_due = stack(), is_due
        self.calls, self.log, self.options = 0, [], {"late": False}
        self.config = SimpleNamespace(inner=SimpleNamespace(late=False))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        return self.body(x)[:, : 7 if self.is_due(self, x) else 8] * 2


def counts(module, x):
    module.calls += 1
    return module.calls > LATE


def logs(module, x):
    module.log.append(1)
    return len(module.log) > LATE


def counts_in_a_buffer(module, x):
    module.count += 1
    return module.count > LATE


def reading(items):
    return lambda module, x: next(items) >= LATE


def counting_in_a_cell():
    calls = 0

    def is_due(module, x):
        nonlocal calls
        calls += 1
        return calls > LATE

    return is_due


def drawing(draw):
    """The first number below the mark comes after the calls that are watched."""
    seed = next(s for s in range(9999) if STEPS - 1 > first_low(draw, s) >= LATE - 8)
    random.seed(seed), np.random.seed(seed)
    return lambda module, x: draw() < 0.02


def first_low(draw, seed):
    random.seed(seed), np.random.seed(seed)
    return next(n for n in range(9999) if draw() < 0.02)


def nothing(model):
    pass


# What decides, and what the loop does at the late step.
HIDDEN = {
    "a counter": (lambda: counts, nothing),
    "a list": (lambda: logs, nothing),
    "a buffer": (lambda: counts_in_a_buffer, nothing),
    "an iterator": (lambda: reading(iter(range(999))), nothing),
    "a closure": (counting_in_a_cell, nothing),
    "Python's generator": (lambda: drawing(random.random), nothing),
    "NumPy's generator": (lambda: drawing(np.random.rand), nothing),
    "an input's values": (lambda: lambda m, x: bool(x.max() >= LATE), nothing),
    "an attribute": (lambda: lambda m, x: m.calls, lambda m: setattr(m, "calls", 1)),
    "a new attribute": (lambda: lambda m, x: hasattr(m, "new"), lambda m: setattr(m, "new", 1)),
    "an item": (lambda: lambda m, x: m.options["late"], lambda m: m.options.update(late=True)),
    "a nested setting": (
        lambda: lambda m, x: m.config.inner.late,
        lambda m: setattr(m.config.inner, "late", True),
    ),
    "a global": (lambda: lambda m, x: SETTINGS.width != 8, lambda m: setattr(SETTINGS, "width", 7)),
    "a child's mode": (lambda: lambda m, x: not m.body[2].training, lambda m: m.body[2].eval()),
    "a new layer": (lambda: lambda m, x: False, lambda m: m.body.append(nn.AvgPool1d(2))),
    "a hook": (
        lambda: lambda m, x: False,
        lambda m: m.body[6].register_forward_hook(lambda _, __, y: y[:, :7]),
    ),
    "a weight's dtype": (lambda: lambda m, x: False, lambda m: m.body[2].double()),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_replay_hides_no_python(name, monkeypatch):
    make, change = HIDDEN[name]

    def job(device="cuda"):
        monkeypatch.setattr(SETTINGS, "width", 8)
        model = Odd(make()).to(device)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(STEPS):
            reached.append(step)
            if step == LATE:
                change(model)
            result = model(torch.full((2, 8), float(step), device=device))
            (result @ torch.ones(8, device=device)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    reached = []
    with pytest.raises(RuntimeError):
        job("cpu")
    real = reached[-1]
    assert run(job).status == "failed"
    assert reached[-1] == real >= LATE - 8


def train(model, each_step, device="cuda"):
    optimizer = torch.optim.SGD(model.to(device).parameters())
    for step in range(STEPS):
        each_step(model, step, device).backward()
        optimizer.step()
        optimizer.zero_grad()


def bad_id(model, step, device):
    return model(torch.full((4, 9), 50 if step == LATE else step % 50, device=device)).sum()


def overwritten(pick):
    def each_step(model, step, device):
        x = torch.ones(2, 8, device=device)
        result = model(x)
        if step == LATE:
            with torch.no_grad():
                pick(model, x, result).mul_(2)
        return result.sum()

    return each_step


def twice(model, step, device):
    loss = model(torch.ones(2, 8, device=device)).sum()
    if step == LATE:
        loss.backward()
    return loss


def frozen(model, step, device):
    model.requires_grad_(step < LATE)
    return model(torch.ones(2, 8, device=device)).sum()


@pytest.mark.parametrize(
    ("build", "each_step"),
    [
        (Language, bad_id),
        (stack, overwritten(lambda model, x, result: x)),
        (stack, overwritten(lambda model, x, result: result)),
        (stack, overwritten(lambda model, x, result: model[2].weight)),
        (stack, twice),
        (stack, frozen),
    ],
)
def test_a_fault_after_replayed_calls_is_found(build, each_step, replays):
    with pytest.raises((RuntimeError, IndexError)):
        train(build(), each_step, "cpu")
    report = run(lambda: train(build(), each_step))
    assert replays and report.status == "failed" and report.details["steps"] == LATE


def penalised(model, step, device):
    x = torch.ones(2, 8, device=device, requires_grad=True)
    loss = model(x).sum()
    if step >= LATE:
        return torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    return loss


def retained(model, step, device):
    loss = model(torch.ones(2, 8, device=device)).sum()
    if step >= LATE:
        loss.backward(retain_graph=True)
    return loss


def sampled(model, step, device):
    result = model(torch.randn(4, 8, device=device))
    assert abs(result["policy"].sum().item() - 4) < 1e-3
    if not result["rest"][0].is_floating_point():
        assert result["rest"][0].tolist() == result["policy"].argmax(-1).tolist()
    return result["policy"].sum() + result["rest"][0].sum()


def checkpointed(model, step, device):
    x = torch.ones(2, 8, device=device, requires_grad=True)
    return (checkpoint(model, x, use_reentrant=False) if step >= LATE else model(x)).sum()


@pytest.mark.parametrize(
    ("build", "each_step"),
    [
        (stack, overwritten(lambda model, x, result: model[2].bias)),
        (stack, penalised),
        (stack, retained),
        (stack, checkpointed),
        (Heads, sampled),
        (Policy, sampled),
    ],
)
def test_correct_uses_of_a_replayed_call_pass(build, each_step, replays):
    train(build(), each_step, "cpu")
    report = run(lambda: train(build(), each_step))
    assert replays and not [f for f in report.findings if f.severity == "error"]
    assert report.details["steps"] == STEPS


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = stack()

    def forward(self, x, legal):
        return self.body(x).masked_fill(~legal, -1e9).softmax(-1)


def test_draws_agree_with_each_new_input(replays):
    def each_step(model, step, device):
        legal = F.one_hot(torch.tensor([step % 8], device=device), 8).bool()
        chances = model(torch.randn(1, 8, device=device), legal)
        assert chances.argmax().item() == step % 8
        return chances.sum()

    report = run(lambda: train(Masked(), each_step))
    assert replays and report.status == "ok" and not any("again" in a for a in report.assumptions)


@pytest.mark.parametrize("effect", [print, lambda _: time.time()])
def test_a_call_with_an_outside_effect_always_runs(effect, replays):
    def job():
        model = Odd(lambda module, x: not effect("") and False).cuda()
        with torch.no_grad():
            for _ in range(STEPS):
                model(torch.ones(2, 8, device="cuda"))

    run(job)
    assert replays and {each.costs.ops for each in replays} == {12}  # the inner stack's


@pytest.mark.parametrize("has_cycle", [False, True])
def test_a_replayed_model_can_be_freed(has_cycle, replays):
    def job():
        model = stack().cuda()
        vars(model)["itself"] = model if has_cycle else None
        with torch.no_grad():
            for _ in range(20):
                model(torch.ones(2, 8, device="cuda"))
        del model
        if has_cycle:
            gc.collect()
        assert torch.cuda.memory_allocated() == 0

    assert run(job).status == "ok" and replays


class Tagging(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.body, self.change = stack(), change

    def forward(self, x, notes):
        result = self.body(x)
        self.change(result, notes)
        return result


@pytest.mark.parametrize(
    ("change", "check"),
    [
        (lambda result, notes: notes.append(result), lambda result, notes: notes[1]),
        (lambda result, notes: notes.__setitem__(0, 7), lambda result, notes: 1 / notes[0]),
        (lambda result, notes: setattr(result, "tag", 1), lambda result, notes: result.tag),
    ],
)
def test_a_call_may_change_its_arguments_or_tag_its_result(change, check):
    def each_step(model, step, device):
        result = model(torch.ones(2, 8, device=device), notes := [0])
        check(result, notes)
        return result.sum()

    assert run(lambda: train(Tagging(change), each_step)).status == "ok"


@pytest.mark.parametrize("first", [0, 7, LATE])
def test_two_calls_under_autocast_share_the_casts_of_the_weights(first, monkeypatch):
    def each_step(model, step, device):
        x = torch.ones(4096, 256, device=device)
        with torch.autocast("cuda"):
            return sum(model(x).sum() for _ in range(1 + (step >= first)))

    replayed = run(lambda: train(stack(256), each_step))
    monkeypatch.setattr(Calls, "_is_allowed", lambda _: False)
    traced = run(lambda: train(stack(256), each_step))
    assert replayed.peak_bytes == pytest.approx(traced.peak_bytes, rel=0.001)


def test_a_result_of_a_library_s_output_class_is_replayed(replays):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    seen = []

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = stack(), stack()

        def forward(self, x):
            return outputs.BaseModelOutput(self.second(self.first(x)))

    def job():
        model = Encoder().cuda()
        with torch.no_grad():
            for _ in range(30):
                result = model(torch.ones(2, 8).cuda())
                seen.append(
                    (type(result), result[0] is result.last_hidden_state, result.attentions)
                )
        seen.append(id(model))

    assert run(job).status == "ok" and seen.pop() == replays[-1].module_id
    assert set(seen) == {(outputs.BaseModelOutput, True, None)}
