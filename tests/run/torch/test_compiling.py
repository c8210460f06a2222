"""`torch.compile` in a whole job: warnings, memory, libraries, and what is not checked."""

import linecache
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shapespec import dry_run
from shapespec.report.html.page import page

MIB = 1 << 20


@pytest.fixture(autouse=True)
def empty_cache():
    yield
    torch.compiler.reset()


def run(job, **options):
    return dry_run(job, protect_files=False, **options)


def marked(entry):
    file, line = (entry["file"], entry["line"]) if type(entry) is dict else (entry.file, entry.line)
    return linecache.getline(file, line).endswith("# here\n")


def only(report, code):
    (finding,) = report.findings
    assert finding.code == code and marked(finding), report
    return finding


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, x, labels=None):
        loss = self.layer(x).pow(2).mean()
        if loss > 10:  # here
            loss = loss.sqrt()
        return loss if labels is None else {"loss": loss}


def train(model, steps=3, sizes=lambda step: 8):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.ones(sizes(step), 4, device="cuda")).sum().backward()  # here
        optimizer.step()


def test_a_break_is_listed_and_is_no_finding():
    report = run(lambda: train(torch.compile(Branching().cuda())))
    (entry,) = report.compile["breaks"]
    assert report.status == "ok" and not report.findings and marked(entry)
    assert "Data-dependent" in entry["reason"] or "generic_jump" in entry["reason"]
    for text in report.to_text(verbose=True), page(report):
        assert f"test_compiling.py:{entry['line']}" in text and "Inductor" in text
    assert not any("self.layer" in str(block) for block in report.unreached)


def test_a_job_that_never_compiles_has_no_such_key():
    assert "compile" not in run(lambda: train(Branching().cuda())).details


def in_place():
    model = Branching().cuda()
    model.compile(fullgraph=True)
    train(model)


BEFORE_THE_RUN = torch.compile(Branching.forward, fullgraph=True)


def with_ddp():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    train(nn.parallel.DistributedDataParallel(torch.compile(Branching().cuda(), fullgraph=True)))


def with_fsdp():
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    model = nn.Sequential(torch.compile(Branching().cuda(), fullgraph=True))
    fully_shard(model[0])
    train(fully_shard(model))


def before_the_run():
    BEFORE_THE_RUN(Branching(), torch.ones(4))


@pytest.mark.parametrize("job", [in_place, before_the_run, with_ddp, with_fsdp])
def test_each_way_to_compile_is_checked(job):
    only(run(job), "compile-error")


def around_ddp():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    train(torch.compile(nn.parallel.DistributedDataParallel(Branching().cuda())))


def with_accelerate():
    from accelerate import Accelerator

    train(Accelerator(dynamo_backend="inductor", mixed_precision="bf16").prepare(Branching()))


def with_lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Branching()

        def training_step(self, batch):
            return self.model(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(max_steps=2, logger=False, enable_checkpointing=False)
    trainer.fit(torch.compile(Task()), DataLoader(TensorDataset(torch.ones(4, 4)), batch_size=2))


@pytest.mark.parametrize(
    ("job", "library"),
    [(around_ddp, "torch"), (with_accelerate, "accelerate"), (with_lightning, "lightning")],
)
def test_a_library_s_compile_is_followed(job, library):
    pytest.importorskip(library)
    report = run(job)
    assert report.status == "ok" and any(map(marked, report.compile["breaks"])), report


def test_trainer_s_compile_is_followed(tmp_path):
    transformers = pytest.importorskip("transformers")

    def job():
        arguments = transformers.TrainingArguments(
            tmp_path, torch_compile=True, max_steps=2, save_strategy="no", report_to=[]
        )
        samples = [{"x": torch.ones(4), "labels": 0}] * 16
        transformers.Trainer(Branching(), arguments, train_dataset=samples).train()

    report = run(job)
    assert report.status == "ok" and any(map(marked, report.compile["breaks"])), report


def test_passing_the_limit_is_a_warning_that_names_the_guard_and_its_line():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) if self.calls else x

    def job():
        with torch._dynamo.config.patch(recompile_limit=2):
            train(torch.compile(Counting(4, 1).cuda(), backend="eager"), steps=5)

    finding = only(run(job), "recompile")
    assert "limit of 2" in finding.message and "self.calls" in finding.message
    assert finding.notes == (f"`calls` is set at {__file__.rpartition('/')[2]}:{line_of('+= 1')}",)


