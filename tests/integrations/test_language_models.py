"""A slice of the sweep over transformers' causal language models, and generation."""

import pytest
import torch

from tests.run.torch.helpers import clean

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral", "qwen2_moe", "deepseek_v3", "mamba"])
def test_forward_and_backward(name):
    from tests.sweeps.causal_lms import outcome

    assert outcome(name, layers=4) == ("ok", "")


def test_experts_that_are_called_one_by_one():
    def job():
        config = transformers.MixtralConfig(num_hidden_layers=1)
        model = transformers.AutoModelForCausalLM.from_config(
            config, experts_implementation="eager"
        )
        ids = torch.arange(64).view(2, 32).cuda()
        model.cuda()(ids, labels=ids, output_router_logits=True).loss.backward()

    assert any("drawn" in text for text in clean(job).assumptions)


@pytest.mark.parametrize("how", [{}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 3}], ids=str)
def test_generate(how):
    def job():
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1)).cuda().eval()
        ids = torch.arange(16).view(2, 8).cuda()
        new = model.generate(ids, max_new_tokens=4, pad_token_id=0, **how)[:, 8:]
        keep = (new == 50256).cumsum(1) == 0
        assert [len(row[mask].tolist()) for row, mask in zip(new, keep, strict=True)] == keep.sum(
            1
        ).tolist()

    clean(job)
