"""How long kernels and collectives take on a card. docs/planning.md has the method and its error.

A kernel takes the time of its arithmetic plus that of its memory traffic, each at a share of the
card's peak. The host launches kernels meanwhile, so a step takes as long as the slower of the two.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shapespec.report.gpus import Gpu
from shapespec.run.kernel.events import Kernel, Traffic, Work
from shapespec.run.kernel.session import GPUS_PER_NODE


class Efficiency(NamedTuple):
    """`python -m tests.sweeps.timm_table --calibrate` fits these."""

    arithmetic: float = 1.0  # of the FLOP/s that the card sustains
    memory: float = 0.816  # of its bandwidth
    transposing: float = 0.279  # the same, counting the operands of such a convolution once
    depthwise: float = 0.035  # of its float32 FLOP/s


CALIBRATED = Efficiency()

# Not fitted: the published steps are too long to tell them.
_LAUNCH_SECONDS = 8e-6  # of the host, for one eager kernel
_LEAST_SECONDS = 2e-6  # of the card
_ATTENTION_SHARE = 0.6  # of a matmul's speed
_HOST_BANDWIDTH = 20e9
_NETWORK_BANDWIDTH = 50e9  # for each card: 400 Gbit/s
_LINK_SHARE = 0.75
_COLLECTIVE_SECONDS = 2e-5
_TILE = 32  # channels
_SLOWER = {"float8": "float16", "bfloat16": "float32", "float16": "float32", "tf32": "float32"}


def padding_of(channels: Iterable[int]) -> float:
    """Tensor cores work on whole tiles, also for a convolution with few channels in a group."""
    return math.prod(math.ceil(count / _TILE) * _TILE / count for count in channels if count)


def step_seconds(
    works: Mapping[Work, int], traffic: Mapping[Traffic, int], card: Gpu, shares: Efficiency
) -> float:
    busy = sum(count * kernel_seconds(work, card, shares) for work, count in works.items())
    launching = _LAUNCH_SECONDS * sum(count * work.launches for work, count in works.items())
    waits = {False: 0.0, True: 0.0}
    for each, count in traffic.items():
        waits[each.overlaps] += count * _traffic_seconds(each, card)
        if each.overlaps:  # it still reads what it sends and writes what it gets
            busy += count * 2 * _sent(each) / card.bandwidth / shares.memory
    return max(busy + waits[False], launching, waits[True] + waits[False])


def kernel_seconds(work: Work, card: Gpu, shares: Efficiency) -> float:
    if work.kernel is Kernel.TRANSFER:
        return work.nbytes / _HOST_BANDWIDTH
    transposes = work.kernel is Kernel.TRANSPOSING_CONVOLUTION
    seconds = work.nbytes / card.bandwidth / (shares.transposing if transposes else shares.memory)
    if work.kernel is Kernel.DEPTHWISE_CONVOLUTION:
        seconds += work.flops / _peak(card, "float32") / shares.depthwise
    elif work.flops:
        speed = _peak(card, work.dtype) * card.sustained * shares.arithmetic
        speed *= _ATTENTION_SHARE if work.kernel is Kernel.ATTENTION else 1
        seconds += work.flops * work.executed / speed
    return max(seconds, _LEAST_SECONDS)


def _peak(card: Gpu, dtype: str) -> float:
    while dtype not in card.flops and dtype in _SLOWER:
        dtype = _SLOWER[dtype]
    return card.flops.get(dtype) or min(card.flops.values())


def _traffic_seconds(traffic: Traffic, card: Gpu) -> float:
    """A ring that spans nodes uses the network cards of all its members in each."""
    size, nodes = len(traffic.members), {member // GPUS_PER_NODE for member in traffic.members}
    speed = card.link
    if len(nodes) > 1:
        speed = min(speed, _NETWORK_BANDWIDTH * size / len(nodes))
    return _COLLECTIVE_SECONDS + _sent(traffic) / (speed * _LINK_SHARE)


def _sent(traffic: Traffic) -> float:
    """Bytes, by each member."""
    return traffic.nbytes * traffic.passes * (1 - 1 / len(traffic.members))
