"""PyTorch on abstract tensors. Importing this package does not import torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shapespec.backends.session import Session


def install(session: Session) -> None:
    from shapespec.backends.torch.installation import install_run

    install_run(session)


def eval_shape(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from shapespec.backends.torch.sampling import eval_at_sampled_sizes

    return eval_at_sampled_sizes(fn, args, kwargs)
