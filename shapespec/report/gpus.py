"""The cards that `--gpu` knows.

Multiprocessors, bandwidth and peak FLOP/s (dense, without sparsity) are from NVIDIA's data sheets
and architecture white papers, for the SXM form where there is one. Memory is what CUDA reports as
the total, which is less than the figure on the box and varies by about 0.1 GiB between drivers.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shapespec.core.errors import UsageError

FLOP_DTYPES = ("float32", "tf32", "float16", "bfloat16", "float8")
_PCIE = 25e9


@dataclass(frozen=True)
class Gpu:
    name: str  # as the driver gives it
    memory: int
    capability: tuple[int, int]
    multiprocessors: int
    bandwidth: float  # bytes a second
    flops: Mapping[str, float] = field(default_factory=dict, hash=False)  # a second, by dtype
    link: float = _PCIE  # bytes a second that it sends to the other cards of its node
    sustained: float = 1.0  # the share of `flops` that its power and cooling allow

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def has_float8(self) -> bool:
        return self.capability >= (8, 9)


def _card(
    name: str, gib: float, capability: tuple[int, int], count: int, gbs: int, *teraflops: float
) -> Gpu:
    flops = {dtype: n * 1e12 for dtype, n in zip(FLOP_DTYPES, teraflops, strict=False) if n}
    return Gpu(name, int(gib * 1024) << 20, capability, count, gbs * 1e9, flops)


# The driver's name, GiB, capability, multiprocessors, GB/s, and TFLOP/s for each of FLOP_DTYPES.
GPUS = {
    "v100": _card("Tesla V100-SXM2-32GB", 31.73, (7, 0), 80, 900, 15.7, 0, 125),
    "v100-16gb": _card("Tesla V100-SXM2-16GB", 15.77, (7, 0), 80, 900, 15.7, 0, 125),
    "t4": _card("Tesla T4", 14.74, (7, 5), 40, 320, 8.1, 0, 65),
    "a100": _card("NVIDIA A100-SXM4-80GB", 79.25, (8, 0), 108, 2039, 19.5, 156, 312, 312),
    "a100-40gb": _card("NVIDIA A100-SXM4-40GB", 39.49, (8, 0), 108, 1555, 19.5, 156, 312, 312),
    "a10": _card("NVIDIA A10", 22.07, (8, 6), 72, 600, 31.2, 62.5, 125, 125),
    "a10g": _card("NVIDIA A10G", 22.07, (8, 6), 80, 600, 35, 35, 70, 70),
    "a40": _card("NVIDIA A40", 44.43, (8, 6), 84, 696, 37.4, 74.8, 149.7, 149.7),
    "a6000": _card("NVIDIA RTX A6000", 47.43, (8, 6), 84, 768, 38.7, 77.4, 154.8, 154.8),
    "rtx3090": _card("NVIDIA GeForce RTX 3090", 23.57, (8, 6), 82, 936, 35.6, 35.6, 71, 71),
    "l4": _card("NVIDIA L4", 22.03, (8, 9), 58, 300, 30.3, 60, 121, 121, 242),
    "l40s": _card("NVIDIA L40S", 44.39, (8, 9), 142, 864, 91.6, 183, 362, 362, 733),
    "rtx4090": _card(
        "NVIDIA GeForce RTX 4090", 23.52, (8, 9), 128, 1008, 82.6, 82.6, 165, 165, 330
    ),
    "h100": _card("NVIDIA H100 80GB HBM3", 79.19, (9, 0), 132, 3350, 67, 495, 989, 989, 1979),
    "h100-pcie": _card("NVIDIA H100 PCIe", 79.19, (9, 0), 114, 2000, 51, 378, 756, 756, 1513),
    "h200": _card("NVIDIA H200", 139.81, (9, 0), 132, 4800, 67, 495, 989, 989, 1979),
    "b200": _card("NVIDIA B200", 178.35, (10, 0), 148, 7700, 75, 1100, 2250, 2250, 4500),
    "a800": _card("NVIDIA A800-SXM4-80GB", 79.25, (8, 0), 108, 2039, 19.5, 156, 312, 312),
    "h800": _card("NVIDIA H800", 79.19, (9, 0), 132, 3350, 67, 495, 989, 989, 1979),
    "h100-nvl": _card("NVIDIA H100 NVL", 93.09, (9, 0), 132, 3900, 60, 418, 835, 835, 1671),
    "h20": _card("NVIDIA H20", 95.0, (9, 0), 78, 4000, 44, 74, 148, 148, 296),
    "gh200": _card("NVIDIA GH200 480GB", 94.5, (9, 0), 132, 4000, 67, 495, 989, 989, 1979),
    "gb200": _card("NVIDIA GB200", 184.0, (10, 0), 152, 8000, 80, 1250, 2500, 2500, 5000),
    "b300": _card("NVIDIA B300 SXM6 AC", 267.68, (10, 3), 148, 7700, 75, 1100, 2250, 2250, 4500),
    "rtx-pro-6000": _card(
        "NVIDIA RTX PRO 6000 Blackwell Server Edition",
        94.97,
        (12, 0),
        188,
        1597,
        120,
        234,
        468,
        468,
        936,
    ),
    "rtx5090": _card("NVIDIA GeForce RTX 5090", 31.36, (12, 0), 170, 1792, 105, 105, 210, 210, 419),
}
# NVLink in GB/s each way, and the share of the peak that large products keep up in training.
for _names, _link, _sustained in (
    (("v100", "v100-16gb"), 150, 0.8),
    (("a100", "a100-40gb"), 300, 0.8),
    (("a800",), 200, 0.8),
    (("h100", "h200", "gh200"), 450, 0.65),
    (("h800",), 200, 0.65),
    (("h20",), 450, 0.9),
    (("b200", "gb200", "b300"), 900, 0.62),
    (("h100-nvl", "rtx-pro-6000"), 25, 0.65),
    (("h100-pcie", "a40", "a6000", "a10g", "l40s"), 25, 0.7),
    (("t4", "l4", "a10"), 25, 0.5),  # of 70 to 150 W
):
    for _name in _names:
        GPUS[_name] = replace(GPUS[_name], link=_link * 1e9, sustained=_sustained)
# When no card is named. It answers as an A100, and refuses nothing for want of a newer feature.
DEFAULT_GPU = replace(GPUS["a100"], name="shapespec abstract GPU", memory=80 << 30)

_ALIASES = {"a10080gb": "a100", "v10032gb": "v100", "h10080gb": "h100", "h100sxm": "h100"}


def find_gpu(name: object, own: Mapping[str, Gpu]) -> Gpu:
    """`own` are the cards in the user's settings, which come first."""
    cards = {**GPUS, **own}
    by_key = {_key(card.name): card for card in GPUS.values()}
    by_key |= {_key(each): card for each, card in cards.items()}
    key = _key(name) if isinstance(name, str) else ""
    if key and (card := by_key.get(key) or by_key.get(_ALIASES.get(key, ""))):
        return card
    raise UsageError(
        f"unknown GPU {name!r:.80}; the known ones are {', '.join(sorted(cards))}. "
        "Describe another under [tool.shapespec.gpus.NAME] in pyproject.toml"
    )


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.lower()).removeprefix("nvidia")
