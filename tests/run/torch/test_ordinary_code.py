"""Code that runs on a GPU must run as it is, and get no finding."""

import copy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.run.torch.helpers import clean, computed, only_finding


def in_context():
    with torch.device("cuda"):
        return nn.Linear(2, 2).weight


def by_default():
    torch.set_default_device("cuda")
    return torch.tensor([1.0]) + torch.arange(1)


ON_GPU = {
    "to": lambda: torch.ones(2).to("cuda"),
    "to index": lambda: torch.ones(2).to(0),
    "module to index": lambda: torch.nn.Linear(2, 2).to(0).weight,
    "to keywords": lambda: torch.ones(2).to(device="cuda:0", dtype=torch.half, non_blocking=True),
    "to dtype": lambda: torch.ones(2).to(torch.device("cuda"), torch.half),
    "to tensor": lambda: torch.ones(2).to(computed(1)),
    "device index": lambda: torch.ones(2, device=torch.device(0)),
    "cuda": lambda: torch.ones(2).pin_memory().cuda(non_blocking=True),
    "current": lambda: torch.ones(2, device=torch.cuda.current_device()),
    "accelerator": lambda: torch.ones(2, device=torch.accelerator.current_accelerator()),
    "tensor": lambda: torch.tensor([1, 2], device="cuda"),
    "as_tensor": lambda: torch.as_tensor(np.ones(2), device="cuda"),
    "like": lambda: torch.zeros_like(torch.ones(2), device="cuda"),
    "new_zeros": lambda: computed(1).new_zeros(2),
    "new_tensor": lambda: computed(1).new_tensor([1, 2]),
    "new": lambda: computed(1).new(2, 3).zero_(),
    "type_as": lambda: torch.ones(2).type_as(computed(1)),
    "type": lambda: torch.ones(2).type(torch.cuda.LongTensor),
    "type name": lambda: torch.ones(2).type(computed(1).type()),
    "legacy": lambda: torch.cuda.FloatTensor(2, 3),
    "generator": lambda: torch.rand(2, device="cuda", generator=torch.Generator("cuda")),
    "one_hot": lambda: F.one_hot(computed(2, 3).argmax(1), 3),
    "where": lambda: torch.where(computed(2) > 0, 1.0, 0.0),
    "host scalar": lambda: torch.tensor(2.0) * computed(2),
    "host index": lambda: computed(4)[torch.tensor([0, 1])][[0]],
    "module keyword": lambda: nn.Linear(2, 2).to(device="cuda").weight,
    "module like": lambda: nn.Linear(2, 2).to(computed(1)).weight,
    "vmap": lambda: torch.vmap(lambda x: x + torch.ones(2, device=x.device))(computed(3, 2)),
    "jvp": lambda: torch.func.jvp(torch.sin, (computed(2),), (computed(2),))[1],
    "deepcopy": lambda: copy.deepcopy(nn.Linear(2, 2).cuda()).weight,
    "to_empty": lambda: nn.Linear(2, 2, device="meta").to_empty(device="cuda").weight,
    "context": in_context,
    "default": by_default,
}


@pytest.mark.parametrize("make", ON_GPU.values(), ids=ON_GPU)
def test_ways_onto_the_gpu(make):
    def job():
        tensor = make()
        assert tensor.is_cuda and tensor.device == torch.device("cuda", 0)
        assert tensor.cpu().device == torch.device("cpu")

    clean(job)
    assert torch.ones(1).device == torch.device("cpu")


def test_cuda_queries_streams_and_events():
    def job():
        assert torch.cuda.is_available() and torch.cuda.is_bf16_supported()
        assert torch.cuda.get_device_properties(0).total_memory == 24 << 30
        torch.cuda.manual_seed_all(0)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        side = torch.cuda.Stream()
        start.record()
        with torch.cuda.stream(side), torch.cuda.device(1), torch.random.fork_rng():
            kept = torch.ones(256, device="cuda")
            kept.record_stream(side)
        torch.cuda.current_stream().wait_stream(side)
        end.record()
        torch.cuda.synchronize()
        assert start.elapsed_time(end) > 0 and kept.device.index == 1
        assert torch.cuda.memory_allocated(1) == 1024

    clean(job, max_memory="24GiB")


