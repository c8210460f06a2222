"""Each job keeps 16 MiB a step, which fills 80 GiB at about step 5,120."""

import subprocess
import sys
import textwrap

import pytest

from shapespec import dry_run
from tests.analyses.scripts import job_of, marked_finding

LOOP = """
import collections, torch
model = torch.nn.Linear(4, 4096).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
kept, total, verbose = [], 0, True

class Log:
    def __init__(self):
        self.rows = dict(out=[])
    def add(self, out):
        self.rows["out"].append(out.detach())  # in Log

def flush():
    kept.clear()

{before}
for epoch in range({epochs}):
    {each_epoch}
    for step in range({steps}):
        out = model(torch.zeros(1024, 4, device="cuda"))
        optimizer.zero_grad()
        out.sum().backward()
        optimizer.step()
{keep}
"""
POOL = "pool = [model.weight.new_empty(1 << 23) for _ in range(50)]"
SLOTTED = "class Box: __slots__ = ('rows',)\nbox = Box(); box.rows = []"
TWO = "log = Log(); log.add = lambda out: log.rows['out'].append(out[:512].clone())"


def job(tmp_path, keep, before="", each_epoch="pass", epochs=1, steps=6000):
    parts = {"before": before, "each_epoch": each_epoch, "epochs": epochs, "steps": steps}
    return job_of(LOOP.format(keep=textwrap.indent(keep, " " * 8), **parts), tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"keep": "kept.append(out)  # here"},
        {"keep": "kept += [out.detach()]  # here", "epochs": 60, "steps": 100},
        {"keep": "if verbose:\n    kept.append({'out': out})  # here", "each_epoch": "flush()"},
        {"keep": "kept.append(out)  # here", "steps": "max(12_000 // 2, 1)"},
        {"keep": "kept[step] = out  # here", "before": "kept = {}"},
        {"keep": "total += model(out[:, :4]).exp().mean()  # here", "steps": 9000},
        {
            "keep": "kept = torch.cat([kept, out.detach()])  # here",
            "before": "kept = model.weight.new_zeros(0)",
        },
        {"keep": "kept.append(out)  # here", "before": "kept = collections.deque(maxlen=5900)"},
        {"keep": "kept.append(out)  # here\nif step % 5900 == 5899:\n    kept.clear()"},
        {"keep": "kept.append(out)  # here\nif len(kept) >= 5900:\n    kept.clear()"},
        {"keep": "kept.append(out)  # here\nif kept:\n    total = len(kept)"},
        {"keep": "kept = kept + [out[0, 0].detach()]  # here"},
        {"keep": "kept[f'step {step}'] = out  # here", "before": "kept = {}"},
        {"keep": "kept.append(out)  # here", "steps": "10**9 // 3"},
        {"keep": "kept.append(out)  # here\nlog.add(out * 2)", "steps": 4000, "before": TWO},
        {"keep": "box.rows.append(out)  # here", "before": SLOTTED},
    ],
    ids=lambda options: options["keep"][:24],
)
@pytest.mark.usefixtures("too_long_to_run_whole")
def test_the_line_that_keeps_the_tensors(options, tmp_path):
    finding = marked_finding(dry_run(job(tmp_path, **options)), "memory-growth")
    assert "80.0 GiB run out at about step" in finding.message


@pytest.mark.usefixtures("too_long_to_run_whole")
def test_the_step_follows_from_the_limit(tmp_path):
    report = dry_run(job(tmp_path, "log.add(out)", "log = Log()", steps=100), max_memory="1GiB")
    finding = marked_finding(report, "memory-growth", "# in Log")
    assert 60 <= int(finding.message.rpartition(" ")[2]) <= 65


@pytest.mark.parametrize(
    "options",
    [
        {"keep": "kept.append(out)", "steps": 4000},
        {"keep": "kept.append(out.detach().cpu())"},
        {"keep": "kept.append(out.sum().detach())"},
        {"keep": "kept.append(out)", "each_epoch": "kept = []", "epochs": 60, "steps": 100},
        {"keep": "log.add(out)", "each_epoch": "log = Log()", "epochs": 60, "steps": 100},
        {"keep": "kept.append(out)", "before": "kept = collections.deque(maxlen=100)"},
        {"keep": "kept.append(out)\nif len(kept) > 100:\n    kept.pop(0)"},
        {"keep": "kept.append(out)\nkept = kept[-100:]"},
        {"keep": "kept.append(out)\ndel kept[:-1000]"},
        {"keep": "kept[:] = kept[-1000:]\nkept.append(out)"},
        {"keep": "kept.append(out)\nif len(kept) == 1000:\n    flush()"},
        {"keep": "kept.append(out)\nif len(kept) > 1000:\n    kept.pop(0)"},
        {"keep": "if len(kept) < 1000:\n    kept.append(out)"},
        {"keep": "kept.append(pool[step])", "before": "pool = torch.empty(6000, 1 << 20).cuda()"},
        {"keep": "kept.append(pool[step % 50])", "before": POOL},
        {"keep": "kept = out.new_empty(step + 1, 1 << 18)"},
        {"keep": "kept[step * 37 % 1000] = out", "before": "kept = {}"},
        {"keep": "kept.append(out)\nif step % 100 == 99:\n    flush()"},
        {"keep": "kept.append(out)\nif step == 300:\n    break"},
        {"keep": "if step < 100:\n    kept.append(out)"},
        {"keep": "if len(kept) >= 100:\n    continue\nkept.append(out)"},
        {"keep": "kept[step % 100] = out", "before": "kept = {}"},
        {
            "keep": "kept = torch.cat([kept, out.detach()])[-99999:]",
            "before": "kept = model.weight.new_zeros(0)",
        },
    ],
    ids=lambda options: options["keep"][-24:],
)
def test_what_is_bounded_stays_quiet(options, tmp_path):
    assert dry_run(job(tmp_path, **options)).findings == []


