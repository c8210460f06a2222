"""Kernels that exist only on a GPU, and code that hooks into torch."""

import copy
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from shapespec import dry_run
from tests.run.torch.helpers import clean, only_finding


def weights(*shape, dtype=torch.float32):
    return torch.empty(*shape, dtype=dtype, device="cuda").requires_grad_()


def test_a_replay_gives_a_graph_s_results_new_values():
    def job():
        graph, count = torch.cuda.CUDAGraph(), torch.zeros(100, device="cuda")
        with torch.cuda.graph(graph):
            assert torch.cuda.is_current_stream_capturing()
            count += 1
        torch.compiler.cudagraph_mark_step_begin()
        graph.replay()
        assert count.tolist() != [1] * 100

    clean(job)


def test_a_capture_can_t_wait_for_the_gpu():
    def job():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            weights(4).sum().item()

    assert "when stream is capturing" in only_finding(job).message


def test_flex_attention_gives_its_extra_results_and_checks_its_mask():
    def job(length):
        from torch.nn.attention import flex_attention as flex

        query = weights(1, 4, 128, 64, dtype=torch.bfloat16)
        mask = flex.create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, "cuda")
        request = flex.AuxRequest(lse=True)
        out, aux = flex.flex_attention(query, query, query, block_mask=mask, return_aux=request)
        assert (aux.lse.shape, aux.lse.dtype, aux.max_scores) == ((1, 4, 128), torch.float32, None)
        out.sum().backward()
        assert query.grad.shape == query.shape

    clean(lambda: job(128))
    assert only_finding(lambda: job(256)).code == "shape-mismatch"


def test_factories_that_a_framework_has_wrapped(monkeypatch):
    def on_gpu(real):
        return lambda *args, **options: real(*args, **options | {"device": "cuda"})

    def job():
        with monkeypatch.context() as patch:
            for name in ("empty", "zeros", "ones", "full"):
                patch.setattr(torch, name, on_gpu(getattr(torch, name)))
            weight = torch.nn.init.ones_(torch.nn.Parameter(torch.empty(2049, 3).bfloat16()))
            assert weight.is_cuda and weight.softmax(0).sum().item()

    clean(job)


def test_a_dispatch_mode_of_the_job_s_own():
    class Through(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs or {})

    def job():
        with Through():
            labels = torch.zeros(8, dtype=torch.long, device="cuda")
            torch.nn.functional.cross_entropy(weights(8, 4), labels).backward()

    clean(job)


def test_a_deep_copy_keeps_strides_and_a_file_is_read():
    def job(device):
        strides = copy.deepcopy(torch.ones(3, 3, device=device)[:, :1]).stride()
        seen.append((strides, torch.from_file(__file__, size=4, dtype=torch.uint8).tolist()))

    seen = []
    job("cpu")
    assert dry_run(lambda: job("cuda")).status == "ok" and seen[0] == seen[1]


def test_a_storage_is_one_object_that_lives_as_long_as_its_memory():
    def job(device):
        x = torch.ones(6, device=device) * 2
        first, weak = weakref.ref(x.untyped_storage()), StorageWeakRef(x.untyped_storage())
        facts = [
            first() is x[2:].untyped_storage(),
            weak == StorageWeakRef(x.view(2, 3).untyped_storage()),
        ]
        held = x.untyped_storage()
        del x
        again = torch.empty(0, device=device).set_(held)
        facts += [again.tolist(), again.untyped_storage().data_ptr() == held.data_ptr()]
        del held, again
        facts.append(weak.expired())
        del weak  # in torch 2.9 it keeps the Python object alive
        seen.append([*facts, first() is None])

    seen = []
    job("cpu")
    assert dry_run(lambda: job("cuda")).status == "ok" and seen[0] == seen[1]


def test_a_storage_that_the_job_holds_keeps_its_memory():
    def job(keep):
        kept = [torch.empty(2**28, device="cuda").untyped_storage() if keep else None]
        torch.empty(2**28, device="cuda").untyped_storage()
        torch.empty(2**28, device="cuda")
        return len(kept)

    assert [dry_run(partial(job, keep)).peak_bytes for keep in (0, 1)] == [2**30, 2**31]


SOURCE = "__global__ void fill(const long* ids, /* the result */ float* out, int n) {}"


def test_cuda_source_leaves_unknown_only_what_it_may_write():
    def job():
        ids, out = torch.arange(4, device="cuda"), torch.zeros(4, device="cuda")
        torch.cuda._compile_kernel(SOURCE, "fill")((4, 1, 1), (32, 1, 1), [ids, out, 4])
        assert ids.tolist() == [0, 1, 2, 3] and out.tolist() != [0] * 4

    clean(job)


@pytest.mark.parametrize(
    ("device", "options", "words"),
    [
        ("cpu", {}, "on the GPU"),
        ("cuda", {"block": (2048, 1, 1)}, "invalid argument"),
        ("cuda", {"shared_mem": 1 << 16}, "shared memory"),
    ],
)
def test_a_launch_of_cuda_source_is_checked(device, options, words):
    def job():
        kernel = torch.cuda._compile_kernel(SOURCE, "fill")
        kernel(args=[weights(4), torch.zeros(4, device=device), 4], **options)

    assert words in only_finding(job).message


@pytest.mark.parametrize("is_compiled", [False, True])
def test_only_the_compiler_lets_backward_leave_out_its_last_nones(is_compiled):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            return x * factor

        @staticmethod
        def backward(ctx, gradient):
            return (gradient,)

    def job():
        scale = torch.compile(
            lambda x: Scale.apply(x, 2.0), backend="eager", disable=not is_compiled
        )
        scale(torch.nn.Linear(2, 2).weight).sum().backward()

    assert dry_run(job).status == ("ok" if is_compiled else "failed")
    with nullcontext() if is_compiled else pytest.raises(RuntimeError, match="number of gradients"):
        job()


@pytest.mark.parametrize("size", [4, 1 << 22])
def test_only_the_compiler_shifts_unsigned_words(size):
    def widen(x):
        return ((x.view(torch.uint16).to(torch.uint32) << 16) | 1).view(torch.float32)

    def job(function):
        assert function(weights(size, dtype=torch.bfloat16).detach()).sum().item() is not None

    clean(lambda: job(torch.compile(widen)))
    assert "UInt32" in only_finding(lambda: job(widen)).message


def test_a_tensor_has_the_exact_type_that_it_really_would():
    def job():
        layer = torch.nn.Linear(2, 2)
        for x in (layer(torch.ones(2)), layer.weight):
            kinds = torch.Tensor, torch.nn.Parameter
            seen.append([(type(x) == k, type(x) != k, type(x) is k, type(x) in [k]) for k in kinds])  # noqa: E721
        assert type(x) is not torch.Tensor and x.__class__ is torch.nn.Parameter

    seen = []
    job()
    assert dry_run(job).findings == [] and seen[:2] == seen[2:]
