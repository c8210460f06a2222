"""torchvision: non-maximum suppression takes seconds for all boxes that drawn scores let in."""

from __future__ import annotations

from typing import Any

import torch

from shapespec.run.kernel.session import Session
from shapespec.run.torch.engine.operators import Args, Kwargs, Operator, declare, describe
from shapespec.run.torch.engine.tensor import is_known
from shapespec.run.torch.private import aten
from shapespec.run.torch.rules.value_dependent import Planned, run_custom

MAX_COMPARED_BOXES = 3000  # more than detectors keep


def install(_: Session) -> None:
    if hasattr(torch.ops.torchvision, "nms"):
        declare(torch.ops.torchvision.nms, run=_suppress)


def _suppress(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Of unknown boxes, those past the limit are taken to overlap with earlier ones."""
    boxes, scores, *rest = args
    if boxes.shape[:1] == scores.shape > (MAX_COMPARED_BOXES,) and not is_known(boxes):
        first, span = describe(aten.slice.Tensor), (0, 0, MAX_COMPARED_BOXES)
        boxes, scores = (planned(first, (each, *span), {}) for each in (boxes, scores))
    return run_custom(planned, operator, (boxes, scores, *rest), kwargs, None)
