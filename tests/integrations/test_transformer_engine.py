"""Our Transformer Engine. The names and shapes of the weights are those of release 2.9."""

import sys
from importlib import import_module
from types import ModuleType

import pytest
import torch
import torch.distributed as dist

from shapespec import dry_run
from tests.run.torch.helpers import clean, only_finding

STUBS = ["transformer_engine"]


def engine():
    return import_module("transformer_engine.pytorch")


def inputs(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, device="cuda").requires_grad_()


def shapes_of(module):
    return {name: tuple(each.shape) for name, each in module.named_parameters()}


def test_it_is_supplied_to_a_job_that_trains_with_it():
    def job():
        import transformer_engine.pytorch as te
        from transformer_engine.common.recipe import DelayedScaling, Format
        from transformer_engine.pytorch.optimizers import FusedAdam

        options = {"num_gqa_groups": 2, "activation": "swiglu", "normalization": "RMSNorm"}
        layer = te.TransformerLayer(64, 96, 4, bias=False, **options)
        assert shapes_of(layer) == {
            "self_attention.layernorm_qkv.layer_norm_weight": (64,),
            "self_attention.layernorm_qkv.query_weight": (64, 64),
            "self_attention.layernorm_qkv.key_weight": (32, 64),
            "self_attention.layernorm_qkv.value_weight": (32, 64),
            "self_attention.proj.weight": (64, 64),
            "layernorm_mlp.layer_norm_weight": (64,),
            "layernorm_mlp.fc1_weight": (192, 64),
            "layernorm_mlp.fc2_weight": (64, 96),
        }
        optimizer, table = FusedAdam(layer.parameters()), te.RotaryPositionEmbedding(16)(16)
        recipe = DelayedScaling(fp8_format=Format.HYBRID, amax_history_len=16)
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16), te.fp8_autocast(fp8_recipe=recipe):
                out = layer(inputs(16, 2, 64), rotary_pos_emb=table)
            out.float().sum().backward()
            optimizer.step()
        assert (out.shape, out.dtype) == ((16, 2, 64), torch.bfloat16)
        assert all(each.grad.shape == each.shape for each in layer.parameters())
        assert "layernorm_mlp._extra_state" in layer.state_dict()
        layer.load_state_dict(layer.state_dict())

    report = clean(job)
    assert "3 optimizer steps" in report.summary and "transformer_engine" not in sys.modules
    assert any("transformer_engine was supplied" in text for text in report.assumptions)


def test_the_other_forms_of_attention():
    def job():
        te = engine()
        decoder = te.TransformerLayer(32, 64, 4, layer_type="decoder", attn_input_format="bshd")
        assert decoder(inputs(2, 5, 32), encoder_output=inputs(2, 7, 32)).shape == (2, 5, 32)
        packed = te.DotProductAttention(4, 8, 2, qkv_format="thd", attn_mask_type="padding")
        q, kv = (inputs(9, heads, 8, dtype=torch.bfloat16) for heads in (4, 2))
        offsets = torch.tensor([0, 4, 9]).int().cuda()
        assert packed(q, kv, kv, cu_seqlens_q=offsets, cu_seqlens_kv=offsets).shape == (9, 32)

    clean(job, stubs=STUBS)


def in_fp8(te, rows):
    with te.fp8_autocast():
        te.Linear(16, 16)(inputs(rows, 16))


def attends(te, *shape, **options):
    te.DotProductAttention(4, 8, **options)(*[inputs(*shape)] * 3)


FAULTS = {
    "features": ("shape-mismatch", lambda te: te.LayerNormMLP(8, 8)(inputs(2, 4))),
    "dtype": ("dtype-mismatch", lambda te: te.Linear(8, 8)(inputs(2, 8).half())),
    "host": ("device-mismatch", lambda te: te.LayerNormLinear(8, 8)(torch.ones(2, 8))),
    "rows in fp8": ("shape-mismatch", lambda te: in_fp8(te, 12)),
    "split": ("shape-mismatch", lambda te: te.Linear(8, 9, tp_size=2, parallel_mode="column")),
    "heads first": ("shape-mismatch", lambda te: attends(te, 2, 4, 16, 8)),
    "no mask": ("shape-mismatch", lambda te: attends(te, 16, 2, 4, 8, attn_mask_type="padding")),
    "not modelled": ("unsupported", lambda te: te.Linear(8, 8, delay_wgrad_compute=True)),
    "an attribute that we lack": ("unsupported", lambda te: te.Linear(8, 8).fp8_meta),
}


@pytest.mark.parametrize("name", FAULTS)
def test_what_it_refuses(name):
    code, fault = FAULTS[name]
    assert only_finding(lambda: fault(engine()), stubs=STUBS).code == code


def test_fp8_needs_a_recent_card():
    clean(lambda: in_fp8(engine(), 16), stubs=STUBS, gpu="h100")
    assert "8.9" in only_finding(lambda: in_fp8(engine(), 16), stubs=STUBS, gpu="a100").message


@pytest.mark.parametrize("skips", [False, True])
def test_tensor_parallel_layers_meet_in_their_collectives(skips):
    def job():
        dist.init_process_group("nccl")
        torch.cuda.set_device(dist.get_rank())
        options = {"set_parallel_mode": True, "sequence_parallel": True, "fuse_qkv_params": True}
        layer = engine().TransformerLayer(32, 64, 4, tp_group=dist.group.WORLD, **options)
        assert shapes_of(layer)["self_attention.layernorm_qkv.weight"] == (48, 32)
        assert shapes_of(layer)["layernorm_mlp.fc2_weight"] == (32, 32)
        out = layer(inputs(8, 2, 32))
        assert out.shape == (8, 2, 32)
        if not (skips and dist.get_rank()):
            out.sum().backward()

    codes = [finding.code for finding in dry_run(job, ranks=2, stubs=STUBS).findings]
    assert codes == ["collective-mismatch"] * skips


def test_megatron_gets_it_although_it_imports_it_as_optional(monkeypatch):
    def job():
        with pytest.raises(ImportError):
            engine()
        monkeypatch.setitem(sys.modules, "megatron.core", ModuleType("megatron.core"))
        assert engine().Linear(4, 6)(inputs(2, 4)).shape == (2, 6)

    clean(job)
    assert "transformer_engine" not in sys.modules
