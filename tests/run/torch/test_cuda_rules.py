"""Where CUDA and NCCL differ from the CPU. The verdicts are for an A100.

`python -m tests.gpu rules` runs those of one rank on a real GPU.

`lo` and `hi` bound the peak in GiB.
"""

import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend as B
from torch.nn.attention import sdpa_kernel
from torch.nn.parallel import DistributedDataParallel as DDP

from shapespec import dry_run

CASES, bf16, f16 = [], torch.bfloat16, torch.float16
sdpa = F.scaled_dot_product_attention
OLD = torch.__version__ < "2.14"


def expect(verdict, lo=0, hi=1e9, **options):
    return lambda f: CASES.append((f, verdict, lo, hi, options)) or f


def w(*shape, dtype=torch.float32):
    return torch.empty(*shape, dtype=dtype, device="cuda").requires_grad_()


def start(backend="nccl"):
    dist.init_process_group(backend)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return dist.get_rank()


# ---- attention
@expect("failed")
def sdpa_float32_mask_with_bf16_query():
    q = w(2, 8, 128, 64, dtype=bf16)
    sdpa(q, q, q, attn_mask=torch.zeros(128, 128, device="cuda"))


@expect("ok", lo=16)
def sdpa_math_only_memory():
    q = w(4, 32, 8192, 64, dtype=bf16)
    with sdpa_kernel(B.MATH):
        sdpa(q, q, q, is_causal=True)


@expect("ok", lo=16 if OLD else 0)
def sdpa_gqa_with_mask_memory_on_2_13():
    q, k = w(4, 32, 8192, 64, dtype=bf16), w(4, 8, 8192, 64, dtype=bf16)
    sdpa(q, k, k, torch.ones(1, 1, 8192, 8192, dtype=torch.bool, device="cuda"), enable_gqa=True)


@expect("ok", lo=16)
def sdpa_last_stride_not_1_memory():
    q = w(4, 32, 64, 8192, dtype=bf16).transpose(-1, -2)  # conv features: b (h d) n -> b h n d
    sdpa(q, q, q)


@expect("failed")
def sdpa_flash_only_causal_not_square():
    q, k = w(2, 8, 16, 64, dtype=bf16), w(2, 8, 128, 64, dtype=bf16)
    with sdpa_kernel(B.FLASH_ATTENTION):
        sdpa(q, k, k, is_causal=True)


@expect("failed" if OLD else "ok")
def sdpa_flash_only_three_axes():
    q = w(8, 128, 64, dtype=bf16)
    with sdpa_kernel(B.FLASH_ATTENTION):
        sdpa(q, q, q)


@expect("ok")
def sdpa_three_axes_under_autocast():
    q, k = w(8, 128, 64), w(8, 128, 64, dtype=bf16)
    with torch.autocast("cuda", bf16):
        assert sdpa(q, k, k).dtype == bf16


@expect("ok")
def sdpa_causal_lower_right():
    from torch.nn.attention.bias import causal_lower_right

    q, k = w(2, 8, 16, 64, dtype=bf16), w(2, 8, 128, 64, dtype=bf16)
    sdpa(q, k, k, causal_lower_right(16, 128))


@expect("ok")
def sdpa_can_use_flash_attention():
    q = w(2, 8, 128, 64, dtype=bf16)
    params = torch.backends.cuda.SDPAParams(q, q, q, None, 0.0, True, False)
    assert torch.backends.cuda.can_use_flash_attention(params)


@expect("failed" if OLD else "ok")
def sdpa_flash_only_one_shared_head():
    q, k = w(2, 8, 128, 64, dtype=bf16), w(2, 1, 128, 64, dtype=bf16)
    with sdpa_kernel(B.FLASH_ATTENTION):
        assert sdpa(q, k, k).shape == q.shape


@expect("ok" if OLD else "failed")
def sdpa_mask_and_causal():
    q = w(2, 4, 16, 64)
    sdpa(q, q, q, torch.ones(2, 1, 1, 16, dtype=torch.bool, device="cuda"), is_causal=True)


