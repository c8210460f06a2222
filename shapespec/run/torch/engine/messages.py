"""Sorting torch's error messages into our codes."""

import re

_PATTERNS = {
    "device-mismatch": r"same device|device type|on cpu|CPU int64|Tensor\.cpu\(\)",
    "index-range": r"index (?!k ).*out of (range|bounds)|Target .* out of bounds|Class values must",
    "dtype-mismatch": (
        r"dtype|scalar ?type|not implemented for '|can't be cast|without overflow|promotion"
        r"|type .*should be the same|bool(ean)? (tensor|input|mask)|floating[ -]point|LongTensor"
        r"|tensors used as indices|must be long|same type|tensor type|Boolean-type"
    ),
    "shape-mismatch": (
        r"size|shape|index k|\bdim|stride|broadcast|elements|channels|contiguous|\b\dD\b"
    ),
}
# These name a type and a shape in passing.
_OTHER = re.compile("modified by an inplace operation|but found invalid values")
_COMPILED = {code: re.compile(pattern, re.IGNORECASE) for code, pattern in _PATTERNS.items()}


def code_for(error: BaseException) -> str | None:
    text = str(error)
    if _OTHER.search(text):
        return None
    return next((code for code, pattern in _COMPILED.items() if pattern.search(text)), None)


def asks_for_values(error: BaseException) -> bool:
    """Whether a custom operator's fake kernel has said that its size follows values."""
    return bool(re.search("data-dependent|dynamic.size|get_ctx", str(error), re.IGNORECASE))
