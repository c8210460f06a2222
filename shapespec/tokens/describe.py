"""What metadata says about token files and array files, as a report."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from shapespec.core.struct import ShapeDtypeStruct
from shapespec.report.findings import Finding, Report
from shapespec.report.locations import display_path
from shapespec.report.text import format_bytes, plural
from shapespec.tokens.formats.files import Shard

MUCH_DROPPED = 0.1
MAX_ARRAYS_SHOWN = 1000


def describe_tokens(shards: list[Shard], block_size: int | None, vocab_size: int | None) -> Report:
    dtype, tokens = shards[0].dtype, sum(shard.tokens for shard in shards)
    counts = [shard.documents for shard in shards if shard.documents is not None]
    spec = ShapeDtypeStruct((block_size or tokens,), dtype)
    facts: dict[str, Any] = {
        "format": ", ".join(dict.fromkeys(shard.format for shard in shards)),
        "origin": shards[0].origin,
        "spec": str(spec),
        "files": len(shards),
        "tokens": tokens,
        "documents": sum(counts) if len(counts) == len(shards) else None,
        "block_size": block_size,
        "blocks": None,
        "dropped": None,
    }
    summary = f"{plural(tokens, 'token')} in {plural(len(shards), 'file')}"
    if block_size:
        facts["blocks"] = sum(shard.tokens // block_size for shard in shards)
        facts["dropped"] = tokens - facts["blocks"] * block_size
        summary += f", {plural(facts['blocks'], 'block')} of {spec}"
    return Report(
        [*_block_warnings(shards, facts), *_dtype_warnings(dtype, vocab_size)],
        summary=summary,
        details={**facts, "dtype": str(dtype)},
        sections={"dataset": list(_fact_lines(facts))},
    )


def describe_arrays(specs: dict[str, dict[str, ShapeDtypeStruct]], unread: list[str]) -> Report:
    """`specs` has each file's arrays by name. The one array of a .npy has the name ""."""
    arrays = [
        {"file": file, "name": name, "spec": str(s), "shape": _sizes(s), "dtype": str(s.dtype)}
        for file, named in specs.items()
        for name, s in named.items()
    ]
    sections: dict[str, list[str]] = {}
    for array in arrays[:MAX_ARRAYS_SHOWN]:
        line = f"{array['name']}: {array['spec']}" if array["name"] else str(array["spec"])
        sections.setdefault(display_path(str(array["file"])), []).append(line)
    size = format_bytes(sum(map(os.path.getsize, specs)))
    summary = f"{plural(len(arrays), 'array')} in {plural(len(specs), 'file')} of {size}"
    if len(arrays) > MAX_ARRAYS_SHOWN:
        summary += f"; {MAX_ARRAYS_SHOWN:,} are shown, and --json lists all"
    if unread:
        summary += f"; {plural(len(unread), 'other file')} not read"
        shown = unread[:MAX_ARRAYS_SHOWN]
        sections["not read; inspect these on their own"] = list(map(display_path, shown))
    return Report(summary=summary, details={"arrays": arrays, "unread": unread}, sections=sections)


def _sizes(spec: ShapeDtypeStruct) -> list[int | str]:
    return [size if isinstance(size, int) else str(size) for size in spec.shape]


def _fact_lines(facts: dict[str, Any]) -> Iterator[str]:
    for name, value in facts.items():
        text = f"{value:,}" if isinstance(value, int) else value
        if name == "dropped" and value:
            text += f" ({value / facts['tokens']:.1%} of the tokens)"
        if name == "documents" and value is None:
            text = "not recorded"
        if text is not None:
            yield f"{name.replace('_', ' '):<12}{text}"


def _block_warnings(shards: list[Shard], facts: dict[str, Any]) -> Iterator[Finding]:
    tokens, block_size, dropped = facts["tokens"], facts["block_size"], facts["dropped"]
    fix = "a block never crosses files; write larger files, or use a smaller block size"
    if not tokens:
        yield Finding("warning", "no-blocks", "there are no blocks: the dataset has no tokens")
    elif facts["blocks"] == 0:
        longest = plural(max(shard.tokens for shard in shards), "token")
        message = f"there are no blocks of {block_size:,} tokens: the longest file has {longest}"
        yield Finding("warning", "no-blocks", message, help=fix)
    elif block_size and dropped > MUCH_DROPPED * tokens:
        message = (
            f"blocks of {block_size:,} drop {dropped:,} of {plural(tokens, 'token')} "
            f"({dropped / tokens:.0%})"
        )
        yield Finding("warning", "dropped-tokens", message, help=fix)


def _dtype_warnings(dtype: np.dtype[Any], vocab_size: int | None) -> Iterator[Finding]:
    if dtype not in (np.dtype("int32"), np.dtype("int64")):
        yield Finding(
            "warning",
            "token-cast",
            f"{dtype} tokens need a cast before an embedding, which in torch takes int32 or int64",
            help="cast each block with .astype('int64') or .long(); causal_batch does",
        )
    highest = np.iinfo(dtype).max
    if vocab_size is not None and vocab_size - 1 > highest:
        yield Finding(
            "warning",
            "vocab-dtype",
            f"a vocabulary of {vocab_size} can't fit {dtype}, whose largest value is {highest}",
            help="larger ids wrapped round when they were stored, or the dtype is wrong; "
            f"this vocabulary needs {np.min_scalar_type(vocab_size - 1)}",
        )
