"""`token_to_char`: from a score for each token to a score for each character."""

from __future__ import annotations

import array as packing
import struct
from collections.abc import Iterable, Sequence
from itertools import islice
from operator import length_hint
from typing import Any

import numpy as np

from shapespec.core.dims import Dim, parse_dim
from shapespec.core.dtypes import canonical_dtype, is_float
from shapespec.core.errors import SpecTypeError, SpecValueError
from shapespec.core.frameworks import NUMPY, NumPy, default_dtype, framework_of, is_real, is_spec
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.tokens.arguments import (
    as_array,
    require_integers,
    shapes_differ,
    whole_number,
)

_MIXED_TOKENS = "tokens must be all integer ids or all strings"
_FEW_SPECIALS = 8  # up to here, one comparison for each beats np.isin


def token_to_char(
    scores: object,
    offsets: object,
    length: int | Dim,
    *,
    tokens: object = None,
    special: Iterable[Any] = (),
) -> Any:
    """Put each token's scores on its last character, and -inf on every other character.

    `scores` is [N] or [N, labels], `offsets` has a (start, end) for each token, and the result is
    [length] or [length, labels]. An empty span writes nothing, nor does a token of `tokens` (ids or
    strings) that is in `special`. Of two tokens that end on one character, the later wins.

    >>> token_to_char([0.5, 0.25], [(0, 2), (3, 4)], 4).tolist()
    [-inf, 0.5, -inf, 0.25]
    """
    scores = as_array("scores", scores)
    dtype = canonical_dtype(scores.dtype)
    if dtype.kind not in "fiub" and not is_float(dtype):
        raise SpecTypeError(f"scores must hold real numbers, got {dtype}")
    if not scores.shape:
        raise SpecValueError("scores needs an axis of tokens, got a single value")
    on_specs = is_spec(scores) or is_spec(offsets) or is_spec(tokens)
    size = _text_length(length, on_specs)
    specials = _special_set(special, tokens)
    count = scores.shape[0]
    starts, ends = _spans(offsets, count)
    tokens = _token_row(tokens, count)
    slots = None
    if is_real(ends) and (tokens is None or isinstance(tokens, list) or is_real(tokens)):
        slots = _verified_slots(starts, ends, size, tokens, specials)
        del starts, ends, tokens  # the result then reuses their pages, which saves a third
    if on_specs or (isinstance(size, Dim) and is_real(scores)):
        floats = dtype if is_float(dtype) else default_dtype(float, scores)
        return ShapeDtypeStruct((size, *scores.shape[1:]), floats)
    framework = framework_of(scores)
    if slots is None:  # traced, so there are no values to verify
        framework = framework_of(ends) if framework is NUMPY else framework
        scores = framework.convert(scores, ends)
        slots = _traced_slots(framework, scores, starts, ends, tokens, specials)
    return framework.place(framework.as_float(scores), framework.convert(slots, scores), size)


def _text_length(length: object, on_specs: bool) -> Any:
    if isinstance(length, str):
        if not on_specs:
            raise SpecTypeError("length is the number of characters: pass len(text)")
        return parse_dim(length)
    if isinstance(length, Dim) or type(length).__name__ in ("_DimExpr", "SymInt"):
        return length
    return whole_number("length", length)


def _special_set(special: Any, tokens: object) -> frozenset[Any]:
    if hasattr(special, "tolist"):
        special = special.tolist()
    try:
        one = isinstance(special, (str, bytes, int)) or special is None
        specials = frozenset([special] if one else special) - {None}  # an unset pad_token
    except TypeError:
        raise SpecTypeError(f"special lists ids or strings, got {special!r:.60}") from None
    if specials and tokens is None:
        raise SpecValueError("special needs tokens=, the id or string of each token")
    return specials


def _on_host(array: object) -> Any:
    framework = framework_of(array)
    return framework.to_numpy(array) if framework.has_values(array) else array


def _packed(numbers: list[Any]) -> np.ndarray[Any, Any]:
    """Several times as fast as np.array, and it refuses floats."""
    return np.frombuffer(struct.Struct(f"{len(numbers)}q").pack(*numbers), np.int64)


def _spans(offsets: Any, count: object) -> tuple[Any, Any]:
    """The starts and the ends: NumPy arrays if they have values, and None for a spec."""
    if hasattr(offsets, "shape"):
        offsets = _on_host(offsets)
        if not (is_real(offsets) and offsets.shape in ((0,), (0, 2))):
            require_integers("offsets", offsets)
            _require_shape("offsets", offsets.shape, (count, 2))
            return (None, None) if is_spec(offsets) else (offsets[:, 0], offsets[:, 1])
    try:
        pairs = offsets if isinstance(offsets, (list, tuple)) else list(offsets)
        starts, ends = _spans_of_pairs(pairs)
    except (TypeError, ValueError, OverflowError, struct.error) as error:
        raise SpecValueError(
            f"offsets must be a (start, end) pair of integers for each token of one text: {error}"
        ) from None
    _require_shape("offsets", (len(pairs), 2), (count, 2))
    return _on_host(starts), _on_host(ends)


