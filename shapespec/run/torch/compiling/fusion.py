"""The memory and the traffic of a compiled graph, in which pointwise chains are single kernels.

As in Inductor, a pointwise result gets a buffer only if a library's kernel or the caller needs it,
or if computing it again in each of its users would read too many buffers.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from shapespec.report.locations import Location
from shapespec.run.torch import private
from shapespec.run.torch.compiling.graphs import line_of
from shapespec.run.torch.engine.tensor import tensors_in

Evaluate = Callable[[Any], int]  # a size, which may be symbolic

_MAX_SHARED_READS, _MAX_READS = 4, 8  # Inductor's thresholds
_LOOPS = frozenset(
    {"convert_element_type", "_to_copy", "clone", "copy", "cat", "constant_pad_nd", "repeat"}
    | {"full", "full_like", "scalar_tensor", "iota", "arange", "rand", "rand_like", "randn"}
    | {"empty", "empty_like", "empty_strided", "empty_permuted"}
    | {"embedding", "gather", "index", "_unsafe_index", "_unsafe_masked_index", "flip", "rev"}
    | {"slice_scatter", "select_scatter", "tril", "triu", "lift_fresh_copy", "fma", "avg_pool2d"}
)
_REDUCTIONS = frozenset(
    {"sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "var"}
    | {"var_mean", "cumsum", "max_pool2d_with_indices", "max_pool2d_with_indices_backward"}
    | {"scatter", "scatter_add", "index_put", "_unsafe_index_put", "avg_pool2d_backward"}
)
_LOOKUPS = frozenset({"embedding", "gather", "index", "_unsafe_index"})


class Share(NamedTuple):
    """Buffers that one line has made."""

    line: Location
    may_fuse: bool
    is_saved: bool


class HalfCost(NamedTuple):
    """What the forward or the backward half of a graph costs."""

    at_peak: Counter[Share]
    nbytes: int  # read and written by the fused kernels
    launches: int


class GraphCost(NamedTuple):
    forward: HalfCost
    saved: Counter[Share]
    backward: HalfCost | None


@dataclass(eq=False)
class _Buffer:
    nbytes: int
    share: Share | None  # None if it is the caller's
    last_use: float = -1


@dataclass
class _Kernel:
    reads: dict[_Buffer, int]  # with the bytes that it reads of each
    makes: list[_Buffer] = field(default_factory=list)
    is_fused: bool = True


def footprint(forward: Graph, backward: Graph | None, evaluate: Evaluate) -> GraphCost:
    """The inputs of `backward` that `forward` has made have the same names there."""
    ahead = _Schedule(forward, {}, evaluate)
    if backward is None:
        return GraphCost(ahead.cost(), Counter(), None)
    needed = {node.name for node in backward.find_nodes(op="placeholder")}
    copies: dict[_Buffer, _Buffer] = {}
    saved: dict[str, _Buffer] = {}
    for node, buffer in ahead.results.items():
        if node.name in needed and buffer.share is not None:
            copy = _Buffer(buffer.nbytes, Share(buffer.share.line, False, True))
            saved[node.name] = copies.setdefault(buffer, copy)
            buffer.share = copy.share
    # The caller's results come first, and are counted as the tensors that it gets.
    names = [getattr(each, "name", None) for each in forward.output_node().args[0]]  # type: ignore[union-attr]
    returned = {saved[name] for name in saved if names.count(name) > 1}
    kept = _by_share(set(copies.values()) - returned)
    for buffer in returned:
        buffer.share = None
    return GraphCost(ahead.cost(), kept, _Schedule(backward, saved, evaluate).cost())


def _by_share(buffers: Iterable[_Buffer]) -> Counter[Share]:
    shares = Counter[Share]()
    for buffer in buffers:
        if buffer.share is not None:
            shares[buffer.share] += buffer.nbytes
    return shares


def _name(node: Node) -> str:
    is_built_in = getattr(node.target, "namespace", None) in ("aten", "prims")
    return str(node.target).split(".")[1] if is_built_in else ""


def _is_view(node: Node) -> bool:
    is_alias = _name(node) in ("_unsafe_view", "copy_") or getattr(node.target, "is_view", False)
    return is_alias or node.target is operator.getitem or _is_copy(node)


def _is_copy(node: Node) -> bool:
    """One that Inductor drops, since it changes neither the dtype nor the layout."""
    if _name(node) not in ("copy", "clone"):
        return False
    new, old = (each.meta.get("val") for each in (node, node.all_input_nodes[-1]))
    if not (isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor)):
        return False
    return str((new.dtype, new.shape, new.stride())) == str((old.dtype, old.shape, old.stride()))


def _is_loop(node: Node) -> bool:
    is_pointwise = private.is_overload(node.target) and torch.Tag.pointwise in node.target.tags  # type: ignore[union-attr]
    if _name(node) == "scatter":  # into a constant, as in the gradient of a class loss
        return _name(node.all_input_nodes[0]) in ("full", "full_like")
    return is_pointwise or _name(node) in _LOOPS


def _is_fused(node: Node) -> bool:
    return _is_loop(node) or _name(node) in _REDUCTIONS or _name(node) == "copy_"


def _users(node: Node) -> list[Node]:
    """Those of its views too."""
    pairs = ((user, _is_view(user) and _name(user) != "copy_") for user in node.users)
    return [each for user, is_view in pairs for each in (_users(user) if is_view else [user])]


class _Schedule:
    """A graph's kernels in order, with the buffers that each reads and makes."""

    def __init__(self, graph: Graph, saved: dict[str, _Buffer], evaluate: Evaluate) -> None:
        self._evaluate, self._saved = evaluate, saved
        self._kernels: list[_Kernel] = []
        self._reads: dict[Node, dict[_Buffer, int]] = {}  # what it takes to get each value
        self._parts: dict[Node, list[_Buffer | None]] = {}  # of a kernel with several results
        self.results: dict[Node, _Buffer] = {}
        for node in graph.nodes:
            self._add(node)

    def _size(self, value: object) -> int:
        """A broadcast axis takes no room."""
        total = 0
        for tensor in tensors_in(value):
            pairs = zip(tensor.shape, tensor.stride(), strict=True)
            sizes = (self._evaluate(size) for size, stride in pairs if self._evaluate(stride))
            total += math.prod(sizes) * tensor.dtype.itemsize
        return total

    def _add(self, node: Node) -> None:
        value, reads = node.meta.get("val"), dict[_Buffer, int]()
        for operand in node.all_input_nodes:
            for buffer, nbytes in self._reads.get(operand, {}).items():
                reads[buffer] = min(reads.get(buffer, 0) + nbytes, buffer.nbytes)
        size = self._size(value)
        if node.op == "output":
            self.results = {x: b for x in node.all_input_nodes for b in self._reads.get(x, ())}
            for buffer in reads:
                buffer.last_use = math.inf
        elif node.op != "call_function":
            self._reads[node] = {self._saved.get(node.name) or _Buffer(size, None): size}
        elif node.target is operator.getitem and node.args[0] in self._parts:
            part = self._parts[node.args[0]][node.args[1]]  # type: ignore[index]
            self._reads[node] = {part: size} if isinstance(part, _Buffer) else {}
        elif _name(node) == "copy_":
            self._run(_Kernel(reads))
            self._reads[node] = self._reads[node.all_input_nodes[0]]
        elif _is_copy(node):
            self._reads[node] = self._reads[node.all_input_nodes[-1]]
        elif _is_view(node):
            self._reads[node] = (
                {b: min(n, size) for b, n in reads.items()} if len(reads) == 1 else reads
            )
        elif next(tensors_in(value), None) is not None:
            self._compute(node, value, reads)

    def _compute(self, node: Node, value: object, reads: dict[_Buffer, int]) -> None:
        if _name(node) in _LOOKUPS:
            reads = {buffer: min(nbytes, self._size(value)) for buffer, nbytes in reads.items()}
        users = _users(node)
        most = _MAX_SHARED_READS if len(users) > 1 else _MAX_READS
        if _is_loop(node) and all(map(_is_fused, users)) and len(reads) <= most:
            self._reads[node] = reads
            return
        kernel = _Kernel(reads, is_fused=_is_fused(node))
        share = Share(line_of(node), kernel.is_fused, False)
        parts = value if isinstance(value, list | tuple) else [value]
        kernel.makes = [_Buffer(self._size(part), share) for part in parts]
        if parts is value:
            self._parts[node] = list(kernel.makes)
        else:
            self._reads[node] = {kernel.makes[0]: kernel.makes[0].nbytes}
        self._run(kernel)

    def _run(self, kernel: _Kernel) -> None:
        for buffer in (*kernel.reads, *kernel.makes):
            buffer.last_use = len(self._kernels)
        self._kernels.append(kernel)

    def cost(self) -> HalfCost:
        alive = set(self._saved.values())
        live = peak = sum(buffer.nbytes for buffer in alive if buffer.share)
        at_peak = alive.copy()
        for position, kernel in enumerate(self._kernels):
            dying = [
                b for b in (*kernel.reads, *kernel.makes) if b.last_use == position and b.share
            ]
            sizes = [buffer.nbytes for buffer in kernel.makes] if kernel.is_fused else []
            # A fused kernel writes over an operand of the same size that nothing else needs.
            reused = [b for b in dying if b.nbytes in sizes and b in kernel.reads][:1]
            alive.update(kernel.makes)
            live += sum(buffer.nbytes for buffer in kernel.makes)
            if (now := live - sum(buffer.nbytes for buffer in reused)) > peak:
                peak, at_peak = now, alive.difference(reused)
            alive.difference_update(dying)
            live -= sum(buffer.nbytes for buffer in dying)
        fused = [kernel for kernel in self._kernels if kernel.is_fused]
        nbytes = sum(sum(k.reads.values()) + sum(b.nbytes for b in k.makes) for k in fused)
        return HalfCost(_by_share(at_peak), nbytes, len(fused))