LIGHTNING = """
import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.outputs = torch.nn.Linear(4, 1 << 22), []
    def training_step(self, batch, number):
        out = self.layer(batch)
        self.outputs.append(out.detach())  # here
        return out.sum()
    def on_train_epoch_end(self):
        self.outputs.clear()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer = lightning.Trainer({limit}, **quiet)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.zeros({rows}, 4)))
"""


@pytest.mark.parametrize(
    ("limit", "rows", "grows"),
    [("max_epochs=2", 6000, True), ("max_epochs=9", 1000, False), ("max_steps=99", 6000, False)],
)
def test_under_lightning(limit, rows, grows, tmp_path):
    pytest.importorskip("lightning")
    report = dry_run(job_of(LIGHTNING.format(limit=limit, rows=rows), tmp_path))
    assert marked_finding(report, "memory-growth") if grows else report.findings == []


@pytest.mark.usefixtures("too_long_to_run_whole")
def test_in_jax():
    jax = pytest.importorskip("jax")

    def train():
        @jax.jit
        def step(weights):
            return weights - jax.grad(lambda w: w.sum())(weights)

        weights, history = jax.random.normal(jax.random.key(0), (2048, 2048)), []
        for _ in range(6000):
            weights = step(weights)
            history.append(weights)  # here

    marked_finding(dry_run(train), "memory-growth")


@pytest.mark.parametrize(
    ("steps", "more", "late", "grows"),
    [
        ("range(6000)", "", False, True),
        ("range(4000)", "", False, False),
        ("range(6000)", "if step % 100 == 99: flush()", False, False),
        ("itertools.count()", "", True, True),
        ("itertools.count()", "if step % 100 == 99: flush()", True, False),
    ],
)
def test_a_loop_that_is_not_followed_to_its_end(steps, more, late, grows, tmp_path):
    text = LOOP.replace("for epoch in range({epochs})", "if True").replace("range({steps})", steps)
    keep = textwrap.indent(f"kept.append(out)  # here\n{more}", " " * 8)
    text = text.format(before="import itertools", each_epoch="", keep=keep)
    report = dry_run(job_of(text, tmp_path), late=late)
    assert marked_finding(report, "memory-growth") if grows else report.findings == []


def test_in_a_job_that_is_restarted(tmp_path):
    path = str(tmp_path / "last.pt")
    before = (
        f"import os\nif os.path.exists({path!r}):\n    model.load_state_dict(torch.load({path!r}))"
    )
    save = f"torch.save(model.state_dict(), {path!r})"
    keep = f"kept.append(out)  # here\nif step % 1000 == 999:\n    {save}"
    report = dry_run(job(tmp_path, keep, before))
    assert report.details["coverage"]["restarted"] and marked_finding(report, "memory-growth")


@pytest.mark.parametrize(
    ("value", "step"),
    [
        ("out.detach().cpu()", 8192),
        ("out.detach().cpu().numpy()", 8192),
        ("{'rows': out[:256].tolist()}", 4096),
    ],
)
def test_on_the_host(value, step, tmp_path):
    report = dry_run(job(tmp_path, f"kept.append({value})  # here", steps=9000))
    message = marked_finding(report, "memory-growth").message
    assert message.startswith("host memory grows") and "128.0 GiB run out" in message
    assert int(message.rpartition(" ")[2].replace(",", "")) == pytest.approx(step, abs=3)


EVALUATION = """
import itertools, torch
from torch.utils.data import DataLoader
model = torch.nn.Linear(4, 1 << 22).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader, ever = DataLoader(torch.zeros({rows}, 4)), []

@torch.no_grad()
def evaluate():
    kept = []
    for number, x in enumerate({batches}):
        out = model(x.cuda())
{keep}

for step in range({steps}):
    optimizer.zero_grad()
    model(torch.zeros(1, 4).cuda()).sum().backward()
    optimizer.step()
    if step % 100 == 99:
        evaluate()
evaluate()
"""