def _spans_of_pairs(pairs: Sequence[Any]) -> tuple[Any, Any]:
    """In one pass: an ordinary span's start decides nothing, so it is left at 0."""
    listed = [end if start < end and start >= 0 else 0 for start, end in pairs]
    ends = np.frombuffer(packing.array("Q", listed), np.int64)  # unsigned ones pack faster
    starts = np.zeros(len(ends), np.int64)
    unusual = _on_host(ends == 0).nonzero()[0]
    spans = _packed([offset for at in unusual.tolist() for offset in pairs[at]])
    starts[unusual], ends[unusual] = spans[::2], spans[1::2]
    return starts, ends


def _token_row(tokens: object, count: object) -> Any:
    if tokens is None:
        return None
    if hasattr(tokens, "shape"):
        tokens = _on_host(tokens)
        _require_shape("tokens", tokens.shape, (count,))
        is_text = is_real(tokens) and tokens.dtype.kind not in "iu"
        return tokens.tolist() if is_text else tokens
    if isinstance(tokens, str) or not isinstance(tokens, Iterable):
        raise SpecTypeError(f"tokens lists an id or a string for each token, got {tokens!r:.60}")
    tokens = tokens if isinstance(tokens, list) else list(tokens)
    _require_shape("tokens", (len(tokens),), (count,))
    if tokens and isinstance(tokens[0], (str, bytes)):
        return tokens
    try:
        return _packed(tokens)
    except (struct.error, TypeError):
        raise SpecTypeError(_MIXED_TOKENS) from None


def _require_shape(name: str, shape: tuple[Any, ...], expected: tuple[Any, ...]) -> None:
    if shapes_differ(shape, expected):
        raise SpecValueError(
            f"scores has {expected[0]} tokens, so {name} must have the shape {list(expected)}, "
            f"but has {list(shape)}"
        )


def _verified_slots(
    starts: Any, ends: Any, length: object, tokens: object, specials: frozenset[Any]
) -> np.ndarray[Any, Any]:
    """Where each token's scores go: its end, or 0 if it writes nothing."""
    starts, ends = starts.astype(np.int64, copy=False), ends.astype(np.int64)
    if not len(ends):
        return np.asarray(ends)
    limit = length if type(length) is int else 2**62
    # Seen as unsigned, a negative offset is a very large one.
    low, high = starts.view(np.uint64), ends.view(np.uint64)
    writes = low < high
    silent = np.flatnonzero(~writes)
    if high.max() > limit or (low[silent] != high[silent]).any():
        wrong = (low > high) | (high > limit)
        if specials:  # some tokenizers give them (-1, -1)
            wrong &= ~_is_special(tokens, specials)
        if wrong.any():
            at = int(wrong.argmax())
            raise _span_error(at, int(starts[at]), int(ends[at]), length)
    ends[silent] = 0
    if specials and not _only_empty_are_special(tokens, specials, writes):
        ends[_is_special(tokens, specials)] = 0
    return np.asarray(ends)


def _span_error(token: int, start: int, end: int, length: object) -> SpecValueError:
    if min(start, end) < 0:
        fault = f"are negative: ({start}, {end})"
    elif start > end:
        fault = f"end before they start: ({start}, {end})"
    else:
        fault = f"run past the text: they end at {end}, and its length is {length}"
    return SpecValueError(f"the offsets of token {token} {fault}")


def _only_empty_are_special(tokens: Any, specials: frozenset[Any], writes: Any) -> bool:
    """A shortcut for strings, where the special tokens are the empty ones at both ends.

    The search ends at the first special one, and what is left of the iterator says where that is.
    """
    if not isinstance(tokens, list):
        return False
    _of_type(specials, (str, bytes), "strings")
    first, stop = int(writes.argmax()), len(writes) - int(writes[::-1].argmax())
    inner = list.__iter__(tokens)
    next(islice(inner, first, first), None)
    try:
        return specials.isdisjoint(inner) or length_hint(inner) < len(tokens) - stop
    except TypeError:
        raise SpecTypeError(_MIXED_TOKENS) from None


def _is_special(tokens: Any, specials: frozenset[Any]) -> Any:
    if isinstance(tokens, list):
        try:
            return np.frombuffer(bytearray(map(specials.__contains__, tokens)), bool)
        except TypeError:
            raise SpecTypeError(_MIXED_TOKENS) from None
    first, *others = ids = _of_type(specials, (int, np.integer), "ids")
    if len(ids) > _FEW_SPECIALS and is_real(tokens):
        return np.isin(tokens, ids)
    found = tokens == first
    for other in others:
        found = found | (tokens == other)
    return found


def _of_type(specials: frozenset[Any], kind: Any, label: str) -> list[Any]:
    if wanted := [token for token in specials if isinstance(token, kind)]:
        return wanted
    example = next(iter(specials))
    raise SpecTypeError(f"tokens are {label}, so they never match special ones like {example!r}")


def _traced_slots(
    framework: NumPy,
    scores: object,
    starts: object,
    ends: object,
    tokens: object,
    specials: frozenset[Any],
) -> Any:
    starts, ends = (framework.copy_as_ids(framework.convert(x, scores)) for x in (starts, ends))
    writes = starts < ends
    if specials:
        writes = writes & ~framework.convert(_is_special(tokens, specials), scores)
    return framework.xp.where(writes, ends, 0)
