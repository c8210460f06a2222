"""Marks against real runs, in which one element of the input is changed."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shapespec import dry_run
from shapespec.run.axes.graph import Op
from shapespec.run.axes.marks import Dependence
from shapespec.run.axes.passes import ForwardPass
from shapespec.run.kernel.session import current_session

B, T, C = SHAPE = 3, 6, 8


def weight(*shape):
    return nn.Parameter(torch.randn(shape, dtype=torch.float64) / 3)


def mask(r):
    return torch.ones(T, T, dtype=torch.bool).tril(r.randint(0, 2)).triu(-r.randint(1, T))


def fused(x, r):
    q, k, v = ((x @ weight(C, C)).view(B, T, 2, -1).transpose(1, 2) for _ in range(3))
    options = r.choice([{}, {"is_causal": True}, {"attn_mask": mask(r)}])
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).reshape(SHAPE)


def by_hand(x, r):
    scores = x @ weight(C, C) @ x.mT / 9
    hidden = r.choice([scores.masked_fill(~mask(r), -torch.inf), scores - 1e9 * ~mask(r)])
    return hidden.softmax(-1) @ (x @ weight(C, C))


def convolution(x, r):
    dilation, groups, left = r.randint(1, 2), r.choice([1, 2, C]), r.randint(0, 2)
    padded = F.pad(x.mT, (left * dilation, (2 - left) * dilation))
    return F.conv1d(padded, weight(C, C // groups, 3), dilation=dilation, groups=groups).mT


def recurrence(x, r):
    both = r.random() < 0.5
    layer = nn.GRU(C, C // (1 + both), r.randint(1, 2), True, r.random() < 0.5, 0, both)
    return layer.double()(x)[0]


def written(x, r):
    y, cut = x.clone(), r.randint(1, T - 1)
    y.mT[..., cut:] = x.mT[..., :-cut]
    y[:, 0].mul_(x[:, -1])
    return y


def gathered(x, r):
    return x.gather(1, torch.tensor(r.choices(range(T), k=B * T)).view(B, T, 1).expand(SHAPE))


EXACT = [
    *(fused, by_hand, convolution, recurrence, written, gathered),
    lambda x, r: x @ weight(C, C),
    lambda x, r: (x.mT @ weight(T, T).tril()).mT,
    lambda x, r: x + torch.tanh(x.roll(r.randint(1, 2), r.randrange(3))),
    lambda x, r: x.flip(r.randrange(3)),
    lambda x, r: x.cumsum(r.randrange(3)),
    lambda x, r: x + x.sin().mean(r.randrange(3), keepdim=True),
    lambda x, r: x.softmax(r.randrange(3)) * weight(*SHAPE),
    lambda x, r: F.layer_norm(x, (C,)) * weight(*SHAPE),
    lambda x, r: F.group_norm(x.mT, 2).mT * weight(*SHAPE),
    lambda x, r: x.permute(r.sample(range(3), 3)).reshape(SHAPE),
    lambda x, r: x[:, torch.tensor(r.choices(range(T), k=T))],
    lambda x, r: torch.cat(x.chunk(2, -1)[::-1], -1),
    lambda x, r: x[:, ::2].repeat_interleave(2, 1) + x[:, :2].repeat(1, 3, 1),
    lambda x, r: F.avg_pool1d(x.mT, 3, 1, 1).mT,
    lambda x, r: torch.where(mask(r)[-1, :, None], x, x.flip(0)),
]
UNSURE = [
    lambda x, r: x * (x.flip(1) > 0),
    lambda x, r: torch.where(x > 0, x, x.flip(1)),
    lambda x, r: x + x.sort(1).values,
]


def model(x, seed, layers):
    r = random.Random(seed)
    torch.manual_seed(seed)
    x = x * weight(*SHAPE)
    for layer in [r.choice(layers) for _ in range(3)]:
        x = layer(x, r)
    return x


def compared(seeds, layers):
    """For each seed, the outputs that are marked, and those that really change."""
    x, marked = torch.randn(SHAPE, dtype=torch.float64, generator=torch.manual_seed(0)), []
    places = {seed: np.unravel_index(seed * 37 % x.numel(), SHAPE) for seed in seeds}

    def follow(forward, seed):
        start = next(n for n in forward.nodes if n.op is Op.INPUT and n.shape == SHAPE)
        end = next(n for n in reversed(forward.nodes) if n.shape == SHAPE)
        mark = np.zeros(SHAPE, np.uint8)
        mark[places[seed]] = 1
        (mark,) = Dependence(forward.nodes).follow({start: mark}, [end])
        marked.append(np.broadcast_to(mark, SHAPE) > 0)

    def job(seed):
        current_session().events.on(ForwardPass, lambda forward: follow(forward, seed))
        model(x, seed, layers).sum().backward()

    for seed in seeds:
        dry_run(lambda seed=seed: job(seed), late=False, protect_files=False)
        other = x.clone()
        other[places[seed]] += 1
        changed = model(other, seed, layers) != model(x, seed, layers)
        yield seed, marked.pop(), changed.numpy()


@pytest.mark.usefixtures("faults_in_axes_raise")
def test_marks_are_the_elements_that_change():
    assert [s for s, ours, real in compared(range(80), EXACT) if (ours != real).any()] == []


@pytest.mark.usefixtures("faults_in_axes_raise")
def test_where_values_decide_no_element_is_marked_that_stays():
    results = list(compared(range(30), EXACT + UNSURE * 4))
    assert [seed for seed, ours, real in results if (ours & ~real).any()] == []
    assert any((real & ~ours).any() for _, ours, real in results)
