import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from shapespec import dry_run
from shapespec.report.gpus import GPUS
from shapespec.run.kernel import speeds
from shapespec.run.kernel.events import Kernel, Traffic, Work
from tests.analyses.scripts import DDP, RANKS, training


def transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True)
    return nn.Sequential(layer, nn.Linear(64, 100)), (4, 32, 64)


def cnn(groups=1):
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, 2, groups=groups)
    return nn.Sequential(*layers, nn.ConvTranspose2d(8, 4, 2)), (4, 4, 16, 16)


def train(build, device, steps=5, passes=1):
    model, shape = build()
    optimizer = torch.optim.AdamW(model.to(device).parameters())
    for _ in range(steps):
        for _ in range(passes):
            model(torch.ones(shape, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def counted(build):
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        train(build, "cpu", steps=1)
    return counter.get_total_flops()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("build", [transformer, cnn])
def test_flops_agree_with_torchs_counter(build, device):
    cost = dry_run(lambda: train(build, device)).cost
    assert cost["flops_per_step"] == pytest.approx(counted(build), 0.02)
    assert "step_seconds" not in cost and cost["communication_bytes"] == 0


def test_each_pass_of_a_grouped_convolution_costs_the_same():
    """Older formulas of torch's leave `groups` out of the weight's gradient."""
    whole, grouped = (dry_run(lambda n=n: train(lambda: cnn(n), "cuda")).cost for n in (1, 8))
    forward = 2 * (4 * 8 * 6 * 6) * (8 * 3 * 3)
    assert whole["flops_per_step"] - grouped["flops_per_step"] == 3 * forward * 7 // 8


def test_accumulated_passes_add_up_although_most_are_left_out():
    one, many = (dry_run(lambda n=n: train(transformer, "cuda", 20, n)).cost for n in (1, 40))
    assert many["flops_per_step"] == 40 * one["flops_per_step"]


def large():
    return nn.Linear(8192, 8192, dtype=torch.float32), (8192, 8192)


def test_time_follows_the_card_and_hours_the_length():
    slow, fast = (dry_run(lambda: train(large, "cuda", 10_000), gpu=gpu) for gpu in ("t4", "h100"))
    assert slow.cost["step_seconds"] > 5 * fast.cost["step_seconds"]
    assert fast.cost["step_seconds"] > fast.cost["flops_per_step"] / 67e12
    assert fast.cost["gpu_hours"] == pytest.approx(fast.cost["step_seconds"] * 10_000 / 3600)
    assert "estimate for eager execution" in fast.to_text(verbose=True)


def test_an_overlapped_collective_still_takes_memory_bandwidth():
    card, works = GPUS["h100"], {Work("cuda:0", Kernel.MATMUL, 0, 10**15, 1.0, "bfloat16"): 1}

    def seconds(*traffic):
        return speeds.step_seconds(works, dict.fromkeys(traffic, 1), card, speeds.CALIBRATED)

    hidden, awaited = (Traffic(10**10, (0, 1), overlaps=flag) for flag in (True, False))
    assert seconds(hidden) - seconds() > 10**10 / card.bandwidth
    assert seconds(hidden) < seconds(awaited)


def test_ddp_communicates_its_gradients(tmp_path):
    report = dry_run(training(tmp_path, before=DDP, **RANKS), ranks=2)
    assert report.cost["communication_bytes"] == 4 * (7 * 8 + 9 * 8 + 9 * 3)


def test_the_peak_is_split_by_module_and_by_line():
    def job():
        model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 50_000)).cuda()
        logits = model(torch.zeros(1024, dtype=torch.long, device="cuda"))
        return logits.sum()

    report = dry_run(job, gpu="l4")
    (module, *_), (line, *_) = report.memory["modules"], report.memory["lines"]
    assert (module["name"], line["line"]) == ("Sequential.1", job.__code__.co_firstlineno + 2)
    assert sum(each["bytes"] for each in report.memory["lines"]) == report.peak_bytes
    assert report.memory["reserve_bytes"] > 1 << 30


def test_the_reserve_counts_towards_a_cards_limit_and_not_towards_max_memory():
    def job():
        torch.empty(14 << 30, dtype=torch.uint8, device="cuda")

    assert "reserve" in dry_run(job, gpu="t4").findings[0].message
    assert dry_run(job, gpu="t4", max_memory="14.1GiB").status == "ok"


@pytest.mark.parametrize(("rows", "status"), [(1 << 17, "ok"), (1 << 19, "failed")])
def test_what_a_compiler_may_fuse_away_is_only_a_warning(rows, status):
    def job():
        head = nn.LazyLinear(1 << 14).cuda()  # so that the compiler can't be asked
        loss = torch.compile(lambda x: head(x).tanh().mul(2).exp().sum())
        loss(torch.randn(rows, 8, device="cuda"))

    report = dry_run(job, gpu="t4")
    assert (report.status, report.findings[0].code) == (status, "out-of-memory")


def test_what_another_stream_has_freed_stays_reserved():
    def job(stream):
        with torch.cuda.stream(stream()):
            torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
        torch.empty(2 << 30, dtype=torch.uint8, device="cuda")

    aside = dry_run(lambda: job(torch.cuda.Stream))
    plain = dry_run(lambda: job(torch.cuda.default_stream))
    assert aside.memory["reserve_bytes"] - plain.memory["reserve_bytes"] == 1 << 30