OPTIMIZERS = {
    "SGD": lambda p: torch.optim.SGD(p, momentum=0.9, nesterov=True),
    "fused SGD": lambda p: torch.optim.SGD(p, momentum=0.9, fused=True),
    "AdamW": torch.optim.AdamW,
    "fused AdamW": lambda p: torch.optim.AdamW(p, fused=True),
    "capturable Adam": lambda p: torch.optim.Adam(p, capturable=True, amsgrad=True),
    "plain Adam": lambda p: torch.optim.Adam(p, foreach=False),
    **{name: getattr(torch.optim, name) for name in ("RMSprop", "Adagrad", "NAdam", "Adafactor")},
}


@pytest.mark.parametrize("optimizer_for", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_mixed_precision_training(optimizer_for):
    def job():
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.LazyLinear(5))
        model = torch.compile(model.cuda().to(memory_format=torch.channels_last))
        model(torch.randn(2, 3, 8, 8).cuda())
        optimizer, scaler = optimizer_for(model.parameters()), torch.amp.GradScaler()
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        while True:
            with torch.autocast("cuda"):
                logits = model(torch.randn(2, 3, 8, 8).cuda())
                loss = F.cross_entropy(logits, torch.tensor([0, 4]).cuda(), label_smoothing=0.1)
            assert (logits.dtype, loss.dtype) == (torch.float16, torch.float32)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
            scaler.step(optimizer)
            scaler.update()
            schedule.step(loss.detach())
            assert all(p.grad.is_cuda for p in model.parameters())
            optimizer.zero_grad()
            print(f"{loss:.2f} {loss} {loss.item():.1f}", logits, scaler.get_scale())

    assert clean(job, steps=3).steps == 3


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_transformer_with_tied_weights(reentrant):
    def job():
        model = nn.ModuleDict({"embed": nn.Embedding(50, 16), "head": nn.Linear(16, 50)})
        model.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        model.head.weight = model.embed.weight
        nn.init.trunc_normal_(model.embed.weight)
        nn.init.orthogonal_(model.layer.linear1.weight)
        model.cuda()
        assert model.head.weight is model.embed.weight
        ids = torch.randint(50, (2, 6)).cuda()

        def layer(hidden):
            mask = nn.Transformer.generate_square_subsequent_mask(6, device=hidden.device)
            return model.layer(hidden, mask, is_causal=True)

        with torch.autocast("cuda", torch.bfloat16):
            logits = model.head(checkpoint(layer, model.embed(ids), use_reentrant=reentrant))
        logits.float().mean().backward()
        assert model.embed.weight.grad.dtype == torch.float32
        with torch.inference_mode():
            assert model.eval().layer(model.embed(ids), src_key_padding_mask=ids == 0).is_cuda

    clean(job)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("packed", [False, True])
def test_recurrent_layers_match_real_torch(kind, device, packed):
    def run(device):
        extra = {"proj_size": 3} if kind is nn.LSTM else {}
        model = kind(4, 5, 2, batch_first=True, bidirectional=True, **extra).to(device)
        source = nn.Embedding(9, 4).to(device)(torch.ones(3, 7, dtype=torch.long, device=device))
        if packed:
            source = rnn.pack_padded_sequence(source, [2, 6, 4], True, enforce_sorted=False)
        output, state = model(source)
        output = rnn.pad_packed_sequence(output, True)[0] if packed else output
        output.sum().backward()
        tensors = [output, *state, model.weight_ih_l0.grad]
        assert all(tensor.device.type == device for tensor in tensors)
        return [(tensor.shape, tensor.is_contiguous()) for tensor in tensors]

    seen = []
    clean(lambda: seen.extend(run(device)))
    assert seen == run("cpu")


def test_gradients_cross_devices_and_double_backward():
    def job():
        host, gpu = nn.Linear(3, 3), nn.Linear(3, 1).cuda()
        source = torch.randn(4, 3, requires_grad=True)
        (slope,) = torch.autograd.grad(gpu(host(source).cuda()).sum(), source, create_graph=True)
        slope.norm().backward()
        assert not slope.is_cuda and not host.weight.grad.is_cuda and gpu.weight.grad.is_cuda

    clean(job)


def test_inference_mode_takes_composite_operators_apart():
    @torch.inference_mode()
    def job():
        with torch.inference_mode(False):
            earlier = computed(2)
        assert not earlier.detach().is_inference() and torch.tensor(3, device="cuda") == 3
        with torch.autocast("cuda"):
            scores = nn.Linear(3, 4).cuda()(torch.ones(2, 5, 3).cuda())
        assert scores.mT.reshape(-1).dtype == torch.float16
        assert scores.mT.contiguous().is_contiguous() and not scores.cpu().is_cuda

    clean(job)


