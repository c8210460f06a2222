"""The trained tensors that a loss was computed from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from shapespec.core.walking import autograd_nodes


def leaves_behind(outputs: Iterable[torch.Tensor]) -> Iterator[tuple[torch.Tensor, int]]:
    """Each with its distance from the outputs, in nodes of autograd's graph."""
    for node, distance in autograd_nodes(outputs):
        if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
            yield leaf, distance
