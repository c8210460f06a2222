"""Calls that real torch rejects are rejected, small or large, with known values or without."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.run.torch.helpers import clean, computed, only_finding, source_of

I32, I64, U16, F16, F64 = torch.int32, torch.int64, torch.uint16, torch.half, torch.double

# `t(*shape, dtype=...)` makes a tensor, and `n` is a size that we vary.
REJECTED = {
    "mm dtype": lambda t, n: t(n, n) @ t(n, n, dtype=F64),
    "mm shape": lambda t, n: t(n, n) @ t(n + 1, n),
    "bmm dtype": lambda t, n: t(2, n, n) @ t(2, n, n, dtype=F16),
    "bmm batch": lambda t, n: torch.bmm(t(2, n, n), t(3, n, n)),
    "linear bias": lambda t, n: F.linear(t(n, n), t(n, n), t(n + 1)),
    "linear bias dtype": lambda t, n: F.linear(t(n, n), t(n, n), t(n, dtype=F64)),
    "int32 targets": lambda t, n: F.cross_entropy(t(n, n), t(n, dtype=I32)),
    "target count": lambda t, n: F.cross_entropy(t(n, n), t(n + 1, dtype=I64)),
    "target map": lambda t, n: F.cross_entropy(t(2, 3, n, n), t(2, n, n + 1, dtype=I64)),
    "class weights": lambda t, n: F.cross_entropy(t(n, n), t(n, dtype=I64), t(n + 1)),
    "class weight dtype": lambda t, n: F.cross_entropy(t(n, n), t(n, dtype=I64), t(n, dtype=F64)),
    "bce long": lambda t, n: F.binary_cross_entropy(t(n, n), t(n, n, dtype=I64)),
    "bce logits long": lambda t, n: F.binary_cross_entropy_with_logits(t(n, n), t(n, n, dtype=I64)),
    "uint16 add": lambda t, n: t(n, n, dtype=U16) + 1,
    "uint16 ids": lambda t, n: F.embedding(t(n, n, dtype=U16), t(n, 4)),
    "float ids": lambda t, n: F.embedding(t(n, n), t(n, 4)),
    "float index": lambda t, n: t(n, n)[t(n)],
    "conv dtype": lambda t, n: F.conv2d(t(1, 3, n, n, dtype=torch.uint8), t(4, 3, 3, 3)),
    "conv channels": lambda t, n: F.conv2d(t(1, 4, n, n), t(4, 3, 3, 3)),
    "conv kernel": lambda t, n: F.conv1d(t(n, n, 2), t(4, n, 3)),
    "transposed channels": lambda t, n: F.conv_transpose2d(t(1, 4, n, n), t(3, 3, 3, 3)),
    "batch norm": lambda t, n: F.batch_norm(t(n, n), t(n + 1), t(n + 1)),
    "layer norm": lambda t, n: F.layer_norm(t(n, n), (n + 1,)),
    "layer norm dtype": lambda t, n: F.layer_norm(t(n, n, dtype=F64), (n,), t(n)),
    "group norm dtype": lambda t, n: F.group_norm(t(n, 8, n, dtype=F64), 2, t(8)),
    "softmax long": lambda t, n: t(n, n, dtype=I64).softmax(-1),
    "mean long": lambda t, n: t(n, n, dtype=I64).mean(),
    "bool minus": lambda t, n: 1 - t(n, n, dtype=torch.bool),
    "invert float": lambda t, n: ~t(n, n),
    "in-place cast": lambda t, n: t(n, n, dtype=I64).add_(t(n, n)),
    "in-place divide": lambda t, n: t(n, n, dtype=torch.uint8).div_(255),
    "in-place broadcast": lambda t, n: t(n, 1).add_(t(n, n)),
    "expanded write": lambda t, n: t(n, 1).expand(n, n).add_(1),
    "overlap": lambda t, n: (x := t(n, n))[1:].copy_(x[:-1]),
    "view strides": lambda t, n: t(n, n).T.view(-1),
    "long mask": lambda t, n: t(n, n).masked_fill(t(n, n, dtype=I64), 0),
    "mask shape": lambda t, n: t(n, n).masked_fill(t(n + 1, dtype=torch.bool), 0),
    "half overflow": lambda t, n: t(n, n, dtype=F16).masked_fill(t(n, dtype=torch.bool), -1e9),
    "where long": lambda t, n: torch.where(t(n, n, dtype=I64), 1.0, t(n, n)),
    "assign shape": lambda t, n: t(n, n).__setitem__(slice(2), t(3, n)),
    "put shape": lambda t, n: t(n, n).__setitem__(t(2, dtype=I64), t(3, n)),
    "put dtype": lambda t, n: t(n, n).__setitem__(t(2, dtype=I64), t(2, n, dtype=F64)),
    "scatter dtype": lambda t, n: t(n, n).scatter(0, t(2, n, dtype=I64), t(2, n, dtype=F64)),
    "scatter size": lambda t, n: t(n, n).scatter(0, t(3, n, dtype=I64), t(2, n)),
    "index_add": lambda t, n: t(n, n).index_add(0, t(2, dtype=I64), t(3, n)),
    "gather rank": lambda t, n: t(n, n).gather(1, t(n, dtype=I64)),
    "cat": lambda t, n: torch.cat([t(n, n), t(n, n + 1)]),
    "stack": lambda t, n: torch.stack([t(n, n), t(n + 1, n)]),
    "topk": lambda t, n: t(n, n).topk(n + 1),
    "pool": lambda t, n: F.max_pool2d(t(n, n, 1, 1), 2),
    "attention keys": lambda t, n: F.scaled_dot_product_attention(
        t(1, 2, n, 8), *[t(1, 2, n, 4)] * 2
    ),
    "attention mask": lambda t, n: F.scaled_dot_product_attention(*[t(1, 2, n, 8)] * 3, t(3, n)),
    "attention dtype": lambda t, n: F.scaled_dot_product_attention(
        t(1, 2, n, 8, dtype=F16), *[t(1, 2, n, 8)] * 2
    ),
    "mse backward": lambda t, n: F.mse_loss(
        t(n, n).requires_grad_(), t(n, n, dtype=I64)
    ).backward(),
}


def real(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


def raises_really(call, size):
    try:
        call(real, size)
    except (RuntimeError, IndexError, ValueError, TypeError):
        return True
    return False


@pytest.mark.parametrize("size", [5, 300])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("call", REJECTED.values(), ids=REJECTED)
def test_agrees_with_real_torch(call, device, size):
    def abstract(*shape, dtype=torch.float32):
        return computed(*shape, device=device).detach().to(dtype)

    if not raises_really(call, size):  # this release of torch has learnt to take it
        clean(lambda: call(abstract, size))
        return
    finding = only_finding(lambda: call(abstract, size))
    assert finding.code in ("shape-mismatch", "dtype-mismatch"), str(finding)
    assert finding.file == __file__


def host_ids(*values):
    return torch.tensor(values)


def eval_mode_backward():
    nn.GRU(2, 2).cuda().eval()(computed(3, 1, 2))[0].sum().backward()


def autocast_bce():
    with torch.autocast("cuda"):
        F.binary_cross_entropy(computed(2).sigmoid(), computed(2).detach())


def flash_attention_in_float32():
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.FLASH_ATTENTION):
        F.scaled_dot_product_attention(*[computed(1, 2, 4, 8)] * 3)


def backward_after_a_step():
    model = nn.Linear(2, 2).cuda()
    loss = model(computed(2)).sum()
    loss.backward(retain_graph=True)
    torch.optim.Adam(model.parameters()).step()
    loss.backward()


def gpu_in_a_worker():
    computed(1)
    list(DataLoader(range(2), num_workers=1, collate_fn=lambda x: torch.tensor(x).cuda()))


GPU_FAULTS = {
    "device-mismatch": [
        lambda: computed(2) + torch.ones(2),
        lambda: computed(2) + computed(2, device="cuda:1"),
        lambda: computed() + torch.ones(2),
        lambda: torch.tensor(0.0).add_(computed()),
        lambda: nn.Linear(2, 2).cuda()(torch.ones(2)),
        lambda: nn.Conv1d(2, 2, 1)(computed(1, 2, 2)),
        lambda: nn.Embedding(2, 2).cuda()(host_ids(0)),
        lambda: nn.GRU(2, 2).cuda()(computed(3, 1, 2), torch.zeros(1, 1, 2)),
        lambda: torch.cat([computed(2), torch.ones(2)]),
        lambda: torch.ones(3)[host_ids(0).cuda()],
        lambda: computed(2).detach().numpy(),
        lambda: __import__("numpy").asarray(torch.ones(2).cuda()),
        lambda: computed(2).pin_memory(),
        lambda: torch.rand(2, device="cuda", generator=torch.Generator()),
        lambda: nn.utils.rnn.pack_padded_sequence(computed(3, 2, 2), host_ids(3, 2).cuda()),
        gpu_in_a_worker,
    ],
    "index-range": [
        lambda: nn.Embedding(5, 2).cuda()(host_ids(1, 5).cuda()),
        lambda: nn.Embedding(5, 2)(host_ids(-1)),
        lambda: nn.EmbeddingBag(5, 2)(host_ids(1, 5)[None]),
        lambda: nn.Embedding(5, 2).cuda()(torch.arange(6, device="cuda")),
        lambda: nn.Embedding(5, 2).cuda()(torch.randint(5, (1 << 24,)).cuda() + 1),
        lambda: F.cross_entropy(computed(3, 4), host_ids(0, -100, 4).cuda()),
        lambda: F.cross_entropy(computed(2, 4), host_ids(0, -1).cuda()),
        lambda: F.cross_entropy(computed(1, 4, 2), host_ids(0, 4)[None].cuda()),
        lambda: computed(2, 4).gather(1, host_ids(0, -100)[None].cuda()),
        lambda: computed(4)[host_ids(-5)],
        lambda: computed(4)[computed(2, 4).argmax(1) + 4],
        lambda: computed(4)[torch.cat([host_ids(4).cuda(), computed(2, 4).argmax(1)])],
        lambda: computed(4)[F.pad(computed(2, 4).argmax(1), (1, 0), value=4)],
        lambda: F.binary_cross_entropy(computed(1).sigmoid(), torch.tensor([255.0]).cuda()),
        lambda: F.one_hot(host_ids(3).cuda(), 3),
        lambda: F.one_hot(host_ids(3), 3),
    ],
    "dtype-mismatch": [
        lambda: host_ids(1)[None].cuda() @ host_ids(1)[None].cuda(),
        lambda: nn.LayerNorm(2).cuda()(computed(2).half()),
        autocast_bce,
        flash_attention_in_float32,
    ],
    "exception": [backward_after_a_step, eval_mode_backward, lambda: computed(2).cpu().numpy()],
}


@pytest.mark.parametrize(
    ("code", "job"), [(code, job) for code, jobs in GPU_FAULTS.items() for job in jobs]
)
def test_faults_that_only_a_gpu_shows(code, job):
    finding = only_finding(job)
    assert (finding.severity, finding.code, finding.file) == ("error", code, __file__), str(finding)


def test_a_finding_names_the_line_the_field_and_the_batch():
    def job():
        embed = nn.Embedding(10, 2).cuda()
        loader = DataLoader([{"ids": host_ids(0, n)} for n in range(11)], batch_size=2)
        for batch in loader:
            embed(batch["ids"].cuda())

    finding = only_finding(job)
    assert finding.message == "token id 10 is outside an embedding of 10 rows"
    assert "embed(batch" in source_of(finding) and "11 rows" in finding.help
    assert (
        'batch["ids"]: int64[1, 2] on cuda:0, values 0..10, in batch 5 of loader' in finding.notes
    )


def test_a_part_of_a_huge_tensor_only_may_hold_the_bad_id():
    def job():
        nn.Embedding(5, 2).cuda()(torch.randint(6, (1 << 24,)).cuda()[:8])

    finding = only_finding(job)
    assert (finding.severity, finding.code) == ("warning", "index-range")


@pytest.mark.parametrize(
    ("fault", "severity"),
    [(lambda: computed(2)[host_ids(2).cuda()], "error"), (lambda: computed(2).view(3), "warning")],
)
def test_a_loop_that_skips_every_batch_is_no_success(fault, severity):
    def job():
        for _ in range(5):
            with contextlib.suppress(RuntimeError, IndexError):
                fault()

    assert only_finding(job).severity == severity


def test_an_error_in_a_thread_is_reported():
    def job():
        thread = threading.Thread(target=lambda: computed(2) + torch.ones(2))
        thread.start()
        thread.join()

    assert only_finding(job).code == "device-mismatch"
