"""tuning.py (sft | dpo | grpo) [fault]: TRL with a LoRA adapter."""

import sys

import tiny
import trl
from datasets import Dataset
from peft import LoraConfig

method, *fault = sys.argv[1:]
shared = {"output_dir": "out", "max_steps": 3, "report_to": "none"}
options = {
    "model": tiny.model(vocab_size=100 if fault else 128),
    "processing_class": tiny.tokenizer(),
    "peft_config": LoraConfig(r=4, task_type="CAUSAL_LM"),
}
prompts, good, bad = (tiny.texts(32, seed) for seed in range(3))
if method == "sft":
    data = Dataset.from_dict({"prompt": prompts, "completion": good})
    trainer = trl.SFTTrainer(args=trl.SFTConfig(**shared), train_dataset=data, **options)
elif method == "dpo":
    data = Dataset.from_dict({"prompt": prompts, "chosen": good, "rejected": bad})
    trainer = trl.DPOTrainer(args=trl.DPOConfig(**shared), train_dataset=data, **options)
else:
    trainer = trl.GRPOTrainer(
        args=trl.GRPOConfig(max_completion_length=6, num_generations=4, **shared),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        reward_funcs=lambda completions, **_: [float(len(text)) for text in completions],
        **options,
    )
trainer.train()  # here
