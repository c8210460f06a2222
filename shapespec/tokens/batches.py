"""Batches for causal language models, from blocks of T + 1 tokens."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Annotated, Any, NamedTuple, TypedDict, cast

import numpy as np

from shapespec.contracts.spec import Spec
from shapespec.core.errors import SpecTypeError, SpecValueError
from shapespec.core.frameworks import FRAMEWORKS, default_dtype, framework_of, is_spec
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.core.trees import is_array
from shapespec.tokens.arguments import (
    as_array,
    require_integers,
    shapes_differ,
    sizes_differ,
    whole_number,
)


@dataclass(frozen=True)
class HeldByRank:
    """Stands in a batch for a field that another pipeline rank holds."""

    rank: int


class CausalBatch(TypedDict):
    """What `causal_batch` returns, and a contract for your own collators."""

    input_ids: Annotated[Any, Spec("int[B, T]")] | HeldByRank
    label_ids: Annotated[Any, Spec("int[B, T]")] | HeldByRank
    input_mask: Annotated[Any, Spec("bool[B, T]")] | HeldByRank
    label_mask: Annotated[Any, Spec("bool[B, T]")] | HeldByRank
    position_ids: Annotated[Any, Spec("int[B, T]")] | HeldByRank


_FIELDS = tuple(CausalBatch.__annotations__)


class _Layout(NamedTuple):
    cp_rank: int
    cp_size: int
    elsewhere: dict[str, HeldByRank]


def causal_batch(
    blocks: object,
    *,
    eos_token_id: int | None = None,
    bos_token_id: int | None = None,
    positions: object = None,
    cp_rank: int = 0,
    cp_size: int = 1,
    pp_rank: int = 0,
    pp_size: int = 1,
    input_pp_rank: int = 0,
    output_pp_rank: int | None = None,
) -> CausalBatch:
    """Inputs, labels, masks and positions of T tokens, from blocks of T + 1.

    `blocks` is an array or spec of [B, T + 1], or a list of blocks, as a `collate_fn` gets. A block
    may also be a dict with "input_ids" and optionally "positions".

    A document ends with `eos_token_id`, begins with `bos_token_id`, or begins where `positions`
    (shaped like `blocks`) is 0. Positions restart there, and a label in the next document is
    masked. `cp_rank` gets its contiguous share of T. Inputs belong to `input_pp_rank` and labels
    to `output_pp_rank`, by default the last; other ranks get a `HeldByRank` in their place.

    >>> batch = causal_batch([[5, 6, 0, 7, 8]], eos_token_id=0)
    >>> batch["position_ids"].tolist(), batch["label_mask"].tolist()
    ([[0, 1, 2, 0]], [[True, True, False, True]])
    """
    layout = _layout(cp_rank, cp_size, pp_rank, pp_size, input_pp_rank, output_pp_rank)
    eos = None if eos_token_id is None else whole_number("eos_token_id", eos_token_id)
    bos = None if bos_token_id is None else whole_number("bos_token_id", bos_token_id)
    if len(layout.elsewhere) == len(_FIELDS):  # a middle stage has no data to look at
        return cast(CausalBatch, layout.elsewhere)
    tokens, positions = _tokens_and_positions(blocks, positions)
    if positions is not None and (eos, bos) != (None, None):
        raise SpecValueError("documents are marked by positions or by eos and bos ids, not both")
    width = _local_length(tokens.shape[-1] - 1, layout.cp_size)
    if is_spec(tokens) or is_spec(positions):
        shape, ids = (*tokens.shape[:-1], width), default_dtype(int, tokens)
        fields = {f: ShapeDtypeStruct(shape, bool if "mask" in f else ids) for f in _FIELDS}
    else:
        local = slice(layout.cp_rank * width, (layout.cp_rank + 1) * width)
        fields = _fields(tokens, positions, eos, bos, local if layout.cp_size > 1 else None)
    return cast(CausalBatch, fields | layout.elsewhere)


def dummy_batches(
    batch_size: int,
    sequence_length: int,
    vocab_size: int,
    *,
    seed: int = 0,
    dp_rank: int = 0,
    backend: str = "numpy",
    **options: Any,
) -> Iterator[CausalBatch]:
    """Endless batches of random tokens, as "numpy", "jax" or "torch" arrays.

    The tokens depend on `seed` and `dp_rank` alone: tensor-parallel ranks get equal batches, and
    context- and pipeline-parallel ranks get parts of one batch. `options` go to `causal_batch`.
    """
    rows = whole_number("batch_size", batch_size, least=1)
    length = whole_number("sequence_length", sequence_length, least=1)
    vocab_size = whole_number("vocab_size", vocab_size, least=1)
    key = (whole_number("dp_rank", dp_rank),)
    entropy = np.random.SeedSequence(whole_number("seed", seed, below=2**64), spawn_key=key)
    if str(backend) not in FRAMEWORKS:
        raise SpecValueError(f"backend must be one of {', '.join(FRAMEWORKS)}; got {backend!r}")
    if unknown := options.keys() - (causal_batch.__kwdefaults__ or {}).keys():
        raise SpecTypeError(f"dummy_batches has no option {min(unknown)!r}")
    causal_batch(ShapeDtypeStruct((rows, length + 1), int), **options)  # fail now, not at next()
    random, convert = np.random.default_rng(entropy), FRAMEWORKS[backend].convert
    return (
        causal_batch(convert(random.integers(vocab_size, size=(rows, length + 1))), **options)
        for _ in count()
    )


def _layout(
    cp_rank: int, cp_size: int, pp_rank: int, pp_size: int, inputs: int, outputs: int | None
) -> _Layout:
    cp_size, pp_size = whole_number("cp_size", cp_size, 1), whole_number("pp_size", pp_size, 1)
    pp_rank = _rank("pp_rank", pp_rank, "pp_size", pp_size)
    inputs = _rank("input_pp_rank", inputs, "pp_size", pp_size)
    last = pp_size - 1
    outputs = last if outputs is None else _rank("output_pp_rank", outputs, "pp_size", pp_size)
    holders = {field: outputs if field.startswith("label") else inputs for field in _FIELDS}
    elsewhere = {field: HeldByRank(rank) for field, rank in holders.items() if rank != pp_rank}
    return _Layout(_rank("cp_rank", cp_rank, "cp_size", cp_size), cp_size, elsewhere)


def _rank(name: str, rank: int, size_name: str, size: int) -> int:
    rank = whole_number(name, rank)
    if rank >= size:
        raise SpecValueError(f"{name} must be less than {size_name}, which is {size}; got {rank}")
    return rank


def _local_length(length: Any, cp_size: int) -> Any:
    if isinstance(length, int) and length < 1:
        raise SpecValueError(f"a block needs at least 2 tokens, got {length + 1}")
    if cp_size > 1 and sizes_differ(length % cp_size, 0):
        raise SpecValueError(
            f"blocks of {length + 1} tokens give a sequence of {length}, "
            f"which is not divisible by cp_size={cp_size}"
        )
    return length // cp_size


def _tokens_and_positions(blocks: object, positions: object) -> tuple[Any, Any]:
    if isinstance(blocks, (list, tuple)) and blocks and all(isinstance(b, Mapping) for b in blocks):
        keys = [key for key in ("input_ids", "positions", "position_ids") if key in blocks[0]]
        if lacking := [key for key in keys if any(key not in block for block in blocks)]:
            raise SpecValueError(f'some blocks have "{lacking[0]}" and some don\'t')
        blocks = {key: [block[key] for block in blocks] for key in keys}
    if isinstance(blocks, Mapping):
        if "input_ids" not in blocks:
            raise SpecValueError('a block that is a dict needs the key "input_ids"')
        if positions is None:
            positions = blocks.get("positions", blocks.get("position_ids"))
        blocks = blocks["input_ids"]
    tokens = _stacked("blocks", blocks)
    if positions is not None:
        positions = _stacked("positions", positions)
        if shapes_differ(positions.shape, tokens.shape):
            raise SpecValueError(
                f"positions must have the blocks' shape {list(tokens.shape)}, "
                f"but has {list(positions.shape)}"
            )
    return tokens, positions


def _stacked(name: str, rows: object) -> Any:
    if isinstance(rows, (list, tuple)):
        if not rows:
            raise SpecValueError(f"{name} is empty")
        if all(map(is_array, rows)):
            rows = _stack_arrays(name, rows)
    array = as_array(name, rows)
    if not array.shape:
        raise SpecTypeError(f"{name} must be an array of [B, T + 1], got {rows!r:.60}")
    require_integers(name, array)
    return array


def _stack_arrays(name: str, rows: Any) -> object:
    first = rows[0]
    for number, row in enumerate(rows):
        if shapes_differ(row.shape, first.shape) or row.dtype != first.dtype:
            found, expected = map(ShapeDtypeStruct.from_array, (row, first))
            kinds = f" ({type(row).__name__} and {type(first).__name__})" * (found == expected)
            raise SpecValueError(f"{name}[{number}] is {found}, but {name}[0] is {expected}{kinds}")
    if is_spec(first):
        return type(first)((len(rows), *first.shape), first.dtype)
    return framework_of(first).xp.stack(list(rows))


def _fields(
    tokens: Any, positions: object, eos: int | None, bos: int | None, local: slice | None
) -> dict[str, Any]:
    framework = framework_of(tokens)
    xp, copy = framework.xp, framework.copy_as_ids
    # Copies, since views would overlap: masking a label in place would change an input.
    inputs, labels = copy(tokens[..., :-1]), copy(tokens[..., 1:])
    if positions is not None:
        positions = framework.convert(positions, tokens)
        position_ids, label_mask = copy(positions[..., :-1]), copy(positions[..., 1:]) != 0
    elif eos is None and bos is None:
        position_ids, label_mask = framework.steps(inputs), xp.ones_like(labels, dtype=xp.bool)
    else:
        crosses = labels == bos if eos is None else inputs == eos
        if eos is not None and bos is not None:
            crosses = crosses | (labels == bos)
        steps = framework.steps(inputs)
        # Rolling brings the last column to the front, where its step of 0 does no harm.
        began_at = framework.running_max(xp.where(xp.roll(crosses, 1, -1), steps, 0))
        position_ids, label_mask = steps - began_at, ~crosses
    fields = {
        "input_ids": inputs,
        "label_ids": labels,
        "input_mask": xp.ones_like(inputs, dtype=xp.bool),
        "label_mask": label_mask,
        "position_ids": position_ids,
    }
    if local is not None:
        fields = {name: array[..., local] for name, array in fields.items()}
    return {name: framework.contiguous(array) for name, array in fields.items()}
