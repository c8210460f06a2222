"""zero.py STAGE [fault]: DeepSpeed by itself, on 64 Mi weights."""

import sys

import deepspeed
import torch
from torch import nn

stage, *fault = [word for word in sys.argv[1:] if not word.startswith("--")]
config = {
    "train_micro_batch_size_per_gpu": 4,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
    "bf16": {"enabled": True},
    "gradient_clipping": 1.0,
    "zero_optimization": {
        "stage": int(stage),
        "reduce_bucket_size": 1 << 22,
        "allgather_bucket_size": 1 << 22,
        "stage3_prefetch_bucket_size": 1 << 22,
        "stage3_max_live_parameters": 1 << 22,
        "stage3_max_reuse_distance": 1 << 22,
        "sub_group_size": 1 << 22,
    },
}
model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(16)))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
for _ in range(3):
    batch = torch.randn(4, 2048, device=engine.device)
    loss = engine(batch if fault else batch.bfloat16()).square().mean()  # here
    engine.backward(loss)
    engine.step()
engine.save_checkpoint("out")