@expect("failed")
def sdpa_math_mask_and_causal():
    with sdpa_kernel(B.MATH):
        sdpa_mask_and_causal()


def with_cudnn(dropout):
    q = w(2, 4, 128, 64, dtype=bf16)
    with sdpa_kernel(B.CUDNN_ATTENTION):
        sdpa(q, q, q, dropout_p=dropout)


@expect("ok" if torch.__version__ < "2.12" else "failed")
def sdpa_cudnn_dropout_of_a_tenth():
    with_cudnn(0.1)


@expect("ok")
def sdpa_cudnn_dropout_of_an_eighth():
    with_cudnn(0.125)


@expect("failed")
def sdpa_cudnn_deterministic():
    deterministic(lambda: with_cudnn(0.0))


def row_major_fp8():
    a, one = w(64, 64).detach().to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    assert torch._scaled_mm(a[:32], a, one, one, out_dtype=bf16).shape == (32, 64)


expect("failed" if torch.__version__ < "2.11" else "ok", gpu="b200")(row_major_fp8)
expect("failed")(row_major_fp8)


@expect("ok")
def other_back_ends_are_absent():
    assert not (torch.backends.mps.is_available() or torch.xpu.is_available() or torch.version.hip)


# ---- memory
@expect("ok", hi=3.2)
def rms_norm_memory():
    x, norm = w(16, 8192, 4096, dtype=bf16), nn.RMSNorm(4096, device="cuda", dtype=bf16)
    norm(norm(x))  # fused on CUDA: x and two results of 1 GiB each


# ---- CUDA accepts, the CPU does not
@expect("ok")
def histc_of_expert_ids():
    ids = w(512, 8).topk(2).indices
    torch.histc(ids.view(-1), bins=8, min=0, max=8)


@expect("ok")
def transformers_mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        vocab_size=128,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model, ids = (
        MixtralForCausalLM(config).to("cuda", bf16),
        torch.randint(128, (2, 16), device="cuda"),
    )
    model(ids, labels=ids).loss.backward()


@expect("ok")
def fft_half_power_of_two():
    torch.fft.rfft(w(4, 1024, dtype=f16))


@expect("failed" if OLD else "ok")
def fft_bfloat16():
    assert torch.fft.rfft(w(4, 1000, dtype=bf16)).dtype == torch.complex64


@expect("failed" if OLD else "ok")
def stft_bfloat16():
    window = torch.hann_window(64, dtype=bf16, device="cuda")
    torch.stft(
        w(4, 1024, dtype=bf16), 64, window=window, return_complex=True
    ).abs().sum().backward()


@expect("failed" if OLD else "ok")
def angle_and_polar_in_half():
    torch.polar(w(4, dtype=f16), w(4, dtype=f16).angle())


@expect("ok")
def mm_out_dtype():
    a = w(64, 64, dtype=bf16).detach()
    assert torch.mm(a, a, out_dtype=torch.float32).dtype == torch.float32


@expect("ok")
def grouped_mm():
    offs = torch.tensor([32, 64], dtype=torch.int32, device="cuda")
    torch._grouped_mm(w(64, 64, dtype=bf16), w(2, 64, 64, dtype=bf16).transpose(1, 2), offs=offs)


@expect("ok")
def fused_capturable_adam():
    p = nn.Parameter(w(8, 8).detach())
    p.sum().backward()
    torch.optim.AdamW([p], fused=True, capturable=True).step()


@expect("ok")
def batch_norm_half_input():
    nn.BatchNorm2d(4).cuda()(w(2, 4, 8, 8, dtype=f16)).sum().backward()


@expect("ok")
def gpu_scalar_fills_host_tensor():
    torch.zeros(4).fill_(w(4).detach().sum())


@expect("ok")
def gpu_scalar_set_in_host_tensor():
    torch.zeros(4)[0] = w(4).detach().sum()


