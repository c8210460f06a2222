"""Figures by module, with the layers of a stack told together."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

_INDEX = re.compile(r"(?<=[._])\d+(?=\.|$)")


def folded(figures: Iterable[tuple[str, int]]) -> Counter[str]:
    """`layers.0.mlp` and `layers.1.mlp` add up as `layers.*.mlp`."""
    totals: Counter[str] = Counter()
    for name, figure in figures:
        totals[_INDEX.sub("*", name)] += figure
    return totals
