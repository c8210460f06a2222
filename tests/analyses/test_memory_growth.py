"""Each job keeps 16 MiB a step, which fills 80 GiB at about step 5,120."""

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
    ],
    ids=lambda options: options["keep"][:24],
)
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
