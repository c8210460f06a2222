"""Faults in the evaluation, checkpoint, final and resuming code of jobs built on a library."""

import linecache

import pytest

from shapespec.run.driver.scripts import run_script

HEAD = """\
import os, sys
def check(place):
    if sys.argv[1] == place:
        return {}[place]  # FAULT
"""
TRAINER = """
import torch, transformers
from transformers.trainer_utils import get_last_checkpoint
class Net(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).pow(2).mean(), "logits": x}
class Saving(transformers.TrainerCallback):
    def on_save(self, *_, **__):
        check("checkpoint")
    def on_step_end(self, args, state, *_, **__):
        if state.global_step == 1234:
            check("callback")
def metrics(predictions):
    check("evaluation")
    return {}
rows = [{"x": torch.ones(4), "labels": torch.ones(4)}] * 4000
args = transformers.TrainingArguments(
    "out", num_train_epochs=4, eval_strategy="steps", eval_steps=700, save_steps=900,
    save_total_limit=1, report_to=[], disable_tqdm=True,
)
last = get_last_checkpoint("out") if os.path.isdir("out") else None
trainer = transformers.Trainer(
    Net(4, 4), args, train_dataset=rows, eval_dataset=rows[:16], compute_metrics=metrics,
    callbacks=[Saving()],
)
if last:
    check("resume")
trainer.train(resume_from_checkpoint=last)
assert trainer.state.global_step == 2000
check("end")
"""
LIGHTNING = """
import lightning, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)
    def training_step(self, x, index):
        if self.global_step == 1233:
            check("callback")
        return self.layer(x).sum()
    def validation_step(self, x, index):
        if not self.trainer.sanity_checking:
            check("evaluation")
        self.log("loss", self.layer(x).pow(2).mean())
    def on_save_checkpoint(self, checkpoint):
        check("checkpoint")
    def on_load_checkpoint(self, checkpoint):
        check("resume")
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
trainer = lightning.Trainer(
    max_epochs=4, val_check_interval=700, check_val_every_n_epoch=None, logger=False,
    callbacks=[ModelCheckpoint("out", every_n_train_steps=900, save_last=True)],
    enable_progress_bar=False, enable_model_summary=False,
)
last = "out/last.ckpt" if os.path.exists("out/last.ckpt") else None
loaders = DataLoader(torch.ones(4000, 4), 8), DataLoader(torch.ones(16, 4), 8)
trainer.fit(Net(), *loaders, ckpt_path=last)
assert trainer.global_step == 2000
check("end")
"""
FLAX = """
import flax.linen as nn, jax, jax.numpy as jnp, optax, orbax.checkpoint as ocp
from flax.training.train_state import TrainState
model, x = nn.Dense(4), jnp.ones((8, 4))
state = TrainState.create(
    apply_fn=model.apply, params=model.init(jax.random.key(0), x), tx=optax.adam(1e-3)
)
@jax.jit
def update(state):
    loss, grads = jax.value_and_grad(lambda p: state.apply_fn(p, x).mean())(state.params)
    return state.apply_gradients(grads=grads), loss
manager = ocp.CheckpointManager(os.path.abspath("out"))
if manager.latest_step() is not None:
    state = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(state))
    check("resume")
while int(state.step) < 2000:
    state, loss = update(state)
    step = int(state.step)
    if step % 700 == 0:
        print(float(loss))
        check("evaluation")
    if step % 900 == 0:
        manager.save(step, args=ocp.args.StandardSave(state))
        check("checkpoint")
    if step == 1234:
        check("callback")
assert step == 2000
check("end")
"""
WHEN = {
    "evaluation": "at step 700",
    "checkpoint": "at step 900",
    "callback": "at step 1,234",
    "end": "after the loop, at step 2,000",
    "resume": "on restart",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("place", ["nowhere", *WHEN])
@pytest.mark.parametrize(
    ("library", "script"),
    [("transformers", TRAINER), ("lightning", LIGHTNING), ("flax", FLAX)],
    ids=["trainer", "lightning", "flax"],
)
def test_a_late_fault_is_found_on_its_line(library, script, place, tmp_path, monkeypatch):
    pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(HEAD + script)
    report = run_script("train.py", [place])
    if place == "nowhere":
        assert report.findings == [] and not report.sections["late code"], str(report)
        assert report.coverage["total_steps"] == 2000 and report.coverage["restarted"], str(report)
    else:
        assert report.status == "failed", str(report)
        (found,) = report.findings
        assert (
            "# FAULT" in linecache.getline(found.file, found.line) and WHEN[place] in found.message
        )
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]
