"""Jagged nested tensors in a dry run agree with real CPU torch, on both devices."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shapespec import dry_run
from tests.run.torch.helpers import assert_agrees, clean, computed, only_finding, source_of

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
DEVICES = pytest.mark.parametrize("device", ["cpu", "cuda"])
LENGTHS = [3, 7, 2]


def jagged(tensors, **options):
    return torch.nested.nested_tensor(tensors, layout=torch.jagged, **options)


def rows(d, width=16):
    return [torch.ones(length, width, device=d) for length in LENGTHS]


def offsets(d):
    return torch.tensor([0, 3, 10, 12], device=d)


def heads(x, count=2):
    return x.unflatten(-1, [count, -1]).transpose(1, 2)


def attend(x, **options):
    return F.scaled_dot_product_attention(heads(x), heads(x), heads(x), **options)


def linear(x, width=16):
    return nn.Linear(16, width).to(x.device)(x)


MAKERS = {
    "nested_tensor": lambda d: jagged(rows(d)),
    "device_argument": lambda d: jagged(rows("cpu"), device=d, requires_grad=True),
    "moved": lambda d: jagged(rows("cpu")).to(d),
    "as_nested_tensor": lambda d: torch.nested.as_nested_tensor(
        [linear(x) for x in rows(d)], layout=torch.jagged
    ),
    "from_jagged": lambda d: torch.nested.nested_tensor_from_jagged(
        linear(torch.ones(12, 16, device=d)), offsets(d)
    ),
    "embedded": lambda d: nn.Embedding(9, 16).to(d)(
        jagged([torch.ones(length, dtype=torch.long) for length in LENGTHS]).to(d)
    ),
    "narrowed": lambda d: torch.nested.narrow(
        torch.ones(3, 8, 16, device=d), 1, 0, torch.tensor(LENGTHS, device=d), layout=torch.jagged
    ).contiguous(),
}
LAYERS = {
    "norms": lambda x: nn.LayerNorm(16).to(x.device)(x) + nn.RMSNorm(16).to(x.device)(x),
    "pointwise": lambda x: F.dropout(F.gelu(x) * F.silu(x) + 1, 0.1).half().float(),
    "attention": lambda x: attend(x).transpose(1, 2).flatten(-2) + x,
    "padded": lambda x: x.to_padded_tensor(0.0),
    "padded_to": lambda x: torch.nested.to_padded_tensor(x, 0.0, (3, 9, 16)),
    "pooled": lambda x: x.sum(1) + x.mean(1),
    "softmax": lambda x: x.softmax(-1),
    "unbound": lambda x: torch.stack([row.mean(0) for row in x.unbind()]),
    "first": lambda x: x[1],
    "chunks": lambda x: torch.cat(x.chunk(2, -1), -1),
    "matmul": lambda x: x @ torch.ones(16, 4, device=x.device),
    "gram": lambda x: x.transpose(1, 2) @ x,
    "broadcast": lambda x: x + torch.ones(3, 1, 16, device=x.device),
    "like": lambda x: x + torch.ones_like(x) + torch.randn_like(x),
    "round_trip": lambda x: x.cpu().to(x.device),
}
FAULTS = {
    "width": lambda x: nn.Linear(12, 4).to(x.device)(x),
    "dtype": lambda x: linear(x.double()),
    "norm": lambda x: nn.LayerNorm(12).to(x.device)(x),
    "other_offsets": lambda x: x + jagged(rows(x.device)),
    "mask": lambda x: attend(x, attn_mask=torch.ones(7, 7, device=x.device)),
    "head_size": lambda x: F.scaled_dot_product_attention(heads(x), *[heads(linear(x, 32))] * 2),
    "head_count": lambda x: F.scaled_dot_product_attention(
        heads(x), *[heads(linear(x, 32), 4)] * 2
    ),
    "no_kernel": lambda x: x.cumsum(1),
}


def trained(x, layer):
    first = nn.Linear(16, 16).to(x.device)
    result = layer(first(x))
    (result.values() if result.is_nested else result).sum().backward()
    return x, result, first.weight.grad


@DEVICES
@pytest.mark.parametrize("name", MAKERS)
def test_constructors(name, device):
    assert assert_agrees(lambda d: trained(MAKERS[name](d), LAYERS["attention"]), device) is None


@DEVICES
@pytest.mark.parametrize("name", LAYERS)
def test_layers_forward_and_backward(name, device):
    assert_agrees(lambda d: trained(jagged(rows(d)), LAYERS[name]), device)


@DEVICES
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_on_its_line(name, device):
    assert assert_agrees(lambda d: FAULTS[name](linear(jagged(rows(d)))), device) is not None


def test_causal_attention_needs_a_gpu():
    def case(d):
        return trained(jagged(rows(d)), lambda x: attend(x, is_causal=True))

    assert "No viable backend" in assert_agrees(case, "cpu").message
    clean(lambda: case("cuda"))


@DEVICES
def test_batches_from_a_loader(device):
    def case(d):
        loader = torch.utils.data.DataLoader(rows("cpu") * 2, batch_size=3, collate_fn=jagged)
        return [trained(batch.to(d, non_blocking=True), attend) for batch in loader]

    assert assert_agrees(case, device) is None


def test_lengths_that_the_model_decides():
    def job():
        lengths = computed(4, 9).argmax(1) + 1
        ends = F.pad(lengths.cumsum(0), (1, 0))
        batch = torch.nested.nested_tensor_from_jagged(computed(int(ends[-1]), 16), ends)
        _, result, _ = trained(batch, LAYERS["attention"])
        assert [len(row) for row in result.unbind()] == lengths.tolist()

    clean(job)


def test_autocast():
    def job():
        with torch.autocast("cuda", torch.bfloat16):
            _, result, gradient = trained(jagged(rows("cuda")), attend)
        assert (result.dtype, gradient.dtype) == (torch.bfloat16, torch.float32)

    clean(job)


def test_a_batch_that_was_left_on_the_host():
    finding = only_finding(lambda: nn.Linear(16, 4).cuda()(jagged(rows("cpu"))))
    assert finding.code == "device-mismatch" and "Linear" in source_of(finding)


def test_the_strided_layout_is_inconclusive():
    report = dry_run(lambda: torch.nested.as_nested_tensor([computed(2, 4), computed(3, 4)]))
    assert [finding.code for finding in report.findings] == ["unsupported"]
    assert "torch.jagged" in report.to_text(verbose=True)
