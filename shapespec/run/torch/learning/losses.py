"""Telling the analyses of torch's losses, and of what autograd says their inputs were made by."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from shapespec.run.kernel.events import Shape
from shapespec.run.kernel.learning import Form, Loss, Scores
from shapespec.run.torch import private
from shapespec.run.torch.engine.calls import call
from shapespec.run.torch.engine.emitting import TensorOperand
from shapespec.run.torch.engine.operators import Args, Kwargs
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.engine.tensor import AbstractTensor
from shapespec.run.torch.values.reads import Handler


class _Known(NamedTuple):
    wants: Form
    class_axis: int | None = None


LOSSES: dict[object, _Known] = {
    F.cross_entropy: _Known(Form.RAW, 1),
    F.binary_cross_entropy_with_logits: _Known(Form.RAW),
    F.nll_loss: _Known(Form.LOG_PROBABILITIES, 1),
    F.kl_div: _Known(Form.LOG_PROBABILITIES),
    F.ctc_loss: _Known(Form.LOG_PROBABILITIES, 2),
}
_MAKERS = {
    "Softmax": Scores(Form.PROBABILITIES, "softmax"),
    "LogSoftmax": Scores(Form.LOG_PROBABILITIES, "log_softmax"),
}
_KEEPING = {"Alias", "Clone", "ToCopy", "Slice"}
_RESHAPING = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Select", "Index"}
_TURNING = {"T", "Transpose", "Permute"}
_MAX_STEPS = 12


def emit_loss(func: Any, args: Args, kwargs: Kwargs) -> None:
    events, known = current.run.session.events, LOSSES[func]
    if thread.backward_device is not None or not events.wants(Loss) or len(args) < 2:
        return
    with private.plain_torch():
        given, target = args[:2]
        if given.is_nested or given.grad_fn is None or not torch.is_grad_enabled():
            return
        shape, ignored = tuple(given.shape), kwargs.get("ignore_index")
        class_axis = known.class_axis if len(shape) > (known.class_axis or 0) else None
        has_labels = ignored is not None and not target.is_floating_point()
        labels = TensorOperand(target) if has_labels else None
        scores, reduces = _scores(given.grad_fn, shape), kwargs.get("reduction") != "none"
        events.emit(
            Loss(func.__name__, known.wants, shape, scores, class_axis, labels, ignored, reduces)
        )


def _normalising(func: Any, args: Args, kwargs: Kwargs) -> object:
    """A loss that is written by hand, or a categorical distribution, begins with one of these."""
    result, events = call(func, args, kwargs), current.run.session.events
    given, axis = args[0] if args else None, args[1] if args[1:] else kwargs.get("dim")
    if thread.backward_device is not None or not isinstance(given, AbstractTensor):
        return result
    with private.plain_torch():
        if given.grad_fn is None or not isinstance(axis, int) or not given.dim():
            return result
        shape, axis = tuple(given.shape), axis % given.dim()
        scores = _scores(given.grad_fn, shape)
    if scores == Scores(Form.PROBABILITIES, "softmax", axis):
        events.emit(Loss(func.__name__, Form.RAW, shape, scores))
    return result


NORMALISING: dict[object, Handler] = {
    getattr(owner, name): _normalising
    for owner in (torch, torch.Tensor)
    for name in ("log_softmax", "logsumexp")
}


def _scores(node: Any, shape: Shape) -> Scores | None:
    """Go back through what only rearranges values, with the loss's axis for each of theirs."""
    axes: list[int | None] = list(range(len(shape)))
    has_log = False
    for _ in range(_MAX_STEPS):
        kind = _kind_of(node)
        if kind in _MAKERS:
            scores = _MAKERS[kind]._replace(axis=axes[private.saved_axes(node, len(axes))[0]])
            if has_log:
                return scores._replace(form=Form.LOG_PROBABILITIES) if kind == "Softmax" else None
            return scores
        if kind == "Sigmoid":
            return None if has_log else Scores(Form.PROBABILITIES, "sigmoid")
        if kind in ("Addmm", "Convolution") or (kind == "Mm" and _has_weight(node)):
            return None if has_log else Scores(Form.RAW, "a layer")
        if kind not in _KEEPING | _RESHAPING | _TURNING and (kind != "Log" or has_log):
            return None
        earlier, number = node.next_functions[0]
        if earlier is None:
            return None
        before = private.input_shape(earlier, number)
        has_log |= kind == "Log"
        if kind in _TURNING:
            axes = _turned_back(node, kind, axes)
        elif kind in _RESHAPING:
            axes = _reshaped_back(axes, shape, before)
        node, shape = earlier, before
    return None


def _kind_of(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def _has_weight(node: Any) -> bool:
    turned = node.next_functions[1][0]
    return _kind_of(turned) == "T" and hasattr(turned.next_functions[0][0], "variable")


def _turned_back(node: Any, kind: str, axes: list[int | None]) -> list[int | None]:
    if kind == "T":
        return axes[::-1]
    saved, order = private.saved_axes(node, len(axes)), list(range(len(axes)))
    if kind == "Permute":
        order = saved
    else:
        order[saved[0]], order[saved[1]] = saved[1], saved[0]
    return [axes[order.index(axis)] for axis in range(len(axes))]


def _reshaped_back(axes: list[int | None], shape: Shape, before: Shape) -> list[int | None]:
    """Only the usual case is followed: leading axes are joined, and the last stays."""
    if shape == before:
        return axes
    if len(shape) == 2 and len(before) > 2 and shape[-1] == before[-1]:
        return [*[axes[0]] * (len(before) - 1), axes[1]]
    return [None] * len(before)
