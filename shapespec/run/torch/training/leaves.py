"""The trained tensors that a loss was computed from."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator

import torch


def leaves_behind(outputs: Iterable[torch.Tensor]) -> Iterator[tuple[torch.Tensor, int]]:
    """Each with its distance from the outputs, in nodes of autograd's graph."""
    pending = deque((each.grad_fn, 0) for each in outputs if each.grad_fn is not None)
    seen = {node for node, _ in pending}
    while pending:
        node, distance = pending.popleft()
        if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
            yield leaf, distance
        fresh = {earlier for earlier, _ in node.next_functions if earlier} - seen
        seen |= fresh
        pending += ((earlier, distance + 1) for earlier in fresh)