def evaluation(tmp_path, keep, rows=6000, batches="loader", steps=300):
    parts = {"rows": rows, "batches": batches, "steps": steps}
    return job_of(EVALUATION.format(keep=textwrap.indent(keep, " " * 8), **parts), tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "kept.append(out)  # here"}, "80.0 GiB run out at about batch 5,1"),
        ({"keep": "kept.extend(out)  # here\nif number % 50 == 0:\n    print()"}, "GPU memory"),
        ({"keep": "kept.append(out.cpu())  # here", "rows": 9000}, "host memory"),
        ({"keep": "kept.append(out.cpu().numpy())  # here", "rows": 9000}, "host memory"),
        ({"keep": "kept.extend(out[0, : 1 << 20].tolist())  # here"}, "host memory"),
        ({"keep": "ever.append(out)  # here", "rows": 100, "steps": 6000}, "GPU memory"),
    ],
    ids=lambda each: each["keep"][:28] if isinstance(each, dict) else "",
)
def test_in_an_evaluation(options, message, tmp_path):
    report = dry_run(evaluation(tmp_path, **options))
    assert message in marked_finding(report, "memory-growth").message


@pytest.mark.parametrize(
    "options",
    [
        {"keep": "kept.append(out)", "rows": 4000},
        {"keep": "kept.append(out)", "rows": 100, "steps": 6000},
        {"keep": "ever.append(out)", "rows": 100, "steps": 4000},
        {"keep": "kept.append(out.argmax(1))"},
        {"keep": "if number < 100:\n    kept.append(out)"},
        {"keep": "if number < 100:\n    kept.append(out)", "steps": 0},
        {"keep": "if len(kept) < 100:\n    kept.append(out)"},
        {"keep": "kept.append(out)\nif number == 6000 // 3:\n    break"},
        {"keep": "kept.append(out)\nif (number + 1) % 100 == 0:\n    kept.clear()"},
        {"keep": "kept = [*kept, out][-100:]"},
        {"keep": "kept.append(out)", "batches": "itertools.islice(loader, len(loader) // 2)"},
    ],
    ids=lambda options: options["keep"][-24:],
)
def test_a_bounded_evaluation_stays_quiet(options, tmp_path):
    assert {f.code for f in dry_run(evaluation(tmp_path, **options)).findings} <= {"no-step"}


@pytest.mark.parametrize(("limit", "grows"), [(1.0, True), (1000, False)])
def test_in_a_validation_under_lightning(limit, grows, tmp_path):
    pytest.importorskip("lightning")
    text = LIGHTNING.replace("        self.outputs.append(out.detach())  # here\n", "").replace(
        "    def on_train_epoch_end",
        "    def validation_step(self, batch, number):\n"
        "        self.outputs.append(self.layer(batch))  # here\n"
        "    def on_validation_epoch_end",
    )
    text = text.replace("4)))\n", "4)), torch.utils.data.DataLoader(torch.zeros(6000, 4)))")
    text = text.format(limit=f"max_epochs=2, limit_val_batches={limit}", rows=100)
    report = dry_run(job_of(text, tmp_path))
    assert marked_finding(report, "memory-growth") if grows else report.findings == []


TRAINER = """
import torch, transformers
class Model(torch.nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return dict(loss=logits.mean(), logits=logits)
rows = [dict(x=torch.zeros(4), labels=0)] * 6000
arguments = transformers.TrainingArguments(
    {folder!r}, max_steps=200, eval_strategy="steps", eval_steps=100, save_strategy="no",
    report_to=[], disable_tqdm=True, eval_accumulation_steps={every},
)
trainer = transformers.Trainer(
    Model(4, 1 << 21), arguments, None, rows, rows, compute_metrics=lambda _: dict(score=0)
)
trainer.train()  # here
"""