def line_of(text):
    return next(n for n, line in enumerate(linecache.getlines(__file__), 1) if text in line)


@pytest.mark.parametrize(
    ("sizes", "warns"),
    [(lambda step: 3 + step, True), (lambda step: 8 << step, False), (lambda step: 3, False)],
)
def test_compiling_step_after_step_is_a_warning_below_the_limit(sizes, warns):
    def job():
        train(torch.compile(nn.Linear(4, 1).cuda(), dynamic=False, backend="eager"), 6, sizes)

    report = run(job)
    assert not warns or "size mismatch at index 0" in only(report, "recompile").message
    assert len(report.findings) == warns


def test_warming_up_each_phase_with_and_without_gradients_is_no_warning():
    def job():
        layer = nn.Linear(4, 1).cuda()
        model = torch.compile(layer, dynamic=False, backend="eager")
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        with torch._dynamo.config.patch(recompile_limit=64):
            for phase in range(6):
                batch = torch.ones(8 << phase, 4, device="cuda")
                with torch.no_grad():
                    model(batch)
                model(batch).sum().backward()
                optimizer.step()
                optimizer.zero_grad()

    report = run(job)
    assert report.findings == [] and report.compile["graphs"] == 12


def test_a_shape_of_a_late_phase_is_compiled():
    def job():
        model = torch.compile(nn.Linear(4, 1).cuda(), backend="eager")
        train(model, 100_000, lambda step: 8 if step < 90_000 else 16)

    (entry,) = run(job).compile["recompiles"]
    assert marked(entry) and "expected 8, actual 16" in entry["reason"]


def classify(compile, rows=(1 << 12,)):
    def job():
        head = nn.Linear(8, 1 << 12, bias=False).cuda()
        loss_of = compile(lambda x, y: F.cross_entropy(head(x).tanh() * 30, y))
        optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
        for count in rows:
            x, y = torch.ones(count, 8).cuda(), torch.arange(count).cuda() % 7
            loss_of(x, y).backward()
            optimizer.step()
            optimizer.zero_grad()

    return run(job, gpu="h100")


def test_a_fused_chain_keeps_one_buffer_and_moves_less():
    """The partitioner saves the 64 MiB of scores, and their gradient is written over them."""
    eager, compiled = classify(lambda function: function), classify(torch.compile)
    assert eager.peak_bytes > 256 * MIB and 64 * MIB < compiled.peak_bytes < 66 * MIB
    assert compiled.cost["flops_per_step"] == eager.cost["flops_per_step"]
    assert compiled.cost["step_seconds"] < eager.cost["step_seconds"] / 2


def test_a_dynamic_graph_is_measured_at_each_size():
    report = classify(torch.compile, rows=(1 << 10, 1 << 11, 1 << 13))
    assert report.compile["graphs"] == 2 and 128 * MIB < report.peak_bytes < 131 * MIB


def test_tracing_leaves_the_job_as_it_is():
    def job(compile):
        torch.manual_seed(0)
        calls = []

        @compile
        def noisy(x):
            calls.append(len(calls))
            return x + torch.rand(3)

        seen.append([noisy(torch.ones(3)).tolist() for _ in range(2)] + calls)

    seen = []
    job(lambda function: function)
    assert run(lambda: job(torch.compile)).compile["graphs"] == 2 and seen[0] == seen[1]


def test_what_we_cannot_trace_runs_eagerly_and_is_named():
    def job():
        stream = torch.cuda.Stream()

        @torch.compile(fullgraph=True)
        def waited(x):
            stream.synchronize()
            return x @ x  # here

        waited(torch.ones(2, 3, device="cuda"))

    report = run(job)
    only(report, "shape-mismatch")
    assert any("compilation of `waited` was not checked" in text for text in report.assumptions)


