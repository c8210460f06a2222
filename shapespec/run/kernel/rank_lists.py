"""Sets of ranks as people write them: `0,8-15`."""

from __future__ import annotations

import re
from collections.abc import Iterable

from shapespec.core.errors import SpecValueError
from shapespec.report.text import format_spans

MAX_RANKS = 1 << 20
_SPAN = re.compile(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?")


def chosen_ranks(choice: str | Iterable[int] | None, world_size: int) -> list[int]:
    if world_size > MAX_RANKS:
        raise SpecValueError(f"a job has at most {MAX_RANKS:,} ranks, got {world_size:,}")
    if choice is None:
        return list(range(world_size))
    text = choice if isinstance(choice, str) else ",".join(map(str, choice))
    ranks: set[int] = set()
    for part in text.split(","):
        span = _SPAN.fullmatch(part)
        if span is None or int(span[1]) > int(span[2] or span[1]):
            raise SpecValueError(f"ranks are chosen like 0,8-15, got {text!r}")
        if (last := int(span[2] or span[1])) >= world_size:
            raise SpecValueError(f"there is no rank {last} in a job of {world_size} ranks")
        ranks.update(range(int(span[1]), last + 1))
    return sorted(ranks)


def name_ranks(ranks: Iterable[int]) -> str:
    members = list(ranks)
    return f"rank{'s' * (len(members) != 1)} {format_spans(members)}"
