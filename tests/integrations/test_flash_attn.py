import sys

import pytest
import torch

from shapespec import dry_run, register_rule
from tests.run.torch.helpers import clean, only_finding


def weights(*shape, dtype=torch.bfloat16):
    return torch.empty(*shape, dtype=dtype, device="cuda").requires_grad_()


def test_it_is_supplied_to_a_job_that_needs_it():
    def job():
        from flash_attn import flash_attn_func

        q, kv = weights(2, 8192, 8, 64), weights(2, 8192, 2, 64)
        out = flash_attn_func(q, kv, kv, causal=True)
        out.view(2, 8192, 512).sum().backward()
        assert kv.grad.shape == kv.shape

    report = clean(job)
    assert any("flash_attn was supplied" in text for text in report.assumptions)
    assert report.peak_bytes < 1 << 28 and "flash_attn" not in sys.modules


def test_a_job_that_can_do_without_it_does():
    def job():
        with pytest.raises(ImportError):
            import flash_attn  # noqa: F401

    clean(job)


@pytest.mark.parametrize("module", ["flash_attn", "flash_attn_interface"])
@pytest.mark.parametrize(
    ("dtype", "offsets", "code"),
    [
        (torch.bfloat16, torch.tensor([0, 4, 16]).int(), None),
        (torch.float32, torch.tensor([0, 4, 16]).int(), "dtype-mismatch"),
        (torch.bfloat16, torch.tensor([0, 4, 16]), "dtype-mismatch"),
        (torch.bfloat16, torch.tensor([0, 4, 17]).int(), "shape-mismatch"),
    ],
)
def test_packed_sequences(module, dtype, offsets, code):
    def job():
        q, starts = weights(16, 4, 64, dtype=dtype), offsets.cuda()
        out = __import__(module).flash_attn_varlen_func(q, q, q, starts, starts, 12, 12)
        assert out.shape == q.shape

    assert (only_finding(job).code if code else clean(job).status) == (code or "ok")


def test_transformers_with_padding():
    from transformers import AutoModelForCausalLM, LlamaConfig

    def job():
        sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 99}
        config = LlamaConfig(num_hidden_layers=1, num_attention_heads=4, **sizes)
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="flash_attention_2"
        ).cuda()
        ids, mask = torch.ones(2, 16).long().cuda(), torch.arange(16) < torch.tensor([[9], [16]])
        model(ids, attention_mask=mask.cuda(), labels=ids).loss.backward()
        assert all(weight.grad is not None for weight in model.parameters())

    clean(job)


def test_a_rule_s_result_carries_a_gradient():
    def job():
        from fused_kernels import mix

        first, second = weights(4, 8), weights(8)
        mix(first, second).sum().backward()
        assert (first.grad.shape, second.grad.shape) == ((4, 8), (8,))

    register_rule("fused_kernels.mix", lambda first, second: first)
    assert dry_run(job, stubs=["fused_kernels"]).status == "ok"


@pytest.mark.parametrize(
    ("gpu", "status"), [("h100", "ok"), ("b200", "failed"), ("rtx5090", "failed")]
)
def test_the_third_release_has_no_kernels_for_blackwell(gpu, status):
    def job():
        from flash_attn_interface import flash_attn_func

        flash_attn_func(*[weights(2, 128, 4, 64)] * 3)

    assert dry_run(job, gpu=gpu).status == status
