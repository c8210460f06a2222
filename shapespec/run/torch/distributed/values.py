"""What a collective or a receive leaves in its tensors, so that ranks agree on it.

Each rank posts its small inputs at once. It reads those of the others only if the job asks for
the result, so that ranks seldom wait. A large result is drawn, from a seed that the group shares.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce

import torch
import torch.distributed as dist

from shapespec.run.isolation.trials import Trials
from shapespec.run.kernel.events import Group
from shapespec.run.torch import private
from shapespec.run.torch.distributed.meetings import Rounds
from shapespec.run.torch.engine import factories
from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.dispatch import run_planned
from shapespec.run.torch.engine.layouts import Layout, contiguous, is_integral
from shapespec.run.torch.engine.operators import describe
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.engine.tensor import device_of, holding, is_known, state_of, wrap
from shapespec.run.torch.values import records
from shapespec.run.torch.values.drawing import draw
from shapespec.run.values.graph import Recipe, Source

Tensors = Sequence[torch.Tensor]
_Share = tuple[torch.Tensor, tuple[int, ...]]  # a rank's inputs end to end, and their splits

_MAX_INTEGERS, _MAX_EXACT_FLOATS, _MAX_DRAWN_FLOATS = 1 << 20, 1 << 12, 64
_MAX_HEARD = 32  # in a larger group, each rank is taken to bring what the first one does
_SAME_ON_ALL = ("all_reduce", "all_gather", "broadcast")
_COMBINE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "max": torch.maximum,
    "min": torch.minimum,
    "product": torch.mul,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


@dataclass
class Exchange:
    """One rank's part in one collective."""

    kind: str
    group: Group
    reduction: str | None = None
    root: int | None = None  # or the peer of a send or a receive
    tag: int = 0
    splits: tuple[int, ...] = ()  # of an all-to-all: the elements that it sends to each rank

    def run(self, inputs: Tensors, outputs: Tensors) -> None:
        session, self._rank = current.run.session, dist.get_rank()
        channel = "values"
        if self.kind in ("send", "recv"):
            ends = (self._rank, self.root)[:: 1 if self.kind == "send" else -1]
            channel = "values-{}-{}-{}".format(*ends, self.tag)
        self._key = current.run.extension(Rounds).next_key(channel, self.group)
        self._sizes = [tensor.numel() for tensor in outputs]
        is_small = current.run.reads_values and _is_small(inputs or outputs, outputs)
        if is_small:
            gives = self.kind not in ("broadcast", "scatter", "recv") or self.root == self._rank
            self._own = self._share(inputs if gives else outputs, gives)
            if gives and session.mailbox is not None:
                data = self._own[0].view(torch.uint8).numpy().tobytes()
                session.mailbox.post(self._key, (data, self.splits))
        elif session.mailbox is not None and _may_be_small_elsewhere(inputs or outputs):
            session.mailbox.post(self._key)
        is_root = self.root == self._rank
        if self.kind == "send" or (self.kind in ("reduce", "gather") and not is_root):
            return
        if self.kind == "broadcast" and is_small and is_integral(outputs[0].dtype):
            # Ids, sizes and the states of generators, which the job treats as real data.
            with suppress(LookupError, RuntimeError):
                for tensor, values in zip(outputs, self._result, strict=True):
                    _copy(tensor, holding(values.clone().view(tensor.shape), device_of(tensor)))
                return
        for index, tensor in enumerate(outputs):
            self._receive(tensor, index, is_small)

    def _share(self, tensors: Tensors, gives: bool) -> _Share:
        def values(tensor: torch.Tensor) -> torch.Tensor:
            if not gives and not is_known(tensor):
                return factories.zeros(tensor.numel(), dtype=tensor.dtype)
            is_told = is_integral(tensor.dtype) or tensor.numel() == 1
            return draw(tensor, self.kind if is_told else None).detach().flatten()

        with private.plain_torch():
            return torch.cat([values(tensor) for tensor in tensors]), self.splits

    def _receive(self, tensor: torch.Tensor, index: int, is_small: bool) -> None:
        geometry, block, _ = state_of(tensor)
        rank = 0 if self.kind in _SAME_ON_ALL else self._rank
        seed = zlib.crc32(f"{self._key} {index} {rank}".encode())
        source = Source(sign=int(geometry.numel == 1), is_replicated=not rank, seed=seed)
        if is_small and not block.is_weight:
            dense = contiguous(geometry.shape, geometry.dtype, device_of(tensor))
            arrived = Block(dense.nbytes, None)
            arrived.node = _Received(dense, source, lambda: self._result[index])
            _copy(tensor, wrap(dense, arrived))
            return
        block.forget()
        if geometry.is_dense and geometry.nbytes == block.nbytes and not block.is_weight:
            block.node = records.SetSource(geometry, source)

    @cached_property
    def _result(self) -> Sequence[torch.Tensor]:
        current.run.session.extension(Trials).note_answer_of_ranks()
        ranks, position = self.group.ranks, self.group.ranks.index(self._rank)
        if self.kind in ("broadcast", "scatter", "recv"):
            flat = self._from(self.root)[0]
            flat = flat.chunk(len(ranks))[position] if self.kind == "scatter" else flat
        elif self.kind == "all_to_all":
            flat = torch.cat(
                [x.split(list(sizes))[position] for x, sizes in map(self._from, ranks)]
            )
        else:
            heard = ranks if len(ranks) <= _MAX_HEARD else ranks[:1]
            shares = [self._from(rank)[0] for rank in heard] * (len(ranks) // len(heard))
            if "gather" in self.kind:
                return torch.split(torch.cat(shares), self._sizes)
            flat = reduce(_COMBINE.get(self.reduction or "sum", torch.add), shares)
            flat = (flat / len(ranks)).to(flat.dtype) if self.reduction == "avg" else flat
            flat = flat.chunk(len(ranks))[position] if self.kind == "reduce_scatter" else flat
        return torch.split(flat, self._sizes)

    def _from(self, rank: int | None) -> _Share:
        """What a rank posted. One that can't be heard is taken to be like this one."""
        session, dtype = current.run.session, self._own[0].dtype
        if rank == self._rank:
            return self._own
        heard = (
            session.mailbox.collect(rank, self._key) if session.mailbox and rank is not None else ()
        )
        if heard == [None]:
            raise LookupError(f"rank {rank} had too much to post")
        for data, splits in heard:
            flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else self._own[0][:0]
            return flat, splits
        session.assume("values that no other rank sent were taken to be like this rank's own")
        if self.kind in ("broadcast", "scatter", "recv"):
            session.note_guess()
        session.guessed_sizes |= self.kind == "recv" and is_integral(dtype)
        return self._own


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    run_planned(describe(private.aten.copy_.default), (target, source), {})


def _is_small(inputs: Tensors, outputs: Tensors) -> bool:
    if len({tensor.dtype for tensor in (*inputs, *outputs)}) != 1:
        return False
    count = sum(tensor.numel() for tensor in inputs)
    if is_integral(inputs[0].dtype):
        return count <= _MAX_INTEGERS  # also going backward, as a pipeline sends shapes
    if thread.in_autograd or any(tensor.requires_grad and tensor.numel() > 1 for tensor in inputs):
        return False
    return count <= (_MAX_EXACT_FLOATS if all(map(is_known, inputs)) else _MAX_DRAWN_FLOATS)


def _may_be_small_elsewhere(inputs: Tensors) -> bool:
    """Another rank's may be exact, or fewer, and that rank must not wait for these in vain."""
    return not thread.in_autograd and sum(x.numel() for x in inputs) <= _MAX_EXACT_FLOATS


class _Received(records.SetSource):
    """It becomes a plain source if what the others posted does not fit."""

    __slots__ = ("_fetch",)

    def __init__(self, geometry: Layout, source: Source, fetch: Callable[[], torch.Tensor]) -> None:
        super().__init__(geometry, source)
        self._fetch: Callable[[], torch.Tensor] | None = fetch

    def recipe(self) -> Recipe | None:
        if (fetch := self._fetch) is None:
            return None
        return Recipe((), lambda _: fetch().clone().view(self.shape))

    def make_source(self) -> None:
        self._fetch = None
