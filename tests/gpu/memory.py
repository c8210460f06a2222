"""The peak and the step time of eager training, for models of timm, transformers and JAX."""

import os
import statistics
import time
from functools import partial

import timm
import torch
import transformers as hub

from shapespec import dry_run
from tests.sides import DIED, in_processes

LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 16}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8}
TEXT = {
    "gpt2": lambda: hub.GPT2LMHeadModel(hub.GPT2Config()),
    "bert": lambda: hub.BertForMaskedLM(hub.BertConfig()),
    "t5": lambda: hub.T5ForConditionalGeneration(hub.T5Config(decoder_start_token_id=0)),
    "llama": lambda: hub.LlamaForCausalLM(hub.LlamaConfig(**LLAMA)),
    "qwen3": lambda: hub.Qwen3ForCausalLM(hub.Qwen3Config(**LLAMA)),
}
# The model, the batch, the length or the image's side, and what differs from bfloat16 autocast.
JOBS = [
    *(("gpt2", 16, 1024, ""), ("gpt2", 8, 1024, "float32"), ("gpt2", 2, 128, "")),
    *(("bert", 64, 512, ""), ("t5", 32, 512, ""), ("llama", 4, 2048, "")),
    *(("llama", 8, 2048, "checkpoints"), ("llama", 4, 2048, "bfloat16"), ("qwen3", 2, 2048, "")),
    *(("resnet50", 256, 224, ""), ("resnet50", 256, 224, "channels_last")),
    *(("resnet18", 256, 224, "float32"), ("vit_base_patch16_224", 256, 224, "")),
    *(("convnext_small", 128, 224, ""), ("efficientnet_b0", 256, 224, "")),
    *(("swin_tiny_patch4_window7_224", 128, 224, ""), ("mobilenetv3_large_100", 256, 224, "")),
    *(("vgg16", 128, 224, ""), ("densenet121", 128, 224, ""), ("mixer_b16_224", 128, 224, "")),
]


def torch_steps(name, batch, size, variant):
    with torch.device("cuda"):
        model = TEXT[name]() if name in TEXT else timm.create_model(name)
        ids, labels = torch.randint(100, (batch, size)), torch.randint(100, (batch,))
        images = None if name in TEXT else torch.randn(batch, 3, size, size)
    if variant == "checkpoints":
        model.gradient_checkpointing_enable()
    elif variant == "bfloat16":
        model.bfloat16()
    elif variant == "channels_last":
        model, images = (x.to(memory_format=torch.channels_last) for x in (model, images))
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5)
    while True:
        with torch.autocast("cuda", torch.bfloat16, variant not in ("float32", "bfloat16")):
            if name in TEXT:
                loss = model(ids, labels=ids).loss
            else:
                loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield torch.cuda.synchronize


def jax_steps(name, batch, size, variant):
    import jax

    from tests.run.jax import test_liveness

    model = getattr(test_liveness, name.removeprefix("jax "))
    step, start = test_liveness.training(model, variant == "remat", (0, 1), rows=batch)
    weights, state, x = start()
    while True:
        weights, state = step(weights, state, x)
        yield partial(jax.block_until_ready, weights)


JAX_JOBS = [
    (f"jax {name}", rows, 0, variant)
    for name, rows in (("mlp", 262_144), ("cnn", 2048), ("transformer", 512))
    for variant in ("", "remat")
]


def run(steps, count):
    for _ in range(count):
        wait = next(steps)
    wait()


def steps_of(job):
    return (jax_steps if job in JAX_JOBS else torch_steps)(*job)


def real(job):
    os.environ["JAX_PLATFORMS"] = "cuda"
    run(steps := steps_of(job), 3)
    started = time.perf_counter()
    run(steps, 8)
    seconds = (time.perf_counter() - started) / 8
    if job in JAX_JOBS:
        import jax

        return jax.devices()[0].memory_stats()["peak_bytes_in_use"], None, seconds
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.max_memory_allocated(), total - free, seconds


def dry(job, gpu):
    report = dry_run(lambda: run(steps_of(job), 3), gpu=gpu, late=False)
    peak = report.peak_bytes
    return peak, peak + report.memory["reserve_bytes"], report.cost["step_seconds"]


def compare(gpu):
    jobs = JOBS + JAX_JOBS
    ours = in_processes([partial(dry, job, gpu) for job in jobs])
    theirs = in_processes([partial(real, job) for job in jobs], at_once=1)
    errors = {}
    for job, mine, true in zip(jobs, ours, theirs, strict=True):
        if DIED not in (mine, true):
            ratios = [a / b if b else float("nan") for a, b in zip(mine, true, strict=True)]
            errors.setdefault("jax" if job in JAX_JOBS else "torch", []).append(ratios)
            sizes = f"{true[0] / 2**30:.2f} GiB, {true[2] * 1000:.1f} ms"
            print(*job, sizes, "peak {:.3f}, in use {:.3f}, time {:.2f}".format(*ratios), sep=" | ")
    for framework, rows in errors.items():
        medians = [statistics.median(abs(x - 1) for x in column) for column in zip(*rows)]  # noqa: B905
        print(framework, "median errors: peak {:.1%}, in use {:.1%}, time {:.1%}".format(*medians))