@pytest.mark.parametrize(("every", "grows"), [(None, True), (1, False), (50, False)])
@pytest.mark.usefixtures("too_long_to_run_whole")
def test_in_an_evaluation_under_the_trainer(every, grows, tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    text = TRAINER.format(folder=str(tmp_path), every=every)
    report = dry_run(job_of(text, tmp_path))
    assert marked_finding(report, "memory-growth") if grows else report.findings == []


WORKERS = """
import resource, torch
from torch.utils.data import DataLoader
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
kept = []
for x in DataLoader(torch.zeros({rows}, 4), num_workers=1, pin_memory={pins}):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
    kept.append({value})  # here
"""


@pytest.mark.usefixtures("few_files", "too_long_to_run_whole")
@pytest.mark.parametrize(
    ("change", "grows"),
    [
        ({}, True),
        ({"value": "{'row': x[0].numpy()}"}, True),
        ({"value": "x.clone()"}, False),
        ({"value": "x.tolist()"}, False),
        ({"rows": 900}, False),
        ({"pins": True}, False),
    ],
    ids=str,
)
def test_the_files_that_batches_from_workers_keep_open(change, grows, tmp_path):
    parts = {"value": "x", "rows": 3000, "pins": False} | change
    report = dry_run(job_of(WORKERS.format(**parts), tmp_path))
    if grows:
        assert "1,024 run out at about step 1,0" in marked_finding(report, "memory-growth").message
    else:
        assert report.findings == []


def test_real_torch_does_run_out_of_files(tmp_path):
    limit = "resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))\nkept = []"
    text = WORKERS.format(value="x", rows=300, pins=False).replace("kept = []", limit)
    done = subprocess.run([sys.executable, "-c", text], capture_output=True, text=True, timeout=120)
    assert done.returncode and ("open files" in done.stderr or "ancdata" in done.stderr)


def test_the_run_does_not_hold_what_the_job_keeps(tmp_path):
    """Each step keeps 512 MiB as an array, so the steps that run would take over 10 GiB."""
    keep = "kept.append(out.detach().repeat(32, 1).cpu().numpy())"
    code = (
        "import runpy, shapespec\n"
        f"report = shapespec.dry_run(lambda: runpy.run_path({job(tmp_path, keep).args[0]!r}))\n"
        "print(report.findings[0].code, open('/proc/self/status').read().split('VmHWM:')[1])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    code, kibibytes, *_ = done.stdout.split()
    assert code == "memory-growth" and int(kibibytes) < 2 << 20


@pytest.mark.parametrize(
    ("value", "kind"), [("numpy.asarray(weights)", "host memory"), ("weights.sum()", None)]
)
@pytest.mark.usefixtures("too_long_to_run_whole")
def test_on_the_host_in_jax(value, kind, tmp_path):
    pytest.importorskip("jax")
    text = f"""
import jax, numpy
weights, history = jax.random.normal(jax.random.key(0), (4096, 4096)), []
step = jax.jit(lambda weights: weights - jax.grad(lambda w: w.sum())(weights))
for _ in range(12_000 // 2):
    weights = step(weights)
    history.append({value})  # here
"""
    report = dry_run(job_of(text, tmp_path))
    assert kind in marked_finding(report, "memory-growth").message if kind else not report.findings


EPOCHS = """
import torch
model = torch.nn.Linear(4, 1 << 22).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.zeros(2000, 4))

def epoch(loader):
    kept = []
    for number, x in enumerate(loader):
        out = model(x.cuda())
        out.sum().backward()
        if number % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
        kept.append(out.detach())  # here

for _ in range(3):
    epoch(torch.utils.data.DataLoader({data}))
"""


@pytest.mark.usefixtures("too_long_to_run_whole")
@pytest.mark.parametrize(
    ("data", "ranks", "grows"),
    [
        ("torch.zeros(8000, 4)", 1, True),
        ("torch.zeros(8000, 4)", 2, True),
        ("torch.zeros(4000, 4)", 1, False),
        ("Stream()", 1, False),
    ],
)
def test_in_epochs_that_accumulate_gradients(data, ranks, grows, tmp_path):
    report = dry_run(job_of(EPOCHS.format(data=data), tmp_path), ranks=ranks)
    assert marked_finding(report, "memory-growth") if grows else report.findings == []


def test_a_sum_of_losses_with_their_graphs_in_an_evaluation(tmp_path):
    keep = "kept += out.exp().mean()  # here"
    text = EVALUATION.replace("@torch.no_grad()", "").replace("kept = []", "kept = 0")
    text = text.format(keep=" " * 8 + keep, rows=6000, batches="loader", steps=300)
    assert "graph" in marked_finding(dry_run(job_of(text, tmp_path)), "memory-growth").notes[0]


@pytest.mark.usefixtures("too_long_to_run_whole")
def test_a_window_that_is_cut_once_a_step(tmp_path):
    text = EPOCHS.replace("optimizer.zero_grad()", "optimizer.zero_grad(); del kept[:-100]")
    report = dry_run(job_of(text.format(data="torch.zeros(8000, 4)"), tmp_path))
    assert report.findings == []


def test_the_state_of_a_metric(tmp_path):
    pytest.importorskip("torchmetrics")
    text = EVALUATION.replace("kept = []", "kept = __import__('torchmetrics').CatMetric('disable')")
    keep = " " * 8 + "kept.update(out)  # here"
    text = text.format(keep=keep, rows=6000, batches="loader", steps=300)
    marked_finding(dry_run(job_of(text, tmp_path)), "memory-growth")
