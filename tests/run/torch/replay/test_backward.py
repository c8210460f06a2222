import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from shapespec import dry_run
from shapespec.run.torch.replay.costs import Costs


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        return F.linear(self.layer(self.embed(x.argmax(1))), self.embed.weight)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 16)

    def forward(self, x):
        first, second = self.lstm(x)[0].chunk(2, -1)
        return torch.cat([first.relu(), second[:, :, :3]], -1).max(-1).values


MODELS = {
    "tied": Tied,
    "recurrent": Recurrent,
    "cnn": lambda: nn.Sequential(
        nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.MaxPool1d(2)
    ),
}


@pytest.fixture
def replays(monkeypatch):
    """The costs of each piece of work that was replayed."""
    seen, repeat = [], Costs.repeat
    monkeypatch.setattr(Costs, "repeat", lambda *a, **k: (seen.append(a[0]), repeat(*a, **k)))
    return seen


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_a_replayed_pass_leaves_what_a_traced_one_does(
    name, micro_batches, device, replays, monkeypatch
):
    def job():
        model = MODELS[name]().to(device)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        x = torch.randn(4, 3, 8, device=device)
        for _ in range(6):
            optimizer.zero_grad()
            for _ in range(micro_batches):
                with torch.autocast("cuda", enabled=device == "cuda"):
                    loss = model(x).float().mean()
                loss.backward()
            optimizer.step()
        grads = [p.grad for p in model.parameters()]
        left.append([g is not None and (g.shape, g.stride(), g.dtype, g.device) for g in grads])
        left.append(torch.cuda.memory_allocated())

    left = []
    replayed = dry_run(job, gpu="a100")
    assert replays or name == "recurrent"
    monkeypatch.setattr(Costs, "would_peak", True)
    traced = dry_run(job, gpu="a100")
    assert left[:2] == left[2:]
    assert replayed.status == "ok" and replayed.findings == traced.findings
    for key in ("memory", "cost", "operations"):
        assert replayed.details[key] == traced.details[key]


def train(at_step_7, device="cuda"):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(device)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(10):
        hidden = model[:2](torch.ones(2, 4, device=device))
        loss = model[2](hidden).sum()
        if step == 7:
            at_step_7(model, hidden, loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def overwrite(model, hidden, loss):
    with torch.no_grad():
        hidden.mul_(2)


def twice(model, hidden, loss):
    loss.backward()


def wrong_hook(model, hidden, loss):
    hidden.register_hook(lambda gradient: gradient[:1])


def wrong_node_hook(model, hidden, loss):
    hidden.grad_fn.register_prehook(lambda gradients: (gradients[0].view(7),))


def wrong_leaf_hook(model, hidden, loss):
    model[0].weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.view(7))


@pytest.mark.parametrize("fault", [overwrite, twice, wrong_hook, wrong_node_hook, wrong_leaf_hook])
def test_a_fault_after_replayed_passes_is_torch_s_own(fault, replays):
    with pytest.raises(RuntimeError) as real:
        train(fault, "cpu")
    (finding,) = dry_run(lambda: train(fault)).findings
    assert replays and str(real.value)[:25] in finding.message


def test_a_late_hook_and_a_retained_gradient_get_real_shapes(replays):
    seen = []
    for ask in (
        lambda model, hidden, loss: hidden.register_hook(seen.append),
        lambda model, hidden, loss: (hidden.retain_grad(), seen.append(hidden)),
    ):

        def job(ask=ask):
            train(ask)
            gradient = seen[-1].grad if seen[-1].requires_grad else seen[-1]
            assert gradient.shape == (2, 4)

        assert dry_run(job).status == "ok"
    assert replays


def test_a_weight_that_is_frozen_after_its_forward_pass_gets_no_gradient(replays):
    def freeze(model, hidden, loss):
        model[0].bias.requires_grad_(False)
        loss.backward(retain_graph=True)
        assert model[0].bias.grad is None and model[0].weight.grad is not None

    train(freeze, "cpu")
    assert dry_run(lambda: train(freeze)).status == "ok" and replays


def test_a_recomputed_forward_pass_runs_at_every_step(replays):
    calls = []

    def job():
        layer = nn.Linear(4, 4).cuda()
        layer.register_forward_pre_hook(lambda *_: calls.append(None))
        optimizer = torch.optim.SGD(layer.parameters())
        for _ in range(5):
            checkpoint(layer, torch.ones(2, 4).cuda(), use_reentrant=False).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    assert dry_run(job).status == "ok"
    assert len(calls) == 10 and not replays


@pytest.mark.parametrize("skips_at", [None, 7])
def test_ddp_sees_each_gradient_of_a_replayed_pass_once(skips_at, replays):
    class Branching(nn.Linear):
        def forward(self, x, skips):
            return F.linear(x, self.weight, None if skips else self.bias)

    def job():
        dist.init_process_group("nccl", "tcp://localhost:1", world_size=1, rank=0)
        model = nn.parallel.DistributedDataParallel(Branching(4, 4).cuda())
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(10):
            model(torch.ones(2, 4).cuda(), step == skips_at).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    messages = [finding.message for finding in dry_run(job).findings]
    assert replays and ["bias got no gradient" in m for m in messages] == [True] * bool(skips_at)