# ---- CUDA rejects, the CPU does not
@expect("failed")
def stack_host_scalar_with_gpu_scalar():
    torch.stack([w(4).sum(), torch.tensor(0.0)])


@expect("failed")
def cross_entropy_host_scalar_target():
    F.cross_entropy(w(10), torch.tensor(3))


@expect("failed")
def pack_padded_lengths_on_gpu():
    nn.utils.rnn.pack_padded_sequence(w(5, 2, 4), torch.tensor([5, 3], device="cuda"))


@expect("failed")
def tensor_split_positions_on_gpu():
    w(8).tensor_split(torch.tensor([2, 4], device="cuda"))


@expect("failed")
def rng_state_loaded_onto_gpu():
    torch.cuda.set_rng_state(torch.cuda.get_rng_state().cuda())  # torch.load(map_location="cuda")


@expect("failed")
def host_rng_state_loaded_onto_gpu():
    torch.set_rng_state(torch.get_rng_state().cuda())


def deterministic(f):
    torch.use_deterministic_algorithms(True)
    f()


@expect("failed")
def deterministic_cross_entropy_2d():
    deterministic(
        lambda: F.cross_entropy(w(2, 5, 8, 8), torch.zeros(2, 8, 8, device="cuda").long())
    )


@expect("failed")
def deterministic_adaptive_pool_backward():
    deterministic(lambda: F.adaptive_avg_pool2d(w(2, 4, 14, 14), 7).sum().backward())


@expect("failed")
def orthogonal_init_bf16():
    nn.init.orthogonal_(nn.Linear(64, 64).to("cuda", bf16).weight)


@expect("failed")
def cholesky_bf16():
    torch.linalg.cholesky(w(8, 8, dtype=bf16))


@expect("failed")
def ctc_loss_bf16():
    F.ctc_loss(w(50, 2, 20, dtype=bf16), torch.ones(2, 5, device="cuda").long(), [50, 50], [5, 5])


@expect("failed")
def interpolate_uint8_bilinear():
    F.interpolate(torch.zeros(2, 3, 8, 8, dtype=torch.uint8).cuda(), size=16, mode="bilinear")


@expect("failed")
def float8_add():
    x = w(8).detach().to(torch.float8_e4m3fn)
    x + x


@expect("failed")
def scaled_mm_unaligned():
    a, one = w(20, 20).detach().to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    torch._scaled_mm(a, a.t(), one, one, out_dtype=bf16)


@expect("failed")
def int_mm_few_rows():
    a = torch.ones(8, 32, dtype=torch.int8, device="cuda")
    torch._int_mm(a, torch.ones(32, 32, dtype=torch.int8, device="cuda"))


@expect("ok")
def replicate_pad_past_32_bits():
    return F.pad(w(1, 128, 17, 1024, 1024, dtype=bf16), (1, 1, 1, 1, 2, 0), mode="replicate")


@expect("failed")
def replicate_pad_past_32_bits_backward():
    replicate_pad_past_32_bits().sum().backward()


@expect("failed")
def reflect_pad_past_32_bits():
    F.pad(w(17, 128, 1024, 1024, dtype=bf16), (1, 1, 1, 1), mode="reflect")


def scaled_step(dtype):
    model, scaler = nn.Linear(4, 4).to("cuda", dtype), torch.amp.GradScaler()
    scaler.scale(model(w(2, 4, dtype=dtype)).sum()).backward()
    scaler.step(torch.optim.SGD(model.parameters(), 0.1))


@expect("failed")
def grad_scaler_bf16_grads():
    scaled_step(bf16)


@expect("failed")
def grad_scaler_fp16_grads():
    scaled_step(f16)


@expect("ok")
def lstm_under_bf16_autocast_gives_half():
    with torch.autocast("cuda", bf16):
        assert nn.LSTM(4, 4).cuda()(w(3, 2, 4))[0].dtype == f16


@expect("failed")
def bce_under_autocast():
    with torch.autocast("cuda"):
        F.binary_cross_entropy(w(4).sigmoid(), torch.ones(4, device="cuda"))


