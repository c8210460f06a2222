import pytest
import torch
from torch import nn

from shapespec import dry_run
from shapespec.run.torch.replay.costs import Costs


def train(device, seen, steps=6, **options):
    model = nn.Sequential(nn.Linear(64, 512), nn.Linear(512, 4)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for step in range(steps):
        model(torch.ones(2, 64, device=device)).sum().backward()
        kept = torch.ones(step << 16, device=device) * model[1].bias[0]
        optimizer.step()
        optimizer.zero_grad()
        del kept
    weight = model[0].weight
    seen.append((float(optimizer.state[weight]["step"]), weight._version))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"fused": True}, {"foreach": False}])
def test_a_replayed_update_leaves_what_a_traced_one_does(device, options, monkeypatch):
    seen = []
    replayed = dry_run(lambda: train(device, seen, **options))
    monkeypatch.setattr(Costs, "would_peak", True)
    traced = dry_run(lambda: train(device, seen, **options))
    assert replayed.status == traced.status == "ok"
    assert replayed.peak_bytes == traced.peak_bytes
    assert seen[0][0] == seen[1][0] == 6
    assert (seen[0][1] > 1) == (seen[1][1] > 1)  # a fused kernel leaves the version alone


def test_a_weight_that_is_updated_before_its_backward_pass_is_found_in_a_late_step():
    def job():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(10):
            loss = model(torch.ones(2, 4)).sum()
            loss.backward(retain_graph=True)
            optimizer.step()
            if step == 7:
                loss.backward()
            optimizer.zero_grad()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        job()
    (finding,) = dry_run(job).findings
    assert "modified by an inplace operation" in finding.message
