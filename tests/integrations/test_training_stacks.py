import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shapespec import dry_run
from tests.run.torch.helpers import clean

LLAMA = """
import torch, transformers
model = transformers.LlamaForCausalLM(transformers.LlamaConfig()).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    ids = torch.randint(32000, (1, 2048)).cuda()
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(sum(p.numel() for p in model.parameters()))
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size from /proc")
def test_a_large_model_allocates_none_of_its_weights(tmp_path):
    (tmp_path / "llama.py").write_text(LLAMA)
    command = [sys.executable, "-m", "shapespec", "run", "llama.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    parameters, resident_kib = map(int, done.stdout.split()[:2])
    assert parameters > 6.7e9 and resident_kib * 1024 < parameters / 2


def test_trainer_from_pretrained_to_the_best_checkpoint_and_generation(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=999, n_embd=128, n_layer=1, n_head=2, n_positions=16
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "start")
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(999, (41, 16))]

    def job():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start")
        each_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 2}
        arguments = transformers.TrainingArguments(
            str(tmp_path / "out"),
            fp16=True,
            load_best_model_at_end=True,
            report_to=[],
            **each_epoch,
        )
        transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows).train()
        assert model.generate(torch.ones(1, 3).long().cuda(), max_length=16).shape == (1, 16)

    assert clean(job).steps == 12
    assert not (tmp_path / "out").exists()


def test_lightning_with_metrics_and_checkpoints(tmp_path):
    import lightning
    import torchmetrics

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.accuracy = (
                nn.Linear(4, 3),
                torchmetrics.Accuracy("multiclass", num_classes=3),
            )

        def training_step(self, batch, _):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def test_step(self, batch, _):
            self.accuracy(self.net(batch[0]).argmax(1), batch[1])
            self.log("accuracy", self.accuracy)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def job():
        loader = DataLoader(TensorDataset(torch.randn(9, 4), torch.arange(9) % 3), 4)
        trainer = lightning.Trainer(
            accelerator="gpu", precision="16-mixed", max_epochs=2, default_root_dir=tmp_path
        )
        trainer.fit(Classifier(), loader)
        assert "accuracy" in trainer.test(dataloaders=loader, ckpt_path="best")[0]

    assert clean(job).steps == 6
    assert list(tmp_path.rglob("*.ckpt")) == []


def test_lightning_s_manual_optimisation_under_ddp():
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(self.layer(batch).sum())
            self.optimizers().step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def job():
        model = Model()
        model.automatic_optimization, model.layer = False, torch.nn.Linear(4, 1)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(strategy="ddp", devices=1, max_epochs=1, **quiet)
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(16, 4), 4))

    report = dry_run(job)
    assert report.findings == [] and report.steps == 4