@expect("failed")
def rnn_backward_in_eval():
    nn.LSTM(4, 4).cuda().eval()(w(3, 2, 4))[0].sum().backward()


@expect("failed")
def pin_gpu_tensor():
    w(4).pin_memory()


@expect("failed")
def host_generator():
    torch.randn(4, device="cuda", generator=torch.Generator())


@expect("failed")
def integer_matmul():
    x = torch.ones(4, 4, dtype=torch.int64, device="cuda")
    x @ x


@expect("failed")
def shuffle_with_default_device():
    torch.set_default_device("cuda")
    next(iter(torch.utils.data.DataLoader(range(8), shuffle=True)))


@expect("failed")
def cuda_in_forked_worker():
    w(1)
    list(
        torch.utils.data.DataLoader(
            range(2), num_workers=1, collate_fn=lambda b: torch.tensor(b).cuda()
        )
    )


# ---- NCCL
@expect("failed", ranks=16, only_ranks=[0, 8])
def dist_set_device_to_global_rank():
    dist.init_process_group("nccl")
    torch.cuda.set_device(dist.get_rank())  # cuda:8, where device_count() is 8
    dist.all_reduce(torch.ones(1, device="cuda"))


@expect("failed", ranks=2)
def dist_all_gather_slice():
    start()
    cls = w(4, 16, 8).detach()[:, 0]
    dist.all_gather([torch.empty(4, 8, device="cuda") for _ in range(2)], cls)


@expect("failed", ranks=2)
def dist_all_reduce_transposed():
    start()
    dist.all_reduce(w(4, 8).detach().t())


@expect("failed", ranks=2)
def dist_broadcast_uint16_tokens():
    start()
    dist.broadcast(torch.zeros(8, dtype=torch.uint16, device="cuda"), 0)


@expect("failed", ranks=2)
def dist_bitwise_or():
    start()
    dist.all_reduce(torch.zeros(1, dtype=torch.int32, device="cuda"), dist.ReduceOp.BOR)


@expect("ok", ranks=2)
def dist_gloo_recv_from_any():
    rank, x = start("gloo"), torch.zeros(4)
    dist.recv(x) if rank else dist.send(x, 1)


@expect("ok", ranks=2)
def dist_tags_differ():
    rank, x = start(), torch.zeros(4, device="cuda")
    dist.recv(x, 0) if rank else dist.send(x, 1, tag=7)


@expect("failed", ranks=2)
def dist_both_irecv_first_unbatched():
    peer, a, b = (
        1 - start(),
        torch.zeros(1 << 24, device="cuda"),
        torch.zeros(1 << 24, device="cuda"),
    )
    [work.wait() for work in (dist.irecv(a, peer), dist.isend(b, peer))]


@expect("failed", ranks=2)
def dist_monitored_barrier():
    start()
    dist.monitored_barrier()


@expect("failed", ranks=2)
def dist_objects_without_set_device():
    dist.init_process_group("nccl")
    dist.all_gather_object([None, None], 1)


@expect("failed", ranks=2)
def dist_default_backend_host_tensor():
    start(None)
    dist.all_reduce(torch.ones(1))


@expect("failed", ranks=2)
def dist_functional_host_tensor():
    from torch.distributed._functional_collectives import all_reduce

    start()
    all_reduce(torch.ones(4), "sum", dist.group.WORLD) + 1


@expect("failed", ranks=4)
def dist_new_group_only_own():
    rank = start()
    group = dist.new_group([0, 1] if rank < 2 else [2, 3])
    dist.all_reduce(torch.ones(1, device="cuda"), group=group)


@expect("ok", ranks=2)
def dist_uneven_all_gather():
    rank = start()
    dist.all_gather(
        [torch.empty(n, device="cuda") for n in (3, 4)], torch.ones(3 + rank, device="cuda")
    )


@expect("failed", ranks=2)
def dist_host_tensor():
    start()
    dist.all_reduce(torch.ones(1))


