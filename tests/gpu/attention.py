"""Random calls of `scaled_dot_product_attention`: which kernels take each, and whether it runs."""

import random
from collections import Counter
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from shapespec import dry_run
from tests.sides import DIED, error_of, in_processes

# The first of each is the usual one.
CHOICES = {
    "dtype": [torch.bfloat16, torch.float16, torch.float32, torch.float64],
    "width": [64, 8, 20, 60, 96, 128, 136, 192, 256, 264, 512],
    "value_width": [None, 32, 128, 256],
    "queries": [128, 1, 17],
    "keys": [None, 1, 33, 256],
    "key_heads": [4, 1, 2],
    "enable_gqa": [False, True],
    "axes": [4, 3, 5],
    "key_batch": [2, 1],
    "mask": [None, "bool", "same", "float32", "trained", "two axes", "three axes", "padding"],
    "is_causal": [False, True],
    "dropout_p": [0.0, 0.1, 0.25],
    "trains": [True, False],
    "is_strided": [False, True],
    "is_deterministic": [False, True],
}
KERNELS = {
    "any": None,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def draw(seed):
    generator = random.Random(seed)
    names = generator.sample(list(CHOICES), generator.choice([1, 2, 2, 3, 3, 4]))
    return {name: generator.choice(CHOICES[name][1:]) for name in sorted(names)}


def attend(changes, kernel):
    given = {name: values[0] for name, values in CHOICES.items()} | changes
    dtype, queries = given["dtype"], given["queries"]
    keys = given["keys"] or queries

    def tensor(batch, heads, length, width):
        leading = {3: (heads,), 4: (batch, heads), 5: (1, batch, heads)}[given["axes"]]
        x = torch.zeros(*leading, length, width, dtype=dtype, device="cuda")
        x = x.mT.contiguous().mT if given["is_strided"] else x
        return x.requires_grad_(given["trains"])

    query = tensor(2, 4, queries, given["width"])
    key = tensor(given["key_batch"], given["key_heads"], keys, given["width"])
    value = tensor(
        given["key_batch"], given["key_heads"], keys, given["value_width"] or given["width"]
    )
    mask = None
    if kind := given["mask"]:
        leading = {"two axes": (), "three axes": (4,)}.get(kind, (1,) * (given["axes"] - 2))
        of = {"same": dtype, "trained": dtype, "float32": torch.float32}.get(kind, torch.bool)
        rows = 1 if kind == "padding" else queries
        mask = torch.ones(*leading, rows, keys, dtype=of, device="cuda")
        mask.requires_grad_(kind == "trained")
    options = {name: given[name] for name in ("is_causal", "dropout_p", "enable_gqa")}
    torch.use_deterministic_algorithms(given["is_deterministic"])
    with sdpa_kernel(KERNELS[kernel]) if KERNELS[kernel] else nullcontext():
        result = F.scaled_dot_product_attention(query, key, value, mask, **options)
    if result.requires_grad:
        result.sum().backward()
    torch.cuda.synchronize()


def outcomes(calls):
    return [error_of(attend, *call) for call in calls]


def dry(calls, gpu):
    found = []
    for start in range(0, len(calls), 40):
        dry_run(lambda at=start: found.extend(outcomes(calls[at : at + 40])), gpu=gpu, late=False)
    return found


def compare(gpu, count=1200):
    draws = list({repr(each): each for each in map(draw, range(count))}.values())
    calls = [(changes, kernel) for changes in draws for kernel in KERNELS]
    parts = [calls[start::13] for start in range(13)]
    real = in_processes([partial(outcomes, part) for part in parts], 13)
    ours = in_processes([partial(dry, part, gpu) for part in parts], 13)
    tally, rows = Counter(), []
    for part, theirs, mine in zip(parts, real, ours, strict=True):
        for call, error, found in () if DIED in (theirs, mine) else zip(part, theirs, mine):  # noqa: B905
            tally[bool(error) == bool(found)] += 1
            if bool(error) != bool(found):
                rows.append(f"{call[1]} {call[0]}: real {error}; ours {found}")
    print(*sorted(rows), sep="\n")
    print(f"{tally[True]} of {tally.total()} calls agree")
