import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from shapespec import dry_run
from tests.run.torch.helpers import clean, computed


def mlp():
    return [nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(4)]


def cnn():
    def block(channels):
        return nn.Sequential(nn.Conv2d(channels, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())

    return [block(3), *(nn.Sequential(block(32), block(32)) for _ in range(4))]


def transformer():
    return [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4)]


MODELS = {mlp: (1024, 256), cnn: (16, 3, 32, 32), transformer: (8, 128, 128)}


def train(build, checkpointed):
    layers = nn.ModuleList(build())
    optimizer = torch.optim.AdamW(layers.parameters())
    for _ in range(2):
        hidden = torch.randn(MODELS[build])
        for layer in layers:
            hidden = (
                checkpoint(layer, hidden, use_reentrant=False) if checkpointed else layer(hidden)
            )
        hidden.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def real_peak(job):
    """By the allocations that torch's CPU allocator reports to its profiler."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        job()
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


def peak_ratio(build, checkpointed):
    estimate = clean(lambda: train(build, checkpointed)).peak_bytes
    return estimate / real_peak(lambda: train(build, checkpointed))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("build", MODELS)
def test_the_peak_is_within_a_tenth_of_torchs_own_accounting(build, checkpointed):
    assert peak_ratio(build, checkpointed) == pytest.approx(1, abs=0.1)


def test_the_split_at_the_peak():
    def job():
        model = nn.Linear(1024, 1024, bias=False).cuda()
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for _ in range(2):
            model(torch.ones(1, 1024).cuda()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    report, weight = clean(job), 4 << 20
    roles = [report.memory[role] for role in ("parameters", "gradients", "optimizer_state")]
    assert roles == [weight, weight, 2 * weight + 512]
    assert sum(roles) + report.memory["activations"] == report.peak_bytes
    assert report.memory["file"] == __file__ and "one step: " in report.to_text(verbose=True)


def test_views_count_once_and_freed_memory_not_at_all():
    def job():
        for _ in range(3):
            views = torch.zeros(1 << 20, device="cuda").view(4, -1).T.unbind(1)
            del views

    assert clean(job).peak_bytes == 4 << 20


def test_attention_takes_no_memory_for_its_scores():
    def job():
        heads = computed(1, 8, 8192, 64)
        nn.functional.scaled_dot_product_attention(
            heads, heads, heads, is_causal=True
        ).sum().backward()

    assert clean(job).peak_bytes < 8192 * 8192 * 4


def test_max_memory_fails_the_run_on_the_line_of_the_peak():
    def job():
        torch.zeros(1 << 30, device="cuda")

    clean(job, max_memory="4GiB")
    (finding,) = dry_run(job, max_memory="4GB").findings
    assert (finding.code, finding.line) == ("out-of-memory", job.__code__.co_firstlineno + 1)


def test_a_deleted_variable_is_freed_although_we_have_looked_at_it():
    left = []

    def job():
        model = nn.Linear(8, 4096).cuda()
        logits = model(torch.ones(256, 8, device="cuda"))
        loss = nn.functional.cross_entropy(logits, torch.zeros(256, dtype=torch.long).cuda())
        before = torch.cuda.memory_allocated()
        del logits
        left.append(before - torch.cuda.memory_allocated())
        loss.backward()

    assert dry_run(job).status == "ok"
    assert left == [256 * 4096 * 4]


def test_the_dict_of_locals_that_a_job_keeps_stays_whole():
    def job(lr=0.1):
        config = locals()
        model = nn.Linear(4, 2).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr)
        for rows in torch.utils.data.DataLoader(torch.randn(500, 4), 2):
            model(rows.cuda()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            assert config["lr"] == lr

    assert dry_run(job).status == "ok"