def test_workers_and_threads():
    def job():
        model = nn.Linear(3, 2).cuda()
        loader = DataLoader(TensorDataset(torch.randn(9, 3)), 4, num_workers=2, pin_memory=True)
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(lambda batch: model(batch[0].to("cuda")), loader))
        assert [len(result) for result in results] == [4, 4, 1]

    before = threading.active_count()
    clean(job)
    assert threading.active_count() <= before


def test_a_huge_host_dataset_is_abstract_and_still_loads():
    def job():
        data = TensorDataset(torch.randn(1 << 20, 1 << 12), torch.randint(3, (1 << 20,)))
        model = nn.Linear(1 << 12, 3)
        for workers in (0, 1):
            features, labels = next(iter(DataLoader(data, 4, num_workers=workers)))
            F.cross_entropy(model(features), labels).backward()

    assert clean(job).peak_bytes >= 1 << 34


def test_scripted_functions_and_custom_autograd():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, source):
            return source * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * torch.full((3,), 2.0, device="cuda")

    def job():
        @getattr(torch.jit, "script", torch.compile)
        def shifted(source):
            return source + torch.ones(3, device=source.device)

        Doubled.apply(shifted(computed(3))).sum().backward()

    clean(job)


def test_ctc_and_parametrised_layers():
    def job():
        layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        model = nn.Sequential(layer, nn.utils.parametrizations.weight_norm(nn.Linear(4, 5))).cuda()
        average = torch.optim.swa_utils.AveragedModel(model)
        scores = model(torch.randn(9, 2, 4).cuda()).log_softmax(-1)
        lengths = torch.tensor([9, 7]).cuda(), torch.tensor([3, 2])
        F.ctc_loss(scores, torch.randint(1, 5, (2, 3)).cuda(), *lengths).backward()
        for _ in range(2):
            average.update_parameters(model)

    clean(job)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_debugging_aids_and_the_encoders_fast_path():
    def job():
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 1).cuda()
        with torch.autograd.detect_anomaly(), torch.autograd.graph.save_on_cpu(pin_memory=True):
            encoder(computed(2, 3, 8)).sum().backward()
        with torch.no_grad():
            padding = torch.tensor([[False, False, True]] * 2).cuda()
            result = encoder.eval()(computed(2, 3, 8), src_key_padding_mask=padding)
        torch.testing.assert_close(result, result + 0)

    clean(job)


def test_torch_s_own_scripted_classes_find_their_names(tmp_path):
    (tmp_path / "job.py").write_text("import torch.distributed.optim\ntorch.ones(1).cuda()")
    command = [sys.executable, "-m", "shapespec", "run", "job.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout


def test_exports_write_nothing_or_are_inconclusive(tmp_path):
    def job():
        model = nn.Linear(2, 2).cuda()
        torch.onnx.export(model, computed(1, 2), tmp_path / "model.onnx")
        if hasattr(torch.jit, "script"):
            torch.jit.script(model).save(tmp_path / "model.pt")

    clean(job)
    assert list(tmp_path.iterdir()) == []
    finding = only_finding(lambda: torch.export.export(nn.Linear(2, 2).cuda(), (computed(2),)))
    assert finding.code == "unsupported"


def test_data_parallel_gathers_one_loss_a_gpu():
    class Loss(nn.Linear):
        def forward(self, source):
            return {"loss": super().forward(source).sum()}

    def job():
        model = nn.DataParallel(Loss(2, 2).cuda(), device_ids=[0, 1])
        assert model(torch.ones(4, 2))["loss"].shape == (2,)

    clean(job)


def test_a_tensor_on_a_slice_of_a_storage():
    def job(device):
        whole = torch.arange(8.0, device=device)
        part = torch.empty([], device=device).set_(source=whole.untyped_storage()[8:20])
        part.zero_()
        assert part.shape == (3,) and part.data_ptr() == whole[2:].data_ptr()
        assert whole.tolist() == [0, 1, 0, 0, 0, 5, 6, 7]

    job("cpu")
    clean(lambda: job("cuda"))


def test_actions_that_a_long_rollout_stores_as_floats_stay_valid():
    def job():
        policy, actions = torch.nn.Linear(4, 2).cuda(), torch.zeros(128, 4, device="cuda")
        for step in range(128):
            scores = policy(torch.ones(4, 4, device="cuda"))
            actions[step] = torch.distributions.Categorical(logits=scores).sample()
        scores = policy(torch.ones(512, 4, device="cuda"))
        torch.distributions.Categorical(logits=scores).log_prob(actions.flatten().long())

    clean(job)
