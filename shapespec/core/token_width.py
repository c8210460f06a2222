"""Signs that token ids were read with another integer width than they were written with."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shapespec.core.dtypes import is_integer

_Ints = np.ndarray[Any, np.dtype[Any]]

_MAX_ROWS, _MAX_VALUES = 64, 4096  # the sample that is looked at
_MAX_RANK = 3  # more axes mean images or video
_MIN_ROW, _MIN_IDS = 6, 8
_MAX_HIGH_HALF = 3  # of an id in a vocabulary of up to 2**18 tokens
_MAX_PHONEME = 1024
_SURPRISE = 20.0  # random bits pass with a chance below e**-20


def wrong_width_sign(ids: _Ints) -> str | None:
    """Why ids look read with the wrong width, or None. Text runs along the last axis.

    Only the values count, so a cast to int64 after the read hides nothing. In doubt: None.

    >>> ids = np.arange(100, 132, dtype="uint32")
    >>> wrong_width_sign(ids) is None
    True
    >>> wrong_width_sign(ids.view("uint16"))
    'every second id is 0, as when a file is read at half its width'
    """
    if not is_integer(ids.dtype) or not 1 <= ids.ndim <= _MAX_RANK:
        return None
    if ids.shape[-1] < _MIN_ROW or ids.size < _MIN_IDS:
        return None
    rows = (ids[0] if ids.ndim == _MAX_RANK else np.atleast_2d(ids))[:_MAX_ROWS]
    rows = rows[:, : _MAX_VALUES // len(rows)].astype(np.int64)
    return _read_too_narrow(rows) or _read_too_wide(rows.ravel())


def _read_too_narrow(rows: _Ints) -> str | None:
    """Each id is split over several values, of which the upper ones are empty."""
    if 3 * np.count_nonzero((rows >= 0) & (rows <= _MAX_HIGH_HALF)) < rows.size:
        return None
    for parts, pattern, fraction in (
        (2, "every second id is", "half"),
        (4, "two or three of every four ids are", "a quarter of"),
        (8, "most of every eight ids are", "an eighth of"),
    ):
        groups = rows.shape[1] // parts
        if groups < 2:
            break
        lanes = rows[:, : groups * parts].reshape(len(rows), groups, parts)
        # A row may start in the middle of an id. The lowest part is the one most often large.
        large = np.minimum(np.abs(lanes), _MAX_HIGH_HALF + 1).sum(axis=1)
        starts = (large - np.roll(large, 1, axis=1)).argmax(axis=1)
        order = (starts[:, None, None] + np.arange(parts)) % parts
        lanes = np.take_along_axis(lanes, order, axis=2)
        low, high = lanes[..., 0].ravel(), lanes[..., parts // 2 :]
        if not _varies_like_text(low) or not _are_high_parts(high, low):
            continue
        if starts.all() and low.max() < _MAX_PHONEME:
            continue  # speech models put a blank before each phoneme
        empty = f"at most {high.max()}" if high.any() else "0"
        return f"{pattern} {empty}, as when a file is read at {fraction} its width"
    return None


def _are_high_parts(high: _Ints, low: _Ints) -> bool:
    if 5 * np.count_nonzero(low < 0) > 2 * low.size or np.abs(low).max() > 2**24:
        return False  # a signal, hashes or times, beside an empty channel
    if not high.any():
        return True
    fills_16_bits = 2**14 <= np.abs(low).max() < 2**16
    return bool(fills_16_bits and high.min() == 0 and high.max() <= _MAX_HIGH_HALF)


def _read_too_wide(values: _Ints) -> str | None:
    """Each value is several ids side by side: its parts are alike, and far from random bits."""
    smallest, largest = int(values.min()), int(values.max())
    bits = next((n for n in (8, 16, 32) if -(2 ** (n - 1)) <= smallest and largest < 2**n), 64)
    if bits == 8 or (bits == 16 and (values & 255).max() >= 250):  # the usual case, so be quick
        return None
    if bits == 32 and max(-smallest, largest) < 2**20:  # the upper part is under 16
        return None
    distinct = np.unique(values)
    for part_bits in {16: (8,), 32: (16,), 64: (16, 32)}[bits]:
        parts = [(distinct >> shift) & (2**part_bits - 1) for shift in range(0, bits, part_bits)]
        if not all(_is_crowded(part, part_bits) and _varies_like_text(part) for part in parts):
            continue
        sizes = [float(np.log1p(part).mean()) for part in parts]
        repeated = 2 * np.count_nonzero(parts[0] == parts[1]) > distinct.size  # scaled-up pixels
        if max(sizes) - min(sizes) < 1.5 and not repeated and (parts[0] & 1).any():
            return (
                f"each id looks like {len(parts)} {part_bits}-bit ids side by side, as when a "
                f"{part_bits}-bit file is read as {bits}-bit"
            )
    return None


def _is_crowded(part: _Ints, bits: int) -> bool:
    """Whether values keep to the low end of their range, as no part of a hash or a time does."""
    if part.size * math.log(2**bits / (int(part.max()) + 1)) > _SURPRISE:
        return True
    if bits == 8:  # the low bytes of real ids lean that way too
        return False
    lean = float(np.log(2**bits / (part + 1)).mean())  # about 1 for random bits
    return lean > 1.2 and part.size * (lean - 1 - math.log(lean)) > _SURPRISE


def _varies_like_text(ids: _Ints) -> bool:
    if ids.size < _MIN_IDS or 4 * np.count_nonzero(ids) < 3 * ids.size:
        return False
    return bool(np.abs(ids).max() >= 16 and np.unique(ids).size >= min(ids.size // 4 + 4, 16))
