"""Only answers are labelled, and the length limit cuts each sample inside its prompt. The job ends
well and has learnt nothing.
"""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

KIND = "loss"
REAL_RUN = "silent"
PROMPT, ANSWER = 30, 6


def train(limit: int) -> None:
    torch.manual_seed(0)
    rows = []
    for ids in torch.randint(3, 128, (1600, PROMPT + ANSWER)):
        labels = ids.masked_fill(torch.arange(len(ids)) < PROMPT, -100)
        rows.append({"input_ids": ids[:limit], "labels": labels[:limit]})
    config = LlamaConfig(
        vocab_size=128,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder, num_train_epochs=1, logging_steps=50, report_to=[], disable_tqdm=True
        )
        Trainer(LlamaForCausalLM(config), args, train_dataset=rows).train()  # FAULT


def faulty() -> None:
    train(limit=24)


def fixed() -> None:
    train(limit=64)
