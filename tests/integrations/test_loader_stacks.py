"""Training frameworks count batches themselves, and must still reach their evaluation."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from shapespec import dry_run
from tests.run.loaders.data import Rows


def points(length):
    return Rows(length, lambda i: {"x": torch.zeros(3), "labels": torch.zeros(1)})


@pytest.fixture
def accelerate():
    module = pytest.importorskip("accelerate")
    yield module
    module.state.AcceleratorState._reset_state(reset_partial_state=True)
    module.state.GradientState._reset_state()


@pytest.mark.parametrize("steps", [3, 20])
@pytest.mark.usefixtures("too_long_to_run_whole")
def test_accelerate(accelerate, steps):
    rows = []

    def job():
        accelerator, model = accelerate.Accelerator(), nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loaders = DataLoader(points(4001), 4, shuffle=True), DataLoader(points(1002), 4)
        model, optimizer, train_loader, val_loader = accelerator.prepare(model, optimizer, *loaders)
        for batch in train_loader:
            accelerator.backward(model(batch["x"]).sum())
            optimizer.step()
            optimizer.zero_grad()
        rows.append(len(batch["x"]))
        for batch in val_loader:
            outputs = accelerator.gather_for_metrics(model(batch["x"]))
        rows.append(len(outputs))

    report = dry_run(job, steps=steps)
    assert (report.findings, rows) == ([], [1, 2])
    assert [loader["name"] for loader in report.loaders] == ["train_loader", "val_loader"]


@pytest.mark.parametrize("accumulation", [1, 8])
def test_trainer(accelerate, accumulation, tmp_path):
    transformers = pytest.importorskip("transformers")
    calls = []

    class Model(nn.Linear):
        def forward(self, x, labels):
            calls.append((self.training, len(x)))
            logits = super().forward(x)
            return {"loss": (logits - labels).square().mean(), "logits": logits}

    def job():
        arguments = transformers.TrainingArguments(
            tmp_path,
            eval_strategy="epoch",
            save_strategy="no",
            report_to=[],
            gradient_accumulation_steps=accumulation,
        )
        trainer = transformers.Trainer(Model(3, 1), arguments, None, points(8001), points(1002))
        trainer.train()
        calls.append("done")

    report = dry_run(job)
    assert report.findings == [] and calls[-1] == "done"
    assert (calls.count((True, 1)), calls.count((False, 2))) == (3, 3)
    assert [loader["name"] for loader in report.loaders] == ["train_dataloader", "eval_dataloader"]


@pytest.mark.parametrize("accumulation", [1, 4])
def test_lightning(accumulation, tmp_path):
    lightning = pytest.importorskip("lightning")
    calls = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)

        def training_step(self, batch):
            calls.append(("train", len(batch["x"])))
            return self.layer(batch["x"]).sum()

        def validation_step(self, batch, batch_idx, dataloader_idx):
            calls.append((f"val {dataloader_idx}", len(batch["x"])))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def train_dataloader(self):
            return DataLoader(points(4001), 4, shuffle=True)

        def val_dataloader(self):
            return [DataLoader(points(1002), 4), DataLoader(points(1003), 4)]

    def job():
        options = {"logger": False, "enable_checkpointing": False, "default_root_dir": tmp_path}
        trainer = lightning.Trainer(max_epochs=2, accumulate_grad_batches=accumulation, **options)
        trainer.fit(Model())

    report = dry_run(job)
    assert report.findings == []
    assert [call for call in calls if call[1] < 4] == [("train", 1), ("val 0", 2), ("val 1", 3)] * 2