def test_an_unknown_mode_is_the_job_s_error():
    assert "Unrecognized mode" in run(lambda: torch.compile(abs, mode="max")).findings[0].message


def test_code_after_a_break_still_meets_our_patches(tmp_path):
    def job():
        model = nn.Linear(4, 1).cuda()
        optimizer = torch.optim.AdamW(model.parameters())

        @torch.compile(backend="eager")
        def step(x):
            optimizer.zero_grad()
            loss = model(x).sum()
            loss.backward()
            torch.save(model.state_dict(), tmp_path / "weights.pt")
            torch.cuda.synchronize()
            optimizer.step()

        for _ in range(3):
            step(torch.ones(2, 4, device="cuda"))

    report = run(job)
    assert (report.status, report.steps, report.findings) == ("ok", 3, [])
    assert any("weights.pt was not saved" in text for text in report.assumptions)


def test_an_input_that_only_the_compiled_graph_saves_must_not_change():
    def job(compile):
        scale = torch.ones(3)
        loss = compile(lambda x: (x * (scale + 1)).sum())(torch.ones(3, requires_grad=True))
        scale.add_(1)
        loss.backward()  # here

    job(lambda function: function)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        job(partial(torch.compile, backend="aot_eager"))
    only(run(lambda: job(torch.compile)), "compile-error")


def test_writes_to_views_are_refused_as_autograd_refuses_them():
    def job(backend, dtype):
        x = torch.ones(4, 4, device="cuda" if torch.cuda.is_available() else "cpu")
        write = torch.compile(lambda a, b: a.add_(1) + b.mul_(2), backend=backend)
        write(x[:2], x.view(dtype)[1:3] if dtype else x[1:3])  # here

    job("aot_eager", None)
    assert run(lambda: job("inductor", None)).findings == []
    with pytest.raises(RuntimeError, match="different dtypes"):
        job("aot_eager", torch.int32)
    only(run(lambda: job("inductor", torch.int32)), "compile-error")


def test_a_triton_kernel_is_part_of_the_graph():
    triton = pytest.importorskip("triton")

    @triton.jit
    def copy(source, target):
        triton.language.store(target, triton.language.load(source))

    def twice(x):
        result = torch.empty_like(x)
        copy[(torch.cuda.get_device_properties(0).multi_processor_count,)](x.sin().cos(), result)
        return result

    report = run(lambda: torch.compile(twice, fullgraph=True)(torch.empty(MIB, device="cuda")))
    assert report.compile["graphs"] == 1 and report.peak_bytes == 3 * 4 * MIB, report


def test_ranks_share_what_autograd_says(tmp_path, monkeypatch):
    from shapespec.run.torch.compiling import private

    def counted(*args, partitioned=private.partitioned, **kwargs):
        (tmp_path / str(dist.get_rank())).touch()
        return partitioned(*args, **kwargs)

    def job():
        dist.init_process_group("nccl")
        torch.cuda.set_device(dist.get_rank())
        if dist.get_rank():
            dist.all_gather_object([None] * 2, 1)  # which waits for the other to have traced
        train(torch.compile(nn.Linear(4, 1).cuda()), steps=1)
        if not dist.get_rank():
            dist.all_gather_object([None] * 2, 0)

    monkeypatch.setattr(private, "partitioned", counted)
    report = run(job, ranks=2)
    assert report.compile["graphs"] == 1 and "1 graph" in str(report)
    assert [path.name for path in tmp_path.iterdir()] == ["0"]


def test_lambdas_on_one_line_are_told_apart():
    def job():
        n = len(sizes)
        grow, cut = (lambda x: x.repeat(1 + (n < 3)), lambda x: x[: 1 + (n < 3)])
        both = torch.compile(lambda x: (grow(x), cut(x), print()), backend="eager")
        sizes.extend(map(len, both(torch.ones(5, device="cuda"))[:2]))

    sizes = []
    assert len(run(job).compile["breaks"]) == 1 and sizes == [10, 2]


def test_torch_s_switch_turns_the_checks_off(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    report = run(in_place)
    assert (report.status, report.steps) == ("ok", 3) and "compile" not in report.details