@expect("ok", ranks=2)
def dist_torchrun_variables():
    os.environ["TORCHELASTIC_MAX_RESTARTS"], os.environ["ROLE_NAME"]


@expect("failed", ranks=2)
def dist_gather_slice():
    rank, x = start(), w(4, 3).detach()[:, 0]
    dist.gather(x, None if rank else [torch.empty(4, device="cuda") for _ in range(2)])


# ---- DDP
class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.a(x), self.b(x)


class Shared(Two):
    def forward(self, x):
        from torch.utils.checkpoint import checkpoint

        return checkpoint(
            self.a, checkpoint(self.a, self.b(x), use_reentrant=True), use_reentrant=True
        )


class Checkpointed(Two):
    def forward(self, x):
        from torch.utils.checkpoint import checkpoint

        return checkpoint(self.a, self.b(x), use_reentrant=True)


def ddp_steps(module, loss, device, **options):
    model = DDP(module.to(device), **options)
    for _ in range(3):
        loss(model, torch.randn(8, 4, device=device)).backward()


DDP_BODIES = {
    "shared_reentrant": lambda d: ddp_steps(Shared(), lambda m, x: m(x).sum(), d),
    "reentrant_find_unused": lambda d: ddp_steps(
        Checkpointed(), lambda m, x: m(x).sum(), d, find_unused_parameters=True
    ),
    "output_not_in_loss": lambda d: ddp_steps(
        Two(), lambda m, x: m(x)[0].sum(), d, find_unused_parameters=True
    ),
    "two_forwards_batch_norm": lambda d: ddp_steps(
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), lambda m, x: (m(x) + m(x)).sum(), d
    ),
    "lazy": lambda d: ddp_steps(nn.LazyLinear(4), lambda m, x: m(x).sum(), d),
}


@expect("failed", ranks=2)
def dist_ddp_shared_reentrant():
    start()
    DDP_BODIES["shared_reentrant"]("cuda")


@expect("ok", ranks=2)
def dist_ddp_output_not_in_loss():
    start()
    DDP_BODIES["output_not_in_loss"]("cuda")


@expect("ok", ranks=2)
def dist_ddp_two_forwards_batch_norm():
    start()
    DDP_BODIES["two_forwards_batch_norm"]("cuda")


@expect("failed", ranks=2)
def dist_ddp_lazy():
    start()
    DDP_BODIES["lazy"]("cuda")


@expect("ok", ranks=2)
def dist_mesh_picks_the_device():
    dist.init_process_group("nccl")
    dist.device_mesh.init_device_mesh("cuda", (2,))
    assert torch.cuda.current_device() == dist.get_rank()


@expect("ok", ranks=2)
def dist_fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    start()
    model = FSDP(nn.Linear(8, 8), device_id=torch.cuda.current_device())
    model(w(2, 8)).sum().backward()


def test_a_mac_s_gpu_is_hidden_and_given_back(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert dry_run(other_back_ends_are_absent).status == "ok" and torch.backends.mps.is_available()


@pytest.mark.parametrize(
    ("gpu", "built_for", "warns"),
    [
        ("v100", ["sm_75", "sm_90"], True),
        ("l4", ["sm_86"], False),
        ("b300", ["sm_100"], False),
        ("b200", ["sm_90a"], True),
        ("b200", ["sm_90", "compute_90"], False),
    ],
)
def test_a_build_needs_code_for_the_card(gpu, built_for, warns, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: " ".join(built_for), raising=False)

    def job():
        assert torch.cuda.get_arch_list() == built_for
        w(4)

    assert [found.code for found in dry_run(job, gpu=gpu).findings] == ["no-kernel-image"] * warns


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_the_verdict_is_that_of_a_gpu(case):
    job, verdict, lo, hi, options = case
    report = dry_run(job, **options)
    assert report.status == verdict, str(report)
    assert lo <= report.peak_bytes / 2**30 <= hi
