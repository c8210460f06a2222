"""The account of samples and of scores under Trainer, Lightning and grain."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from shapespec import dry_run

FAULTS = ["unscored-samples", "held-out-overlap", "train-mode-eval", "loader-mismatch"]


def rows(fault):
    data = [{"x": torch.randn(6), "labels": i % 3} for i in range(170)]
    held_out = [row | {"x": 50 * row["x"]} for row in data[130:]] if fault else data[120:]
    return data[:120], (data[110:120] + held_out if fault else held_out)


class Net(nn.Linear):
    def __init__(self, fault):
        super().__init__(6, 3)
        self.fault = fault

    def forward(self, x, labels):
        scores = F.dropout(super().forward(x), 0.1, self.training or self.fault)
        return {"loss": F.cross_entropy(scores, labels)}


def under_trainer(fault, folder):
    import transformers

    options = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 16}
    options |= {"eval_strategy": "epoch", "save_strategy": "no", "num_train_epochs": 2}
    args = transformers.TrainingArguments(folder, **options, dataloader_drop_last=fault)
    train, held_out = rows(fault)
    transformers.Trainer(Net(fault), args, train_dataset=train, eval_dataset=held_out).train()


def under_lightning(fault, folder):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(fault)

        def training_step(self, batch):
            return self.net(**batch)

        def validation_step(self, batch):
            self.log("loss", self.net(**batch)["loss"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    train, held_out = rows(fault)
    trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
    loaders = DataLoader(train, 8, True), DataLoader(held_out, 16, drop_last=fault)
    trainer.fit(Task(), *loaders)


@pytest.mark.parametrize("fault", [False, True])
@pytest.mark.parametrize(
    ("library", "train"), [("transformers", under_trainer), ("lightning", under_lightning)]
)
def test_a_library_s_loop(library, train, fault, tmp_path):
    pytest.importorskip(library), pytest.importorskip("accelerate")
    report = dry_run(lambda: train(fault, tmp_path))
    assert sorted(found.code for found in report.findings) == sorted(FAULTS * fault)
    figures = {each["use"]: (each["samples"], each["skipped"]) for each in report.data}
    assert figures == {"trained": (120, 0), "scored": (50, 2 * fault)}


def test_trainer_pads_the_shares_of_two_ranks(tmp_path):
    pytest.importorskip("transformers.trainer"), pytest.importorskip("accelerate")
    report = dry_run(lambda: torch.manual_seed(0) and under_trainer(False, tmp_path), ranks=2)
    figures = {each["use"]: (each["repeated"], each["skipped"]) for each in report.data}
    assert report.findings == [] and figures == {"trained": (8, 0), "scored": (14, 0)}


@pytest.mark.parametrize("drops", [False, True])
def test_grain_drops_a_remainder(drops):
    grain, jax = pytest.importorskip("grain"), pytest.importorskip("jax")

    def job():
        data = np.random.default_rng(0).normal(size=(150, 600)).astype("float32")
        w = jax.random.normal(jax.random.key(0), (600, 600))
        loss = jax.jit(lambda w, x: (x @ w).var())
        step = jax.jit(lambda w, x: w - jax.grad(loss)(w, x))
        for x in grain.MapDataset.source(data[:100]).batch(10):
            w = step(w, x)
        held_out = grain.MapDataset.source(data[100:]).batch(16, drop_remainder=drops)
        print([loss(w, x) for x in held_out])

    assert [found.code for found in dry_run(job).findings] == ["unscored-samples"] * drops
