"""Each torch operator in the terms of `run/axes/graph.py`.

A rule gets the arguments by name, with nodes for tensors, and the shape of the first result. It
returns a node for each of the leading results that it knows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from shapespec.run.axes.graph import Builder, Op, Sliding, Vertex, resized
from shapespec.run.kernel.events import Shape
from shapespec.run.torch.engine.operators import Kwargs, declare
from shapespec.run.torch.private import aten

Made = Vertex | Sequence[Vertex] | None
Rule = Callable[[Builder, Kwargs, Shape], Made]


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        declare(*(getattr(aten, name) for name in names.split()), axes=rule)
        return rule

    return register


def _first(a: Kwargs) -> Vertex:
    node: Vertex = a["self"] if "self" in a else a["input"]
    return node


def _node(b: Builder, value: Vertex | float) -> Vertex:
    return value if isinstance(value, Vertex) else b.constant(value)


def _axis(a: Kwargs) -> int:
    return int(a["dim"]) % max(len(_first(a).shape), 1)


def _pointwise(op: Op, names: str, b: Builder, a: Kwargs, shape: Shape) -> Made:
    given = [_node(b, a[name]) for name in names.split() if a.get(name) is not None]
    return b.broadcast(b.pointwise(op, *given), shape)


def any_pointwise(b: Builder, a: Kwargs, shape: Shape) -> Made:
    given = [value for value in a.values() if isinstance(value, Vertex)]
    return b.broadcast(b.pointwise(Op.STEP, *given), shape)


for _names, _op, _operands in (
    ("neg abs sqrt rsqrt reciprocal square", Op.KEEP, "self"),
    ("add", Op.ADD, "self other"),
    ("mul", Op.MULTIPLY, "self other"),
    ("where", Op.SELECT, "condition self other"),
    ("masked_fill", Op.SELECT, "mask value self"),
    ("exp exp2 sigmoid", Op.EXP, "self"),
    ("log log2 log10", Op.LOG, "self"),
    ("relu gelu silu tanh elu celu leaky_relu softplus mish erf sin cos", Op.CURVE, "self"),
    ("hardswish hardsigmoid hardtanh log1p expm1 log_sigmoid_forward", Op.CURVE, "self"),
    ("_prelu_kernel clamp clamp_min clamp_max nan_to_num", Op.CURVE, "self"),
):
    _rule(_names)(partial(_pointwise, _op, _operands))


@_rule("clone alias detach lift_fresh _to_copy _conj")
def _same(b: Builder, a: Kwargs, shape: Shape) -> Made:
    dtype = a.get("dtype")
    is_rounded = dtype is not None and not (dtype.is_floating_point or dtype.is_complex)
    return b.pointwise(Op.STEP if is_rounded else Op.KEEP, a["self"])


@_rule("copy")
def _copy(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.pointwise(Op.KEEP, b.broadcast(a["src"], shape))


@_rule("fill zero")
def _fill(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.broadcast(_node(b, a.get("value", 0)), shape)


@_rule("native_dropout")
def _dropout(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.pointwise(Op.KEEP, a["input"])


@_rule("bernoulli")
def _kept_at_random(b: Builder, a: Kwargs, shape: Shape) -> Made:
    """Any element may survive a dropout."""
    is_dropout = isinstance(a.get("p"), float) and a["p"] > 0
    return b.broadcast(b.constant(1.0), shape) if is_dropout else None


@_rule("pow")
def _power(b: Builder, a: Kwargs, shape: Shape) -> Made:
    is_plain = (
        isinstance(a["self"], Vertex) and not isinstance(a["exponent"], Vertex) and a["exponent"]
    )
    return b.pointwise(Op.KEEP, a["self"]) if is_plain else any_pointwise(b, a, shape)


@_rule("maximum minimum")
def _bounded(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return any_pointwise(b, a, shape) if a["other"].shape else b.pointwise(Op.CURVE, a["self"])


@_rule("div")
def _divide(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return _pointwise(Op.STEP if a.get("rounding_mode") else Op.DIVIDE, "self other", b, a, shape)


@_rule("sub rsub")
def _subtract(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.pointwise(Op.ADD, a["self"], _node(b, a["other"]), detail=True)


@_rule("addcmul")
def _add_product(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.pointwise(Op.ADD, a["self"], b.pointwise(Op.MULTIPLY, a["tensor1"], a["tensor2"]))


@_rule("glu")
def _gated(b: Builder, a: Kwargs, shape: Shape) -> Made:
    values, gates = b.split(a["self"], _axis(a), [shape[_axis(a)]] * 2)
    return b.pointwise(Op.MULTIPLY, values, b.pointwise(Op.EXP, gates))


def _triangle(is_upper: bool, b: Builder, a: Kwargs, shape: Shape) -> Made:
    kept = b.node(Op.CONSTANT, shape[-2:])
    if kept.size <= 1 << 24:
        diagonal = a["diagonal"] - is_upper
        kept.known = lambda: np.tri(shape[-2], shape[-1], diagonal, dtype=bool) ^ is_upper
    return b.pointwise(Op.SELECT, kept, a["self"], b.constant(0.0))


_rule("triu")(partial(_triangle, True))
_rule("tril")(partial(_triangle, False))


@_rule("view _unsafe_view _reshape_alias squeeze unsqueeze")
def _reshape(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return None if "dtype" in a else b.reshape(a["self"], shape)


@_rule("permute")
def _permute(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.permute(a["self"], [axis % len(shape) for axis in a["dims"]])


@_rule("t transpose")
def _transpose(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.swap(a["self"], a.get("dim0", 0), a.get("dim1", -1)) if shape else a["self"]


@_rule("expand")
def _expand(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.broadcast(a["self"], shape)


@_rule("repeat")
def _repeat(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.tile(a["self"], a["repeats"])


@_rule("slice")
def _slice(b: Builder, a: Kwargs, shape: Shape) -> Made:
    x, axis = a["self"], _axis(a)
    return b.slice(x, axis, range(x.shape[axis])[a["start"] : a["end"] : a["step"]])


@_rule("select")
def _select(b: Builder, a: Kwargs, shape: Shape) -> Made:
    index = a["index"] % a["self"].shape[_axis(a)]
    return b.reshape(b.slice(a["self"], _axis(a), range(index, index + 1)), shape)


@_rule("split unsafe_split split_with_sizes unsafe_split_with_sizes")
def _split(b: Builder, a: Kwargs, shape: Shape) -> Made:
    length, size = a["self"].shape[_axis(a)], a.get("split_size")
    sizes = [min(size, length - n) for n in range(0, length, size)] if size else a["split_sizes"]
    return b.split(a["self"], _axis(a), sizes)


@_rule("unbind")
def _unbind(b: Builder, a: Kwargs, shape: Shape) -> Made:
    parts = b.split(a["self"], _axis(a), [1] * a["self"].shape[_axis(a)])
    return [b.reshape(part, shape) for part in parts]


@_rule("cat")
def _cat(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.concat(a["tensors"], a["dim"])


@_rule("stack")
def _stack(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.stack(a["tensors"], a["dim"])


@_rule("constant_pad_nd")
def _pad(b: Builder, a: Kwargs, shape: Shape) -> Made:
    x, ends = _first(a), a["pad"]
    for n in range(len(ends) // 2):
        x = b.pad(x, len(shape) - 1 - n, ends[2 * n], ends[2 * n + 1], b.constant(a["value"]))
    return x


@_rule("flip")
def _flip(b: Builder, a: Kwargs, shape: Shape) -> Made:
    x = _first(a)
    for axis in a["dims"]:
        x = b.slice(x, axis, range(shape[axis])[::-1])
    return x


@_rule("roll")
def _roll(b: Builder, a: Kwargs, shape: Shape) -> Made:
    x = _first(a)
    for shift, axis in zip(a["shifts"], a["dims"], strict=False):
        parts = b.split(x, axis, [-shift % shape[axis], shape[axis] - -shift % shape[axis]])
        x = b.concat(parts[::-1], axis)
    return x if a["dims"] else None


@_rule("embedding")
def _embedding(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.take(a["weight"], a["indices"], 0)


@_rule("index_select")
def _index_select(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.reshape(b.take(a["self"], a["index"], _axis(a)), shape)


@_rule("gather")
def _gather(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.node(Op.PICK, shape, a["self"], a["index"], detail=_axis(a))


@_rule("index")
def _index(b: Builder, a: Kwargs, shape: Shape) -> Made:
    x, given = a["self"], [(n, index) for n, index in enumerate(a["indices"]) if index is not None]
    values = given[0][1].values
    if len(given) == 1 and values is not None and values.dtype == bool:
        axis, flags = given[0][0], np.broadcast_to(values, given[0][1].shape)
        x = b.reshape(x, (*x.shape[:axis], flags.size, *x.shape[axis + flags.ndim :]))
        return b.take(x, b.constant(np.flatnonzero(flags)), axis)
    if len(given) == 1:
        return b.take(x, given[0][1], given[0][0])
    if len(given) == len(x.shape) == 2 and np.array_equal(values, np.arange(x.shape[0])):
        labels = b.reshape(b.broadcast(given[1][1], shape), (*shape, 1))
        return b.reshape(b.node(Op.PICK, labels.shape, x, labels, detail=1), shape)
    return None


@_rule("scatter")
def _scatter(b: Builder, a: Kwargs, shape: Shape) -> Made:
    """Only as it makes labels one-hot, where the result has their axes."""
    x, index, axis = a["self"], a["index"], _axis(a)
    is_one_hot = "value" in a and index.shape == resized(shape, axis, 1)
    return b.pointwise(Op.STEP, x, index) if is_one_hot else None


def _reduce(op: Op, b: Builder, a: Kwargs, shape: Shape) -> Made:
    if "other" in a:
        return any_pointwise(b, a, shape)
    x, axes = a["self"], a.get("dim")
    axes = [axes] if isinstance(axes, int) else axes or range(len(x.shape))
    reduced = b.reshape(b.along(op, x, axes), shape)
    return reduced, b.pointwise(Op.KEEP, reduced)


_rule("sum mean var std var_mean std_mean")(partial(_reduce, Op.SUM))
_rule("linalg_vector_norm norm")(partial(_reduce, Op.LENGTH))
_rule("amax amin max min argmax argmin any all prod")(partial(_reduce, Op.EXTREME))


@_rule("logsumexp")
def _log_sum_exp(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.reshape(b.along(Op.SUM, b.pointwise(Op.EXP, a["self"]), a["dim"]), shape)


@_rule("_softmax _safe_softmax")
def _softmax(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.along(Op.SOFTMAX, a["self"], [a["dim"]])


@_rule("_log_softmax")
def _log_softmax(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.along(Op.LOG_SOFTMAX, a["self"], [a["dim"]])


@_rule("cumsum")
def _cumulate(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.node(Op.CUMULATE, shape, a["self"], detail=(_axis(a), False)) if shape else None


@_rule("native_layer_norm _fused_rms_norm")
def layer_norm(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.along(Op.NORM, a["input"], range(-len(a["normalized_shape"]), 0))


@_rule("native_group_norm")
def _group_norm(b: Builder, a: Kwargs, shape: Shape) -> Made:
    grouped = b.reshape(a["input"], (shape[0], a["group"], shape[1] // a["group"], *shape[2:]))
    return b.reshape(b.along(Op.NORM, grouped, range(2, len(shape) + 1)), shape)


@_rule("native_batch_norm _native_batch_norm_legit cudnn_batch_norm")
def _batch_norm(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.along(Op.BATCH_NORM, a["input"], [0, *range(2, len(shape))] if a["training"] else [])


@_rule("mm bmm")
def _product(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.product(a["self"], a["mat2"])


@_rule("mv")
def _product_with_vector(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.reshape(b.product(a["self"], b.reshape(a["vec"], (a["vec"].size, 1))), shape)


@_rule("addmm baddbmm")
def _product_and_term(b: Builder, a: Kwargs, shape: Shape) -> Made:
    product = b.product(*(a[name] for name in ("mat1", "mat2", "batch1", "batch2") if name in a))
    return b.pointwise(Op.ADD, product, a["self"]) if a["beta"] else product


def _per_axis(values: Sequence[int], shape: Shape) -> list[int]:
    return list(values) * (len(shape) - 2 if len(values) == 1 else 1)


@_rule("convolution")
def _convolution(b: Builder, a: Kwargs, shape: Shape) -> Made:
    stride, padding, dilation = (_per_axis(a[n], shape) for n in ("stride", "padding", "dilation"))
    sliding = Sliding(a["weight"].shape[2:], stride, padding, dilation, a["groups"])
    detail = None if a["transposed"] else sliding
    return b.node(Op.WINDOW, shape, a["input"], a["weight"], detail=detail)


@_rule("avg_pool2d max_pool2d_with_indices avg_pool3d max_pool3d_with_indices")
def _pool(b: Builder, a: Kwargs, shape: Shape) -> Made:
    x = b.with_rank(a["self"], 4)
    full = (1,) * (len(x.shape) - len(shape)) + shape
    given = a["kernel_size"], a["stride"] or a["kernel_size"], a["padding"], a.get("dilation", [1])
    size, stride, padding, dilation = (_per_axis(each, full) for each in given)
    sliding = Sliding(size, stride, padding, dilation, full[1])
    return b.reshape(b.node(Op.WINDOW, full, x, detail=sliding), shape)


@_rule("_adaptive_avg_pool2d adaptive_max_pool2d reflection_pad1d reflection_pad2d")
@_rule("replication_pad1d replication_pad2d upsample_nearest1d upsample_nearest2d")
@_rule("upsample_linear1d upsample_bilinear2d upsample_bicubic2d")
def _resample(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return b.node(Op.WINDOW, shape, a["self"]) if a["self"].shape[:2] == shape[:2] else None


def _total(b: Builder, losses: Vertex, shape: Shape) -> Vertex:
    is_reduced = losses.size != math.prod(shape)
    return b.reshape(b.along(Op.SUM, losses, range(len(losses.shape) * is_reduced)), shape)


@_rule("nll_loss_forward nll_loss2d_forward")
def _class_loss(b: Builder, a: Kwargs, shape: Shape) -> Made:
    scores, axis = a["self"], min(len(a["self"].shape) - 1, 1)
    labels = b.reshape(a["target"], resized(scores.shape, axis, 1))
    counts, ignored = b.node(Op.CONSTANT, labels.shape), a["ignore_index"]
    counts.known = lambda: None if labels.values is None else labels.values != ignored
    picked = b.node(Op.PICK, labels.shape, scores, labels, detail=axis)
    return _total(b, b.pointwise(Op.MULTIPLY, picked, counts), shape)


@_rule("mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits")
def _distance(b: Builder, a: Kwargs, shape: Shape) -> Made:
    return _total(b, b.pointwise(Op.ADD, a["self"], a["target"], detail=True), shape)


def attention(b: Builder, a: Kwargs, shape: Shape) -> Made:
    query, key, value = (b.with_rank(a[name], len(shape)) for name in ("query", "key", "value"))
    if a.get("enable_gqa"):
        counts = resized((1,) * len(shape), len(shape) - 3, shape[-3] // key.shape[-3])
        key, value = (b.tile(x, counts, interleaves=True) for x in (key, value))
    masks = [] if a.get("attn_mask") is None else [b.with_rank(a["attn_mask"], len(shape))]
    return b.node(Op.ATTENTION, shape, query, key, value, *masks, detail=bool(a.get("is_causal")))


def recurrence(b: Builder, a: dict[str, Any], shape: Shape) -> Made:
    """The last states sum a sequence up, so no mark goes on through them."""
    if not isinstance(a["has_biases"], bool):  # a packed sequence
        return None
    x, time, ways = _first(a), int(a["batch_first"]), [False, True][: 1 + a["bidirectional"]]
    states = list(a["hx"]) if isinstance(a["hx"], list) else [a["hx"]]
    for _ in range(min(a["num_layers"], 2)):
        x = b.product(x, b.node(Op.WEIGHT, (x.shape[-1], shape[-1] // len(ways))))
        x = b.concat([b.node(Op.RECUR, x.shape, x, *states, detail=(time, w)) for w in ways], 2)
    last = b.reshape(b.along(Op.EXTREME, x, [time, 2]), (1, shape[1 - time], 1))
    return x, *(b.pointwise(Op.KEEP, _spread(b, last, state.shape)) for state in states)


def _spread(b: Builder, x: Vertex, shape: Shape) -> Vertex:
    return b.pointwise(Op.ADD, x, b.node(Op.WEIGHT, (shape[0], 1, shape[2])))
