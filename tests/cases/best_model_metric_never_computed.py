"""Trainer keeps the best model by evaluation loss, but does not know which field holds the
labels, so it computes none. The job dies at its first evaluation, after 500 steps."""

import tempfile

import torch
import torch.nn.functional as F
from torch import nn
from transformers import Trainer, TrainingArguments

KIND = "late"
REAL_RUN = "raises"


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(100, 16), nn.Linear(16, 5)

    def forward(self, input_ids: torch.Tensor, tags: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.head(self.embed(input_ids))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), tags.flatten()), "logits": logits}


def train(label_names: list[str] | None) -> None:
    torch.manual_seed(0)
    rows = [
        {"input_ids": torch.randint(100, (12,)), "tags": torch.randint(5, (12,))}
        for _ in range(3400)
    ]
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            num_train_epochs=3,
            per_device_train_batch_size=8,
            eval_strategy="steps",
            eval_steps=500,
            save_steps=500,
            load_best_model_at_end=True,
            label_names=label_names,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Trainer(Tagger(), args, train_dataset=rows[:3200], eval_dataset=rows[3200:])
        trainer.train()  # FAULT


def faulty() -> None:
    train(label_names=None)


def fixed() -> None:
    train(label_names=["tags"])
