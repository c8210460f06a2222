"""trainer.py (flash_attention_2 | flex_attention | liger | zero1 | zero2 | zero3) [fault]"""

import sys

import tiny
import torch
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

variant, *fault = [word for word in sys.argv[1:] if not word.startswith("--")]
deepspeed = {
    "zero_optimization": {"stage": int(variant[-1]) if variant.startswith("zero") else 0},
    "train_micro_batch_size_per_gpu": "auto",
    "bf16": {"enabled": "auto"},
}
arguments = TrainingArguments(
    "out",
    max_steps=4,
    bf16=True,
    report_to="none",
    use_liger_kernel=variant == "liger",
    deepspeed=deepspeed if variant.startswith("zero") else None,
)
tokenizer = tiny.tokenizer()
model = tiny.model(
    vocab_size=100 if fault else 128,
    dtype=torch.bfloat16,
    attn_implementation=variant if "attention" in variant else "sdpa",
)
data = [tokenizer(text) for text in tiny.texts(64)]
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
Trainer(model, arguments, data_collator=collator, train_dataset=data).train()  # here
