"""Looking at the values of a loader's tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shapespec.run.torch.engine.tensor import AbstractTensor, is_known, is_plain, values_of
from shapespec.run.torch.private import plain_torch


def as_array(value: Any) -> NDArray[Any] | None:
    """A view, if the values are the real run's. Unlike `numpy()` it leaves the tensor resizable."""
    with plain_torch():
        is_readable = isinstance(value, AbstractTensor) or (is_plain(value) and value.is_cpu)
        if not is_readable or value.layout is not torch.strided or value.is_nested:
            return None
        if value.is_quantized or value.is_complex() or not is_known(value):
            return None
        values = values_of(value).detach()
        is_narrow = values.is_floating_point() and values.element_size() < 4
        return np.from_dlpack(values.float() if is_narrow else values)
