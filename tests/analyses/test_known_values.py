"""Ids and positions that a cast merges, and an end token that is never a label."""

import pytest

from shapespec import dry_run
from tests.analyses.scripts import assert_found, assert_quiet, cases, job_of, marked_finding

USE = "\nloss = (model(x).sum() * made.float().to(device)).mean()"


@cases(
    cast="made = torch.arange(1000, device=device).bfloat16()  # here",
    made_narrow="made = torch.arange(1000, dtype=torch.bfloat16)  # here",
    through_floats="made = torch.arange(1000.0).to(device, torch.bfloat16)  # here",
    promoted="made = torch.arange(1000) * torch.ones(1, dtype=torch.bfloat16)  # here",
    large_ids="made = (torch.arange(1000) + 2**26).float()  # here",
    wrapped="made = torch.arange(1000).to(torch.uint8)  # here",
)
def test_a_cast_merges_values(parts, tmp_path):
    finding = assert_found(
        tmp_path, "merged-values", "len(made.unique()) < 1000", forward=parts + USE
    )
    assert "1,000 distinct" in finding.message


@cases(
    short="made = torch.arange(256).bfloat16()",
    wide_enough="made = torch.arange(1000).half()",
    measurements="made = (1000 * torch.rand(1000)).round().bfloat16()",
    never_used="print(torch.arange(1000).bfloat16().sum())\nmade = torch.ones(4)",
)
def test_quiet_casts(parts, tmp_path):
    assert_quiet(tmp_path, forward=parts + USE)


IN_JAX = """
import jax, jax.numpy as jnp
def loss(w):
    positions = jnp.arange(1000).astype("{}")  # here
    return (positions[:, None] @ w).var()
w = jax.random.normal(jax.random.key(0), (1, 8))
for _ in range(3):
    w = jax.jit(lambda w: w - jax.grad(loss)(w))(w)
"""


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_jax(dtype, tmp_path):
    jnp = pytest.importorskip("jax.numpy")
    report = dry_run(job_of(IN_JAX.format(dtype), tmp_path))
    if (distinct := len(set(jnp.arange(1000).astype(dtype).tolist()))) < 1000:
        assert f"become {distinct}" in marked_finding(report, "merged-values").message
    else:
        assert report.findings == []


TEXTS = """
END = 1
PAD = {pad}
texts = [F.pad(torch.randint(3, 20, (n,)), (0, 1), value=END) for n in torch.randint(3, 40, (96,))]
def collate(rows):
    ids = nn.utils.rnn.pad_sequence(rows, True, PAD)
    ids = F.pad(ids, (0, {extra}), value=PAD)
    return ids, torch.arange(ids.shape[1]) < torch.tensor([*map(len, rows)])[:, None]
loader = DataLoader(texts, 8, collate_fn=lambda rows: {batch})
"""
LOSS = """
seen.append(labels := {labels})
scores = model(x[:, :-1]).flatten(0, 1)
loss = F.cross_entropy(scores, labels.flatten(), ignore_index={ignored})  # here
"""


def language_model(pad, labels="x[:, 1:]", ignored="PAD", extra="0", batch="collate(rows)"):
    return {
        "model": "model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))",
        "before": TEXTS.format(pad=pad, extra=extra, batch=batch),
        "forward": LOSS.format(labels=labels, ignored=ignored),
        "epochs": "1",
    }


NO_MASK, BY_ID = "[collate(rows)[0]] * 2", "x.masked_fill(x == PAD, -100)[:, 1:]"


@cases(
    ignored_by_the_loss=language_model("END", batch=NO_MASK),
    replaced=language_model("END", BY_ID, -100, batch=NO_MASK),
    fixed_width=language_model("END", BY_ID, -100, "48 - ids.shape[1]"),
)
def test_an_end_that_is_never_learnt(parts, tmp_path):
    harm = "PAD == END and not (labels[labels != PAD] == END).any()"
    assert_found(tmp_path, "unlearnt-end", harm, **parts)


@cases(
    own_padding=language_model(0),
    own_padding_of_fixed_width=language_model(0, extra="48 - ids.shape[1]", batch=NO_MASK),
    rounded_width=language_model(0, extra="-ids.shape[1] % 8", batch=NO_MASK),
    ignored_by_the_mask=language_model("END", "x.masked_fill(~y, -100)[:, 1:]", -100),
)
def test_an_end_that_is_learnt(parts, tmp_path):
    assert_quiet(tmp_path, **parts)
